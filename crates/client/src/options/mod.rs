//! A client's settings, and how they are resolved from options, a file and the environment.

mod file;

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

pub use file::SessionBlock;

use crate::error::ensure_valid;
use crate::{Error, Result};

pub(crate) const ENABLE_CACHE_IN_FILE: &str =
    r#"The configuration file needs backend: "postgres" and cache: "redis" in session.storage."#;
const MAX_POOL_SIZE: usize = 1000;
const MAX_TIMEOUT: Duration = Duration::from_hours(24);

/// The resolved settings of a [`Client`](crate::Client). It has no `Debug`, because URLs hold
/// passwords.
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Config {
    /// A `postgres://` URL.
    pub database_url: String,
    /// A `redis://`, `rediss://` or `redis+sentinel://` URL. A node of a cluster stands for the
    /// cluster. Without one, Postgres and the local cache serve everything.
    pub redis_url: Option<String>,
    /// A nearby replica, which serves cache reads while it is reachable.
    pub redis_replica_url: Option<String>,
    /// The prefix of every Redis key.
    pub key_prefix: String,
    /// How long a session stays in Redis after a write, and in the local cache after a read.
    pub ttl_seconds: u64,
    /// The maximum number of pooled connections to Postgres.
    pub pool_size: usize,
    /// The maximum number of memories to prefetch when their owner's conversation resumes.
    pub prefetch: usize,
    /// The capacity of the in-process cache of histories. 0 disables it.
    pub local_cache_bytes: usize,
    /// How long a statement may go without a response before it is cancelled.
    pub statement_timeout: Duration,
    /// How long one call may wait for Redis before it continues from Postgres.
    pub redis_timeout: Duration,
    /// Whether a configuration file is the reason that there is no `redis_url`.
    pub(crate) is_cache_disabled_by_file: bool,
}

impl Config {
    /// Postgres alone, with the defaults.
    pub fn new(database_url: impl Into<String>) -> Self {
        Self {
            database_url: database_url.into(),
            redis_url: None,
            redis_replica_url: None,
            key_prefix: "ctx".into(),
            ttl_seconds: 300,
            pool_size: 16,
            prefetch: 0,
            local_cache_bytes: 64 << 20,
            statement_timeout: Duration::from_secs(5),
            redis_timeout: Duration::from_millis(250),
            is_cache_disabled_by_file: false,
        }
    }

    /// Adds the Redis cache.
    pub fn with_redis(self, url: impl Into<String>) -> Self {
        Self { redis_url: Some(url.into()), ..self }
    }

    pub(crate) fn validate_fields(&self) -> Result<()> {
        let Self { ttl_seconds, pool_size, .. } = self;
        let max_ttl = agemem_core::ttl::MAX_SECS;
        ensure_valid!(
            (1..=max_ttl).contains(ttl_seconds),
            "ttl_seconds={ttl_seconds} must be from 1 to {max_ttl}"
        );
        ensure_valid!(
            (1..=MAX_POOL_SIZE).contains(pool_size),
            "pool_size={pool_size} must be from 1 to {MAX_POOL_SIZE}"
        );
        for (name, timeout) in
            [("statement_timeout", self.statement_timeout), ("redis_timeout", self.redis_timeout)]
        {
            let is_in_range = (Duration::from_millis(1)..=MAX_TIMEOUT).contains(&timeout);
            ensure_valid!(is_in_range, "{name}={timeout:?} must be from 1 ms to 24 hours");
        }
        crate::model::check_name("key_prefix", &self.key_prefix)
    }
}

/// The options of a client as every binding accepts them, in snake_case or camelCase. Times are in
/// seconds. See [`Config`] for their meanings.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[expect(missing_docs, reason = "the fields are those of `Config`")]
pub struct ClientOptions {
    #[serde(alias = "databaseUrl")]
    pub database_url: Option<String>,
    #[serde(alias = "redisUrl")]
    pub redis_url: Option<String>,
    /// A JSON5 file with a `session.storage` block.
    pub config: Option<PathBuf>,
    /// The `session` block itself, in place of a file.
    pub session: Option<SessionBlock>,
    #[serde(alias = "redisReplicaUrl")]
    pub redis_replica_url: Option<String>,
    #[serde(alias = "keyPrefix")]
    pub key_prefix: Option<String>,
    #[serde(alias = "ttlSeconds")]
    pub ttl_seconds: Option<f64>,
    #[serde(alias = "poolSize")]
    pub pool_size: Option<f64>,
    pub prefetch: Option<f64>,
    #[serde(alias = "localCacheBytes")]
    pub local_cache_bytes: Option<f64>,
    #[serde(alias = "statementTimeout")]
    pub statement_timeout: Option<f64>,
    #[serde(alias = "redisTimeout")]
    pub redis_timeout: Option<f64>,
}

impl ClientOptions {
    /// Parses a JSON object of options.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        file::deserialize_with_warnings(&mut serde_json::Deserializer::from_slice(json))
            .map_err(|cause| Error::Invalid(format!("the options are not valid: {cause}")))
    }

    /// Takes each setting from the first of these that has it: the options, the `session.storage`
    /// block, the environment. A block that does not enable the cache also overrides `REDIS_URL`.
    pub fn resolve_config(self) -> Result<Config> {
        let drop_empty = |url: Option<String>| url.filter(|url| !url.is_empty());
        let read_variable = |name| drop_empty(agemem_postgres::environment::read_variable(name));
        let block = self.session.map(Ok).or(self.config.as_deref().map(file::read_file));
        let storage = block.transpose()?.map(SessionBlock::resolve_storage).transpose()?;
        let is_cache_enabled = storage.as_ref().is_none_or(file::Storage::enables_cache);
        let storage = storage.unwrap_or_default();

        let database_url = drop_empty(self.database_url)
            .or(drop_empty(storage.database_url))
            .or_else(|| read_variable("DATABASE_URL").or(read_variable("OPENCLAW_DATABASE_URL")));
        let mut config = Config::new(database_url.unwrap_or_default());
        config.redis_url = drop_empty(self.redis_url);
        if is_cache_enabled && config.redis_url.is_none() {
            config.redis_url = drop_empty(storage.redis_url).or(read_variable("REDIS_URL"));
        }
        config.is_cache_disabled_by_file = !is_cache_enabled;
        config.redis_replica_url = drop_empty(self.redis_replica_url.or(storage.redis.replica_url));
        config.key_prefix =
            self.key_prefix.or(storage.redis.key_prefix).unwrap_or(config.key_prefix);
        let ttl_seconds = self.ttl_seconds.or(storage.redis.ttl_seconds);
        config.ttl_seconds =
            to_count("ttl_seconds", ttl_seconds, config.ttl_seconds as usize)? as u64;
        config.pool_size = to_count("pool_size", self.pool_size, config.pool_size)?;
        config.prefetch = to_count("prefetch", self.prefetch, config.prefetch)?;
        config.local_cache_bytes =
            to_count("local_cache_bytes", self.local_cache_bytes, config.local_cache_bytes)?;
        if let Some(seconds) = self.statement_timeout {
            config.statement_timeout = to_duration("statement_timeout", seconds)?;
        }
        if let Some(seconds) = self.redis_timeout {
            config.redis_timeout = to_duration("redis_timeout", seconds)?;
        }
        config.validate_fields()?;
        Ok(config)
    }
}

fn to_count(name: &str, value: Option<f64>, default: usize) -> Result<usize> {
    let Some(value) = value else { return Ok(default) };
    ensure_valid!(
        value >= 0.0 && value.fract() == 0.0,
        "{name}={value} must be a non-negative integer"
    );
    Ok(value as usize)
}

pub(crate) fn to_duration(name: &str, seconds: f64) -> Result<Duration> {
    const MAX_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;
    ensure_valid!(
        (0.0..=MAX_SECONDS).contains(&seconds),
        "{name}={seconds} must be from 0 to {MAX_SECONDS} seconds"
    );
    Ok(Duration::from_secs_f64(seconds))
}
