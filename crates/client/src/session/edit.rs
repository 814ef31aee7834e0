//! Changing entries by id, and writes that combine several changes or sessions in one transaction.

use bytes::Bytes;

use super::row::validate_row;
use super::{Level, Session};
use crate::cache::ScopeTag;
use crate::error::ensure_valid;
use crate::metrics::Operation;
use crate::model::{
    AppendOptions, EntryBatch, EntryKey, SessionWrite, Truncation, ValidatedWrite, check_name,
    generate_id,
};
use crate::store::Written;
use crate::{Budget, Client, Cursor, Error, NewEntry, Result, Row, StoredEntry, Tail};

const MAX_SESSIONS_PER_WRITE: usize = 100;
/// After a change of more entries, the local cache is left for the next read to fill.
const MAX_RECACHED_ENTRIES: u64 = 256;

/// A session's newest entries and its row, at one instant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snapshot {
    /// The entries, and the cursor.
    pub tail: Tail,
    /// The row.
    pub row: Option<Row>,
}

impl Client {
    /// Applies writes to up to 100 sessions in one transaction, and returns their new cursors. The
    /// handles must be of this client's scope.
    pub async fn write_sessions(
        &self,
        writes: Vec<(Session, SessionWrite)>,
    ) -> Result<Vec<Cursor>> {
        ensure_valid!(
            writes.len() <= MAX_SESSIONS_PER_WRITE,
            "writes has more than {MAX_SESSIONS_PER_WRITE} sessions"
        );
        for (index, (session, _)) in writes.iter().enumerate() {
            let id = session.get_id();
            ensure_valid!(
                writes[..index].iter().all(|(other, _)| other.get_id() != id),
                "writes has the session {id:?} twice"
            );
            if session.target.scope != self.scope {
                return Err(Error::OwnerMismatch(format!(
                    "the handle of the session {id:?} has another scope"
                )));
            }
        }
        commit_writes(writes).await
    }
}

async fn commit_writes(writes: Vec<(Session, SessionWrite)>) -> Result<Vec<Cursor>> {
    let (sessions, mut writes): (Vec<_>, Vec<_>) = writes
        .into_iter()
        .map(|(session, write)| Ok((session.clone(), session.validate_write(write)?)))
        .collect::<Result<_>>()?;
    let batches = || writes.iter().flat_map(|write| [&write.updates, &write.entries]);
    NewEntry::check_call_size(
        batches().map(|batch| batch.ids.len()).sum(),
        batches().map(|batch| batch.byte_count).sum(),
    )?;
    let Some(first_session) = sessions.first() else { return Ok(Vec::new()) };
    if let [write] = &mut writes[..]
        && write.is_append()
    {
        // That path also repeats a write whose reply is lost.
        let (entries, options) =
            (std::mem::take(&mut write.entries), std::mem::take(&mut write.options));
        return Ok(vec![first_session.append_batch(entries, options).await?]);
    }
    let shared = first_session.get_shared();
    let _timer = shared.metrics.start_timer(Operation::Rewrite);
    let results = shared.store.write_sessions(&writes).await?;
    for ((session, write), written) in sessions.iter().zip(&writes).zip(&results) {
        session.update_caches(written, write.options.row.clone()).await;
    }
    Ok(results.into_iter().map(|written| written.head.cursor).collect())
}

impl Session {
    /// The entry with this id.
    pub async fn get_entry(&self, id: &str) -> Result<Option<StoredEntry>> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Page);
        check_name("id", id)?;
        self.get_shared().store.read_entry(&self.target, id).await
    }

    /// The last `limit` entries and the row, as they were at one instant. It is a strict read.
    pub async fn snapshot(&self, limit: usize) -> Result<Snapshot> {
        loop {
            let (cursor, row) = self.get_shared().store.read_cursor_and_row(&self.target).await?;
            let tail = match limit == 0 || cursor.seq() == 0 {
                true => Ok(Tail { cursor, entries: Vec::new() }),
                false => self.tail(limit, Level::At(cursor)).await,
            };
            if !matches!(tail, Err(Error::HistoryGone)) {
                return Ok(Snapshot { tail: tail?, row });
            }
        }
    }

    /// Applies all parts of `write` in one transaction, and returns the new cursor.
    pub async fn write(&self, write: SessionWrite) -> Result<Cursor> {
        Ok(commit_writes(vec![(self.clone(), write)]).await?.remove(0))
    }

    /// Gives the entry `id` another body and token count. It keeps its id, time, index and pin. It
    /// fails with [`Error::EntryNotFound`] if there is none.
    pub async fn update_entry(&self, id: &str, entry: impl Into<NewEntry>) -> Result<Cursor> {
        self.write(SessionWrite {
            updates: vec![(EntryKey::Id(id.into()), entry.into())],
            ..SessionWrite::default()
        })
        .await
    }

    /// Removes those of these entries that exist. The others keep their ids and times.
    pub async fn remove_entries(&self, ids: &[impl AsRef<str>]) -> Result<Cursor> {
        let removed = ids.iter().map(|id| EntryKey::Id(id.as_ref().into())).collect();
        self.write(SessionWrite { removed, ..SessionWrite::default() }).await
    }

    /// Removes the entries after the cursor `at`, and returns the new cursor.
    pub async fn truncate(&self, at: &Cursor) -> Result<Cursor> {
        self.truncate_with(at, Vec::<NewEntry>::new(), None).await
    }

    /// As `truncate`, and appends `entries` in the same transaction. With `expected`, it fails with
    /// [`Error::Conflict`] unless the session is at that cursor.
    pub async fn truncate_with(
        &self,
        at: &Cursor,
        entries: impl IntoIterator<Item: Into<NewEntry>>,
        expected: Option<&Cursor>,
    ) -> Result<Cursor> {
        self.write(SessionWrite {
            truncation: Some(Truncation::After(at.clone())),
            entries: entries.into_iter().map(Into::into).collect(),
            options: AppendOptions {
                expected: expected.cloned(),
                requires_new_ids: true,
                ..AppendOptions::default()
            },
            ..SessionWrite::default()
        })
        .await
    }

    /// Puts `entries` in place of what a read at `upto` has covered: the last `limit` items of the
    /// window of `budget`, or without a budget of the history. Entries appended since stay, after them.
    ///
    /// What a window holds apart from its newest entries stays too, except earlier summaries. The
    /// `compaction` item of `entries`, or else the last, is pinned as the summary.
    pub async fn replace_covered(
        &self,
        upto: &Cursor,
        budget: Budget,
        limit: usize,
        mut entries: Vec<NewEntry>,
    ) -> Result<Cursor> {
        let mut covered_seqs: Vec<_> =
            (1..=upto.seq()).rev().take(limit.min(NewEntry::MAX_PER_CALL + 1)).collect();
        if budget != Budget::default() {
            covered_seqs = match self.window(budget, Level::At(upto.clone())).await {
                Err(Error::HistoryGone) => {
                    let message = "the history up to this cursor has changed".into();
                    return Err(Error::Conflict { message, current: self.cursor().await? });
                }
                window => window?.list_newest_seqs(limit),
            };
            let is_compaction = |entry: &NewEntry| {
                serde_json::from_slice::<serde_json::Value>(entry.get_body())
                    .is_ok_and(|item| item["type"] == "compaction")
            };
            if let Some(index) =
                entries.iter().position(is_compaction).or(entries.len().checked_sub(1))
            {
                entries[index]
                    .id
                    .get_or_insert_with(|| format!("compaction-summary-{}", generate_id()));
                entries[index].pinned = true;
            }
        }
        let to_key = |(index, seq)| {
            if seq + index == upto.seq() { EntryKey::Seq(seq) } else { EntryKey::Summary(seq) }
        };
        let removed = (0..).zip(covered_seqs).map(to_key).collect();
        self.write(SessionWrite {
            removed,
            entries,
            base: Some(upto.clone()),
            ..SessionWrite::default()
        })
        .await
    }

    fn validate_write(&self, write: SessionWrite) -> Result<ValidatedWrite> {
        let SessionWrite { truncation, updates, removed, entries, options, base } = write;
        self.check_cursor("expected", options.expected.as_ref())?;
        self.check_cursor("upto", base.as_ref())?;
        options.row.as_deref().map(validate_row).transpose()?;
        let (updated, updates): (Vec<_>, Vec<_>) = updates.into_iter().unzip();
        let truncation_key = match &truncation {
            Some(Truncation::After(at)) => self.check_cursor("at", Some(at)).map(|()| None)?,
            Some(Truncation::From(key)) => Some(key),
            None => None,
        };
        NewEntry::check_call_size(removed.len(), 0)?;
        for key in updated.iter().chain(&removed).chain(truncation_key) {
            match key {
                EntryKey::Id(id) => check_name("an entry id", id)?,
                EntryKey::Seq(seq) | EntryKey::Summary(seq) => {
                    ensure_valid!(*seq > 0, "a seq must be at least 1");
                    ensure_valid!(
                        options.expected.is_some() || base.is_some(),
                        "a seq requires the cursor expected"
                    );
                }
            }
        }
        let (updates, entries) =
            (EntryBatch::validate_entries(updates)?, EntryBatch::validate_entries(entries)?);
        Ok(ValidatedWrite {
            session: self.target.clone(),
            truncation,
            updated,
            updates,
            removed,
            entries,
            options,
            base,
        })
    }

    /// Purges what a write has outdated, and keeps the new tail locally if most of it is known.
    async fn update_caches(&self, written: &Written, row: Option<Bytes>) {
        let (shared, key) = (self.get_shared(), &self.target.key);
        let Written { head, previous_cursor, kept_seq, row_version } = written;
        let known = shared.local.peek_tail(key).filter(|(tail, _)| tail.cursor == *previous_cursor);
        let budget = &mut shared.cache.create_budget();
        if head.cursor.position().epoch != previous_cursor.position().epoch {
            shared.purger.apply_purges(vec![self.build_purge(&head.cursor)], budget).await;
        }
        let database_id = shared.purger.get_database_id().await;
        let scope =
            database_id.map(|database_id| ScopeTag::new(database_id, head.owner.as_deref()));
        if let Some(scope) = scope.filter(|_| head.cursor != *previous_cursor) {
            shared
                .cache
                .advance_tail(key, &head.cursor, scope, None::<(_, &[Bytes])>, budget)
                .await;
        }
        if let Some((version, json)) = row_version.zip(row) {
            self.publish_row(&Row { version, json }, head, budget).await;
        }

        let (changed_count, (_, generation)) =
            (head.cursor.seq() - kept_seq, shared.local.get_tail(key, 0));
        if let Some((mut tail, limit)) = known
            && head.cursor != *previous_cursor
            && changed_count <= MAX_RECACHED_ENTRIES
            && *kept_seq >= tail.get_first_seq()
            && let Ok((current, changed)) = shared
                .store
                .read_tail(&self.target, Some(&head.cursor), changed_count as usize, 0)
                .await
            && current.cursor == head.cursor
        {
            tail.entries.truncate((kept_seq + 1 - tail.get_first_seq()) as usize);
            tail.advance_to(current.cursor, changed, limit);
            shared.local.store_tail(key, &tail, limit, generation);
        }
    }
}
