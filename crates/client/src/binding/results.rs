//! Converting the results of calls.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::Mutex;

use super::value::{Receiver, Value};
use crate::{
    ArchiveCounts, CacheExpiry, Cursor, Erased, Follower, Health, LoadStep, LoadTicket, Loaded,
    Memory, Page, Row, SessionInfo, Stats, StoredEntry, TtlExtension,
};

macro_rules! convert_results {
    ($($name:pat in $source:ty => $converted:expr;)*) => {$(
        impl From<$source> for Value {
            fn from($name: $source) -> Self {
                $converted
            }
        }
    )*};
}
pub(super) use convert_results;

/// A [`Value::Record`] of the class `$class`.
macro_rules! record {
    ($class:ident { $($field:ident: $value:expr),* $(,)? }) => {
        Value::Record(stringify!($class), vec![$((stringify!($field), Value::from($value))),*])
    };
}
pub(super) use record;

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(values: Vec<T>) -> Self {
        Self::List(values.into_iter().map(Into::into).collect())
    }
}

impl<A: Into<Value>, B: Into<Value>> From<(A, B)> for Value {
    fn from((first, second): (A, B)) -> Self {
        Self::List(vec![first.into(), second.into()])
    }
}

fn to_json(value: &impl serde::Serialize) -> Value {
    Value::Json(serde_json::to_string(value).expect("it has only numbers and string keys"))
}

convert_results! {
    () in () => Self::Null;
    flag in bool => Self::Bool(flag);
    number in u32 => Self::Integer(number.into());
    number in u64 => Self::Integer(number as i64);
    number in usize => Self::Integer(number as i64);
    number in f64 => Self::Float(number);
    text in String => Self::Text(text);
    bytes in Bytes => Self::Bytes(bytes);
    cursor in Cursor => Self::Cursor(cursor);
    time in SystemTime => Self::Time(time);
    stats in Stats => to_json(&stats);
    health in Health => to_json(&health);
    follower in Follower => Self::Receiver(Receiver::Follower(Arc::new(follower.into())));
    ticket in LoadTicket => Self::Receiver(Receiver::Ticket(Arc::new(Mutex::new(Some(ticket)))));
    row in Row => record!(Row { version: row.version, json: row.json });
    page in Page => record!(Page { cursor: page.cursor, entries: page.entries });
    erased in Erased => record!(Erased { sessions: erased.sessions, memories: erased.memories });
    counts in ArchiveCounts => record!(ArchiveCounts { sessions: counts.sessions, entries: counts.entries, memories: counts.memories });
    expiry in CacheExpiry => record!(CacheExpiry { ttl: expiry.ttl_seconds, expires_at: expiry.expires_at });
    extension in TtlExtension => record!(TtlExtension { ttl: extension.ttl_seconds, remaining: extension.remaining_seconds });
    entry in StoredEntry => record!(StoredEntry {
        seq: entry.seq, id: entry.id, tokens: entry.tokens, body: entry.body, created_at: entry.created_at,
        cursor: entry.cursor, pinned: entry.pinned,
    });
    info in SessionInfo => record!(SessionInfo {
        id: info.id, owner: info.owner, entries: info.entries, updated_at: info.updated_at, created_at: info.created_at,
        appended_at: info.appended_at, row: info.row, parent: info.parent, cursor: info.cursor, page_token: info.page_token,
        kind: info.kind,
    });
    memory in Memory => record!(Memory {
        id: memory.id, content: memory.content, owner: memory.owner, type: memory.kind.name().to_owned(),
        importance: memory.importance, half_life_days: memory.half_life_days, sensitive: memory.sensitive,
        version: memory.version, formed_at: memory.formed_at, accesses: memory.accesses,
        metadata: memory.metadata.map(Value::Json), expires_at: memory.expires_at, cached_until: memory.cached_until,
        score: memory.score, created_at: memory.created_at,
    });
    loaded in Loaded => record!(Loaded {
        value: loaded.value.clone(), origin: format!("{:?}", loaded.origin).to_lowercase(), age: loaded.age.as_secs_f64(),
        cache_control: loaded.cache_control(), etag: loaded.etag(),
    });
    // A pair of the value, if there is one, and the ticket, if the caller must run its loader.
    step in LoadStep => match step {
        LoadStep::Ready(loaded, ticket) => Self::List(vec![loaded.into(), ticket.into()]),
        LoadStep::Load(ticket) => Self::List(vec![Self::Null, ticket.into()]),
    };
}
