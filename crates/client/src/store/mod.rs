//! Postgres: every SQL statement, as a typed method of [`Store`].

/// Builds the parameters of a statement from `value => SQL_TYPE` pairs.
macro_rules! params {
    ($($value:expr => $sql_type:ident),* $(,)?) => {
        &[$((&$value as &(dyn tokio_postgres::types::ToSql + Sync), tokio_postgres::types::Type::$sql_type)),*]
    };
}

mod append;
mod batch;
mod cancel;
mod connection;
mod connector;
mod diagnostics;
mod history;
mod memories;
mod notifications;
mod pool;
mod purges;
mod record;
mod schema;
mod sessions;
mod socket;
mod tls;
mod url;
mod write_gate;

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_postgres::Row;

pub(crate) use append::{AppendRequest, Appended};
pub(crate) use history::{EntrySelection, HeadChange};
pub(crate) use memories::{RankingSizes, WrittenMemory};
pub(crate) use pool::PoolStatus;
pub use schema::SCHEMA_VERSION;
pub(crate) use sessions::RetentionPosition;

use crate::{Config, Error, Result};
use batch::Batcher;
use connection::{Params, Sql};
use pool::{Pool, StatementKind};
use write_gate::{WriteGate, WriteTarget};

pub(crate) struct Store {
    pool: Arc<Pool>,
    write_gate: WriteGate,
    head_batcher: Batcher<history::HeadRequest>,
    append_batcher: Batcher<Arc<AppendRequest>>,
    /// Held by an append that runs outside a batch because no other is in flight.
    single_append_slot: Semaphore,
    version_batcher: Batcher<memories::VersionRequest>,
}

impl Store {
    /// Parses the URL, and connects on first use. It requires a Tokio runtime.
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let pool = Arc::new(Pool::new(config)?);
        Ok(Self {
            write_gate: WriteGate::new(config.pool_size),
            head_batcher: Batcher::new(pool.clone()),
            append_batcher: Batcher::new(pool.clone()),
            single_append_slot: Semaphore::new(1),
            version_batcher: Batcher::new(pool.clone()),
            pool,
        })
    }

    /// Connects, and creates or migrates the schema.
    pub(crate) async fn ensure_schema(&self) -> Result<()> {
        self.pool.ensure_schema().await
    }

    /// Whether some call has reached Postgres and found the schema current.
    pub(crate) fn has_connected(&self) -> bool {
        self.pool.is_schema_ready()
    }

    pub(crate) fn get_pool_status(&self) -> PoolStatus {
        self.pool.get_status()
    }

    async fn run_idempotent(&self, sql: impl Into<Sql>, params: &Params<'_>) -> Result<Vec<Row>> {
        self.pool.run_query(sql, params, StatementKind::Idempotent).await
    }

    /// Runs a statement that may wait for locks on `target`.
    async fn run_write(
        &self,
        target: WriteTarget,
        kind: StatementKind,
        sql: impl Into<Sql>,
        params: &Params<'_>,
    ) -> Result<Vec<Row>> {
        let limit = match kind {
            StatementKind::Bulk | StatementKind::Rewrite => {
                self.pool.statement_timeout * pool::BULK_TIMEOUT_FACTOR
            }
            _ => self.pool.statement_timeout,
        };
        let (waiting_call, queued_at) = (self.pool.admit_call()?, tokio::time::Instant::now());
        let _permit = tokio::time::timeout(limit, self.write_gate.acquire_permit(target))
            .await
            .map_err(|_| {
                Error::Unavailable(format!(
                    "earlier writes did not finish within statement_timeout={limit:?}"
                ))
            })?;
        drop(waiting_call);
        self.pool.check_outage_since(queued_at)?;
        self.pool.run_query(sql, params, kind).await
    }
}

/// A count as a `bigint`, with room for Postgres to subtract from it.
fn to_bigint(count: impl TryInto<i64>) -> i64 {
    count.try_into().unwrap_or(i64::MAX).min(i64::MAX / 2)
}
