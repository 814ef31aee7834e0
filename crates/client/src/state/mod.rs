//! What a client's clones, scopes and session handles share. It imports no policy.

mod access_counts;
mod followers;
mod in_flight;
mod prefetch;
mod purger;

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use access_counts::AccessCounts;
pub(crate) use followers::{Followers, Wake, WakeReason};
pub(crate) use in_flight::{InFlightGuard, InFlightLoads, Role};
pub(crate) use prefetch::PrefetchTracker;
pub(crate) use purger::Purger;

use crate::cache::Cache;
use crate::local::LocalCache;
use crate::metrics::Metrics;
use crate::model::ScopedId;
use crate::store::Store;
use crate::{Config, Result};

/// A session, with the owner and the kind of a scope.
pub(crate) type ThreadKey = (ScopedId, Option<Arc<str>>, Arc<str>);
/// The state of each checkpoint log that a call or the local cache holds.
pub(crate) type ThreadRegistry =
    parking_lot::Mutex<HashMap<ThreadKey, Weak<dyn Any + Send + Sync>>>;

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
    pub(crate) thread_states: Arc<ThreadRegistry>,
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
            thread_states: Arc::default(),
            config,
            store,
            cache,
            local,
            metrics,
            access_counts,
        })
    }
}
