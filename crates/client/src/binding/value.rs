//! The values that cross between the client and a binding.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::checkpoint::{Blob, CheckpointListing};
use crate::{
    CacheClient, Client, Cursor, EntryBody, Follower, LoadTicket, NewEntry, Session, Tail,
};

/// The most levels of lists and objects in an argument.
pub const MAX_ARGUMENT_DEPTH: usize = 48;

/// An argument or a result.
pub enum Value {
    /// An absent argument or result.
    Null,
    /// A boolean.
    Bool(bool),
    /// An integer.
    Integer(i64),
    /// A number.
    Float(f64),
    /// A string.
    Text(String),
    /// A byte string.
    Bytes(Bytes),
    /// A serialized value of a checkpoint.
    Blob(Blob),
    /// A list.
    List(Vec<Value>),
    /// An argument of a type that no call accepts, with the name of that type.
    Unsupported(String),
    /// An argument: entries that the binding has encoded.
    NewEntries(Vec<NewEntry>),
    /// An argument: an object that has arguments of its own, by name.
    Fields(Vec<(String, Value)>),
    /// A result: a cursor.
    Cursor(Cursor),
    /// A result: a point in time.
    Time(SystemTime),
    /// A result: JSON text to decode.
    Json(String),
    /// A result: an object of the named class, with its fields by name.
    Record(&'static str, Vec<(&'static str, Value)>),
    /// A result: entries that are converted on demand.
    Entries(EntryList),
    /// A result: entries to decode at once.
    Items(EntryList),
    /// A result: an object with calls of its own.
    Receiver(Receiver),
}

/// Entries that a read has returned.
pub struct EntryList {
    /// Their exact bytes.
    pub entries: Vec<EntryBody>,
    /// The session whose local cache holds them, and the lowest seq of its tail among them.
    cached_range: Option<(Session, u64)>,
}

impl EntryList {
    /// Whether a decoded form that is attached to an entry can serve later reads.
    pub fn is_cached(&self) -> bool {
        self.cached_range.is_some()
    }

    /// Makes the local cache count the decoded forms that have been attached to the entries.
    pub fn record_decoded(&self) {
        if let Some((session, first_seq)) = &self.cached_range {
            session.record_decoded(*first_seq);
        }
    }
}

impl Session {
    pub(super) fn to_entry_list(&self, entries: Vec<EntryBody>, first_seq: u64) -> EntryList {
        EntryList {
            entries,
            cached_range: self.has_local_cache().then(|| (self.clone(), first_seq)),
        }
    }

    pub(super) fn convert_tail(&self, tail: Tail) -> EntryList {
        let first_seq = tail.get_first_seq();
        self.to_entry_list(tail.entries, first_seq)
    }
}

/// The object that a call is made on.
#[derive(Clone)]
pub enum Receiver {
    /// A client, in its scope.
    Client(Client),
    /// A session.
    Session(Session),
    /// A client of the module alone.
    Cache(CacheClient),
    /// The result of `follow`.
    Follower(Arc<tokio::sync::Mutex<Follower>>),
    /// The result of `list_checkpoints`.
    Listing(Arc<tokio::sync::Mutex<CheckpointListing>>),
    /// The right to run a loader, until it is completed.
    Ticket(Arc<Mutex<Option<LoadTicket>>>),
}
