//! What a client's clones, scopes and session handles share. It imports no policy.

mod access_counts;
mod followers;
mod in_flight;
mod prefetch;
mod purger;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use access_counts::AccessCounts;
pub(crate) use followers::{Followers, Wake, WakeReason};
pub(crate) use in_flight::{InFlightGuard, InFlightLoads, Role};
pub(crate) use prefetch::PrefetchTracker;
pub(crate) use purger::Purger;

use crate::cache::Cache;
use crate::local::LocalCache;
use crate::metrics::Metrics;
use crate::store::Store;
use crate::{Config, Result};

pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) store: Arc<Store>,
    pub(crate) cache: Arc<Cache>,
    pub(crate) local: Arc<LocalCache>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) purger: Purger,
    pub(crate) access_counts: Arc<AccessCounts>,
    pub(crate) prefetch_tracker: PrefetchTracker,
    pub(crate) in_flight_loads: InFlightLoads,
    pub(crate) followers: Arc<Followers>,
}

impl Shared {
    pub(crate) fn new(config: Config) -> Result<Self> {
        let (store, cache) = (Arc::new(Store::new(&config)?), Arc::new(Cache::new(&config)?));
        let ttl = Duration::from_secs(config.ttl_seconds);
        let local = Arc::new(LocalCache::new(config.local_cache_bytes, ttl));
        let (metrics, access_counts) = (Arc::<Metrics>::default(), Arc::<AccessCounts>::default());
        Ok(Self {
            purger: Purger::new(&config, &store, &cache, &local, &metrics, &access_counts),
            prefetch_tracker: PrefetchTracker::default(),
            in_flight_loads: InFlightLoads::default(),
            followers: Arc::default(),
            config,
            store,
            cache,
            local,
            metrics,
            access_counts,
        })
    }
}
