//! Changing a history: Postgres commits, and then the caches are updated.

use bytes::Bytes;

use super::Session;
use super::row::validate_row;
use crate::cache::ScopeTag;
use crate::metrics::Operation;
use crate::model::{AppendOptions, EntryBatch, NewEntry, Purge, PurgeKind, Row, SessionRef};
use crate::store::{AppendRequest, Appended, ReplaceMode};
use crate::{Cursor, Error, Result};

impl Session {
    /// Adds entries, all or none, and returns the cursor after them. One whose id is already stored
    /// with the same bytes is skipped.
    pub async fn append(&self, entries: impl IntoIterator<Item: Into<NewEntry>>) -> Result<Cursor> {
        self.append_with(entries, AppendOptions::default()).await
    }

    /// As `append`, but fails with [`Error::Conflict`] unless the session is
    /// at `expected`.
    pub async fn append_at(
        &self,
        expected: &Cursor,
        entries: impl IntoIterator<Item: Into<NewEntry>>,
    ) -> Result<Cursor> {
        self.append_with(
            entries,
            AppendOptions { expected: Some(expected.clone()), ..AppendOptions::default() },
        )
        .await
    }

    /// As `append`, with options.
    pub async fn append_with(
        &self,
        entries: impl IntoIterator<Item: Into<NewEntry>>,
        options: AppendOptions,
    ) -> Result<Cursor> {
        self.check_cursor("expected", options.expected.as_ref())?;
        options.row.as_deref().map(validate_row).transpose()?;
        self.append_batch(EntryBatch::validate_entries(entries)?, options).await
    }

    pub(crate) async fn append_batch(
        &self,
        entries: EntryBatch,
        options: AppendOptions,
    ) -> Result<Cursor> {
        let (shared, key) = (self.get_shared(), &self.target.key);
        let _timer = shared.metrics.start_timer(Operation::Append);
        if entries.bodies.is_empty()
            && options.row.is_none()
            && options.expected_row_version.is_none()
        {
            let head = shared.store.read_head(&self.target).await?;
            if options.expected.as_ref().is_none_or(|expected| *expected == head.cursor) {
                return Ok(head.cursor);
            }
        }
        let request = AppendRequest::new(&self.target, entries, options);
        let Appended { cursor, head, previous_cursor, row_version } =
            shared.store.append_entries(&request, || shared.local.get_likely_cursor(key)).await?;
        if let Some(previous_cursor) = &previous_cursor {
            shared.local.extend_tail(key, previous_cursor, &head.cursor, || {
                request.entries.to_entry_bodies()
            });
        }
        let budget = &mut shared.cache.create_budget();
        if let Some(database_id) = shared.purger.get_database_id().await {
            let appended = previous_cursor
                .as_deref()
                .map(|previous_cursor| (previous_cursor, &request.entries.bodies[..]));
            shared
                .cache
                .advance_tail(
                    key,
                    &head.cursor,
                    ScopeTag::new(database_id, head.owner.as_deref()),
                    appended,
                    budget,
                )
                .await;
        }
        if let Some((version, json)) = row_version.zip(request.options.row.clone()) {
            Box::pin(self.publish_row(&Row { version, json }, &head, budget)).await;
        }
        Ok(cursor)
    }

    /// Removes the newest entry and returns it. With `expected`, it fails with
    /// [`Error::Conflict`] unless the session is at that cursor.
    pub async fn pop_at(&self, expected: Option<&Cursor>) -> Result<Option<Bytes>> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Rewrite);
        self.check_cursor("expected", expected)?;
        let Some((cursor, body)) =
            self.get_shared().store.pop_entry(&self.target, expected).await?
        else {
            return Ok(None);
        };
        self.purge_before(&cursor).await;
        Ok(Some(body))
    }

    /// Removes the newest entry and returns it.
    pub async fn pop(&self) -> Result<Option<Bytes>> {
        self.pop_at(None).await
    }

    /// Removes every entry. The session row stays.
    pub async fn clear(&self) -> Result<()> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Rewrite);
        let cursor = self.get_shared().store.clear_history(&self.target).await?;
        self.complete_erasure(cursor.map(|cursor| self.build_purge(&cursor)).as_slice()).await;
        Ok(())
    }

    /// Puts `entries` in place of the history up to `upto`, atomically, and returns the new cursor.
    /// Entries appended since stay, after them. If that history has been changed in any other way,
    /// it fails with [`Error::Conflict`].
    pub async fn replace(
        &self,
        upto: &Cursor,
        entries: impl IntoIterator<Item: Into<NewEntry>>,
    ) -> Result<Cursor> {
        self.replace_prefix(upto, entries, ReplaceMode::Compaction).await
    }

    pub(crate) async fn replace_prefix(
        &self,
        upto: &Cursor,
        entries: impl IntoIterator<Item: Into<NewEntry>>,
        mode: ReplaceMode<'_>,
    ) -> Result<Cursor> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Rewrite);
        self.check_cursor("upto", Some(upto))?;
        let entries = EntryBatch::validate_entries(entries)?;
        let cursor =
            self.get_shared().store.replace_history(&self.target, upto, &entries, mode).await?;
        self.purge_before(&cursor).await;
        Ok(cursor)
    }

    /// Creates the session `new_id` with this session's owner, its row, and its history at the cursor
    /// `at` or else the current one. It fails with [`Error::Conflict`] if
    /// `new_id` exists.
    pub async fn fork(&self, new_id: &str, at: Option<&Cursor>) -> Result<Self> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Fork);
        self.check_cursor("at", at)?;
        let key = self.target.scope.qualify_id("new_id", new_id)?;
        let cursor = self.get_shared().store.fork_session(&self.target, new_id, at).await?;
        let forked = Self {
            shared: self.shared.clone(),
            target: SessionRef { key, scope: self.target.scope.clone(), parent: None },
        };
        // The caches may hold `new_id` as an empty session.
        forked.purge_before(&cursor).await;
        Ok(forked)
    }

    /// Assigns or transfers the session and its children to `owner`, and returns a handle in that
    /// owner's scope. It is refused for a child, and in an owner's scope.
    pub async fn set_owner(&self, owner: &str) -> Result<Self> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Rewrite);
        self.target.scope.check_spans_owners("set_owner")?;
        crate::error::ensure_valid!(
            self.target.parent.is_none(),
            "a child moves with its root: call set_owner on a handle without parent"
        );
        let transferred = self.clone().with_owner(owner)?;
        let purges = self.get_shared().store.set_session_owner(&self.target, owner).await?;
        self.complete_erasure(&purges).await;
        Ok(transferred)
    }

    /// Removes the session and its children from every tier, and returns whether it existed.
    pub async fn erase(&self) -> Result<bool> {
        self.erase_at(None, None).await
    }

    /// As `erase`, with the preconditions of [`AppendOptions`].
    pub async fn erase_at(
        &self,
        expected: Option<&Cursor>,
        expected_row_version: Option<u64>,
    ) -> Result<bool> {
        self.check_cursor("expected", expected)?;
        let shared = self.get_shared();
        let _timer = shared.metrics.start_timer(Operation::Erase);
        let purges = shared.store.erase_session(&self.target, expected, expected_row_version).await;
        // Also if another client erased it first, or the outcome is unknown.
        if !matches!(purges, Err(Error::OwnerMismatch(_))) {
            shared.local.remove_tail(&self.target.key);
        }
        let purges = purges?;
        self.complete_erasure(&purges).await;
        Ok(!purges.is_empty())
    }

    async fn complete_erasure(&self, purges: &[Purge]) {
        let (shared, tenant) = (self.get_shared(), &self.target.key.tenant);
        shared.purger.complete_erasure(tenant, purges, &mut shared.cache.create_budget()).await;
    }

    /// Deletes what the caches hold of the epochs before that of `cursor`.
    async fn purge_before(&self, cursor: &Cursor) {
        let shared = self.get_shared();
        shared
            .purger
            .apply_purges(vec![self.build_purge(cursor)], &mut shared.cache.create_budget())
            .await;
    }

    pub(super) fn build_purge(&self, cursor: &Cursor) -> Purge {
        let version = cursor.position().epoch;
        Purge { kind: PurgeKind::Session, target: self.target.key.clone(), version }
    }
}
