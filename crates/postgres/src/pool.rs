//! The connection pool, with each statement's timeouts, retries and cancellation.

use std::sync::Arc;
use std::time::Duration;

use deadpool::managed::{self, Metrics, Object, PoolError, QueueMode, RecycleError, RecycleResult};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use crate::connection::{Connection, Params, QueryFailure, Sql};
use crate::connector::{ConnectError, Connector};
use crate::error::{Error, Result};

const MAX_WAITING_CALLS: usize = 10_000;
const MAX_ATTEMPTS: usize = 3;
/// The time for a second attempt on a new connection after the first got no response.
pub const RETRY_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout of a [`StatementKind::Bulk`] statement, as a multiple of `statement_timeout`.
pub const BULK_TIMEOUT_FACTOR: u32 = 120;
/// A connection that has been idle for longer is pinged before a write that cannot be repeated.
const MAX_IDLE_WITHOUT_PING: Duration = Duration::from_secs(1);
/// A connection that has been idle for longer is checked for a closed socket before an append.
const MAX_IDLE_WITHOUT_PEEK: Duration = Duration::from_millis(5);
const CANCEL_GRACE_PERIOD: Duration = Duration::from_millis(10);
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Determines a statement's timeout, and what happens if its response is lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StatementKind {
    /// It is sent again.
    Idempotent,
    /// The outcome is unknown, and the caller determines it with a second statement.
    Append,
    /// The outcome is unknown. The connection is checked first, so that a dead idle one does not
    /// cause that.
    Write,
    /// A write that is short unless its session is long. It runs as a `Write`, so that an outage ends
    /// it in the usual time, and again as `Bulk` if Postgres confirms its cancellation.
    Rewrite,
    /// A write whose duration grows with the data, after a ping.
    Bulk,
}

pub(crate) struct ConnectionManager(Arc<Connector>);

impl managed::Manager for ConnectionManager {
    type Type = Connection;
    type Error = ConnectError;

    async fn create(&self) -> Result<Connection, ConnectError> {
        Box::pin(self.0.open_connection()).await
    }

    async fn recycle(
        &self,
        connection: &mut Connection,
        _: &Metrics,
    ) -> RecycleResult<ConnectError> {
        let is_reusable = connection.is_reusable() && !connection.is_busy();
        is_reusable.ok_or(RecycleError::message("the connection is busy or not reusable"))
    }
}

/// A checked-out connection. If it is dropped during a statement, it keeps its slot in the pool
/// until the statement is cancelled.
pub struct ConnectionGuard {
    connection: Option<Object<ConnectionManager>>,
    runtime: Handle,
}

impl ConnectionGuard {
    /// The connection.
    pub fn get_connection(&mut self) -> &mut Connection {
        self.connection.as_mut().expect("`connection` is `Some` until drop")
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        match self.connection.take() {
            Some(mut connection) if connection.is_busy() => drop(self.runtime.spawn(async move {
                connection.cancel_abandoned_statement(CANCEL_GRACE_PERIOD).await;
                release_connection(connection, &Handle::current());
            })),
            Some(connection) => release_connection(connection, &self.runtime),
            None => {}
        }
    }
}

fn release_connection(mut connection: Object<ConnectionManager>, runtime: &Handle) {
    if let Some(expires_at) = connection.schedule_expiry()
        && let Some(pool) = Object::pool(&connection).map(|pool| pool.weak())
    {
        runtime.spawn(async move {
            sleep_until(expires_at).await;
            if let Some(pool) = pool.upgrade() {
                pool.retain(|connection, _| connection.is_reusable());
            }
        });
    }
    if !connection.is_reusable() {
        drop(Object::take(connection));
    }
}

/// The usage of the pool.
pub struct PoolStatus {
    /// The maximum number of connections.
    pub max_size: usize,
    /// The number of open connections.
    pub open_count: usize,
    /// How many of those are idle.
    pub idle_count: usize,
    /// The number of calls that wait for one.
    pub waiting_count: usize,
}

/// A pool of connections to one primary.
pub struct Pool {
    connector: Arc<Connector>,
    /// How long a statement may go without a response.
    pub statement_timeout: Duration,
    pub(crate) runtime: Handle,
    connections: managed::Pool<ConnectionManager>,
    waiting_calls: Semaphore,
    /// When a statement last failed because Postgres did not respond, and why.
    last_outage: Mutex<Option<(Instant, String)>>,
}

impl Pool {
    /// Parses the URL, and connects on first use. It requires a Tokio runtime.
    pub fn new(url: &str, pool_size: usize, statement_timeout: Duration) -> Result<Self> {
        let connector = Arc::new(Connector::new(url, statement_timeout)?);
        // The connection that was used last has the warmest caches.
        let builder = managed::Pool::builder(ConnectionManager(connector.clone()))
            .queue_mode(QueueMode::Lifo);
        Ok(Self {
            connector,
            statement_timeout,
            runtime: Handle::current(),
            connections: builder
                .max_size(pool_size)
                .build()
                .expect("`build` fails only if a pool timeout is set"),
            waiting_calls: Semaphore::new(MAX_WAITING_CALLS),
            last_outage: Mutex::default(),
        })
    }

    /// Its current usage.
    pub fn get_status(&self) -> PoolStatus {
        let status = self.connections.status();
        PoolStatus {
            max_size: status.max_size,
            open_count: status.size,
            idle_count: status.available,
            waiting_count: status.waiting,
        }
    }

    /// Counts a call that waits for Postgres, or fails if there are too many.
    pub(crate) fn admit_call(&self) -> Result<SemaphorePermit<'_>> {
        self.waiting_calls.try_acquire().map_err(|_| Error::Overloaded)
    }

    /// A call that has been queued for this long fails with the outage that it waited behind.
    pub(crate) fn get_outage_queue_time(&self) -> Duration {
        self.statement_timeout / 10
    }

    /// Fails if a call has been queued since `queued_at` behind one that found Postgres unavailable,
    /// so that it does not start a timeout of its own.
    pub(crate) fn check_outage_since(&self, queued_at: Instant) -> Result<()> {
        match &*self.last_outage.lock() {
            Some((failed_at, cause)) if *failed_at > queued_at + self.get_outage_queue_time() => {
                Err(Error::Unavailable(cause.clone()))
            }
            _ => Ok(()),
        }
    }

    fn record_outage(&self, cause: &impl ToString) {
        *self.last_outage.lock() = Some((Instant::now(), cause.to_string()));
    }

    /// Opens a connection outside the pool.
    pub async fn open_connection(&self) -> Result<Connection> {
        Ok(self.connector.open_connection().await?)
    }

    /// Waits for an idle connection, or opens one.
    pub async fn checkout_connection(&self) -> Result<ConnectionGuard> {
        let limit =
            self.statement_timeout.max(self.connector.get_total_timeout()) + RETRY_TIMEOUT / 2;
        let deadline = Instant::now() + limit;
        let mut last_error = None;
        loop {
            match timeout_at(deadline, self.connections.get()).await {
                Ok(Ok(connection)) => {
                    return Ok(ConnectionGuard {
                        connection: Some(connection),
                        runtime: self.runtime.clone(),
                    });
                }
                // One of the pool's own connections is likely to become idle.
                Ok(Err(PoolError::Backend(error @ ConnectError::TooManyConnections(_))))
                    if Instant::now() < deadline =>
                {
                    last_error = Some(error.into());
                    sleep(CONNECT_RETRY_INTERVAL).await;
                }
                Ok(Err(PoolError::Backend(error))) => {
                    if let ConnectError::Unreachable(cause) = &error {
                        self.record_outage(cause);
                    }
                    return Err(error.into());
                }
                _ => {
                    let pool_size = self.connections.status().max_size;
                    let cause = format!(
                        "no connection of pool_size={pool_size} became available within {limit:?}"
                    );
                    return Err(last_error.unwrap_or(Error::Unavailable(cause)));
                }
            }
        }
    }

    /// Runs one statement, and repeats it where `kind` or a rollback makes that safe.
    pub async fn run_query(
        &self,
        sql: impl Into<Sql>,
        params: &Params<'_>,
        mut kind: StatementKind,
    ) -> Result<Vec<Row>> {
        let (sql, _permit) = (sql.into(), self.admit_call()?);
        let mut is_sent = false;
        let mut attempt = self.attempt_query(sql, params, kind, &mut is_sent).await?;
        for _ in 1..MAX_ATTEMPTS {
            let is_retryable_rollback = match &attempt {
                // A migration has changed the result type of a prepared statement.
                Err(QueryFailure::Rejected(error))
                    if *error.code() == SqlState::FEATURE_NOT_SUPPORTED =>
                {
                    self.connections.retain(|_, _| false);
                    true
                }
                // The last two occur if functions are reinstalled while the statement runs.
                Err(QueryFailure::Rejected(error)) => matches!(
                    *error.code(),
                    SqlState::T_R_DEADLOCK_DETECTED
                        | SqlState::UNDEFINED_FUNCTION
                        | SqlState::INTERNAL_ERROR
                ),
                Err(QueryFailure::Cancelled(_)) if kind == StatementKind::Rewrite => {
                    kind = StatementKind::Bulk;
                    true
                }
                _ => false,
            };
            // Postgres has rolled the statement back.
            if is_retryable_rollback {
                is_sent = false;
                attempt = Box::pin(self.attempt_query(sql, params, kind, &mut is_sent)).await?;
                continue;
            }
            let Err(failure @ (QueryFailure::Disconnected(_) | QueryFailure::Unresponsive(_))) =
                &attempt
            else {
                break;
            };
            // After one connection has failed, the idle ones have usually failed too.
            self.connections.retain(|_, _| false);
            if is_sent && kind != StatementKind::Idempotent {
                break;
            }
            let retry = Box::pin(self.attempt_query(sql, params, kind, &mut is_sent));
            if matches!(failure, QueryFailure::Disconnected(_)) {
                attempt = retry.await?;
            } else {
                attempt = timeout(RETRY_TIMEOUT, retry).await.ok().transpose()?.unwrap_or(attempt);
                break;
            }
        }
        if let Err(failure @ (QueryFailure::Unresponsive(_) | QueryFailure::Unreplicated)) =
            &attempt
        {
            self.record_outage(failure);
        }
        attempt.map_err(|failure| match failure {
            QueryFailure::Disconnected(_)
            | QueryFailure::Unresponsive(_)
            | QueryFailure::Unreplicated
                if is_sent && kind != StatementKind::Idempotent =>
            {
                Error::OutcomeUnknown(failure.to_string())
            }
            failure => failure.into(),
        })
    }

    /// The outer error is that of the checkout.
    async fn attempt_query(
        &self,
        sql: Sql,
        params: &Params<'_>,
        kind: StatementKind,
        is_sent: &mut bool,
    ) -> Result<Result<Vec<Row>, QueryFailure>> {
        let mut guard = self.checkout_connection().await?;
        let connection = guard.get_connection();
        let (requires_ping, limit) = match kind {
            StatementKind::Idempotent => (false, self.statement_timeout),
            StatementKind::Append => {
                (connection.is_closed_after(MAX_IDLE_WITHOUT_PEEK), self.statement_timeout)
            }
            StatementKind::Write | StatementKind::Rewrite => {
                (!connection.is_known_alive(MAX_IDLE_WITHOUT_PING), self.statement_timeout)
            }
            StatementKind::Bulk => (true, self.statement_timeout * BULK_TIMEOUT_FACTOR),
        };
        if requires_ping && let Err(failure) = connection.send_ping(self.statement_timeout).await {
            return Ok(Err(failure));
        }
        *is_sent = true;
        Ok(connection.run_transaction(sql, params, limit).await)
    }
}
