//! Sessions: the policy for reading and changing a conversation's history.

mod edit;
mod follow;
mod import;
mod projection;
mod read;
mod row;
mod window;
mod write;

pub use edit::Snapshot;
pub use follow::Follower;
pub use import::Imported;
pub use window::Window;

use std::sync::Arc;

use crate::error::ensure_valid;
use crate::local::AttachmentSlot;
use crate::metrics::Operation;
use crate::model::{SessionRef, check_name, check_optional_name, check_text};
use crate::state::Shared;
use crate::{Attachment, Client, Cursor, Page, PageRange, Result, SessionFilter, SessionInfo};

/// What a read must reflect.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Level {
    /// Every write that was acknowledged before the read began, whatever happened to Redis.
    #[default]
    Strict,
    /// Exactly the history at this cursor.
    At(Cursor),
    /// What Redis holds, which is stale for at most the TTL if a cache write was lost.
    Cached,
}

/// A handle to one session. It holds no data, and creating one costs no I/O.
#[derive(Clone)]
pub struct Session {
    pub(crate) shared: Arc<Shared>,
    pub(crate) target: SessionRef,
}

impl Client {
    /// A handle to the session with this id, which its first write creates.
    pub fn session(&self, id: &str) -> Result<Session> {
        let target = SessionRef {
            key: self.scope.qualify_id("the session id", id)?,
            scope: self.scope.clone(),
            parent: None,
        };
        Ok(Session { shared: self.shared.clone(), target })
    }

    /// Lists sessions with their rows, from Postgres.
    pub async fn sessions(&self, filter: &SessionFilter) -> Result<Vec<SessionInfo>> {
        let _timer = self.shared.metrics.start_timer(Operation::List);
        let scope = self.scope.narrow_to(filter.owner.as_deref())?;
        check_optional_name("parent", filter.parent.as_deref())?;
        check_text("prefix", filter.prefix.as_deref())?;
        check_text("after", filter.after.as_deref())?;
        self.shared.store.list_sessions(&scope, filter, false).await
    }
}

/// Whether the SQL functions can parse it. One that they cannot would also fail the reads of other
/// sessions that share its statement.
fn is_valid_for_postgres(cursor: &Cursor) -> bool {
    let (position, text) = (cursor.position(), cursor.as_str());
    let has_valid_escapes = || {
        !text.replace(r"\\", "").contains(r"\u0000")
            && serde_json::from_str::<serde_json::Value>(text).is_ok()
    };
    i64::try_from(position.epoch.max(position.seq)).is_ok()
        && (!text.contains(r"\u") || has_valid_escapes())
}

impl Session {
    /// Its id.
    pub fn get_id(&self) -> &str {
        &self.target.key.id
    }

    /// As [`Client::with_owner`]. The write that creates the session records the owner.
    pub fn with_owner(mut self, owner: &str) -> Result<Self> {
        self.target.scope = self.target.scope.narrow_to(Some(owner))?;
        Ok(self)
    }

    /// Makes a write through this handle create the session as a child of `parent`. A child has its
    /// parent's owner, is erased with it, and is listed only under it.
    pub fn with_parent(mut self, parent: &str) -> Result<Self> {
        check_name("parent", parent)?;
        self.target.parent = Some(parent.into());
        Ok(self)
    }

    /// The current cursor. A session that does not exist is at seq 0.
    pub async fn cursor(&self) -> Result<Cursor> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Cursor);
        Ok(self.get_shared().store.read_head(&self.target).await?.cursor)
    }

    /// The full form of a cursor that has only `backend`, `sessionId`, `seq` and `rawSha256`, if the
    /// history has such an entry. Any other cursor is returned unchanged, with no I/O.
    pub async fn resolve_cursor(&self, cursor: Cursor) -> Result<Cursor> {
        if !cursor.is_partial() {
            return Ok(cursor);
        }
        let range =
            PageRange { after: cursor.seq().saturating_sub(1), limit: 1, ..PageRange::default() };
        let mut page = self.page(&range).await?;
        let full = page.entries.pop().map_or(page.cursor, |entry| entry.cursor);
        Ok(if cursor.abbreviates(&full) { full } else { cursor })
    }

    /// Entries with their ids, times and cursors, from Postgres. A page may be short: it holds at
    /// most 10,000 entries and ends with the one that reaches 8 MiB. Pass its cursor as `at` to
    /// read further pages of the same history.
    pub async fn page(&self, range: &PageRange) -> Result<Page> {
        let _timer = self.get_shared().metrics.start_timer(Operation::Page);
        self.check_cursor("at", range.at.as_ref())?;
        self.get_shared().store.read_page(&self.target, range, None).await
    }

    /// Makes the local cache count the decoded forms that a binding has attached to the entries
    /// from `first_seq` on.
    pub fn record_decoded(&self, first_seq: u64) {
        self.get_shared().local.update_entry_sizes(&self.target.key, first_seq);
    }

    /// The value of [`Self::set_attachment`], if it was set in the scope of this owner and the local
    /// cache still holds it. It does no I/O: validate the value against [`Self::cursor`] before using it.
    pub fn get_attachment(&self) -> Option<Attachment> {
        self.get_shared().local.get_attachment(&self.target, AttachmentSlot::Caller)
    }

    /// Keeps one value that was derived from the history at `cursor` in the local cache, and returns
    /// whether it did. That requires an earlier read of the session's entries, and a `size_bytes` of
    /// at most three quarters of `local_cache_bytes`. The value survives appends, and is dropped
    /// with the cached entries: on a rewrite, an erasure, an eviction or the TTL.
    pub fn set_attachment(&self, cursor: &Cursor, value: &Attachment, size_bytes: usize) -> bool {
        self.get_shared().local.set_attachment(
            &self.target,
            AttachmentSlot::Caller,
            cursor,
            value,
            size_bytes,
        )
    }

    /// Up to `limit` entries from the local cache, with no validation and no owner check.
    pub(crate) fn get_local_tail(&self, limit: usize) -> Option<crate::Tail> {
        self.get_shared().local.get_tail(&self.target.key, limit).0
    }

    pub(crate) fn has_local_cache(&self) -> bool {
        self.get_shared().local.is_enabled()
    }

    pub(crate) fn get_shared(&self) -> &Shared {
        &self.shared
    }

    fn check_cursor(&self, parameter: &str, cursor: Option<&Cursor>) -> Result<()> {
        let id = self.get_id();
        ensure_valid!(
            cursor.is_none_or(|cursor| cursor.belongs_to(id)),
            "{parameter} is not a cursor of the session {id:?}"
        );
        ensure_valid!(
            cursor.is_none_or(is_valid_for_postgres),
            "{parameter} is a malformed cursor"
        );
        Ok(())
    }
}
