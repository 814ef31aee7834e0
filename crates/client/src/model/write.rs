//! The parts of a write to a session.

use bytes::Bytes;

use super::entry::{EntryBatch, NewEntry};
use super::session::SessionRef;
use crate::Cursor;

/// What an append requires or stores beside its entries.
#[derive(Debug, Clone, Default)]
pub struct AppendOptions {
    /// Fail with [`Error::Conflict`](crate::Error::Conflict) unless the session is at this cursor.
    pub expected: Option<Cursor>,
    /// The session row, which is stored in the same transaction.
    pub row: Option<Bytes>,
    /// Fail with [`Error::VersionConflict`](crate::Error::VersionConflict) unless the row has this
    /// version, which is 0 for no row.
    pub expected_row_version: Option<u64>,
    /// Fail with [`Error::IdReused`](crate::Error::IdReused) in place of skipping a stored entry.
    pub requires_new_ids: bool,
}

/// Names an entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EntryKey {
    /// By its id.
    Id(String),
    /// By its seq in the history that the write expects.
    Seq(u64),
    /// As `Seq`, if that entry is the summary of a compaction.
    Summary(u64),
}

/// Which of the newest entries a write removes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Truncation {
    /// Those after this cursor.
    After(Cursor),
    /// This one and those after it.
    From(EntryKey),
}

/// The changes of one session in one transaction.
#[derive(Debug, Clone, Default)]
pub struct SessionWrite {
    /// The newest entries to remove.
    pub truncation: Option<Truncation>,
    /// Entries that get another body and token count. Each must exist.
    pub updates: Vec<(EntryKey, NewEntry)>,
    /// Entries to remove, if they exist.
    pub removed: Vec<EntryKey>,
    /// Entries to append after those changes.
    pub entries: Vec<NewEntry>,
    /// The preconditions and the row.
    pub options: AppendOptions,
    /// Makes it a compaction of the history up to this cursor: `entries` precede what was appended
    /// since, and any other change since is a conflict.
    pub base: Option<Cursor>,
}

pub(crate) struct ValidatedWrite {
    pub(crate) session: SessionRef,
    pub(crate) truncation: Option<Truncation>,
    /// The key of each of `updates`.
    pub(crate) updated: Vec<EntryKey>,
    pub(crate) updates: EntryBatch,
    pub(crate) removed: Vec<EntryKey>,
    pub(crate) entries: EntryBatch,
    pub(crate) options: AppendOptions,
    pub(crate) base: Option<Cursor>,
}

impl ValidatedWrite {
    pub(crate) fn is_append(&self) -> bool {
        self.truncation.is_none()
            && self.updated.is_empty()
            && self.removed.is_empty()
            && self.base.is_none()
    }
}
