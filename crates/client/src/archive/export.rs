//! Writing an owner's data to an archive.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::sync::mpsc;

use super::format::{
    ArchiveCounts, EntryData, EntryRecord, FORMAT_VERSION, MemoryRecord, Record, SessionRecord,
    encode_time, write_records,
};
use crate::model::{BINARY_MARKER, StoredMemory};
use crate::{Client, Error, MemoryFilter, PageRange, Result, SessionFilter};

/// How often an export starts again because a session was rewritten while it was being read.
const MAX_RESTARTS: usize = 3;

impl Client {
    /// Writes an owner's sessions and memories to the file `path`, with their ids, times, token
    /// counts and rows. The file appears only once it is complete, with mode 0600.
    pub async fn export_owner(&self, owner: &str, path: &Path) -> Result<ArchiveCounts> {
        let client = self.with_owner(owner)?;
        let _ = self.shared.access_counts.flush_counts(&self.shared.store).await;
        for _ in 0..MAX_RESTARTS {
            match client.write_archive(owner, path).await {
                Err(Error::HistoryGone) => {}
                result => return result,
            }
        }
        client.write_archive(owner, path).await
    }

    async fn write_archive(&self, owner: &str, path: &Path) -> Result<ArchiveCounts> {
        let ((sender, receiver), output_path) = (mpsc::channel(16), path.to_owned());
        let writer = tokio::task::spawn_blocking(move || write_records(&output_path, receiver));
        let counts = self.export_records(owner, sender).await;
        writer
            .await
            .map_err(|panic| Error::Internal(panic.to_string()))?
            .map_err(|cause| Error::from_file(path, cause))?;
        counts
    }

    async fn export_records(
        &self,
        owner: &str,
        sender: mpsc::Sender<Record>,
    ) -> Result<ArchiveCounts> {
        let send_record = async |record| {
            sender
                .send(record)
                .await
                .map_err(|_| Error::Internal("the archive's writer has ended".into()))
        };
        let mut counts = ArchiveCounts::default();
        send_record(Record::AgememArchive { version: FORMAT_VERSION, owner: owner.into() }).await?;

        let mut filter = SessionFilter::default();
        while let sessions = self.shared.store.list_sessions(&self.scope, &filter, true).await?
            && let Some(last) = sessions.last()
        {
            filter.after = Some(last.id.clone());
            for info in sessions {
                let (session, mut range) = (
                    self.session(&info.id)?,
                    PageRange { at: Some(info.cursor.clone()), ..PageRange::default() },
                );
                send_record(Record::Session(SessionRecord {
                    id: info.id,
                    kind: Some(info.kind.unwrap_or_default()),
                    parent: info.parent,
                    cursor: info.cursor.to_string(),
                    row: info.row.map(|row| String::from_utf8_lossy(&row.json).into_owned()),
                    created_at: info.created_at.map(encode_time),
                    appended_at: encode_time(info.appended_at),
                    updated_at: encode_time(info.updated_at),
                }))
                .await?;
                while range.after < info.entries {
                    for entry in session.page(&range).await?.entries {
                        let body = match entry.body.strip_prefix(&[BINARY_MARKER]) {
                            Some(data) => EntryData::Base64(BASE64_STANDARD.encode(data)),
                            None => {
                                EntryData::Json(String::from_utf8_lossy(&entry.body).into_owned())
                            }
                        };
                        let created_at = entry.created_at.map(encode_time);
                        send_record(Record::Entry(EntryRecord {
                            id: entry.id,
                            created_at,
                            tokens: entry.tokens,
                            pinned: entry.pinned,
                            body,
                        }))
                        .await?;
                        range.after = entry.seq;
                    }
                }
                (counts.sessions, counts.entries) =
                    (counts.sessions + 1, counts.entries + info.entries);
            }
        }

        let mut filter = MemoryFilter::default();
        while let memories = self.shared.store.list_memories(&self.scope, &filter, true).await?
            && let Some(last) = memories.last()
        {
            filter.after = Some(last.memory.id.clone());
            for StoredMemory { memory, access_count, adapter_kind } in memories {
                counts.memories += 1;
                send_record(Record::Memory(MemoryRecord {
                    id: memory.id,
                    kind: Some(adapter_kind),
                    content: memory.content,
                    r#type: memory.kind.name().into(),
                    importance: memory.importance,
                    half_life_days: memory.half_life_days,
                    sensitive: memory.sensitive,
                    accesses: access_count,
                    formed_at: encode_time(memory.formed_at),
                    created_at: encode_time(memory.created_at),
                    expires_at: memory.expires_at.map(encode_time),
                    expires_in: memory.expires_in.map(|time| time.as_secs_f64()),
                    metadata: memory.metadata,
                }))
                .await?;
            }
        }
        send_record(Record::End(counts)).await.map(|()| counts)
    }
}
