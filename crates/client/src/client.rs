//! The client: its scope and its lifecycle.

use std::sync::Arc;
use std::time::Duration;

use crate::metrics::PrometheusText;
use crate::model::{Scope, check_name};
use crate::state::Shared;
use crate::{Config, Health, Result, Stats, maintenance};

const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// A handle to both stores. Clones share their connections and their local cache.
#[derive(Clone)]
pub struct Client {
    pub(crate) shared: Arc<Shared>,
    pub(crate) scope: Scope,
}

impl Client {
    /// Connects, and creates the schema if there is none. It fails without Postgres, not without Redis.
    pub async fn connect(config: Config) -> Result<Self> {
        let client = Self::new(config)?;
        client.ready().await?;
        Ok(client)
    }

    /// Validates the settings, and connects on first use. It requires a Tokio runtime.
    pub fn new(config: Config) -> Result<Self> {
        config.validate_fields()?;
        let shared = Arc::new(Shared::new(config)?);
        match (&shared.config.redis_url, shared.config.is_cache_disabled_by_file) {
            (Some(_), _) => {}
            (None, true) => {
                tracing::warn!("continuing without cache. {}", crate::options::ENABLE_CACHE_IN_FILE)
            }
            (None, false) => tracing::warn!(
                "redis ctx cache requires session.storage.redisUrl; continuing without cache"
            ),
        }
        maintenance::spawn_task(&shared);
        Ok(Self { shared, scope: Scope::default() })
    }

    /// Waits until the schema is current and the first attempt to reach Redis has ended.
    pub async fn ready(&self) -> Result<()> {
        tokio::join!(self.shared.store.ensure_schema(), self.shared.cache.wait_for_first_attempt())
            .0?;
        self.shared.purger.ensure_synchronized().await;
        Ok(())
    }

    /// Applies every missing migration, also one that locks out the clients of earlier releases.
    pub async fn migrate_schema(&self) -> Result<()> {
        self.scope.check_spans_owners("migrate_schema")?;
        self.shared.store.migrate_schema().await
    }

    /// The same connections, with every key and row scoped to a tenant. An owner's scope stays in
    /// its tenant, so call this before [`Self::with_owner`].
    pub fn tenant(&self, name: &str) -> Result<Self> {
        check_name("tenant", name)?;
        if *self.scope.tenant != *name {
            self.scope.check_spans_owners("a change of tenant")?;
        }
        Ok(self.with_scope(Scope { tenant: name.into(), ..self.scope.clone() }))
    }

    /// The same connections, for one owner. Every call sees and changes only that owner's data, and
    /// fails with [`Error::OwnerMismatch`](crate::Error::OwnerMismatch) on an id that has another
    /// owner or none. Nothing widens the scope again.
    pub fn with_owner(&self, owner: &str) -> Result<Self> {
        self.narrow_to(Some(owner))
    }

    /// The same connections, for the sessions and memories of an adapter. A write to an id of another
    /// kind is refused. Listings, searches, consolidation and archiving cover only this kind.
    pub fn with_kind(&self, kind: &str) -> Result<Self> {
        check_name("kind", kind)?;
        Ok(self.with_scope(Scope { kind: kind.into(), ..self.scope.clone() }))
    }

    /// [`Self::with_owner`] for the `owner` of a call, if it has one.
    pub(crate) fn narrow_to(&self, owner: Option<&str>) -> Result<Self> {
        Ok(self.with_scope(self.scope.narrow_to(owner)?))
    }

    pub(crate) fn with_scope(&self, scope: Scope) -> Self {
        Self { shared: self.shared.clone(), scope }
    }

    /// Whether calls use Redis at the moment.
    pub fn is_caching(&self) -> bool {
        self.shared.cache.get_generation().is_some()
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        let (session_count, size_bytes) = self.shared.local.get_usage();
        Stats {
            local_cache_sessions: session_count as u64,
            local_cache_bytes: size_bytes as u64,
            ..self.shared.metrics.get_stats()
        }
    }

    /// The module's health report.
    pub async fn health(&self) -> Result<Health> {
        self.scope.check_spans_owners("health")?;
        Ok(self.shared.cache.read_health().await?)
    }

    /// Latencies, reads by tier, pool usage and the purge backlog, in the text format of Prometheus.
    /// It does no I/O.
    pub fn render_metrics(&self) -> String {
        let (stats, pool, mut output) =
            (self.stats(), self.shared.store.get_pool_status(), PrometheusText::default());
        self.shared.metrics.write_latencies(&mut output);
        let reads = [
            (r#"{kind="tail",tier="local"}"#, stats.tails_from_local),
            (r#"{kind="tail",tier="redis"}"#, stats.tails_from_cache),
            (r#"{kind="tail",tier="postgres"}"#, stats.tails_from_database),
            (r#"{kind="memory",tier="redis"}"#, stats.memories_from_cache),
            (r#"{kind="memory",tier="postgres"}"#, stats.memories_from_database),
        ];
        output.add_family("reads_total", "counter", "Reads by the tier that served them.", &reads);
        let connections = [
            (r#"{state="idle"}"#, pool.idle_count as u64),
            (r#"{state="busy"}"#, pool.open_count.saturating_sub(pool.idle_count) as u64),
        ];
        output.add_family(
            "pool_connections",
            "gauge",
            "Pooled connections to Postgres.",
            &connections,
        );
        for (name, kind, help, value) in [
            ("pool_max_connections", "gauge", "The option pool_size.", pool.max_size as u64),
            (
                "pool_waiting_calls",
                "gauge",
                "Calls that wait for a connection.",
                pool.waiting_count as u64,
            ),
            ("redis_connected", "gauge", "Whether calls use Redis.", self.is_caching().into()),
            ("local_cache_bytes", "gauge", "The size of the local cache.", stats.local_cache_bytes),
            (
                "local_cache_sessions",
                "gauge",
                "Sessions in the local cache.",
                stats.local_cache_sessions,
            ),
            (
                "purge_backlog",
                "gauge",
                "Cache deletions that this client knows to be unconfirmed.",
                self.shared.purger.get_purge_backlog(),
            ),
            (
                "purges_deferred_total",
                "counter",
                "Changes whose cache deletion was deferred.",
                stats.purges_deferred,
            ),
        ] {
            output.add_family(name, kind, help, &[("", value)]);
        }
        output.0
    }

    /// Finishes pending cache writes, access counts and purges, for at most 250 ms. Call it before
    /// the program ends. Connections close when the last clone is dropped.
    pub async fn close(&self) {
        let limit = CLOSE_TIMEOUT.max(self.shared.config.redis_timeout);
        let Shared { store, cache, purger, access_counts, .. } = &*self.shared;
        let flush_all = async {
            tokio::join!(
                access_counts.flush_counts(store),
                purger.flush_purges(),
                cache.flush_writes()
            )
        };
        let _ = tokio::time::timeout(limit, flush_all).await;
    }
}
