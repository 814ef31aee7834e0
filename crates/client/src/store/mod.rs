//! Postgres: every SQL statement, as a typed method of [`Store`].
//!
//! A statement on users' data runs with a [`Scope`], which is its first parameters: `$1` is the
//! tenant, `$2` the owner, `$3` the kind, and `$4` the `sent_at` of `sql/functions/scope.sql`.

/// Builds the parameters of a statement from `value => SQL_TYPE` pairs.
macro_rules! params {
    ($($value:expr => $sql_type:ident),* $(,)?) => {
        &[$((&$value as &(dyn tokio_postgres::types::ToSql + Sync), tokio_postgres::types::Type::$sql_type)),*]
    };
}

mod append;
mod diagnostics;
mod edit;
mod error;
mod history;
mod memories;
mod notifications;
mod purges;
mod schema;
mod sessions;

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use agemem_postgres::{
    Batcher, Params, Pool, PoolStatus, Sql, StatementKind, TargetPermit, WriteLimiter,
};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

pub(crate) use append::{AppendRequest, Appended};
pub(crate) use edit::Written;
pub(crate) use history::{EntrySelection, HeadChange};
pub(crate) use memories::{RankingSizes, WrittenMemory};
pub use schema::SCHEMA_VERSION;
pub(crate) use schema::SchemaStatus;
pub(crate) use sessions::{ReplaceMode, RetentionPosition};

use crate::model::{Scope, ScopedId};
use crate::{Config, Error, Result};

/// A write of more bytes gets the timeout of a bulk statement.
const MAX_REGULAR_BYTES: usize = 8 << 20;

/// What a write locks.
#[derive(Clone, PartialEq, Eq, Hash)]
enum WriteTarget {
    Session(ScopedId),
    /// A session that is copied first and locked last.
    Rewrite(ScopedId),
    Memory(ScopedId),
    /// Many rows of one tenant.
    Tenant(Arc<str>),
}

pub(crate) struct Store {
    pool: Arc<Pool>,
    schema_ready: OnceCell<()>,
    /// A time in the past on the server's clock. An older one only costs a repeated write.
    server_time: Mutex<SystemTime>,
    write_limiter: WriteLimiter<WriteTarget>,
    head_batcher: Batcher<history::HeadRequest>,
    append_batcher: Batcher<append::BatchedAppend>,
    /// Held by an append that runs outside a batch because no other is in flight.
    single_append_slot: Semaphore,
    version_batcher: Batcher<memories::VersionRequest>,
}

impl Store {
    /// Parses the URL, and connects on first use. It requires a Tokio runtime.
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let pool =
            Arc::new(Pool::new(&config.database_url, config.pool_size, config.statement_timeout)?);
        Ok(Self {
            schema_ready: OnceCell::new(),
            server_time: Mutex::new(UNIX_EPOCH),
            write_limiter: WriteLimiter::new(pool.clone()),
            head_batcher: Batcher::new(pool.clone()),
            append_batcher: Batcher::new(pool.clone()),
            single_append_slot: Semaphore::new(1),
            version_batcher: Batcher::new(pool.clone()),
            pool,
        })
    }

    /// Creates the schema, or upgrades it if running clients tolerate that, once.
    pub(crate) async fn ensure_schema(&self) -> Result<()> {
        match self.has_connected() {
            true => Ok(()),
            false => Box::pin(self.upgrade_schema()).await,
        }
    }

    /// Applies every migration, and installs the functions again, which repairs them.
    pub(crate) async fn migrate_schema(&self) -> Result<()> {
        let mut guard = self.pool.checkout_connection().await?;
        schema::migrate_schema(guard.get_connection(), self.pool.statement_timeout, true).await
    }

    /// Each caller connects by itself, so that during an outage none waits for the timeouts of the
    /// others.
    async fn upgrade_schema(&self) -> Result<()> {
        let (mut guard, limit) =
            (self.pool.checkout_connection().await?, self.pool.statement_timeout);
        let status = schema::read_status(guard.get_connection(), limit).await?;
        if let SchemaStatus::RequiresLockout(_) = status {
            return Err(Error::Database(format!(
                "the schema has {status}: stop those, and run `agemem migrate`"
            )));
        } else if status != SchemaStatus::Current {
            let migration = schema::migrate_schema(guard.get_connection(), limit, false);
            self.schema_ready.get_or_try_init(|| migration).await?;
        }
        let _ = self.schema_ready.set(());
        Ok(())
    }

    /// Whether some call has reached Postgres and found the schema current.
    pub(crate) fn has_connected(&self) -> bool {
        self.schema_ready.initialized()
    }

    pub(crate) fn get_pool_status(&self) -> PoolStatus {
        self.pool.get_status()
    }

    /// Runs an idempotent statement of maintenance or diagnostics, which no scope applies to.
    async fn run_unscoped(&self, sql: impl Into<Sql>, params: &Params<'_>) -> Result<Vec<Row>> {
        self.ensure_schema().await?;
        Ok(self.pool.run_query(sql, params, StatementKind::Idempotent).await?)
    }

    /// Runs an idempotent statement that waits for no lock.
    async fn run_read(
        &self,
        scope: &Scope,
        sql: impl Into<Sql>,
        params: &Params<'_>,
    ) -> Result<Vec<Row>> {
        self.run_scoped(scope, None, StatementKind::Idempotent, sql.into(), params).await
    }

    /// Runs a statement that may wait for locks on `target`.
    async fn run_write(
        &self,
        scope: &Scope,
        target: WriteTarget,
        kind: StatementKind,
        sql: impl Into<Sql>,
        params: &Params<'_>,
    ) -> Result<Vec<Row>> {
        let permit = self.acquire_permit(target, kind).await?;
        self.run_scoped(scope, Some(&permit), kind, sql.into(), params).await
    }

    async fn acquire_permit(
        &self,
        target: WriteTarget,
        kind: StatementKind,
    ) -> Result<TargetPermit<'_, WriteTarget>> {
        let slot_count = if matches!(target, WriteTarget::Tenant(_)) { 4 } else { 1 };
        Ok(self.write_limiter.acquire_permit(target, slot_count, kind).await?)
    }

    /// A write that was sent before an erasure of its target is sent again. So only one whose caller
    /// is gone stays refused.
    async fn run_scoped(
        &self,
        scope: &Scope,
        permit: Option<&TargetPermit<'_, WriteTarget>>,
        kind: StatementKind,
        sql: Sql,
        other_params: &Params<'_>,
    ) -> Result<Vec<Row>> {
        debug_assert!(sql.text.contains("$1,") && sql.text.contains("$2"), "it omits the scope");
        self.ensure_schema().await?;
        let (tenant, owner, data_kind) = (&*scope.tenant, scope.owner.as_deref(), &*scope.kind);
        let mut sent_at = scope.started_at.unwrap_or_else(|| *self.server_time.lock());
        loop {
            let scope_params: [(&(dyn ToSql + Sync), _); _] = [
                (&tenant, Type::TEXT),
                (&owner, Type::TEXT),
                (&data_kind, Type::TEXT),
                (&sent_at, Type::TIMESTAMPTZ),
            ];
            let params = [&scope_params, other_params].concat();
            let result = match permit {
                Some(permit) => permit.run_query(sql, &params, kind).await,
                None => self.pool.run_query(sql, &params, kind).await,
            };
            match result.as_ref().err().and_then(error::parse_fence_time) {
                Some(microseconds) => {
                    sent_at = UNIX_EPOCH + Duration::from_micros(microseconds);
                    *self.server_time.lock() = sent_at;
                    if let Some(started_at) = scope.started_at {
                        const SQL: &str = "select (agemem.get_erased_at(array[agemem.hash_scope($1, $2), agemem.hash_scope($1, null)]) > $3) is true";
                        let params =
                            params![tenant => TEXT, owner => TEXT, started_at => TIMESTAMPTZ];
                        if Box::pin(self.run_unscoped(SQL, params)).await?[0].get(0) {
                            return Err(Error::HistoryGone);
                        }
                    }
                }
                None => return Ok(result?),
            }
        }
    }
}

/// `kind`, unless the statement carries so many bytes that its duration grows with them.
fn choose_statement_kind(kind: StatementKind, byte_count: usize) -> StatementKind {
    if byte_count > MAX_REGULAR_BYTES { StatementKind::Bulk } else { kind }
}

/// A count as a `bigint`, with room for Postgres to subtract from it.
fn to_bigint(count: impl TryInto<i64>) -> i64 {
    count.try_into().unwrap_or(i64::MAX).min(i64::MAX / 2)
}
