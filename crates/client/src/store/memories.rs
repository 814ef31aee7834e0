//! The statements of the memory store.

use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

use super::purges::decode_purges;
use super::{Sql, Store, WriteTarget, choose_statement_kind, to_bigint};
use crate::model::{
    Memory, MemoryFilter, MemoryOrder, MemoryUpdate, MetadataFilter, NewMemory, PrefixFilter,
    Purge, PurgeKind, Scope, ScopedId, StoredMemory,
};
use crate::{MemoryType, Result};
use agemem_postgres::BatchRequest;
use agemem_postgres::{Pool, StatementKind};

/// The longest that one statement indexes memories.
const MAX_INDEXING_TIME: Duration = Duration::from_millis(250);

/// A query of the columns that [`decode_memory`] reads from the memory `$memory`, followed by `$rest`.
macro_rules! select_memory {
    ($memory:literal, $rest:literal) => {
        select_memory!($memory, $rest, "owner" "content" "type" "importance" "half_life_days" "sensitive" "version"
            "formed_at" "accesses" "metadata::text" "expires_at" "created_at" "expires_in" "kind")
    };
    ($memory:literal, $rest:literal, $($column:literal)*) => {
        concat!("select ", $memory, ".id", $(", ", $memory, ".", $column,)* $rest)
    };
}

/// The index of the first column after those of the memory.
const EXTRA_COLUMN: usize = 15;

fn decode_memory(row: &Row) -> StoredMemory {
    let memory = Memory {
        id: row.get(0),
        owner: row.get(1),
        content: String::from_utf8_lossy(row.get(2)).into_owned(),
        kind: row.get::<_, &str>(3).parse().unwrap_or_default(),
        importance: row.get(4),
        half_life_days: row.get(5),
        sensitive: row.get(6),
        version: row.get::<_, i64>(7) as u64,
        formed_at: row.get(8),
        accesses: None,
        metadata: row.get(10),
        expires_at: row.get(11),
        created_at: row.get::<_, Option<_>>(12).unwrap_or_else(|| row.get(8)),
        expires_in: row.get::<_, Option<f64>>(13).map(Duration::from_secs_f64),
        cached_until: None,
        score: None,
    };
    StoredMemory { memory, access_count: row.get::<_, i64>(9) as u64, adapter_kind: row.get(14) }
}

/// A memory as a write left it.
pub(crate) struct WrittenMemory {
    pub(crate) stored: StoredMemory,
    /// Whether the write recorded a purge of the previous version.
    pub(crate) has_purge: bool,
}

fn decode_written_memory(row: &Row) -> WrittenMemory {
    WrittenMemory { stored: decode_memory(row), has_purge: row.get(EXTRA_COLUMN) }
}

/// The written memories, and the purges in the rows that have an id and a version in place of one.
fn decode_writes(tenant: &Arc<str>, rows: &[Row]) -> (Vec<WrittenMemory>, Vec<Purge>) {
    let (mut memories, mut purges) = (Vec::new(), Vec::new());
    for row in rows {
        match row.get::<_, Option<&str>>(EXTRA_COLUMN + 1) {
            None => memories.push(decode_written_memory(row)),
            Some(id) => purges.push(Purge {
                kind: PurgeKind::Memory,
                target: ScopedId { tenant: tenant.clone(), id: id.into() },
                version: row.get::<_, i64>(EXTRA_COLUMN + 2) as u64,
            }),
        }
    }
    (memories, purges)
}

fn to_seconds(duration: Option<Duration>) -> Option<f64> {
    duration.map(|duration| match duration {
        NewMemory::NO_EXPIRY => f64::INFINITY,
        duration => duration.as_secs_f64(),
    })
}

fn get_statement_kind(content: Option<&str>, metadata: Option<&str>) -> StatementKind {
    let byte_count = [content, metadata].into_iter().flatten().map(str::len).sum();
    choose_statement_kind(StatementKind::Write, byte_count)
}

/// A write of one memory waits only for the other writes of that memory.
fn get_write_target(tenant: &Arc<str>, ids: &[&str]) -> WriteTarget {
    match ids {
        [id] => WriteTarget::Memory(ScopedId { tenant: tenant.clone(), id: (*id).into() }),
        _ => WriteTarget::Tenant(tenant.clone()),
    }
}

pub(super) struct VersionRequest(Vec<ScopedId>);

impl BatchRequest for VersionRequest {
    type Response = Vec<Option<u64>>;
    /// In keys. With larger batches, Postgres and the client would not run concurrently.
    const MAX_BATCH_SIZE: usize = 400;

    fn get_size(&self) -> usize {
        self.0.len()
    }

    async fn run_batch(
        pool: &Pool,
        requests: &[Self],
    ) -> agemem_postgres::Result<Vec<Self::Response>> {
        let (tenants, ids) = split_columns(requests.iter().flat_map(|request| &request.0));
        let params = params![tenants => TEXT_ARRAY, ids => TEXT_ARRAY];
        let rows = pool
            .run_query("select agemem.versions($1, $2)", params, StatementKind::Idempotent)
            .await?;
        let mut versions = rows[0]
            .get::<_, Vec<Option<i64>>>(0)
            .into_iter()
            .map(|version| version.map(|version| version as u64));
        Ok(requests
            .iter()
            .map(|request| versions.by_ref().take(request.0.len()).collect())
            .collect())
    }
}

pub(super) fn split_columns<'a>(
    keys: impl IntoIterator<Item = &'a ScopedId>,
) -> (Vec<&'a str>, Vec<&'a str>) {
    keys.into_iter().map(|key| (&*key.tenant, &*key.id)).unzip()
}

impl Store {
    /// The current version of each memory, or `None`.
    pub(crate) async fn read_memory_versions(
        &self,
        keys: Vec<ScopedId>,
    ) -> Result<Vec<Option<u64>>> {
        self.ensure_schema().await?;
        Ok(self.version_batcher.submit_request(VersionRequest(keys)).await?)
    }

    /// The memories that exist among these ids, in their order.
    pub(crate) async fn read_memories(
        &self,
        scope: &Scope,
        ids: &[&str],
    ) -> Result<Vec<StoredMemory>> {
        const SQL: &str = select_memory!("m", " from agemem.recall($1, $5, $2) m");
        Ok(self
            .run_read(scope, SQL, params![ids => TEXT_ARRAY])
            .await?
            .iter()
            .map(decode_memory)
            .collect())
    }

    /// As [`Self::read_memories`], and restarts the expiry of each.
    pub(crate) async fn renew_memories(
        &self,
        scope: &Scope,
        ids: &[&str],
    ) -> Result<Vec<StoredMemory>> {
        const SQL: &str = select_memory!("m", " from agemem.renew_memories($1, $5, $2, $3) m");
        let params = params![ids => TEXT_ARRAY];
        let rows = self
            .run_write(
                scope,
                get_write_target(&scope.tenant, ids),
                StatementKind::Idempotent,
                SQL,
                params,
            )
            .await?;
        Ok(rows.iter().map(decode_memory).collect())
    }

    /// `is_exhaustive` lists memories whatever their kind.
    pub(crate) async fn list_memories(
        &self,
        scope: &Scope,
        filter: &MemoryFilter,
        is_exhaustive: bool,
    ) -> Result<Vec<StoredMemory>> {
        const SQL: &str = select_memory!(
            "m",
            " from agemem.list_memories($1, $2, $5, $6::jsonb, $7, $8, $9, $10::jsonpath, $11, $12, case when not $13 then $3 end) m"
        );
        let metadata = MetadataFilter::parse(filter.metadata.as_deref())?;
        let params = params![
            filter.kind.map(MemoryType::name) => TEXT, metadata.contained => TEXT,
            filter.prefix => TEXT, filter.after => TEXT, to_bigint(filter.limit) => INT8, metadata.condition => TEXT,
            to_bigint(filter.offset) => INT8, filter.order == MemoryOrder::Recent => BOOL, is_exhaustive => BOOL,
        ];
        Ok(self.run_read(scope, SQL, params).await?.iter().map(decode_memory).collect())
    }

    pub(crate) async fn list_memory_prefixes(
        &self,
        scope: &Scope,
        delimiter: &str,
        filter: &PrefixFilter,
    ) -> Result<Vec<String>> {
        const SQL: &str = "select agemem.list_memory_prefixes($1, $2, $5, $6, $7, $8, $3)";
        let params = params![
            filter.prefix => TEXT, delimiter => TEXT, filter.after => TEXT,
            to_bigint(filter.limit) => INT8,
        ];
        Ok(self.run_read(scope, SQL, params).await?[0].get(0))
    }

    /// The best matches of `query`, each with its score. Each statement first indexes what is new in
    /// the scope. That work can be repeated after a crash, so its commit does not wait for the disk.
    pub(crate) async fn search_memories(
        &self,
        scope: &Scope,
        query: &str,
        filter: &MemoryFilter,
    ) -> Result<Vec<Memory>> {
        const SQL: &str = select_memory!(
            "(memory)",
            ", score from set_config('synchronous_commit', 'off', true), \
            agemem.search_memories($1, $5, $2, $6, $7::jsonb, $8, $9, $10::jsonpath, $11, $12, $3)"
        );
        let metadata = MetadataFilter::parse(filter.metadata.as_deref())?;
        let params = params![
            query => TEXT, filter.kind.map(MemoryType::name) => TEXT,
            metadata.contained => TEXT, filter.prefix => TEXT, to_bigint(filter.limit) => INT8, metadata.condition => TEXT,
            to_bigint(filter.offset) => INT8, self.get_indexing_seconds() => FLOAT8,
        ];
        let get_score = |row: &Row| row.get::<_, Option<f64>>(EXTRA_COLUMN);
        loop {
            let rows = self.run_read(scope, SQL, params).await?;
            if rows.first().is_none_or(|row| get_score(row).is_some()) {
                let decode_row =
                    |row| Memory { score: get_score(row), ..decode_memory(row).into_listed() };
                return Ok(rows.iter().map(decode_row).collect());
            }
        }
    }

    /// Indexes some of the memories that search does not cover yet, and returns whether more remain.
    pub(crate) async fn index_memories(&self) -> Result<bool> {
        const SQL: &str = "select not agemem.index_memories(null, null, null, $1)";
        Ok(self.run_unscoped(SQL, params![self.get_indexing_seconds() => FLOAT8]).await?[0].get(0))
    }

    fn get_indexing_seconds(&self) -> f64 {
        MAX_INDEXING_TIME.min(self.pool.statement_timeout / 4).as_secs_f64()
    }

    /// The most valuable cacheable memories that fit `max_total_bytes`, each with the running total.
    /// A scope without a tenant or an owner covers every tenant.
    pub(crate) async fn rank_memories(
        &self,
        scope: &Scope,
        sizes: RankingSizes,
        max_count: usize,
    ) -> Result<Vec<(ScopedId, u64)>> {
        const SQL: Sql = Sql::with_custom_plan(
            "select * from agemem.rank_memories(case when $2 is null then nullif($1, '') else $1 end, $2, $5, $6, $7) limit $8",
        );
        let params = params![
            to_bigint(sizes.max_content_bytes) => INT8, to_bigint(sizes.overhead_bytes) => INT8,
            to_bigint(sizes.max_total_bytes) => INT8, to_bigint(max_count) => INT8,
        ];
        let kind =
            if scope.owner.is_some() { StatementKind::Idempotent } else { StatementKind::Bulk };
        let decode_row = |row: &Row| {
            let key =
                ScopedId { tenant: row.get::<_, &str>(0).into(), id: row.get::<_, &str>(1).into() };
            (key, row.get::<_, i64>(2) as u64)
        };
        Ok(self.run_scoped(scope, None, kind, SQL, params).await?.iter().map(decode_row).collect())
    }

    /// Deletes `forgotten_ids`, and stores `memories`, which have distinct ids and owners within the
    /// scope. Returns those in the order of their ids, and the deletions' purges.
    pub(crate) async fn write_memories(
        &self,
        scope: &Scope,
        memories: &[NewMemory],
        forgotten_ids: &[&str],
    ) -> Result<(Vec<WrittenMemory>, Vec<Purge>)> {
        const SQL: &str = select_memory!(
            "(memory)",
            ", has_purge, purged_id, purged_version \
            from agemem.write_memories($1, $5, $6, $7, $8, $9, $10, $11, $12, $13::jsonb[], $14, $15, $2, $3, $4)"
        );
        macro_rules! collect_column {
            ($memory:ident => $value:expr) => {
                memories.iter().map(|$memory| $value).collect::<Vec<_>>()
            };
        }
        let ids = collect_column!(memory => memory.id.as_deref().unwrap_or_default());
        let params: &[(&(dyn ToSql + Sync), Type)] = params![
            ids => TEXT_ARRAY,
            collect_column!(memory => memory.content.as_bytes()) => BYTEA_ARRAY,
            collect_column!(memory => scope.owner.as_deref().or(memory.owner.as_deref())) => TEXT_ARRAY,
            collect_column!(memory => memory.kind.name()) => TEXT_ARRAY,
            collect_column!(memory => memory.importance) => FLOAT8_ARRAY,
            collect_column!(memory => memory.half_life_days) => FLOAT8_ARRAY,
            collect_column!(memory => memory.sensitive) => BOOL_ARRAY,
            collect_column!(memory => memory.age_days) => FLOAT8_ARRAY,
            collect_column!(memory => memory.metadata.as_deref()) => TEXT_ARRAY,
            collect_column!(memory => to_seconds(memory.expires_in)) => FLOAT8_ARRAY,
            forgotten_ids => TEXT_ARRAY,
        ];
        let target = get_write_target(&scope.tenant, &[&ids, forgotten_ids].concat());
        let kind = choose_statement_kind(
            StatementKind::Write,
            memories.iter().map(NewMemory::count_bytes).sum(),
        );
        Ok(decode_writes(&scope.tenant, &self.run_write(scope, target, kind, SQL, params).await?))
    }

    /// The new memory, and the purges of its sources.
    pub(crate) async fn consolidate_memories(
        &self,
        scope: &Scope,
        key: &ScopedId,
        memory: &NewMemory,
        source_ids: &[&str],
    ) -> Result<(Vec<WrittenMemory>, Vec<Purge>)> {
        const SQL: &str = select_memory!(
            "(memory)",
            ", has_purge, source, source_version from agemem.consolidate($1, $5, $6, $2, $7, $8, $9, $10, $11, $12, $13::jsonb, $14, $3, $4)"
        );
        let params = params![
            &*key.id => TEXT, memory.content.as_bytes() => BYTEA, memory.kind.name() => TEXT,
            memory.importance => FLOAT8, memory.half_life_days => FLOAT8, memory.sensitive => BOOL, memory.age_days => FLOAT8,
            source_ids => TEXT_ARRAY, memory.metadata => TEXT, to_seconds(memory.expires_in) => FLOAT8,
        ];
        let rows = self
            .run_write(
                scope,
                WriteTarget::Memory(key.clone()),
                choose_statement_kind(StatementKind::Write, memory.count_bytes()),
                SQL,
                params,
            )
            .await?;
        Ok(decode_writes(&key.tenant, &rows))
    }

    /// `None` if there is no such memory. A transfer to `new_owner` applies to every kind.
    pub(crate) async fn update_memory(
        &self,
        scope: &Scope,
        key: &ScopedId,
        update: &MemoryUpdate,
        new_owner: Option<&str>,
    ) -> Result<Option<WrittenMemory>> {
        const SQL: &str = select_memory!(
            "(memory)",
            ", has_purge from agemem.revise($1, $5, $6, $2, $7, $8, $9, $10, $11, $12::jsonb, $13, $14, case when $14 is null then $3 end, $4)"
        );
        let params = params![
            &*key.id => TEXT, update.content.as_deref().map(str::as_bytes) => BYTEA,
            update.kind.map(MemoryType::name) => TEXT, update.importance => FLOAT8, update.half_life_days => FLOAT8, update.sensitive => BOOL,
            update.expected_version.map(to_bigint) => INT8, update.metadata => TEXT, to_seconds(update.expires_in) => FLOAT8,
            new_owner => TEXT,
        ];
        let rows = self
            .run_write(
                scope,
                WriteTarget::Memory(key.clone()),
                get_statement_kind(update.content.as_deref(), update.metadata.as_deref()),
                SQL,
                params,
            )
            .await?;
        Ok(rows.first().map(decode_written_memory))
    }

    /// Stores an archived memory unless its id exists, and returns whether it did.
    pub(crate) async fn restore_memory(&self, scope: &Scope, memory: &Memory) -> Result<bool> {
        const SQL: &str = "select agemem.restore_memory($1, $5, $6, $2, $7, $8, $9, $10, $11::jsonb, $12, $13, $14, $15, $16, $3, $4)";
        let params = params![
            memory.id => TEXT, memory.content.as_bytes() => BYTEA, memory.kind.name() => TEXT,
            memory.importance => FLOAT8, memory.half_life_days => FLOAT8, memory.sensitive => BOOL, memory.metadata => TEXT,
            memory.formed_at => TIMESTAMPTZ, memory.expires_at => TIMESTAMPTZ, to_bigint(memory.accesses.unwrap_or(0)) => INT8,
            memory.created_at => TIMESTAMPTZ, to_seconds(memory.expires_in) => FLOAT8,
        ];
        Ok(self
            .run_write(
                scope,
                WriteTarget::Tenant(scope.tenant.clone()),
                get_statement_kind(Some(&memory.content), memory.metadata.as_deref()),
                SQL,
                params,
            )
            .await?[0]
            .get(0))
    }

    pub(crate) async fn delete_memory(&self, scope: &Scope, key: &ScopedId) -> Result<Vec<Purge>> {
        const SQL: &str = "select * from agemem.forget($1, array[$5], $2)";
        let (target, params) = (WriteTarget::Memory(key.clone()), params![&*key.id => TEXT]);
        let rows = self.run_write(scope, target, StatementKind::Write, SQL, params).await?;
        Ok(decode_purges(&key.tenant, &rows))
    }

    pub(crate) async fn archive_memories(
        &self,
        scope: &Scope,
        threshold: f64,
    ) -> Result<Vec<Purge>> {
        const SQL: &str = "select * from agemem.archive($1, $5, $2, $3)";
        let (target, params) =
            (WriteTarget::Tenant(scope.tenant.clone()), params![threshold => FLOAT8]);
        let rows = self.run_write(scope, target, StatementKind::Bulk, SQL, params).await?;
        Ok(decode_purges(&scope.tenant, &rows))
    }

    pub(crate) async fn add_access_counts(&self, counts: &[(ScopedId, u64)]) -> Result<()> {
        let (tenants, ids) = split_columns(counts.iter().map(|(key, _)| key));
        let counts: Vec<_> = counts.iter().map(|(_, count)| to_bigint(*count)).collect();
        let params = params![tenants => TEXT_ARRAY, ids => TEXT_ARRAY, counts => INT8_ARRAY];
        const SQL: &str = "select agemem.count_accesses($1, $2, $3)";
        Ok(self.pool.run_query(SQL, params, StatementKind::Write).await.map(drop)?)
    }
}

/// The byte limits of [`Store::rank_memories`].
#[derive(Clone, Copy)]
pub(crate) struct RankingSizes {
    pub(crate) max_content_bytes: usize,
    /// What each memory takes beside its content.
    pub(crate) overhead_bytes: u64,
    pub(crate) max_total_bytes: u64,
}
