//! What calls on sessions take and return.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

use super::{EntryBody, Scope, ScopedId, StoredEntry};
use crate::Cursor;

/// A session as one handle names it.
#[derive(Debug, Clone)]
pub(crate) struct SessionRef {
    pub(crate) key: ScopedId,
    pub(crate) scope: Scope,
    pub(crate) parent: Option<Arc<str>>,
}

/// A session's current cursor and its stored owner.
#[derive(Debug, Clone)]
pub(crate) struct Head {
    pub(crate) cursor: Cursor,
    pub(crate) owner: Option<String>,
}

/// The newest entries of a history.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tail {
    /// The history that they end.
    pub cursor: Cursor,
    /// Their exact bytes, oldest first.
    pub entries: Vec<EntryBody>,
}

impl Tail {
    /// The seq of the first entry.
    pub fn get_first_seq(&self) -> u64 {
        self.cursor.seq() - self.entries.len() as u64 + 1
    }

    /// How many older entries a read of `limit` entries still requires.
    pub(crate) fn count_missing(&self, limit: usize) -> usize {
        (self.cursor.seq() as usize).min(limit).saturating_sub(self.entries.len())
    }

    /// Advances it to `cursor` by `added`, and keeps the newest `limit` entries.
    pub(crate) fn advance_to(&mut self, cursor: Cursor, added: Vec<EntryBody>, limit: usize) {
        self.cursor = cursor;
        self.entries.extend(added);
        self.entries.drain(..self.entries.len().saturating_sub(limit));
    }
}

/// Which entries a page holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PageRange {
    /// The history to read. By default it is the current one.
    pub at: Option<Cursor>,
    /// Only entries after this seq.
    pub after: u64,
    /// Only entries before this seq. With it, the page holds the newest entries of the range.
    pub before: Option<u64>,
    /// The maximum number of entries; 1,000 by default.
    pub limit: usize,
}

impl Default for PageRange {
    fn default() -> Self {
        Self { at: None, after: 0, before: None, limit: 1000 }
    }
}

/// Consecutive entries of a history.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Page {
    /// The history that they belong to.
    pub cursor: Cursor,
    /// Oldest first. Empty past either end.
    pub entries: Vec<StoredEntry>,
}

/// A session's own JSON document.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    /// Increases with every write.
    pub version: u64,
    /// Its exact bytes.
    pub json: Bytes,
}

/// The order of a session listing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SessionOrder {
    /// By id.
    #[default]
    Id,
    /// By last append, newest first.
    Recent,
}

/// Which sessions to list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SessionFilter {
    /// As [`Client::with_owner`](crate::Client::with_owner).
    pub owner: Option<String>,
    /// The children of this session. By default, only sessions without a parent are listed.
    pub parent: Option<String>,
    /// Only those whose id starts with this.
    pub prefix: Option<String>,
    /// The order.
    pub order: SessionOrder,
    /// The `page_token` of the last session of the previous page.
    pub after: Option<String>,
    /// The maximum number of sessions; 100 by default.
    pub limit: usize,
}

impl Default for SessionFilter {
    fn default() -> Self {
        let order = SessionOrder::Id;
        Self { owner: None, parent: None, prefix: None, order, after: None, limit: 100 }
    }
}

/// One session of a listing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its id.
    pub id: String,
    /// Its owner.
    pub owner: Option<String>,
    /// The length of its history.
    pub entries: u64,
    /// When it last changed.
    pub updated_at: SystemTime,
    /// When it was created. A session that release 0.1 stored has no such time.
    pub created_at: Option<SystemTime>,
    /// When it was last appended to, or else created.
    pub appended_at: SystemTime,
    /// Its row.
    pub row: Option<Row>,
    /// The session that it is erased with.
    pub parent: Option<String>,
    /// Its current cursor.
    pub cursor: Cursor,
    /// The value of `after` that continues the listing behind it. In id order it is the id.
    pub page_token: String,
    /// Its kind, unless that is the default one.
    pub kind: Option<String>,
}
