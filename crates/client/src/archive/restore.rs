//! Restoring an archive.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use tokio::sync::mpsc;

use super::format::{ArchiveCounts, Item, stream_items};
use crate::model::{EntryBatch, Scope};
use crate::{AppendOptions, Client, Error, PageRange, Result, Session, SessionInfo};

const BATCH_BYTES: usize = 4 << 20;
const BATCH_ENTRIES: usize = 5000;

impl Client {
    /// Restores an archive of [`Self::export_owner`] into this tenant, and returns what it added.
    /// The whole file is first validated and compared with what is stored, and any conflict stores
    /// nothing. What is already stored stays, so an interrupted restore can be run again. An erasure of
    /// the owner or the tenant ends it with [`Error::HistoryGone`].
    pub async fn import_archive(&self, path: &Path) -> Result<ArchiveCounts> {
        let started_at = Some(self.shared.store.get_cutoff_time(Duration::ZERO).await?);
        self.with_scope(Scope { started_at, ..self.scope.clone() }).restore_items(path).await
    }

    async fn restore_items(&self, path: &Path) -> Result<ArchiveCounts> {
        let stored_lengths = self.compare_archive(path).await?;
        let (mut counts, mut items) = (ArchiveCounts::default(), stream_items(path));
        while let Some(item) = items.recv().await {
            match item? {
                Item::Memory(memory, kind) => {
                    let scope =
                        self.enter_archived_scope(memory.owner.as_deref(), kind.as_deref())?.scope;
                    counts.memories +=
                        u64::from(self.shared.store.restore_memory(&scope, &memory).await?)
                }
                Item::Session(mut info) => {
                    // Release 0.2 let a child have another owner than its parent.
                    info.parent.take_if(|parent| !stored_lengths.contains_key(parent));
                    let stored_length = stored_lengths.get(&info.id).copied().flatten();
                    let is_changed = self.restore_session(&info, stored_length, &mut items).await?;
                    counts.sessions += u64::from(is_changed && stored_length.is_none());
                    counts.entries += info.entries.saturating_sub(stored_length.unwrap_or(0));
                }
                Item::Entry(..) => {
                    return Err(Error::Invalid("the archive changed during the restore".into()));
                }
            }
        }
        Ok(counts)
    }

    fn enter_archived_scope(&self, owner: Option<&str>, kind: Option<&str>) -> Result<Self> {
        let kind = kind.unwrap_or_default().into();
        Ok(self.with_scope(Scope { kind, ..self.scope.narrow_to(owner)? }))
    }

    fn open_archived_session(&self, info: &SessionInfo) -> Result<Session> {
        let session = self
            .enter_archived_scope(info.owner.as_deref(), info.kind.as_deref())?
            .session(&info.id)?;
        info.parent.iter().try_fold(session, |session, parent| session.with_parent(parent))
    }

    /// Fails unless each stored session and its archived one extend each other, and each stored
    /// memory has the archive's owner. Returns the archived sessions, each with the length of its stored history.
    async fn compare_archive(&self, path: &Path) -> Result<HashMap<String, Option<u64>>> {
        let (mut stored_lengths, mut items) = (HashMap::new(), stream_items(path));
        let (mut last_common_entry, mut seq) = (None, 0);
        while let Some(item) = items.recv().await {
            match item? {
                Item::Session(info) => {
                    let range = PageRange {
                        before: Some(info.entries.saturating_add(1)),
                        limit: 1,
                        ..PageRange::default()
                    };
                    let mut page = self.open_archived_session(&info)?.page(&range).await?;
                    stored_lengths.insert(
                        info.id,
                        (page.cursor.position().epoch > 0).then_some(page.cursor.seq()),
                    );
                    (last_common_entry, seq) =
                        (page.entries.pop().map(|entry| (entry, page.cursor)), 0);
                }
                Item::Entry(entry, _) => {
                    seq += 1;
                    if let Some((stored, current)) =
                        last_common_entry.take_if(|(stored, _)| stored.seq == seq)
                        && (Some(&stored.id) != entry.id.as_ref()
                            || stored.body != entry.get_body())
                    {
                        return Err(Error::Conflict {
                            message: "a stored session differs from the archived one".into(),
                            current,
                        });
                    }
                }
                Item::Memory(memory, _) => {
                    let scope = self.scope.narrow_to(memory.owner.as_deref())?;
                    self.shared.store.read_memories(&scope, &[&memory.id]).await?;
                }
            }
        }
        Ok(stored_lengths)
    }

    /// Consumes the session's entries from `items`, and returns whether it changed the session.
    async fn restore_session(
        &self,
        info: &SessionInfo,
        stored_length: Option<u64>,
        items: &mut mpsc::Receiver<Result<Item>>,
    ) -> Result<bool> {
        let (session, mut batch) = (self.open_archived_session(info)?, EntryBatch::default());
        for seq in 1..=info.entries {
            let Some(Item::Entry(entry, created_at)) = items.recv().await.transpose()? else {
                return Err(Error::Invalid("the archive changed during the restore".into()));
            };
            if seq > stored_length.unwrap_or(0) {
                batch.push_entry(entry);
                batch.times.get_or_insert_default().push(created_at);
            }
            if batch.byte_count >= BATCH_BYTES
                || batch.bodies.len() >= BATCH_ENTRIES
                || (seq == info.entries && !batch.bodies.is_empty())
            {
                session.append_batch(std::mem::take(&mut batch), AppendOptions::default()).await?;
            }
        }
        // A session that has grown since keeps its own times. One of the same length may lack its
        // row, if a restore was interrupted after its last entry.
        if stored_length.is_some_and(|length| length > info.entries) {
            return Ok(false);
        }
        let Some(purge) = self.shared.store.finish_restore(&session.target, info).await? else {
            return Ok(false);
        };
        self.shared.purger.apply_purges(vec![purge], &mut self.shared.cache.create_budget()).await;
        Ok(true)
    }
}
