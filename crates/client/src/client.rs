//! The client: its shared state, its tenant and its lifecycle.

use std::sync::Arc;
use std::time::Duration;

use crate::cache::Cache;
use crate::local::LocalCache;
use crate::maintenance::Maintenance;
use crate::memory::PrefetchTracker;
use crate::metrics::{Metrics, PrometheusText};
use crate::model::{ScopedId, check_name};
use crate::read_through::InFlightLoads;
use crate::session::Followers;
use crate::store::Store;
use crate::{Config, Health, Result, Stats};

const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// What a client's clones, tenants and session handles share.
pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) store: Arc<Store>,
    pub(crate) cache: Arc<Cache>,
    pub(crate) local: LocalCache,
    pub(crate) metrics: Metrics,
    pub(crate) maintenance: Maintenance,
    pub(crate) prefetch_tracker: PrefetchTracker,
    pub(crate) in_flight_loads: InFlightLoads,
    pub(crate) followers: Arc<Followers>,
}

/// A handle to both stores. Clones share their connections and their local cache.
#[derive(Clone)]
pub struct Client {
    pub(crate) shared: Arc<Shared>,
    /// Empty for none.
    pub(crate) tenant: Arc<str>,
}

impl Client {
    /// Connects, and creates or migrates the schema. It fails without Postgres, not without Redis.
    pub async fn connect(config: Config) -> Result<Self> {
        let client = Self::new(config)?;
        client.ready().await?;
        Ok(client)
    }

    /// Validates the settings, and connects on first use. It requires a Tokio runtime.
    pub fn new(config: Config) -> Result<Self> {
        config.validate_fields()?;
        let (store, cache) = (Arc::new(Store::new(&config)?), Arc::new(Cache::new(&config)?));
        match (&config.redis_url, config.is_cache_disabled_by_file) {
            (Some(_), _) => {}
            (None, true) => {
                tracing::warn!("continuing without cache. {}", crate::doctor::ENABLE_CACHE_IN_FILE)
            }
            (None, false) => tracing::warn!(
                "redis ctx cache requires session.storage.redisUrl; continuing without cache"
            ),
        }
        let shared = Arc::new(Shared {
            local: LocalCache::new(
                config.local_cache_bytes,
                Duration::from_secs(config.ttl_seconds),
            ),
            metrics: Metrics::default(),
            maintenance: Maintenance::default(),
            prefetch_tracker: PrefetchTracker::default(),
            in_flight_loads: InFlightLoads::default(),
            followers: Arc::default(),
            config,
            store,
            cache,
        });
        Maintenance::spawn_task(&shared);
        Ok(Self { shared, tenant: "".into() })
    }

    /// Waits until the schema is current and the first attempt to reach Redis has ended.
    pub async fn ready(&self) -> Result<()> {
        tokio::join!(self.shared.store.ensure_schema(), self.shared.cache.wait_for_first_attempt())
            .0?;
        self.shared.get_trusted_database_id().await;
        Ok(())
    }

    /// The same connections, with every key and row scoped to a tenant.
    pub fn tenant(&self, name: &str) -> Result<Self> {
        check_name("tenant", name)?;
        Ok(Self { shared: self.shared.clone(), tenant: name.into() })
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
                self.shared.maintenance.get_purge_backlog(),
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
        let _ = tokio::time::timeout(limit, self.shared.flush_pending_work()).await;
    }

    /// Validates `id`, which `parameter` names in the error.
    pub(crate) fn scope_id(&self, parameter: &str, id: &str) -> Result<ScopedId> {
        check_name(parameter, id)?;
        Ok(ScopedId { tenant: self.tenant.clone(), id: id.into() })
    }
}
