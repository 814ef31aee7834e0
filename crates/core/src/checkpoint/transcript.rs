//! The storage rules of LangGraph's `TranscriptChannel`.

use super::definitions::{Definition, DefinitionSource, ListDefinition};
use super::index::{IndexedCheckpoint, ThreadIndex};
use super::record::{Payload, TranscriptRecord, find_value};
use super::value::Blob;
use super::writer::RecordWriter;
use super::{Key, LogError, Result, to_key};

/// The entries of a transcript up to some head.
#[derive(Debug, Clone, PartialEq)]
pub struct Transcript {
    /// The id and the value of each message.
    pub entries: Vec<(String, Blob)>,
    /// Whether it has entries of its own past the head, so that a writer must fork it.
    pub has_later_entries: bool,
}

/// What a checkpoint appends to a transcript.
#[derive(Debug, Clone, PartialEq)]
pub struct TranscriptWrite {
    /// The channel whose value points to it.
    pub channel: String,
    /// The transcript's id.
    pub id: String,
    /// The number of entries that precede `entries`.
    pub base: u64,
    /// The transcript that a new one continues, and how many of its entries it shares.
    pub fork: Option<(String, u64)>,
    /// The id and the value of each added message.
    pub entries: Vec<(String, Blob)>,
}

impl TranscriptWrite {
    pub(super) fn get_head(&self) -> u64 {
        self.base + self.entries.len() as u64
    }

    fn ensure_valid(&self, condition: bool, cause: std::fmt::Arguments) -> Result<()> {
        condition.ok_or_else(|| LogError::Invalid(format!("transcript {}: {cause}", self.id)))
    }

    fn report_conflict(&self, seq: u64) -> LogError {
        LogError::TranscriptConflict(format!(
            "transcript {} has another message at seq={seq}",
            self.id
        ))
    }
}

impl ThreadIndex {
    pub(super) fn find_transcript(
        &self,
        namespace: &str,
        id: &str,
    ) -> Result<Option<&TranscriptRecord>> {
        match self.transcripts.get(&to_key(namespace, id)) {
            None if self.unloaded_keys.contains_key(namespace) => Err(LogError::NotLoaded),
            found => Ok(found),
        }
    }

    pub(super) fn count_entries(&self, transcript: Option<&TranscriptRecord>) -> u64 {
        let list = transcript.and_then(|transcript| self.definitions.find_list(transcript.items?));
        list.map_or(0, ListDefinition::count_items) as u64 / 2
    }

    /// The first `head` entries of a transcript.
    pub fn get_transcript(&self, namespace: &str, id: &str, head: u64) -> Result<Transcript> {
        let stored = self.find_transcript(namespace, id)?;
        let entry_count = self.count_entries(stored);
        if head > entry_count {
            return Err(LogError::Invalid(format!(
                "transcript {id} has {entry_count} entries, but head={head}"
            )));
        }
        let blobs = self.definitions.collect_blobs(stored.and_then(|stored| stored.items))?;
        let entries = blobs.as_chunks().0.iter().take(head as usize);
        let entries = entries
            .map(|[id, value]| (String::from_utf8_lossy(id.get_data()).into(), value.clone()));
        let fork_seq = stored.and_then(|stored| stored.fork.as_ref()).map_or(0, |(_, seq)| *seq);
        Ok(Transcript {
            entries: entries.collect(),
            has_later_entries: entry_count > head.max(fork_seq),
        })
    }

    fn find_pointer(&self, checkpoint: &IndexedCheckpoint, channel: &str) -> Option<(&str, u64)> {
        match self.definitions.get_definition(*find_value(&checkpoint.record.values, channel)?) {
            Definition::Pointer(id, head) => Some((id, *head)),
            _ => None,
        }
    }

    /// Checks that the stored entries in the range of `write` have its message ids.
    fn check_message_ids(&self, namespace: &str, write: &TranscriptWrite, head: u64) -> Result<()> {
        let stored = self.get_transcript(namespace, &write.id, head)?.entries;
        let mut pairs =
            (write.base + 1..).zip(stored.iter().skip(write.base as usize).zip(&write.entries));
        pairs
            .find(|(_, (a, b))| a.0 != b.0)
            .map_or(Ok(()), |(seq, _)| Err(write.report_conflict(seq)))
    }

    /// Checks that a second put of a checkpoint repeats its pointer and message ids.
    pub(super) fn check_replay(
        &self,
        stored: &IndexedCheckpoint,
        write: &TranscriptWrite,
    ) -> Result<()> {
        let is_same =
            self.find_pointer(stored, &write.channel) == Some((&write.id, write.get_head()));
        let (id, channel) = (&stored.key.1, &write.channel);
        write.ensure_valid(
            is_same,
            format_args!("checkpoint {id} is stored with another value of {channel:?}"),
        )?;
        self.check_message_ids(&stored.key.0, write, write.get_head())
    }
}

impl RecordWriter<'_> {
    /// Adds a transcript of the first `shared_count` entries of `source`, and then `entries`.
    pub(super) fn add_transcript(
        &mut self,
        key: &Key,
        source: TranscriptRecord,
        shared_count: u64,
        entries: &[(String, Blob)],
    ) -> Result<()> {
        let shared_items =
            self.collect_items(source.items)?.into_iter().take(2 * shared_count as usize);
        let mut items =
            shared_items.map(|item| self.copy_node(item)).collect::<Result<Vec<_>>>()?;
        for (message_id, value) in entries {
            items.extend([
                self.define_blob(&Blob::new("", message_id.clone())),
                self.define_blob(value),
            ]);
        }
        let items = (!items.is_empty()).then(|| self.define_list(&items, source.items));
        self.add_record(key, &Payload::Transcript(TranscriptRecord { items, ..source }));
        Ok(())
    }

    /// Stores a whole transcript from another saver, unless as much of it is stored.
    pub(super) fn import_transcript(
        &mut self,
        namespace: &str,
        write: &TranscriptWrite,
    ) -> Result<()> {
        let stored = self.index.find_transcript(namespace, &write.id)?;
        let stored_count = self.index.count_entries(stored);
        self.index.check_message_ids(namespace, write, stored_count)?;
        if stored.is_none() || stored_count < write.get_head() {
            self.add_transcript(
                &to_key(namespace, &write.id),
                TranscriptRecord::default(),
                0,
                &write.entries,
            )?;
        }
        Ok(())
    }

    /// Validates the write of a new checkpoint, and adds a record if it changes the transcript.
    pub(super) fn apply_transcript_write(
        &mut self,
        namespace: &str,
        parent: Option<&IndexedCheckpoint>,
        write: &TranscriptWrite,
        has_new_version: bool,
    ) -> Result<()> {
        let (index, key) = (self.index, to_key(namespace, &write.id));
        let TranscriptWrite { base, fork, entries, .. } = write;
        let parent_pointer = parent.and_then(|parent| index.find_pointer(parent, &write.channel));
        let get_parent_head =
            |id: &str| parent_pointer.filter(|pointer| pointer.0 == id).map(|pointer| pointer.1);
        // Any other write creates a transcript with a random id, which no earlier segment can hold.
        let stored = match get_parent_head(&write.id).is_some() || !has_new_version {
            true => index.find_transcript(namespace, &write.id)?,
            false => index.transcripts.get(&key),
        };
        let is_same_fork = stored.is_none_or(|stored| fork.is_none() || *fork == stored.fork);
        write.ensure_valid(is_same_fork, format_args!("it was forked at another point"))?;

        if !has_new_version {
            write.ensure_valid(
                entries.is_empty(),
                format_args!("a channel without a new version cannot add entries"),
            )?;
            let is_stored = stored.is_some() && *base <= index.count_entries(stored);
            return write.ensure_valid(is_stored, format_args!("head={base} is not stored"));
        }
        if let Some(transcript) = stored {
            let continues_parent = get_parent_head(&write.id) == Some(*base);
            write.ensure_valid(
                continues_parent,
                format_args!("base={base} is not the head of the parent"),
            )?;
            return match entries.is_empty() {
                true => Ok(()),
                false if index.count_entries(stored) > *base => {
                    Err(write.report_conflict(base + 1))
                }
                false => self.add_transcript(&key, transcript.clone(), *base, entries),
            };
        }
        let fork_seq = fork.as_ref().map_or(0, |(_, seq)| *seq);
        write.ensure_valid(*base == fork_seq, format_args!("it is not stored, but base={base}"))?;
        let mut items = None;
        if let Some((source_id, _)) = fork {
            let is_included = get_parent_head(source_id) >= Some(*base);
            write.ensure_valid(
                is_included,
                format_args!("the parent does not include seq={base} of transcript {source_id}"),
            )?;
            let source = index.find_transcript(namespace, source_id)?;
            let is_stored = source.is_some() && index.count_entries(source) >= *base;
            write.ensure_valid(
                is_stored,
                format_args!("seq={base} of transcript {source_id} is not stored"),
            )?;
            items = source.and_then(|source| source.items);
        }
        self.add_transcript(&key, TranscriptRecord { fork: fork.clone(), items }, *base, entries)
    }
}
