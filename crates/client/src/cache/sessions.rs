//! The `CTX.*` commands: tails, projections and rows. Each carries a [`ScopeTag`].

use std::sync::Arc;

use agemem_core::{entry, packed};
use bytes::Bytes;
use redis::{Cmd, Value};

use super::{Cache, CacheError, CacheResult, Keyspace, Route, ScopeTag, TimeoutBudget};
use crate::Cursor;
use crate::model::{DatabaseId, EntryBody, Row, ScopedId, SessionRef, Tail};

/// The most that a fill sends, which is below what the module keeps for one session.
const MAX_FILL_BYTES: usize = 15 << 19;
const MAX_FILL_ENTRIES: usize = 100_000;
/// A cached cursor ends with this, its tag and `"}`.
const CURSOR_TAG_FIELD: &[u8] = br#","scope":""#;
/// A cached row is the first of these, its tag, the second, its JSON and `}`.
const ROW_FIELDS: (&[u8], &[u8]) = (br#"{"scope":""#, br#"","row":"#);

/// What Redis holds of a history. An empty entry is a hole.
pub(crate) struct CachedTail {
    pub(crate) tail: Tail,
    /// Missing if a client in another language wrote the cursor.
    pub(crate) scope: Option<ScopeTag>,
    /// Whether the reader may use it without asking Postgres.
    pub(crate) is_permitted: bool,
    /// Whether the history extends the cursor `since`. The tail then holds only the entries after it.
    pub(crate) is_delta: bool,
}

fn add_cursor_tag(cursor: &Cursor, scope: ScopeTag) -> Vec<u8> {
    let fields = cursor.as_str().strip_suffix('}').unwrap_or_default();
    [fields.as_bytes(), CURSOR_TAG_FIELD, &scope.0, br#""}"#].concat()
}

/// Removes the tag from a cached cursor, and returns it.
pub(super) fn take_cursor_tag(cursor: &mut Vec<u8>) -> Option<ScopeTag> {
    let (start, tag) = cursor.strip_suffix(br#""}"#)?.split_last_chunk()?;
    let (fields_length, tag) = (start.strip_suffix(CURSOR_TAG_FIELD)?.len(), ScopeTag(*tag));
    cursor.truncate(fields_length);
    cursor.push(b'}');
    Some(tag)
}

/// How many of the newest `entries` fit one command.
fn count_sendable(entries: &[impl AsRef<[u8]>]) -> usize {
    let mut total_bytes = 0;
    let fits_limit = |length: &usize| {
        total_bytes +=
            packed::PREFIX + if *length <= entry::MAX_CACHED_BYTES { *length } else { 0 };
        total_bytes <= MAX_FILL_BYTES
    };
    entries
        .iter()
        .rev()
        .take(MAX_FILL_ENTRIES)
        .map(|entry| entry.as_ref().len())
        .take_while(fits_limit)
        .count()
}

/// Adds entries to a command, with a hole for each that must not be cached.
fn add_entries(command: &mut Cmd, entries: &[impl AsRef<[u8]>]) {
    command.arg("ENTRIES");
    for body in entries.iter().map(AsRef::as_ref) {
        command.arg(if entry::is_cacheable(body) { body } else { &[] });
    }
}

/// Decodes the reply of `CTX.TAILGET COMPRESSED`, of which it keeps the newest `limit` entries.
fn decode_tail(reply: Value, limit: usize, since: Option<&Cursor>) -> Option<CachedTail> {
    let [Value::BulkString(mut cursor), Value::Int(entry_count), Value::Array(chunks), mode] =
        <[Value; 4]>::try_from(reply.into_sequence().ok()?).ok()?
    else {
        return None;
    };
    let scope = take_cursor_tag(&mut cursor);
    let cursor = Cursor::parse_with_hint(&cursor, since).ok()?;
    let entry_count =
        usize::try_from(entry_count).ok().filter(|count| *count as u64 <= cursor.seq())?;
    let is_marked_delta = matches!(&mode, Value::SimpleString(word) if word == "delta");
    let added_count =
        since.filter(|_| is_marked_delta).and_then(|since| cursor.seq().checked_sub(since.seq()));
    let added_count = added_count.map(|count| count as usize).filter(|count| *count <= entry_count);

    let kept_count = added_count.unwrap_or(limit.min(entry_count));
    let (mut entries, mut buffer, mut skip_count) =
        (Vec::new(), Vec::new(), entry_count - kept_count);
    for chunk in chunks {
        let Value::BulkString(chunk) = chunk else { return None };
        buffer.clear();
        let chunk_count = packed::decompress_chunk(&chunk, &mut buffer).ok()?;
        entries
            .extend(packed::iter_entries(&buffer).flatten().skip(skip_count).map(EntryBody::new));
        skip_count = skip_count.saturating_sub(chunk_count);
    }
    (entries.len() == kept_count).then_some(CachedTail {
        tail: Tail { cursor, entries },
        scope,
        is_permitted: false,
        is_delta: added_count.is_some(),
    })
}

impl Cache {
    fn start_session_command(&self, name: &str, session: &ScopedId) -> (String, Cmd) {
        let (key, mut command) =
            (self.format_key(Keyspace::Session, session), Cmd::with_capacity(10, 1024));
        command.arg(name).arg(&key);
        (key, command)
    }

    /// Up to `limit` of the newest entries, if the cache is at the cursor `at` or that is not given.
    pub(crate) async fn read_tail(
        &self,
        session: &SessionRef,
        database: DatabaseId,
        limit: usize,
        at: Option<&Cursor>,
        since: Option<&Cursor>,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<Option<CachedTail>> {
        let (_, mut command) = self.start_session_command("CTX.TAILGET", &session.key);
        command.arg(limit.min(i32::MAX as usize)).arg("COMPRESSED");
        command
            .arg(at.map(|at| ("CURSOR", at.as_str())))
            .arg(since.map(|since| ("SINCE", since.as_str())));
        match self.send_command(Route::PreferReplica, &command, budget).await? {
            Value::Nil => Ok(None),
            reply => {
                let cached = decode_tail(reply, limit, since).ok_or(CacheError::MalformedReply)?;
                let is_permitted =
                    cached.scope.is_some_and(|tag| tag.permits_reader(database, &session.scope));
                Ok(Some(CachedTail { is_permitted, ..cached }))
            }
        }
    }

    /// Moves the cached session to `cursor`. `appended` is the previous cursor and the entries since.
    pub(crate) async fn advance_tail(
        self: &Arc<Self>,
        session: &ScopedId,
        cursor: &Cursor,
        scope: ScopeTag,
        appended: Option<(&str, &[impl AsRef<[u8]>])>,
        budget: &mut TimeoutBudget,
    ) {
        let (key, mut command) = self.start_session_command("CTX.APPEND_CURSOR", session);
        command.arg(add_cursor_tag(cursor, scope)).arg("EX").arg(self.ttl_seconds);
        if let Some((previous_cursor, entries)) =
            appended.filter(|(_, entries)| !entries.is_empty())
        {
            add_entries(
                command.arg("PREV").arg(previous_cursor),
                &entries[entries.len() - count_sendable(entries)..],
            );
        }
        self.enqueue_write(key, command, budget).await;
    }

    /// Caches the answer to a read of `limit` entries, unless Redis already holds `cached_count` of
    /// them and could not hold more.
    pub(crate) async fn fill_tail(
        self: &Arc<Self>,
        session: &ScopedId,
        tail: &Tail,
        scope: ScopeTag,
        limit: usize,
        cached_count: Option<usize>,
        budget: &mut TimeoutBudget,
    ) {
        let sent_count = count_sendable(&tail.entries);
        if cached_count.is_some_and(|cached_count| cached_count >= sent_count) {
            return;
        }
        // A limit above the number of entries says that they are the whole history.
        let limit = if sent_count as u64 == tail.cursor.seq() {
            limit.min(i32::MAX as usize)
        } else {
            sent_count
        };
        let (key, mut command) = self.start_session_command("CTX.TAILSET", session);
        command.arg(add_cursor_tag(&tail.cursor, scope)).arg(limit).arg("EX").arg(self.ttl_seconds);
        if sent_count > 0 {
            add_entries(&mut command, &tail.entries[tail.entries.len() - sent_count..]);
        }
        self.enqueue_write(key, command, budget).await;
    }

    /// Deletes a cached session that would reject the fills of this database.
    pub(crate) async fn delete_session(
        &self,
        session: &ScopedId,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<()> {
        let (_, command) = self.start_session_command("DEL", session);
        self.send_command::<Value>(Route::Primary, &command, budget).await.map(drop)
    }

    pub(crate) async fn read_projection(
        &self,
        session: &SessionRef,
        database: DatabaseId,
        kind: &str,
        at: Option<&Cursor>,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<Option<Bytes>> {
        let (_, mut command) = self.start_session_command("CTX.PROJGET", &session.key);
        command.arg(kind).arg(at.map(|at| ("CURSOR", at.as_str())));
        let value: Option<Vec<u8>> =
            self.send_command(Route::PreferReplica, &command, budget).await?;
        let tagged = value.as_deref().and_then(ScopeTag::split_prefix);
        Ok(tagged
            .filter(|(tag, _)| tag.permits_reader(database, &session.scope))
            .map(|(_, payload)| Bytes::copy_from_slice(payload.get(1..).unwrap_or_default())))
    }

    /// Returns whether the projection is stored.
    pub(crate) async fn write_projection(
        &self,
        session: &ScopedId,
        kind: &str,
        cursor: &Cursor,
        scope: ScopeTag,
        payload: &[u8],
        budget: &mut TimeoutBudget,
    ) -> CacheResult<bool> {
        if payload.len() > entry::MAX_CACHED_BYTES || entry::contains_credential(payload) {
            return Ok(false);
        }
        let (_, mut command) = self.start_session_command("CTX.PROJSET", session);
        command
            .arg(kind)
            .arg(add_cursor_tag(cursor, scope))
            .arg([&scope.0[..], b"\n", payload].concat());
        self.send_command(Route::Primary, command.arg("EX").arg(self.ttl_seconds), budget).await
    }

    pub(crate) async fn read_row(
        &self,
        session: &SessionRef,
        database: DatabaseId,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<Option<Row>> {
        let (_, mut command) = self.start_session_command("CTX.SESSIONGET", &session.key);
        let reply: Option<(u64, Vec<u8>)> =
            self.send_command(Route::PreferReplica, command.arg("WITHVERSION"), budget).await?;
        Ok(reply.and_then(|(version, value)| {
            let (tag, rest) = ScopeTag::split_prefix(value.strip_prefix(ROW_FIELDS.0)?)?;
            let json = rest.strip_prefix(ROW_FIELDS.1)?.strip_suffix(b"}")?;
            (tag.permits_reader(database, &session.scope))
                .then(|| Row { version, json: Bytes::copy_from_slice(json) })
        }))
    }

    /// After `Ok`, no older row is served. The row renews the TTL of the whole key, so the current
    /// cursor goes with it: a stale tail must not live on.
    pub(crate) async fn write_row(
        &self,
        session: &ScopedId,
        cursor: &Cursor,
        scope: ScopeTag,
        row: &Row,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<()> {
        let (key, mut command) = self.start_session_command("CTX.APPEND_CURSOR", session);
        self.overwrite_key(
            &key,
            command.arg(add_cursor_tag(cursor, scope)).arg("EX").arg(self.ttl_seconds),
            budget,
        )
        .await?;
        let value = entry::is_cacheable(&row.json)
            .then(|| [ROW_FIELDS.0, &scope.0, ROW_FIELDS.1, &row.json, b"}"].concat());
        let (key, mut command) = self.start_session_command("CTX.SESSIONSET", session);
        command.arg(row.version).arg(value.unwrap_or_default()).arg("EX").arg(self.ttl_seconds);
        self.overwrite_key(&key, &command, budget).await
    }
}
