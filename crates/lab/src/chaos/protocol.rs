//! The protocol between the checker and a worker, which is a process with one client.
//!
//! A worker only translates: the checker chooses the calls, times them and judges the results.
//!
//! 1. The worker's last argument is a JSON object of client options in snake_case, such as
//!    `{"database_url":"…","redis_url":"…","ttl_seconds":10,"local_cache_bytes":0}`.
//! 2. It creates the client, without waiting for a connection, and prints the line `{"id":0}`.
//! 3. Each line of its stdin is a [`Request`]. It starts each call at once, without waiting for
//!    earlier ones, and prints one [`Response`] line when that call ends.
//! 4. It exits when stdin closes.
//!
//! Entries, rows and memory contents are sent as positive integers. The value `n` stands for the text
//! `{"n":n,"padding":"xx…"}`, without spaces, where the padding has 70,000 characters if `n % 200` is
//! 0, 3,000 if it is 1 to 8, and else none. Any other text that a call returns is reported as 0.
//! A cursor is sent as a JSON string that holds its text.
//!
//! A request with an `owner` uses `client.with_owner(owner)`, and a session call a new handle for `key`.
//!
//! | `call` | Client call | Response fields |
//! |---|---|---|
//! | `append` | `append(values, expected = cursor, row = row)`; the last two are optional | `cursor` |
//! | `tail` | `tail(limit)`: at `cursor` if given, else cached if `cached`, else strict. Without `limit`, the whole history | `cursor`, `values` |
//! | `follow` | `follow(after = cursor)`, until it has delivered `limit` entries | `values`, also after an error |
//! | `pop` | `pop()` | `values`, with one value or none |
//! | `clear` | `clear()` | |
//! | `truncate` | `truncate(cursor)` | |
//! | `replace` | `replace(cursor, values)` | |
//! | `erase` | `erase()` | `existed` |
//! | `set_owner` | `set_owner(new_owner)` | |
//! | `set_row` | `set_row(row, expected_version = version)`; the last is optional | |
//! | `row` | `row()`: cached if `cached`, else strict | `values` and `version`, if there is a row |
//! | `list_sessions` | `sessions(prefix = prefix)`; `prefix` is optional | `ids`, and the rows as `values` |
//! | `remember` | `remember(values[0], id = key)` | |
//! | `update` | `update(key, values[0])` | |
//! | `recall` | `recall(key)`: cached if `cached`, else strict | `values`, with one value or none |
//! | `forget` | `forget(key)` | `existed` |
//! | `set_memory_owner` | `set_memory_owner(key, new_owner)` | |
//! | `list_memories` | `memories(prefix = prefix)` | `ids`, `values` |
//! | `search` | `search_memories("padding", prefix = prefix)` | `ids`, `values` |
//! | `erase_owner` | `erase_owner(owner)`, on the client without a scope | `existed`, if it erased anything |
//!
//! ```text
//! > {"id":7,"call":"append","key":"session-3","owner":"ada","values":[41,42]}
//! > {"id":8,"call":"tail","key":"session-3","owner":"bob","limit":8}
//! < {"id":8,"error":"OwnerMismatchError","message":"id=\"session-3\" does not belong to owner=\"bob\""}
//! < {"id":7,"cursor":"{\"backend\":\"postgres\",\"sessionId\":\"session-3\",\"seq\":2,…}"}
//! ```

use std::ops::Not;

use serde::{Deserialize, Serialize};

/// The `error` of a call that the worker cancelled because of `cancel_after_ms`.
pub(super) const CANCELLED_ERROR: &str = "AbortError";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum CallName {
    Append,
    #[default]
    Tail,
    Follow,
    Pop,
    Clear,
    Truncate,
    Replace,
    Erase,
    SetOwner,
    SetRow,
    Row,
    ListSessions,
    Remember,
    Update,
    Recall,
    Forget,
    SetMemoryOwner,
    ListMemories,
    Search,
    EraseOwner,
}

impl CallName {
    pub(super) fn is_erasure(self) -> bool {
        matches!(self, Self::Clear | Self::Erase | Self::Forget | Self::EraseOwner)
    }

    /// Whether it is a read that takes a level.
    pub(super) fn has_read_level(self) -> bool {
        matches!(self, Self::Tail | Self::Row | Self::Recall)
    }
}

/// One call. A field that does not apply is left out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Request {
    pub(super) id: u64,
    pub(super) call: CallName,
    /// The id of the session or memory.
    pub(super) key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) owner: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) new_owner: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) prefix: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) values: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) row: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cursor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) version: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) limit: Option<usize>,
    #[serde(skip_serializing_if = "Not::not")]
    pub(super) cached: bool,
    /// If the call has not ended after this time, the worker cancels it and reports `AbortError`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cancel_after_ms: Option<u64>,
}

/// The result of one call. A field that does not apply is left out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Response {
    /// The `id` of the request.
    pub(super) id: u64,
    /// The ids of the listed sessions or memories.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) ids: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) values: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cursor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) version: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) existed: Option<bool>,
    /// The name of the error's class, such as `ConflictError` or `OutcomeUnknownError`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) error: Option<String>,
    /// The error's message, which is only printed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) message: Option<String>,
}

/// The padding makes some entries large enough to be compressed, and some to be cached as holes.
pub(super) fn encode_value(value: u64) -> String {
    let padding_length = match value % 200 {
        0 => 70_000,
        1..=8 => 3000,
        _ => 0,
    };
    format!(r#"{{"n":{value},"padding":"{}"}}"#, "x".repeat(padding_length))
}

/// 0 if `text` is not exactly the encoding of a value.
pub(super) fn decode_value(text: &[u8]) -> u64 {
    let digits = text.iter().skip(r#"{"n":"#.len()).take_while(|byte| byte.is_ascii_digit());
    let value = digits.take(18).fold(0, |value, digit| value * 10 + u64::from(digit - b'0'));
    if encode_value(value).as_bytes() == text { value } else { 0 }
}
