//! Appends: batched across sessions where possible, and retried safely when a response is lost.

use std::sync::{Arc, LazyLock};
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio_postgres::Row;

use super::{Store, WriteTarget, choose_statement_kind, to_bigint};
use crate::model::{AppendOptions, EntryBatch, Head, SessionRef, generate_id};
use crate::{Cursor, Error, Result};
use agemem_postgres::BatchRequest;
use agemem_postgres::Sql;
use agemem_postgres::{Pool, RETRY_TIMEOUT, StatementKind};
use agemem_postgres::{Record, TargetPermit};

/// Larger appends do not share a statement.
const MAX_BATCHED_ENTRIES: usize = 64;
const MAX_BATCHED_BYTES: usize = 256 << 10;
/// Larger appends get the timeout of a bulk statement.
const MAX_REGULAR_ENTRIES: usize = 5000;
/// Added to the seconds since the first attempt, for the time that the retry takes to arrive.
const RETRY_MARGIN_SECONDS: f64 = 2.0;

pub(crate) struct AppendRequest {
    session: SessionRef,
    pub(crate) entries: EntryBatch,
    pub(crate) options: AppendOptions,
    /// Identifies this append across its attempts.
    call_id: String,
}

pub(crate) struct Appended {
    /// The cursor after the last of the entries.
    pub(crate) cursor: Cursor,
    pub(crate) head: Head,
    /// The text of the cursor before the entries, unless some were already stored.
    pub(crate) previous_cursor: Option<String>,
    pub(crate) row_version: Option<u64>,
}

impl AppendRequest {
    pub(crate) fn new(
        session: &SessionRef,
        entries: EntryBatch,
        options: AppendOptions,
    ) -> Arc<Self> {
        // A generated entry id is as unique as a new one.
        let call_id = entries
            .ids
            .first()
            .filter(|_| !entries.has_caller_ids)
            .cloned()
            .unwrap_or_else(generate_id);
        Arc::new(Self { session: session.clone(), entries, options, call_id })
    }

    fn get_statement_kind(&self) -> StatementKind {
        match self.entries.bodies.len() > MAX_REGULAR_ENTRIES {
            true => StatementKind::Bulk,
            false => choose_statement_kind(
                StatementKind::Append,
                self.entries.byte_count + self.options.row.as_ref().map_or(0, Bytes::len),
            ),
        }
    }

    /// Whether nothing but a lock, its scope or an erasure can keep it from being stored.
    fn is_batchable(&self) -> bool {
        let entries = &self.entries;
        (1..=MAX_BATCHED_ENTRIES).contains(&entries.bodies.len())
            && entries.byte_count <= MAX_BATCHED_BYTES
            && !entries.has_caller_ids
            && !entries.pinned.contains(&true)
            && matches!(
                self.options,
                AppendOptions { expected: None, row: None, expected_row_version: None, .. }
            )
            && self.session.parent.is_none()
    }
}

type Permit<'a> = TargetPermit<'a, WriteTarget>;

/// A request with its `sent_at`, which is taken while its caller still waits.
pub(super) struct BatchedAppend(Arc<AppendRequest>, SystemTime);

impl BatchRequest for BatchedAppend {
    /// `None` if the session is locked, out of scope or fenced.
    type Response = Result<Option<Appended>>;
    const MAX_BATCH_SIZE: usize = 64;

    async fn run_batch(
        pool: &Pool,
        requests: &[Self],
    ) -> agemem_postgres::Result<Vec<Self::Response>> {
        const SQL: &str =
            "select agemem.append_to_sessions($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";
        let (kinds, sent_ats): (Vec<_>, Vec<_>) = requests
            .iter()
            .map(|Self(request, sent_at)| (&*request.session.scope.kind, *sent_at))
            .unzip();
        let (mut ids, mut bodies, mut tokens) = (Vec::new(), Vec::new(), Vec::new());
        let (tenants, session_ids, owners, call_ids, entry_ends): (
            Vec<_>,
            Vec<_>,
            Vec<_>,
            Vec<_>,
            Vec<_>,
        ) = (requests.iter())
            .map(|request| {
                let AppendRequest { session, entries, call_id, .. } = &*request.0;
                ids.extend(entries.ids.iter().map(String::as_str));
                bodies.extend(entries.bodies.iter().map(|body| &body[..]));
                tokens.extend_from_slice(&entries.tokens);
                (
                    &*session.key.tenant,
                    &*session.key.id,
                    session.scope.owner.as_deref(),
                    &**call_id,
                    ids.len() as i32,
                )
            })
            .collect();
        let params = params![
            tenants => TEXT_ARRAY, session_ids => TEXT_ARRAY, owners => TEXT_ARRAY, call_ids => TEXT_ARRAY,
            entry_ends => INT4_ARRAY, ids => TEXT_ARRAY, bodies => BYTEA_ARRAY, tokens => INT4_ARRAY,
            kinds => TEXT_ARRAY, sent_ats => TIMESTAMPTZ_ARRAY,
        ];
        Ok(pool
            .run_query(SQL, params, StatementKind::Append)
            .await?
            .iter()
            .map(decode_appended)
            .collect())
    }
}

fn decode_appended(row: &Row) -> Result<Option<Appended>> {
    let mut record: Record = row.get(0);
    let Some(cursor) = record.read_field::<Option<&[u8]>>() else { return Ok(None) };
    let cursor = Cursor::parse(cursor)?;
    let head_cursor = Cursor::parse_with_hint(record.read_field(), Some(&cursor))?;
    let previous_cursor = record.read_field();
    let head = Head { cursor: head_cursor, owner: record.read_field() };
    let row_version = record.read_field::<Option<i64>>().map(|version| version as u64);
    Ok(Some(Appended { cursor, head, previous_cursor, row_version }))
}

impl Store {
    /// The appends of a client to one session are stored in the order of their first polls.
    /// `get_likely_cursor` says where the session probably is, which can save Postgres some work.
    pub(crate) async fn append_entries(
        &self,
        request: &Arc<AppendRequest>,
        get_likely_cursor: impl FnOnce() -> Option<Cursor>,
    ) -> Result<Appended> {
        let target = WriteTarget::Session(request.session.key.clone());
        let permit = &self.acquire_permit(target, request.get_statement_kind()).await?;
        self.ensure_schema().await?;
        let started_at = Instant::now();
        let mut batched = Ok(None);
        if request.is_batchable() {
            // Concurrent appends are cheaper in a batch.
            if let Some(cursor) = get_likely_cursor().filter(|cursor| cursor.position().epoch > 0)
                && request.entries.ids.len() == 1
                && self.append_batcher.is_idle()
                && let Ok(_slot) = self.single_append_slot.try_acquire()
            {
                batched = self.append_at_known_cursor(permit, request, &cursor).await;
            }
            if matches!(batched, Ok(None)) {
                let sent_at = *self.server_time.lock();
                batched = self
                    .append_batcher
                    .submit_request(BatchedAppend(request.clone(), sent_at))
                    .await
                    .map_err(Error::from)
                    .flatten();
            }
        }
        let first_attempt = match batched {
            Ok(Some(appended)) => return Ok(appended),
            // The cause of a rejected batch may lie in another session.
            Ok(None) | Err(Error::Database(_) | Error::Invalid(_) | Error::OwnerMismatch(_)) => {
                Box::pin(self.append_separately(permit, request, None)).await
            }
            Err(error) => Err(error),
        };
        match first_attempt {
            Err(Error::OutcomeUnknown(cause)) => {
                Box::pin(self.retry_append(permit, request, started_at, cause)).await
            }
            result => result,
        }
    }

    /// `None` if the session is not at `known_cursor`.
    async fn append_at_known_cursor(
        &self,
        permit: &Permit<'_>,
        request: &AppendRequest,
        known_cursor: &Cursor,
    ) -> Result<Option<Appended>> {
        static PREPARED_TEXT: LazyLock<String> = LazyLock::new(|| {
            let definitions = include_str!("../../sql/functions/append.sql");
            let shared_text = (definitions.split_once("-- begin shared text"))
                .and_then(|(_, rest)| rest.split_once("-- end shared text"));
            let (shared_text, _) = shared_text.expect("append.sql has both markers");
            format!("{shared_text} select row(cursor, owner) from updated")
        });
        let sql = Sql {
            text: "select agemem.append_at_known_cursor($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
            prepared_text: Some(&PREPARED_TEXT),
        };
        let AppendRequest { session, entries, .. } = request;
        let digest = Sha256::digest(&entries.bodies[0]);
        let params = params![
            &*session.key.id => TEXT, known_cursor.as_str() => TEXT, entries.ids[0] => TEXT, &entries.bodies[0][..] => BYTEA, entries.tokens[0] => INT4,
            &digest[..] => BYTEA,
        ];
        let rows = self
            .run_scoped(&session.scope, Some(permit), StatementKind::Append, sql, params)
            .await?;
        let Some(mut record) = rows.first().map(|row| row.get::<_, Record>(0)) else {
            return Ok(None);
        };
        let cursor = record.read_field::<Option<&[u8]>>().map(Cursor::parse).transpose()?;
        Ok(cursor.map(|cursor| Appended {
            head: Head { cursor: cursor.clone(), owner: record.read_field() },
            cursor,
            previous_cursor: Some(known_cursor.as_str().into()),
            row_version: None,
        }))
    }

    /// The entry ids make a second attempt safe, and the fence stops a first one that arrives late.
    async fn retry_append(
        &self,
        permit: &Permit<'_>,
        request: &AppendRequest,
        started_at: Instant,
        cause: String,
    ) -> Result<Appended> {
        let params = params![request.call_id => TEXT];
        let fence = self.run_unscoped("select agemem.fence_append($1)", params);
        let is_fenced = match started_at.elapsed() < self.pool.statement_timeout {
            true => fence.await.is_ok(),
            false => matches!(tokio::time::timeout(RETRY_TIMEOUT, fence).await, Ok(Ok(_))),
        };
        // Without entries there is no id by which a stored first attempt could be recognized.
        if !is_fenced || (request.entries.ids.is_empty() && request.options.row.is_some()) {
            return Err(Error::OutcomeUnknown(cause));
        }
        let retried = started_at.elapsed().as_secs_f64() + RETRY_MARGIN_SECONDS;
        match self.append_separately(permit, request, Some(retried)).await {
            Err(
                error @ (Error::Conflict { .. }
                | Error::VersionConflict { .. }
                | Error::IdReused(_)
                | Error::Invalid(_)),
            ) => Err(error),
            result => result.map_err(|_| Error::OutcomeUnknown(cause)),
        }
    }

    async fn append_separately(
        &self,
        permit: &Permit<'_>,
        request: &AppendRequest,
        retried: Option<f64>,
    ) -> Result<Appended> {
        const SQL: &str = "select agemem.append_entries($1, $5, $6, $7, $8, $2, $9, $10, false, $11, $12, $13, $14, $15, $16, $3, $4, $17, $18)";
        let AppendRequest { session, entries, options, call_id } = request;
        let AppendOptions { expected, row, expected_row_version, requires_new_ids } = options;
        let bodies: Vec<&[u8]> = entries.bodies.iter().map(|body| &body[..]).collect();
        let has_new_ids = !entries.has_caller_ids && retried.is_none();
        let params = params![
            &*session.key.id => TEXT, entries.ids => TEXT_ARRAY, bodies => BYTEA_ARRAY,
            entries.tokens => INT4_ARRAY, call_id => TEXT, has_new_ids => BOOL,
            expected.as_ref().map(Cursor::as_str) => TEXT, retried => FLOAT8, entries.pinned => BOOL_ARRAY,
            row.as_deref() => BYTEA, session.parent.as_deref() => TEXT, entries.times => TIMESTAMPTZ_ARRAY,
            expected_row_version.map(to_bigint) => INT8, *requires_new_ids => BOOL,
        ];
        let kind = request.get_statement_kind();
        let rows = self.run_scoped(&session.scope, Some(permit), kind, SQL.into(), params).await?;
        decode_appended(&rows[0])?
            .ok_or_else(|| Error::Internal("an append returned no cursor".into()))
    }
}
