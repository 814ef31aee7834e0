//! Importing a transcript, so that the history equals the file.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::os::unix::fs::FileExt;

use tokio::sync::mpsc;

use super::Session;
use crate::AppendOptions;
use crate::error::ensure_valid;
use crate::jsonl::{self, Line};
use crate::model::{EntryBatch, PageRange};
use crate::{Cursor, Error, Result};

/// The bytes of the file, and the entries, that one transaction stores.
const BATCH_BYTES: u64 = 4 << 20;
const BATCH_ENTRIES: usize = 20_000;
/// How often the import starts again because another writer, such as the last statement of a killed
/// import, changed the session.
const MAX_CONFLICT_RETRIES: usize = 3;

/// The result of an import.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// The session's cursor.
    pub cursor: Cursor,
    /// The number of lines that were already stored.
    pub skipped: u64,
    /// The number of lines that were added.
    pub added: u64,
}

/// Reads a file at an offset of its own. The reader of an abandoned pass may still be running, and
/// cloned descriptors share their offset.
struct PositionalReader {
    file: File,
    offset: u64,
}

impl Read for PositionalReader {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let byte_count = self.file.read_at(buffer, self.offset)?;
        self.offset += byte_count as u64;
        Ok(byte_count)
    }
}

/// Reads and validates the file on another thread, one batch ahead of its consumer.
fn read_batches(file: &File) -> Result<mpsc::Receiver<Result<Vec<Line>>>> {
    let seekable = file.try_clone().and_then(|mut file| file.stream_position().map(|_| file));
    let file = seekable
        .map_err(|cause| Error::Invalid(format!("cannot read the file twice ({cause})")))?;
    let (sender, receiver) = mpsc::channel(1);
    tokio::task::spawn_blocking(move || {
        let (mut batch, mut start_offset) = (Vec::new(), 0);
        for line in jsonl::read_lines(BufReader::with_capacity(
            1 << 18,
            PositionalReader { file, offset: 0 },
        )) {
            let end_offset = match line {
                Ok(line) => batch.push_mut(line).end_offset,
                Err(error) => return sender.blocking_send(Err(error)),
            };
            if end_offset - start_offset >= BATCH_BYTES || batch.len() >= BATCH_ENTRIES {
                sender.blocking_send(Ok(std::mem::take(&mut batch)))?;
                start_offset = end_offset;
            }
        }
        sender.blocking_send(Ok(batch))
    });
    Ok(receiver)
}

/// Whether `line` is the stored entry, or what an export writes for it.
fn is_same_entry(stored: &[u8], line: &[u8]) -> bool {
    stored == line
        || jsonl::format_entry(stored).trim_ascii() == jsonl::format_entry(line).trim_ascii()
}

impl Session {
    /// Adds the lines of `file` that the session lacks, in bounded memory. The whole file is validated
    /// first: a bad line, or one that differs from the stored entry, stores nothing. `report_progress`
    /// gets the bytes done, which end at twice the file's length.
    pub async fn import_file(
        &self,
        file: &File,
        mut report_progress: impl FnMut(u64),
    ) -> Result<Imported> {
        let (mut added_count, mut retry_count) = (0, 0);
        let (mut session, mut epoch) = (self.clone(), 0);
        session.target.scope.started_at =
            Some(self.get_shared().store.get_cutoff_time(std::time::Duration::ZERO).await?);
        loop {
            match session
                .import_missing_lines(file, &mut epoch, &mut added_count, &mut report_progress)
                .await
            {
                Err(Error::Conflict { .. }) if retry_count < MAX_CONFLICT_RETRIES => {
                    retry_count += 1
                }
                result => {
                    return result.map(|(cursor, line_count)| Imported {
                        cursor,
                        skipped: line_count.saturating_sub(added_count),
                        added: added_count,
                    });
                }
            }
        }
    }

    /// Returns the session's cursor and the number of lines. `epoch` is the one that the import has
    /// seen, or 0: it does not continue after an erasure or a rewrite.
    async fn import_missing_lines(
        &self,
        file: &File,
        epoch: &mut u64,
        added_count: &mut u64,
        report_progress: &mut impl FnMut(u64),
    ) -> Result<(Cursor, u64)> {
        let mut cursor = self.cursor().await?;
        if ![0, cursor.position().epoch].contains(epoch) {
            return Err(Error::HistoryGone);
        }
        *epoch = cursor.position().epoch;
        let (mut line_count, mut validated_bytes, mut stored_entries) =
            (0, 0, Vec::new().into_iter());
        let mut batches = read_batches(file)?;
        while let Some(lines) = batches.recv().await {
            for line in lines? {
                if stored_entries.len() == 0 && line_count < cursor.seq() {
                    let range = PageRange {
                        at: Some(cursor.clone()),
                        after: line_count,
                        before: None,
                        limit: usize::MAX,
                    };
                    stored_entries = self.page(&range).await?.entries.into_iter();
                }
                line_count += 1;
                let is_consistent = stored_entries
                    .next()
                    .is_none_or(|entry| is_same_entry(&entry.body, &line.body));
                ensure_valid!(
                    is_consistent,
                    "line {} differs from the stored entry {line_count}",
                    line.number
                );
                validated_bytes = line.end_offset;
            }
            report_progress(validated_bytes);
        }
        if cursor.seq() >= line_count {
            return Ok((cursor, line_count));
        }

        let (missing_seqs, mut seq) = (cursor.seq() + 1..=line_count, 0);
        let mut batches = read_batches(file)?;
        // Lines that the file has gained since its validation are left for the next run.
        while seq < line_count
            && let Some(lines) = batches.recv().await
        {
            let (mut batch, mut end_offset) = (EntryBatch::default(), 0);
            for line in lines? {
                (seq, end_offset) = (seq + 1, line.end_offset);
                if missing_seqs.contains(&seq) {
                    batch.push_entry(line.into_entry());
                }
            }
            if let entry_count @ 1.. = batch.bodies.len() as u64 {
                cursor = self
                    .append_batch(
                        batch,
                        AppendOptions { expected: Some(cursor), ..AppendOptions::default() },
                    )
                    .await?;
                (*epoch, *added_count) = (cursor.position().epoch, *added_count + entry_count);
            }
            report_progress(validated_bytes + end_offset.min(validated_bytes));
        }
        Ok((cursor, line_count))
    }
}
