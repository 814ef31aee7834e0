//! Postgres: every SQL statement, as a typed method of [`Store`].

/// Builds the parameters of a statement from `value => SQL_TYPE` pairs.
macro_rules! params {
    ($($value:expr => $sql_type:ident),* $(,)?) => {
        &[$((&$value as &(dyn tokio_postgres::types::ToSql + Sync), tokio_postgres::types::Type::$sql_type)),*]
    };
}

mod append;
mod diagnostics;
mod error;
mod history;
mod memories;
mod notifications;
mod purges;
mod schema;
mod sessions;

use std::sync::Arc;

use agemem_postgres::{Batcher, Params, Pool, PoolStatus, Sql, StatementKind, WriteLimiter};
use tokio::sync::{OnceCell, Semaphore};
use tokio_postgres::Row;

pub(crate) use append::{AppendRequest, Appended};
pub(crate) use history::{EntrySelection, HeadChange};
pub(crate) use memories::{RankingSizes, WrittenMemory};
pub use schema::SCHEMA_VERSION;
pub(crate) use sessions::RetentionPosition;

use crate::model::ScopedId;
use crate::{Config, Result};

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
            write_limiter: WriteLimiter::new(pool.clone()),
            head_batcher: Batcher::new(pool.clone()),
            append_batcher: Batcher::new(pool.clone()),
            single_append_slot: Semaphore::new(1),
            version_batcher: Batcher::new(pool.clone()),
            pool,
        })
    }

    /// Creates or migrates the schema, once. Each caller connects by itself, so that during an
    /// outage none waits for the timeouts of the others.
    pub(crate) async fn ensure_schema(&self) -> Result<()> {
        if !self.has_connected() {
            let (mut guard, limit) =
                (Box::pin(self.pool.checkout_connection()).await?, self.pool.statement_timeout);
            if !Box::pin(schema::is_current(guard.get_connection(), limit)).await? {
                let migration = Box::pin(schema::migrate_schema(guard.get_connection(), limit));
                self.schema_ready.get_or_try_init(|| migration).await?;
            }
            let _ = self.schema_ready.set(());
        }
        Ok(())
    }

    /// Whether some call has reached Postgres and found the schema current.
    pub(crate) fn has_connected(&self) -> bool {
        self.schema_ready.initialized()
    }

    pub(crate) fn get_pool_status(&self) -> PoolStatus {
        self.pool.get_status()
    }

    async fn run_idempotent(&self, sql: impl Into<Sql>, params: &Params<'_>) -> Result<Vec<Row>> {
        self.ensure_schema().await?;
        Ok(self.pool.run_query(sql, params, StatementKind::Idempotent).await?)
    }

    /// Runs a statement that may wait for locks on `target`.
    async fn run_write(
        &self,
        target: WriteTarget,
        kind: StatementKind,
        sql: impl Into<Sql>,
        params: &Params<'_>,
    ) -> Result<Vec<Row>> {
        let slot_count = if matches!(target, WriteTarget::Tenant(_)) { 4 } else { 1 };
        let permit = self.write_limiter.acquire_permit(target, slot_count, kind).await?;
        self.ensure_schema().await?;
        Ok(permit.run_query(sql, params, kind).await?)
    }
}

/// A count as a `bigint`, with room for Postgres to subtract from it.
fn to_bigint(count: impl TryInto<i64>) -> i64 {
    count.try_into().unwrap_or(i64::MAX).min(i64::MAX / 2)
}
