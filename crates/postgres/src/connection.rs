//! One connection. Its caller polls the socket, so a statement involves no other task. Statements are
//! prepared by name only on a direct connection, so a pooler in transaction mode works.

use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join3;
use postgres_openssl::TlsStream;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_postgres::error::{DbError, Severity, SqlState};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Row, Statement};

use crate::cancel::Canceller;
use crate::error::{Error, format_error_chain};
use crate::socket::{SocketMonitor, Stream};

/// The driver's buffers grow to the largest message and never shrink. A connection that transfers
/// more than this in one use is closed, unless it does so again within [`LARGE_BUFFER_TIMEOUT`].
const LARGE_TRANSFER_BYTES: usize = 1 << 20;
const LARGE_BUFFER_TIMEOUT: Duration = Duration::from_secs(3);

/// The text of a statement.
#[derive(Clone, Copy)]
pub struct Sql {
    /// What is sent where it cannot be prepared, and is planned each time.
    pub text: &'static str,
    /// What a direct connection prepares. It may inline a function, which then runs faster, but
    /// takes longer to plan.
    pub prepared_text: Option<&'static str>,
}

impl Sql {
    /// A statement that is never prepared, because its plan depends on which parameters are null.
    pub const fn with_custom_plan(text: &'static str) -> Self {
        Self { text, prepared_text: None }
    }
}

impl From<&'static str> for Sql {
    fn from(text: &'static str) -> Self {
        Self { text, prepared_text: Some(text) }
    }
}

/// The parameters of a statement, with their types.
pub type Params<'a> = [(&'a (dyn ToSql + Sync), Type)];
type Driver = tokio_postgres::Connection<Stream, TlsStream<Stream>>;

/// Why one attempt of a statement failed.
pub enum QueryFailure {
    /// The server rejected the statement and rolled it back.
    Rejected(Box<DbError>),
    /// The statement timed out, and the server confirmed its cancellation.
    Cancelled(Duration),
    /// The statement timed out, and may have run.
    Unresponsive(Duration),
    /// The connection failed, and the statement may have run.
    Disconnected(String),
    /// The primary has committed the statement, but a failover may lose it.
    Unreplicated,
}

impl fmt::Display for QueryFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(error) => formatter.write_str(error.message()),
            Self::Cancelled(limit) => {
                write!(formatter, "the statement was cancelled after statement_timeout={limit:?}")
            }
            Self::Unresponsive(limit) => {
                write!(formatter, "no response from Postgres within statement_timeout={limit:?}")
            }
            Self::Disconnected(cause) => {
                write!(formatter, "the connection to Postgres failed: {cause}")
            }
            Self::Unreplicated => formatter.write_str(
                "the wait for a synchronous standby ended before it confirmed the commit",
            ),
        }
    }
}

impl From<QueryFailure> for Error {
    fn from(failure: QueryFailure) -> Self {
        match failure {
            QueryFailure::Rejected(error) => Self::Rejected(error),
            failure => Self::Unavailable(failure.to_string()),
        }
    }
}

impl From<tokio_postgres::Error> for QueryFailure {
    fn from(error: tokio_postgres::Error) -> Self {
        // Class 08 comes from a pooler that lost its own connection.
        let is_rollback = |error: &&DbError| {
            error.parsed_severity() == Some(Severity::Error)
                && !error.code().code().starts_with("08")
        };
        match error.as_db_error().filter(is_rollback) {
            Some(error) => Self::Rejected(Box::new(error.clone())),
            None => Self::Disconnected(format_error_chain(&error)),
        }
    }
}

/// One connection.
pub struct Connection {
    client: tokio_postgres::Client,
    driver: Driver,
    monitor: SocketMonitor,
    canceller: Canceller,
    /// Cleared by a failure, and by a cancel request, which could still hit a later statement.
    is_reusable: bool,
    /// Set while a statement runs, so also after its future was dropped.
    is_busy: bool,
    /// By their SQL. `None` unless the connection is known to end at one Postgres backend.
    prepared_statements: Option<HashMap<&'static str, Statement>>,
    /// Whether `client_min_messages` suppresses warnings, and cannot be set for the session.
    suppresses_warnings: bool,
    /// Set by a large transfer.
    expires_at: Option<Instant>,
}

impl Connection {
    pub(crate) fn new(
        client: tokio_postgres::Client,
        driver: Driver,
        monitor: SocketMonitor,
        canceller: Canceller,
    ) -> Self {
        Self {
            client,
            driver,
            monitor,
            canceller,
            is_reusable: true,
            is_busy: false,
            prepared_statements: None,
            suppresses_warnings: false,
            expires_at: None,
        }
    }

    pub(crate) fn is_reusable(&self) -> bool {
        self.is_reusable && self.expires_at.is_none_or(|time| Instant::now() < time)
    }

    /// If the transfers since the last call were large, sets and returns the time of its expiry.
    pub(crate) fn schedule_expiry(&mut self) -> Option<Instant> {
        let is_large = self.monitor.take_byte_count() > LARGE_TRANSFER_BYTES;
        is_large.then(|| *self.expires_at.insert(Instant::now() + LARGE_BUFFER_TIMEOUT))
    }

    /// Makes the pool close it after this use.
    pub fn disable_reuse(&mut self) {
        self.is_reusable = false;
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Whether the connection was used within `max_idle` and the server has not closed it.
    pub(crate) fn is_known_alive(&self, max_idle: Duration) -> bool {
        self.monitor.get_last_transfer().elapsed() < max_idle && self.monitor.is_idle()
    }

    /// Whether the connection has been idle for `min_idle` and the server has closed it.
    pub(crate) fn is_closed_after(&self, min_idle: Duration) -> bool {
        self.monitor.get_last_transfer().elapsed() >= min_idle && !self.monitor.is_idle()
    }

    /// Runs one statement, and cancels it once no byte has been transferred for `limit`.
    pub async fn run_query(
        &mut self,
        sql: impl Into<Sql>,
        params: &Params<'_>,
        limit: Duration,
    ) -> Result<Vec<Row>, QueryFailure> {
        let Sql { text, prepared_text } = sql.into();
        let Some((statements, sql)) = self.prepared_statements.as_ref().zip(prepared_text) else {
            return self
                .run_request(limit, |client| Box::pin(client.query_typed(text, params)))
                .await;
        };
        let statement = match statements.get(sql).cloned() {
            Some(statement) => statement,
            None => {
                let types: Vec<_> = params.iter().map(|(_, sql_type)| sql_type.clone()).collect();
                let statement = self
                    .run_request(limit, |client| Box::pin(client.prepare_typed(sql, &types)))
                    .await?;
                self.prepared_statements.get_or_insert_default().insert(sql, statement.clone());
                statement
            }
        };
        let values: Vec<_> = params.iter().map(|(value, _)| *value).collect();
        self.run_request(limit, |client| Box::pin(client.query(&statement, &values))).await
    }

    /// As [`Self::run_query`], outside any transaction, and such that Postgres reports an
    /// unreplicated commit whatever its `client_min_messages`.
    pub(crate) async fn run_transaction(
        &mut self,
        sql: Sql,
        params: &Params<'_>,
        limit: Duration,
    ) -> Result<Vec<Row>, QueryFailure> {
        if !self.suppresses_warnings {
            return self.run_query(sql, params, limit).await;
        }
        // The three are sent together, so a dropped future leaves no transaction open.
        let result = self
            .run_request(limit, |client| {
                Box::pin(async move {
                    let begin =
                        client.batch_execute("begin; set local client_min_messages = warning");
                    let query = client.query_typed(sql.text, params);
                    let (_, rows, commit) =
                        join3(begin, query, client.batch_execute("commit")).await;
                    rows.and_then(|rows| commit.map(|()| rows))
                })
            })
            .await;
        // After a cancelled `commit`, the failed transaction is still open.
        self.is_reusable &= !matches!(&result, Err(QueryFailure::Rejected(error)) if *error.code() == SqlState::QUERY_CANCELED);
        result
    }

    /// Changes the session's settings and enables prepared statements, if `backend_endpoints`, the
    /// backend's peer and port, are those of this very socket.
    pub(crate) async fn configure_session(
        &mut self,
        backend_endpoints: Option<(SocketAddr, u16)>,
        suppresses_warnings: bool,
        limit: Duration,
    ) -> Result<(), QueryFailure> {
        // A plan that was prepared on a small table must not scan a large one. The cost that
        // Postgres adds to an unavoidable scan would trigger JIT compilation.
        const SETTINGS: &str =
            "set enable_seqscan = off; set jit = off; set client_min_messages = warning";
        if backend_endpoints.is_some() && backend_endpoints == self.monitor.get_tcp_endpoints() {
            self.run_script(SETTINGS, limit).await?;
            self.prepared_statements = Some(HashMap::new());
        } else {
            self.suppresses_warnings = suppresses_warnings;
        }
        Ok(())
    }

    /// Runs several statements in one implicit transaction.
    pub async fn run_script(&mut self, sql: &str, limit: Duration) -> Result<(), QueryFailure> {
        self.run_request(limit, |client| Box::pin(client.batch_execute(sql))).await
    }

    pub(crate) async fn send_ping(&mut self, limit: Duration) -> Result<(), QueryFailure> {
        self.run_request(limit, |client| Box::pin(client.check_connection())).await
    }

    /// Runs a request, and cancels it once no byte has been transferred for `limit`.
    async fn run_request<'a, T>(
        &'a mut self,
        limit: Duration,
        start_request: impl FnOnce(&'a tokio_postgres::Client) -> Request<'a, T>,
    ) -> Result<T, QueryFailure> {
        let is_direct = self.prepared_statements.is_some();
        let Self { client, driver, monitor, canceller, is_reusable, is_busy, .. } = self;
        *is_busy = true;
        let mut response = pin!(drive_request(driver, start_request(client)));
        let mut deadline = Instant::now() + limit;
        let result = loop {
            if let Ok(result) = timeout_at(deadline, &mut response).await {
                break result;
            }
            deadline = monitor.get_last_transfer() + limit;
            if deadline <= Instant::now() {
                *is_reusable = false;
                break match Box::pin(canceller.cancel_statement(&mut response)).await {
                    // Behind a pooler, a reload may have suppressed the warning since the connect.
                    Some(Ok(value)) if is_direct => Ok(value),
                    Some(Err(QueryFailure::Unreplicated)) => Err(QueryFailure::Unreplicated),
                    Some(Err(QueryFailure::Rejected(_))) => Err(QueryFailure::Cancelled(limit)),
                    _ => Err(QueryFailure::Unresponsive(limit)),
                };
            }
        };
        *is_busy = false;
        *is_reusable &=
            !matches!(result, Err(QueryFailure::Disconnected(_) | QueryFailure::Unreplicated));
        result
    }

    /// Ends the statement whose caller is gone. Most end by themselves within `grace_period`.
    pub(crate) async fn cancel_abandoned_statement(&mut self, grace_period: Duration) {
        let mut ended =
            pin!(drive_request(&mut self.driver, Box::pin(self.client.check_connection())));
        match timeout(grace_period, &mut ended).await {
            Ok(result) => self.is_reusable &= result.is_ok(),
            Err(_) => {
                self.is_reusable = false;
                self.canceller.cancel_statement(ended).await;
            }
        }
        self.is_busy = false;
    }

    /// The payload of the next notification, or `None` once the connection has failed.
    pub async fn receive_notification(&mut self) -> Option<String> {
        loop {
            if let AsyncMessage::Notification(notification) =
                poll_fn(|context| self.driver.poll_message(context)).await?.ok()?
            {
                return Some(notification.payload().to_owned());
            }
        }
    }
}

type Request<'a, T> = Pin<Box<dyn Future<Output = Result<T, tokio_postgres::Error>> + Send + 'a>>;

/// Polls `request` together with the socket that serves it.
async fn drive_request<T>(
    driver: &mut Driver,
    mut request: Request<'_, T>,
) -> Result<T, QueryFailure> {
    let mut is_unreplicated = false;
    let result = poll_fn(|context| {
        if let Poll::Ready(result) = request.as_mut().poll(context) {
            return Poll::Ready(result.map_err(Into::into));
        }
        let failure = loop {
            match driver.poll_message(context) {
                Poll::Ready(Some(Ok(message))) => {
                    is_unreplicated |= is_replication_warning(&message)
                }
                Poll::Ready(Some(Err(error))) => break Some(format_error_chain(&error)),
                Poll::Ready(None) => break Some("connection closed".into()),
                Poll::Pending => break None,
            }
        };
        match (request.as_mut().poll(context), failure) {
            (Poll::Ready(result), _) => Poll::Ready(result.map_err(Into::into)),
            (Poll::Pending, Some(cause)) => Poll::Ready(Err(QueryFailure::Disconnected(cause))),
            (Poll::Pending, None) => Poll::Pending,
        }
    })
    .await;
    if is_unreplicated { Err(QueryFailure::Unreplicated) } else { result }
}

/// Whether a commit has stopped waiting for a synchronous standby. Postgres then reports success,
/// after a warning that has no SQLSTATE of its own and whose text depends on `lc_messages`.
fn is_replication_warning(message: &AsyncMessage) -> bool {
    matches!(message, AsyncMessage::Notice(notice)
        if notice.parsed_severity() == Some(Severity::Warning)
            && notice.routine() == Some("SyncRepWaitForLSN"))
}
