//! Redis: every command, as a typed method of [`Cache`]. After any [`CacheError`], the policy layer
//! continues from Postgres.

mod connection;
mod erasure;
mod health;
mod keys;
mod loaded;
mod memories;
mod node;
mod reconnecting;
mod sessions;
mod tls;
mod url;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, Value, cmd};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

pub use health::{AdaptiveHealth, EventCounts, Health, KeyStats, PeriodHealth, SessionHealth};
pub(crate) use keys::ScopeTag;
pub(crate) use loaded::{Fetched, LoadedValue};
pub use memories::{CacheExpiry, TtlExtension, TtlUpdate};
pub(crate) use memories::{CachedMemory, MAX_CACHED_VALUE_BYTES, MemoryRepair};
pub(crate) use sessions::CachedTail;

use crate::model::ScopedId;
use crate::{Config, Error, Result};
use connection::Connection;
use keys::Keyspace;
use reconnecting::ReconnectingConnection;
use url::RedisUrl;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// The maximum number of writes whose replies no caller waits for.
const MAX_ENQUEUED_WRITES: u32 = 256;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CacheError {
    #[error("no Redis URL is set")]
    NotConfigured,
    #[error("the server has not loaded the agemem module")]
    ModuleMissing,
    #[error("the server's agemem module has version {0}, which is older than this client requires")]
    ModuleOutdated(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("no response within redis_timeout={0:?}")]
    Timeout(Duration),
    /// The key has another type, so it holds none of agemem's data.
    #[error("{0}")]
    WrongType(String),
    /// The server rejected an argument.
    #[error("{0}")]
    InvalidArgument(String),
    /// The server is out of memory, or the ACL denies the command.
    #[error("{0}")]
    Denied(String),
    #[error("the reply has an unexpected format")]
    MalformedReply,
}

pub(crate) type CacheResult<T> = Result<T, CacheError>;

impl From<RedisError> for CacheError {
    fn from(error: RedisError) -> Self {
        // A message may quote the command's arguments, which are users' text or a password.
        let message = error
            .to_string()
            .split(", with args")
            .next()
            .unwrap_or_default()
            .replace(char::is_control, " ");
        match error.code() {
            Some("WRONGTYPE") => Self::WrongType(message),
            Some("ERR") => Self::InvalidArgument(message),
            Some("OOM" | "NOPERM") => Self::Denied(message),
            _ => Self::Unreachable(message),
        }
    }
}

impl From<CacheError> for Error {
    fn from(error: CacheError) -> Self {
        Self::CacheUnavailable(error.to_string())
    }
}

/// The time that one call of the client may still spend on Redis, over all its commands.
pub(crate) struct TimeoutBudget(Duration);

impl TimeoutBudget {
    async fn wait_for<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        let started_at = Instant::now();
        let output = timeout(self.0, future).await;
        self.0 = self.0.saturating_sub(started_at.elapsed());
        output.ok()
    }
}

/// Which server a command goes to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Primary,
    /// The replica while it is connected, and else the primary.
    PreferReplica,
}

pub(crate) struct Cache {
    primary: Option<ReconnectingConnection>,
    replica: Option<ReconnectingConnection>,
    key_prefix: String,
    ttl_seconds: u64,
    timeout: Duration,
    last_warning: Mutex<Option<Instant>>,
    enqueued_writes: Arc<Semaphore>,
    blocking_connections: loaded::BlockingConnections,
}

impl Cache {
    /// Parses the URLs, and connects in the background. It requires a Tokio runtime.
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let connect = |url: &String| {
            RedisUrl::parse_url(url)
                .map(|url| ReconnectingConnection::new(url, config.redis_timeout))
        };
        let replica_url = config.redis_url.as_ref().and(config.redis_replica_url.as_ref());
        Ok(Self {
            primary: config.redis_url.as_ref().map(connect).transpose()?,
            replica: replica_url.map(connect).transpose()?,
            key_prefix: config.key_prefix.clone(),
            ttl_seconds: config.ttl_seconds,
            timeout: config.redis_timeout,
            last_warning: Mutex::default(),
            enqueued_writes: Arc::new(Semaphore::new(MAX_ENQUEUED_WRITES as usize)),
            blocking_connections: loaded::BlockingConnections::default(),
        })
    }

    pub(crate) fn create_budget(&self) -> TimeoutBudget {
        TimeoutBudget(self.timeout)
    }

    pub(crate) async fn wait_for_first_attempt(&self) {
        join_all(
            self.primary
                .iter()
                .chain(&self.replica)
                .map(ReconnectingConnection::wait_for_first_attempt),
        )
        .await;
    }

    /// Increases with each reconnect. `None` while the primary is not connected.
    pub(crate) fn get_generation(&self) -> Option<u64> {
        Some(self.primary.as_ref()?.get_active().ok()?.generation)
    }

    pub(crate) fn get_module_version(&self) -> CacheResult<u64> {
        Ok(self.select_connection(Route::Primary)?.get_active()?.module_version)
    }

    /// Whether a command would be sent at all.
    pub(crate) fn is_usable(&self) -> bool {
        self.primary
            .as_ref()
            .is_some_and(|primary| primary.is_connected() || primary.is_connecting())
    }

    /// Whether there is a server that has or may have the module, even if it is unreachable.
    pub(crate) fn may_hold_data(&self) -> bool {
        !matches!(
            self.get_module_version(),
            Err(CacheError::NotConfigured | CacheError::ModuleMissing)
        )
    }

    /// Waits for the replies to enqueued writes.
    pub(crate) async fn flush_writes(&self) {
        let _ = self.enqueued_writes.acquire_many(MAX_ENQUEUED_WRITES).await;
    }

    fn format_key(&self, keyspace: Keyspace, name: &ScopedId) -> String {
        keys::format_key(&self.key_prefix, keyspace, name)
    }

    fn is_replica_connected(&self) -> bool {
        self.replica.as_ref().is_some_and(ReconnectingConnection::is_connected)
    }

    fn is_single_server(&self) -> bool {
        self.primary.as_ref().is_some_and(|primary| {
            primary.get_active().is_ok_and(|active| !active.connection.is_cluster())
        })
    }

    fn select_connection(&self, route: Route) -> CacheResult<&ReconnectingConnection> {
        let uses_replica = route == Route::PreferReplica && self.is_replica_connected();
        if uses_replica { &self.replica } else { &self.primary }
            .as_ref()
            .ok_or(CacheError::NotConfigured)
    }

    /// Runs `request` within the budget, and updates the circuit breaker.
    async fn run_request<T, F>(
        &self,
        route: Route,
        budget: &mut TimeoutBudget,
        request: impl FnOnce(Connection) -> F,
    ) -> CacheResult<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let server = self.select_connection(route)?;
        if server.is_connecting() {
            budget.wait_for(server.wait_for_first_attempt()).await;
        }
        let active = server.get_active()?;
        if budget.0.is_zero() {
            return Err(CacheError::Timeout(self.timeout));
        }
        let result = match budget.wait_for(request(active.connection.clone())).await {
            Some(reply) => reply.map_err(CacheError::from),
            None => Err(CacheError::Timeout(self.timeout)),
        };
        server.record_result(&active, result.as_ref().err());
        result.inspect_err(|error| self.log_failure(error))
    }

    async fn send_command<T: FromRedisValue>(
        &self,
        route: Route,
        command: &Cmd,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<T> {
        let request =
            |mut connection: Connection| async move { connection.send_command(command).await };
        decode_reply(self.run_request(route, budget, request).await?)
    }

    /// One result for each command, in one round trip.
    async fn send_pipeline<T: FromRedisValue>(
        &self,
        route: Route,
        commands: Vec<Cmd>,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<Vec<CacheResult<T>>> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        let request =
            |mut connection: Connection| async move { connection.send_pipeline(commands).await };
        let decode_result = |reply: Value| {
            decode_reply(
                reply
                    .extract_error()
                    .map_err(CacheError::from)
                    .inspect_err(|error| self.log_failure(error))?,
            )
        };
        Ok(self.run_request(route, budget, request).await?.into_iter().map(decode_result).collect())
    }

    /// The reply of each primary to a command without a key.
    async fn query_primaries<T: FromRedisValue>(&self, command: &Cmd) -> CacheResult<Vec<T>> {
        self.select_connection(Route::Primary)?.wait_for_first_attempt().await;
        let request = |mut connection: Connection| async move {
            let nodes = connection.list_primaries().await?;
            let send_to_node = |node| {
                let mut connection = connection.clone();
                async move { connection.send_to_node(node, command.clone()).await }
            };
            try_join_all(nodes.into_iter().map(send_to_node)).await
        };
        self.run_request(Route::Primary, &mut self.create_budget(), request)
            .await?
            .into_iter()
            .map(decode_reply)
            .collect()
    }

    /// Sends a write that outdates what `key` holds, and deletes the key if the server rejects the
    /// write. After `Ok` the outdated data is gone.
    async fn overwrite_key(
        &self,
        key: &str,
        command: &Cmd,
        budget: &mut TimeoutBudget,
    ) -> CacheResult<()> {
        match self.send_command::<Value>(Route::Primary, command, budget).await {
            Ok(_) | Err(CacheError::WrongType(_)) => Ok(()),
            Err(CacheError::Denied(_) | CacheError::InvalidArgument(_)) => self
                .send_command::<Value>(Route::Primary, cmd("DEL").arg(key), budget)
                .await
                .map(drop),
            Err(error) => Err(error),
        }
    }

    /// As `overwrite_key`, but returns once the command is queued ahead of any later one of this
    /// client. It is for callers that would do the same whatever the reply.
    async fn enqueue_write(
        self: &Arc<Self>,
        key: String,
        command: Cmd,
        budget: &mut TimeoutBudget,
    ) {
        // A cluster may redirect the command, and later ones would overtake it.
        let permit =
            self.is_single_server().then(|| self.enqueued_writes.clone().try_acquire_owned().ok());
        let Some(permit) = permit.flatten() else {
            let _ = Box::pin(self.overwrite_key(&key, &command, budget)).await;
            return;
        };
        let cache = self.clone();
        let mut write = Box::pin(async move {
            let _ = cache.overwrite_key(&key, &command, &mut cache.create_budget()).await;
            drop(permit);
        });
        if tokio::task::unconstrained(write.as_mut()).now_or_never().is_none() {
            tokio::spawn(write);
        }
    }

    fn log_failure(&self, error: &CacheError) {
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *last_warning = Some(Instant::now());
            tracing::warn!("Redis ctx cache operation failed; continuing from Postgres: {error}");
        }
    }
}

fn decode_reply<T: FromRedisValue>(reply: Value) -> CacheResult<T> {
    T::from_redis_value(reply).map_err(|_| CacheError::MalformedReply)
}
