//! Which owners and memories have been prefetched.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::model::ScopedId;

/// The maximum number of owners and memories that are tracked. Beyond it, nothing is prefetched.
const MAX_TRACKED_KEYS: usize = 100_000;

#[derive(Default)]
pub(crate) struct PrefetchTracker {
    /// When each owner's memories were prefetched.
    owners: Mutex<HashMap<ScopedId, Instant>>,
    /// When each memory was prefetched that has not been recalled since.
    unused_memories: Mutex<HashMap<ScopedId, Instant>>,
}

impl PrefetchTracker {
    /// Returns whether a prefetch for `owner` is due, and then records it.
    pub(crate) fn register_owner(&self, owner: &ScopedId) -> bool {
        let mut owners = self.owners.lock();
        !owners.contains_key(owner)
            && owners.len() + self.unused_memories.lock().len() < MAX_TRACKED_KEYS
            && owners.insert(owner.clone(), Instant::now()).is_none()
    }

    pub(crate) fn add_memories(&self, keys: Vec<ScopedId>) {
        self.unused_memories.lock().extend(keys.into_iter().map(|key| (key, Instant::now())));
    }

    /// Returns whether the memory was prefetched and had not been recalled since.
    pub(crate) fn mark_used(&self, key: &ScopedId) -> bool {
        self.unused_memories.lock().remove(key).is_some()
    }

    /// Returns the number of prefetched memories that were not recalled within `ttl`.
    pub(crate) fn remove_expired(&self, ttl: Duration) -> usize {
        self.owners.lock().retain(|_, time| time.elapsed() < ttl);
        self.unused_memories.lock().extract_if(|_, time| time.elapsed() >= ttl).count()
    }
}
