//! Writes that combine changes of entries and rows, in one session or several.

use std::time::SystemTime;

use bytes::Bytes;
use serde_json::json;

use super::history::decode_stored_entry;
use super::{Store, WriteTarget, choose_statement_kind, to_bigint};
use crate::model::{EntryKey, Head, Row, SessionRef, Truncation, ValidatedWrite};
use crate::{Cursor, Result, StoredEntry};
use agemem_postgres::StatementKind;

pub(crate) struct Written {
    pub(crate) head: Head,
    pub(crate) previous_cursor: Cursor,
    /// How many leading entries are unchanged.
    pub(crate) kept_seq: u64,
    pub(crate) row_version: Option<u64>,
}

fn encode_key(key: &EntryKey) -> serde_json::Value {
    match key {
        EntryKey::Id(id) => json!(id),
        EntryKey::Seq(seq) => json!(to_bigint(*seq)),
        EntryKey::Summary(seq) => json!({"summary": to_bigint(*seq)}),
    }
}

/// The `change` of `agemem.write_session`.
fn encode_change(write: &ValidatedWrite) -> serde_json::Value {
    let ValidatedWrite { session, options, .. } = write;
    let (at, from) = match &write.truncation {
        Some(Truncation::After(at)) => (Some(at.as_str()), None),
        Some(Truncation::From(key)) => (None, Some(encode_key(key))),
        None => (None, None),
    };
    json!({
        "id": &*session.key.id, "parent": session.parent.as_deref(), "at": at, "from": from,
        "expected": options.expected.as_ref().map(Cursor::as_str), "base": write.base.as_ref().map(Cursor::as_str),
        "expected_row_version": options.expected_row_version.map(to_bigint), "requires_new_ids": options.requires_new_ids,
        "updated": Vec::from_iter(write.updated.iter().map(encode_key)), "removed": Vec::from_iter(write.removed.iter().map(encode_key)),
        "entry_count": write.updates.ids.len() + write.entries.ids.len(),
    })
}

impl Store {
    /// `writes` is not empty, and its sessions have one scope.
    pub(crate) async fn write_sessions(&self, writes: &[ValidatedWrite]) -> Result<Vec<Written>> {
        const SQL: &str =
            "select * from agemem.write_sessions($1, $2, $3, $4, $5::jsonb, $6, $7, $8, $9, $10)";
        let changes = serde_json::Value::from_iter(writes.iter().map(encode_change)).to_string();
        let batches = || writes.iter().flat_map(|write| [&write.updates, &write.entries]);
        let ids: Vec<_> = batches().flat_map(|batch| &batch.ids).collect();
        let bodies: Vec<_> =
            batches().flat_map(|batch| &batch.bodies).map(|body| &body[..]).collect();
        let tokens: Vec<_> = batches().flat_map(|batch| &batch.tokens).collect();
        let pinned: Vec<_> = batches().flat_map(|batch| &batch.pinned).collect();
        let rows: Vec<_> = writes.iter().map(|write| write.options.row.as_deref()).collect();
        let params = params![changes => TEXT, ids => TEXT_ARRAY, bodies => BYTEA_ARRAY, tokens => INT4_ARRAY, pinned => BOOL_ARRAY, rows => BYTEA_ARRAY];
        let byte_count = bodies.iter().chain(rows.iter().flatten()).map(|body| body.len()).sum();
        let (session, kind) =
            (&writes[0].session, choose_statement_kind(StatementKind::Rewrite, byte_count));
        let results = self
            .run_write(&session.scope, WriteTarget::Session(session.key.clone()), kind, SQL, params)
            .await?;
        let decode_written = |row: &tokio_postgres::Row| {
            Ok(Written {
                head: Head { cursor: row.get::<_, &str>(0).parse()?, owner: row.get(1) },
                previous_cursor: row.get::<_, &str>(2).parse()?,
                kept_seq: row.get::<_, i64>(3) as u64,
                row_version: row.get::<_, Option<i64>>(4).map(|version| version as u64),
            })
        };
        results.iter().map(decode_written).collect()
    }

    pub(crate) async fn read_entry(
        &self,
        session: &SessionRef,
        id: &str,
    ) -> Result<Option<StoredEntry>> {
        let params = params![&*session.key.id => TEXT, id => TEXT];
        let rows = self
            .run_read(&session.scope, "select * from agemem.read_entry($1, $5, $2, $6)", params)
            .await?;
        rows.first().map(decode_stored_entry).transpose()
    }

    /// When the session was created, unless it has no entries.
    pub(crate) async fn read_creation_time(
        &self,
        session: &SessionRef,
    ) -> Result<Option<SystemTime>> {
        const SQL: &str = "select coalesce(x.created_at, 'epoch') from agemem.open_session($1, $5, $2, null) s, \
            agemem.sessions x where x.sid = s.sid and x.seq > 0";
        let rows = self.run_read(&session.scope, SQL, params![&*session.key.id => TEXT]).await?;
        Ok(rows.first().map(|row| row.get(0)))
    }

    pub(crate) async fn read_cursor_and_row(
        &self,
        session: &SessionRef,
    ) -> Result<(Cursor, Option<Row>)> {
        const SQL: &str = "select s.head, r.version, r.row_json \
            from agemem.open_session($1, $5, $2, null) s left join agemem.read_row($1, $5, $2) r on true";
        let row = &self.run_read(&session.scope, SQL, params![&*session.key.id => TEXT]).await?[0];
        let decode_row =
            |json| Row { version: row.get::<_, i64>(1) as u64, json: Bytes::copy_from_slice(json) };
        Ok((row.get::<_, &str>(0).parse()?, row.get::<_, Option<&[u8]>>(2).map(decode_row)))
    }
}
