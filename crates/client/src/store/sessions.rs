//! Rewriting, erasing and listing sessions, and their rows.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;

use super::purges::decode_purges;
use super::{Params, Store, WriteTarget, choose_statement_kind, to_bigint};
use crate::model::{
    EntryBatch, Head, Purge, PurgeKind, Row, Scope, SessionFilter, SessionInfo, SessionOrder,
    SessionRef,
};
use crate::{Cursor, Error, Result};
use agemem_postgres::StatementKind::{self, Bulk, Rewrite, Write};

/// The number of sessions that one statement of retention examines.
const RETENTION_BATCH_SIZE: i32 = 500;

/// Where the next statement of retention continues: an activity bucket and a sid.
#[derive(Clone, Copy, Default)]
pub(crate) struct RetentionPosition(i64, Option<i64>);

/// Why a history's prefix is replaced.
#[derive(Clone, Copy)]
pub(crate) enum ReplaceMode<'a> {
    Compaction,
    /// It does not count as activity. The session must be at this cursor, if there is one.
    Maintenance(Option<&'a Cursor>),
}

fn decode_cursor(row: &tokio_postgres::Row) -> Result<Cursor> {
    Ok(row.get::<_, &str>(0).parse()?)
}

impl Store {
    /// Runs a statement whose first parameter after the scope is the session's id.
    async fn write_session(
        &self,
        session: &SessionRef,
        kind: StatementKind,
        sql: &'static str,
        other_params: &Params<'_>,
    ) -> Result<Vec<tokio_postgres::Row>> {
        let id = &*session.key.id;
        let params = [params![id => TEXT], other_params].concat();
        let target = WriteTarget::Session(session.key.clone());
        self.run_write(&session.scope, target, kind, sql, &params).await
    }

    /// The new cursor and the removed entry, unless the history is empty.
    pub(crate) async fn pop_entry(
        &self,
        session: &SessionRef,
        expected: Option<&Cursor>,
    ) -> Result<Option<(Cursor, Bytes)>> {
        let params = params![expected.map(Cursor::as_str) => TEXT];
        let rows = self
            .write_session(
                session,
                Write,
                "select * from agemem.pop($1, $5, $2, $6, $3, $4)",
                params,
            )
            .await?;
        rows.first()
            .map(|row| Ok((decode_cursor(row)?, Bytes::copy_from_slice(row.get(1)))))
            .transpose()
    }

    /// The new cursor, unless the session does not exist.
    pub(crate) async fn clear_history(&self, session: &SessionRef) -> Result<Option<Cursor>> {
        let rows = self
            .write_session(session, Rewrite, "select * from agemem.clear($1, $5, $2, $3, $4)", &[])
            .await?;
        rows.first().map(decode_cursor).transpose()
    }

    pub(crate) async fn replace_history(
        &self,
        session: &SessionRef,
        upto: &Cursor,
        entries: &EntryBatch,
        mode: ReplaceMode<'_>,
    ) -> Result<Cursor> {
        let (is_maintenance, expected) = match mode {
            ReplaceMode::Compaction => (false, None),
            ReplaceMode::Maintenance(expected) => (true, expected.map(Cursor::as_str)),
        };
        const SQL: &str = "select * from agemem.replace($1, $5, $6, $7, $8, $9, $2, $10, $11, true, $3, $4, $12, $13)";
        let bodies: Vec<&[u8]> = entries.bodies.iter().map(|body| &body[..]).collect();
        let params = params![
            &*session.key.id => TEXT, upto.as_str() => TEXT, entries.ids => TEXT_ARRAY,
            bodies => BYTEA_ARRAY, entries.tokens => INT4_ARRAY, entries.pinned => BOOL_ARRAY, session.parent.as_deref() => TEXT,
            expected => TEXT, is_maintenance => BOOL,
        ];
        // It locks the session only at its end, so this client's appends must not queue behind it.
        decode_cursor(
            &self
                .run_write(
                    &session.scope,
                    WriteTarget::Rewrite(session.key.clone()),
                    choose_statement_kind(Rewrite, entries.byte_count),
                    SQL,
                    params,
                )
                .await?[0],
        )
    }

    pub(crate) async fn fork_session(
        &self,
        session: &SessionRef,
        new_id: &str,
        at: Option<&Cursor>,
    ) -> Result<Cursor> {
        let params = params![
            &*session.key.id => TEXT, new_id => TEXT, at.map(Cursor::as_str) => TEXT,
        ];
        let target = WriteTarget::Rewrite(session.key.clone());
        const SQL: &str = "select agemem.fork($1, $5, $6, $7, $2, $3, $4)";
        decode_cursor(&self.run_write(&session.scope, target, Rewrite, SQL, params).await?[0])
    }

    pub(crate) async fn set_session_owner(
        &self,
        session: &SessionRef,
        new_owner: &str,
    ) -> Result<Vec<Purge>> {
        const SQL: &str = "select * from agemem.set_owner($1, $5, $6, $2, $4)";
        let rows = self.write_session(session, Write, SQL, params![new_owner => TEXT]).await?;
        Ok(decode_purges(&session.key.tenant, &rows))
    }

    pub(crate) async fn erase_session(
        &self,
        session: &SessionRef,
        expected: Option<&Cursor>,
        expected_row_version: Option<u64>,
    ) -> Result<Vec<Purge>> {
        const SQL: &str = "select * from agemem.erase_session($1, $5, $2, $6, $7)";
        let params = params![expected.map(Cursor::as_str) => TEXT, expected_row_version.map(to_bigint) => INT8];
        let rows = self.write_session(session, Rewrite, SQL, params).await?;
        Ok(decode_purges(&session.key.tenant, &rows))
    }

    /// Erases the sessions and memories of a scope, of every kind.
    pub(crate) async fn erase_all(&self, scope: &Scope) -> Result<Vec<Purge>> {
        let (target, sql) =
            (WriteTarget::Tenant(scope.tenant.clone()), "select * from agemem.erase_all($1, $2)");
        Ok(decode_purges(&scope.tenant, &self.run_write(scope, target, Bulk, sql, &[]).await?))
    }

    /// The server's time, `idle_time` ago.
    pub(crate) async fn get_cutoff_time(&self, idle_time: Duration) -> Result<SystemTime> {
        // A longer time would leave the range of `timestamptz`.
        let params = params![idle_time.as_secs_f64().min(1e10) => FLOAT8];
        Ok(self.run_unscoped("select now() - make_interval(secs => $1)", params).await?[0].get(0))
    }

    /// Erases one batch of idle sessions. There is no next position after the last batch.
    pub(crate) async fn erase_idle_sessions(
        &self,
        scope: &Scope,
        cutoff: SystemTime,
        position: RetentionPosition,
    ) -> Result<(Vec<Purge>, Option<RetentionPosition>)> {
        const SQL: &str = "select * from agemem.erase_idle_sessions($1, $5, $6, $7, $8, $2)";
        let params = params![cutoff => TIMESTAMPTZ, RETENTION_BATCH_SIZE => INT4, position.0 => INT8, position.1 => INT8];
        let mut rows = self
            .run_write(scope, WriteTarget::Tenant(scope.tenant.clone()), Bulk, SQL, params)
            .await?;
        let next_position = rows.pop().and_then(|row| {
            Some(RetentionPosition(row.get::<_, &str>(1).parse().ok()?, row.get(2)))
        });
        Ok((decode_purges(&scope.tenant, &rows), next_position))
    }

    pub(crate) async fn read_row(&self, session: &SessionRef) -> Result<Option<(Row, Head)>> {
        let params = params![&*session.key.id => TEXT];
        let rows = self
            .run_read(&session.scope, "select * from agemem.read_row($1, $5, $2)", params)
            .await?;
        let Some(row) = rows.first() else { return Ok(None) };
        let (version, head) = decode_row_version(row)?;
        Ok(Some((Row { version, json: Bytes::copy_from_slice(row.get(3)) }, head)))
    }

    /// The row's new version, and the session's head.
    pub(crate) async fn write_row(
        &self,
        session: &SessionRef,
        json: &[u8],
        expected_version: Option<u64>,
    ) -> Result<(u64, Head)> {
        const SQL: &str = "select * from agemem.set_row($1, $5, $6, $7, $2, $8, true, $3, $4)";
        let params = params![json => BYTEA, expected_version.map(to_bigint) => INT8, session.parent.as_deref() => TEXT];
        decode_row_version(
            &self
                .write_session(session, choose_statement_kind(Write, json.len()), SQL, params)
                .await?[0],
        )
    }

    /// Gives a restored session the row, times and pin counts of the archived one, in a new epoch.
    /// There is no purge if it already has those times.
    pub(crate) async fn finish_restore(
        &self,
        session: &SessionRef,
        info: &SessionInfo,
    ) -> Result<Option<Purge>> {
        const SQL: &str =
            "select agemem.finish_restore($1, $5, $2, $6, $7, $8, $9, $10, $11, $12, $13, $3, $4)";
        let pin_counts = info.cursor.get_pin_counts();
        let params = params![
            session.parent.as_deref() => TEXT, info.row.as_ref().map(|row| &row.json[..]) => BYTEA, i32::try_from(pin_counts.summary).unwrap_or(i32::MAX) => INT4,
            to_bigint(pin_counts.rewritten) => INT8, info.created_at => TIMESTAMPTZ, info.appended_at => TIMESTAMPTZ, info.updated_at => TIMESTAMPTZ,
            info.cursor.position().epoch == 0 && info.row.is_none() => BOOL,
        ];
        let rows = self.write_session(session, Rewrite, SQL, params).await?;
        let cursor = rows[0].get::<_, Option<&str>>(0).map(str::parse::<Cursor>).transpose()?;
        Ok(cursor.map(|cursor| Purge {
            kind: PurgeKind::Session,
            target: session.key.clone(),
            version: cursor.position().epoch,
        }))
    }

    /// `is_exhaustive` lists sessions whatever their parent and kind.
    pub(crate) async fn list_sessions(
        &self,
        scope: &Scope,
        filter: &SessionFilter,
        is_exhaustive: bool,
    ) -> Result<Vec<SessionInfo>> {
        const SQL: &str = "select id, owner, seq, updated_at, created_at, appended_at, row_version, row_json, parent, cursor, \
            nullif(kind, '') from agemem.list_sessions($1, $2, $5, case when not $6 then $3 end, $7, $8, $9, $10, $11)";
        let is_recent = filter.order == SessionOrder::Recent;
        let (after_time, after_id) = match filter.after.as_deref() {
            Some(page_token) if is_recent => {
                parse_page_token(page_token).map(|(time, id)| (Some(time), Some(id)))?
            }
            after_id => (None, after_id),
        };
        let params = params![
            filter.parent => TEXT, is_exhaustive => BOOL, filter.prefix => TEXT,
            is_recent => BOOL, after_time => TIMESTAMPTZ, after_id => TEXT, to_bigint(filter.limit) => INT8,
        ];
        let decode_info = |row: &tokio_postgres::Row| {
            let (id, appended_at): (String, SystemTime) = (row.get(0), row.get(5));
            let microseconds =
                appended_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
            let to_row = |json| Row {
                version: row.get::<_, i64>(6) as u64,
                json: Bytes::copy_from_slice(json),
            };
            Ok(SessionInfo {
                page_token: if is_recent { format!("{microseconds}:{id}") } else { id.clone() },
                id,
                owner: row.get(1),
                entries: row.get::<_, i64>(2) as u64,
                updated_at: row.get(3),
                created_at: row.get(4),
                appended_at,
                row: row.get::<_, Option<&[u8]>>(7).map(to_row),
                parent: row.get(8),
                cursor: row.get::<_, &str>(9).parse()?,
                kind: row.get(10),
            })
        };
        self.run_read(scope, SQL, params).await?.iter().map(decode_info).collect()
    }

    pub(crate) async fn list_tenants(&self, scope: &Scope) -> Result<Vec<String>> {
        scope.check_spans_owners("list_tenants")?;
        let rows = self.run_unscoped("select * from agemem.list_tenants()", &[]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }
}

fn decode_row_version(row: &tokio_postgres::Row) -> Result<(u64, Head)> {
    Ok((
        row.get::<_, i64>(0) as u64,
        Head { cursor: row.get::<_, &str>(1).parse()?, owner: row.get(2) },
    ))
}

/// A page token of the recent order is the time of the last append in Unix microseconds, a colon,
/// and the id.
fn parse_page_token(page_token: &str) -> Result<(SystemTime, &str)> {
    let parts = page_token.split_once(':').and_then(|(microseconds, id)| {
        let microseconds =
            microseconds.parse().ok().filter(|microseconds| *microseconds < 1 << 58)?;
        Some((UNIX_EPOCH + Duration::from_micros(microseconds), id))
    });
    parts.ok_or_else(|| {
        Error::Invalid(format!(
            "after={page_token:?} is not the page_token of a listing in recent order"
        ))
    })
}
