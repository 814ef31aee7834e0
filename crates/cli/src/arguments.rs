//! The arguments that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use agemem_client::{Client, ClientOptions, Config, Cursor, Session};
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;

#[derive(Args)]
#[command(next_help_heading = "Client options")]
pub(crate) struct ClientArguments {
    /// Postgres [default: from --config, DATABASE_URL or OPENCLAW_DATABASE_URL]
    #[arg(long, global = true, value_name = "URL")]
    database_url: Option<String>,
    /// Redis [default: from --config or REDIS_URL]
    #[arg(long, global = true, value_name = "URL")]
    redis_url: Option<String>,
    /// A Redis replica that serves cache reads [default: from --config]
    #[arg(long, global = true, value_name = "URL")]
    redis_replica_url: Option<String>,
    /// A JSON5 file with a session.storage block
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The prefix of every Redis key [default: from --config, or ctx]
    #[arg(long, global = true, value_name = "PREFIX")]
    key_prefix: Option<String>,
    /// Scope every key and row to this tenant
    #[arg(long, global = true)]
    pub(crate) tenant: Option<String>,
    /// List and write an adapter's data, such as that of langgraph or claude. Erasure spans all kinds
    #[arg(long = "kind", global = true, value_name = "KIND")]
    adapter_kind: Option<String>,
    /// How long a session stays in Redis after a write [default: from --config, or 300]
    #[arg(long, global = true, value_name = "SECONDS")]
    ttl_seconds: Option<u32>,
    /// Cancel a Postgres statement that has no response after this time [default: 5s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_duration)]
    statement_timeout: Option<Duration>,
    /// Continue from Postgres after waiting this long for Redis [default: 250ms]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_duration)]
    redis_timeout: Option<Duration>,
    /// The maximum number of connections to Postgres [default: 16]
    #[arg(long, global = true, value_name = "COUNT")]
    pool_size: Option<u32>,
    /// The capacity of the in-process cache; 0 disables it [default: 64MiB]
    #[arg(long, global = true, value_name = "SIZE")]
    local_cache_bytes: Option<ByteSize>,
}

impl ClientArguments {
    pub(crate) fn resolve_config(&self) -> Result<Config> {
        let options = ClientOptions {
            database_url: self.database_url.clone(),
            redis_url: self.redis_url.clone(),
            redis_replica_url: self.redis_replica_url.clone(),
            config: self.config.clone(),
            key_prefix: self.key_prefix.clone(),
            ttl_seconds: self.ttl_seconds.map(f64::from),
            statement_timeout: self.statement_timeout.as_ref().map(Duration::as_secs_f64),
            redis_timeout: self.redis_timeout.as_ref().map(Duration::as_secs_f64),
            pool_size: self.pool_size.map(f64::from),
            local_cache_bytes: self.local_cache_bytes.map(|size| size.as_u64() as f64),
            ..ClientOptions::default()
        };
        Ok(options.resolve_config()?)
    }

    /// Runs `operation` on a new client, and then finishes the client's pending writes.
    pub(crate) async fn use_client(
        &self,
        operation: impl AsyncFnOnce(&Client) -> Result<()>,
    ) -> Result<()> {
        let config = self.resolve_config()?;
        let (has_redis, mut client) = (config.redis_url.is_some(), Client::new(config)?);
        if let Some(tenant) = &self.tenant {
            client = client.tenant(tenant)?;
        }
        if let Some(kind) = &self.adapter_kind {
            client = client.with_kind(kind)?;
        }
        let result = operation(&client).await;
        client.close().await;
        if has_redis && client.stats().purges_deferred > 0 {
            eprintln!(
                "Redis may hold an outdated copy until the next client that reaches it deletes it"
            );
        }
        result
    }
}

#[derive(Args)]
pub(crate) struct SessionArguments {
    /// The session's id
    session: String,
    /// Act for this owner: a new session gets it, and one with another owner or none is refused
    #[arg(long)]
    owner: Option<String>,
}

impl SessionArguments {
    pub(crate) fn open_session(&self, client: &Client) -> Result<Session> {
        let session = client.session(&self.session)?;
        Ok(self.owner.iter().try_fold(session, |session, owner| session.with_owner(owner))?)
    }
}

/// [`Session::resolve_cursor`] for an optional argument.
pub(crate) async fn resolve_cursor(
    session: &Session,
    cursor: Option<Cursor>,
) -> Result<Option<Cursor>> {
    let Some(cursor) = cursor else { return Ok(None) };
    Ok(Some(session.resolve_cursor(cursor).await?))
}

/// A number with a unit. `m` is refused, because minutes in place of months would erase live data.
pub(crate) fn parse_duration(text: &str) -> Result<Duration> {
    let mut units = text.split(|character: char| !character.is_alphabetic());
    ensure!(
        !units.any(|unit| unit.eq_ignore_ascii_case("m")),
        "the unit m is ambiguous: write min or months"
    );
    Ok(humantime::parse_duration(text)?)
}
