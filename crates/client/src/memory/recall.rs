//! Reading memories by id.

use std::collections::BTreeMap;

use super::{Freshness, check_id_count};
use crate::cache::{CachedMemory, MemoryRepair, TimeoutBudget};
use crate::metrics::Operation;
use crate::model::{DatabaseId, Memory, Scope, ScopedId, StoredMemory};
use crate::state::Shared;
use crate::{Client, Result};

/// By index, what Redis holds for each memory that Postgres must supply.
type Misses = BTreeMap<usize, CachedMemory>;

impl Client {
    /// One memory. It counts as an access.
    pub async fn recall(&self, id: &str, freshness: Freshness) -> Result<Option<Memory>> {
        Ok(self.recall_many(&[id], freshness).await?.swap_remove(0))
    }

    /// Up to 10,000 memories, in the order of `ids`. A strict result is one snapshot.
    pub async fn recall_many(
        &self,
        ids: &[impl AsRef<str>],
        freshness: Freshness,
    ) -> Result<Vec<Option<Memory>>> {
        let shared = &self.shared;
        let _timer = shared.metrics.start_timer(Operation::Recall);
        let keys = self.scope_memory_ids(ids)?;
        let database_id = match freshness {
            Freshness::Strict => shared.purger.get_database_id().await,
            Freshness::Cached => shared.purger.get_trusted_database_id().await,
        };
        if let Some(database_id) = database_id {
            return shared.recall_through_cache(&self.scope, &keys, freshness, database_id).await;
        }
        Ok(list_memories(shared.read_from_store(&self.scope, &keys).await?))
    }

    /// As a strict [`Self::recall_many`], and restarts the `expires_in` of each memory that has one.
    pub async fn renew_memories(&self, ids: &[impl AsRef<str>]) -> Result<Vec<Option<Memory>>> {
        let shared = &self.shared;
        let _timer = shared.metrics.start_timer(Operation::Recall);
        let keys = self.scope_memory_ids(ids)?;
        let rows = shared.store.renew_memories(&self.scope, &list_ids(&keys)).await?;
        Ok(list_memories(shared.count_accesses(&keys, align_rows(&keys, rows))))
    }

    fn scope_memory_ids(&self, ids: &[impl AsRef<str>]) -> Result<Vec<ScopedId>> {
        check_id_count("ids", ids.len())?;
        ids.iter().map(|id| self.scope.qualify_id("a memory id", id.as_ref())).collect()
    }
}

fn list_ids(keys: &[ScopedId]) -> Vec<&str> {
    keys.iter().map(|key| &*key.id).collect()
}

fn list_memories(stored: Vec<Option<StoredMemory>>) -> Vec<Option<Memory>> {
    stored.into_iter().map(|stored| Some(stored?.memory)).collect()
}

/// `rows` are in the order of `keys`, without those that do not exist.
fn align_rows(keys: &[ScopedId], rows: Vec<StoredMemory>) -> Vec<Option<StoredMemory>> {
    let mut rows = rows.into_iter().peekable();
    keys.iter().map(|key| rows.next_if(|stored| *stored.memory.id == *key.id)).collect()
}

/// The memories that Redis can serve, and the misses. `versions` are those of a strict read.
fn split_hits(
    key_count: usize,
    mut cached: Vec<CachedMemory>,
    versions: Option<&[Option<u64>]>,
) -> (Vec<Option<Memory>>, Misses) {
    cached.resize_with(key_count, || CachedMemory::Missing);
    let (mut memories, mut misses) = (vec![None; key_count], Misses::new());
    for (index, cached) in cached.into_iter().enumerate() {
        match (cached, versions.map(|versions| versions[index])) {
            (CachedMemory::Found(memory), version)
                if version.is_none_or(|version| version == Some(memory.version)) =>
            {
                memories[index] = Some(memory);
            }
            (CachedMemory::Missing, Some(None)) => {}
            (cached, _) => _ = misses.insert(index, cached),
        }
    }
    (memories, misses)
}

impl Shared {
    /// Reads memories, and counts an access of each.
    async fn read_from_store(
        &self,
        scope: &Scope,
        keys: &[ScopedId],
    ) -> Result<Vec<Option<StoredMemory>>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let rows = self.store.read_memories(scope, &list_ids(keys)).await?;
        Ok(self.count_accesses(keys, align_rows(keys, rows)))
    }

    /// The access count of each result includes the accesses that Postgres does not know of yet.
    fn count_accesses(
        &self,
        keys: &[ScopedId],
        mut stored: Vec<Option<StoredMemory>>,
    ) -> Vec<Option<StoredMemory>> {
        let mut found_count = 0;
        for (key, stored) in keys.iter().zip(&mut stored) {
            if let Some(stored) = stored {
                stored.access_count += self.access_counts.add_accesses(key, 1);
                found_count += 1;
            }
        }
        self.metrics.update_stats(|stats| stats.memories_from_database += found_count);
        stored
    }

    async fn recall_through_cache(
        &self,
        scope: &Scope,
        keys: &[ScopedId],
        freshness: Freshness,
        database_id: DatabaseId,
    ) -> Result<Vec<Option<Memory>>> {
        let budget = &mut self.cache.create_budget();
        let read_versions = async {
            match freshness {
                Freshness::Strict => self.store.read_memory_versions(keys.to_vec()).await.map(Some),
                Freshness::Cached => Ok(None),
            }
        };
        let (versions, cached) =
            tokio::join!(read_versions, self.cache.read_memories(scope, keys, database_id, budget));
        let versions = versions?;
        let (mut memories, misses) =
            split_hits(keys.len(), cached.unwrap_or_default(), versions.as_deref());
        let mut hit_count = 0;
        for (key, _) in keys.iter().zip(&memories).filter(|(_, memory)| memory.is_some()) {
            self.access_counts.add_accesses(key, 1);
            self.record_prefetch_use(key);
            hit_count += 1;
        }
        self.metrics.update_stats(|stats| stats.memories_from_cache += hit_count);
        let stored = self.repair_misses(scope, keys, &misses, database_id, budget).await?;
        let has_two_snapshots = (1..keys.len()).contains(&misses.len());
        for (index, stored) in misses.into_keys().zip(stored) {
            memories[index] = stored.map(|stored| stored.memory);
        }
        let result_versions =
            memories.iter().map(|memory| memory.as_ref().map(|memory| memory.version));
        if has_two_snapshots && versions.is_some_and(|versions| !result_versions.eq(versions)) {
            // A transaction has committed between the two statements, and may have changed a hit too.
            let rows = self.store.read_memories(scope, &list_ids(keys)).await?;
            return Ok(list_memories(align_rows(keys, rows)));
        }
        Ok(memories)
    }

    /// Reads the misses from Postgres, and brings their keys in Redis in line with it.
    async fn repair_misses(
        &self,
        scope: &Scope,
        keys: &[ScopedId],
        misses: &Misses,
        database_id: DatabaseId,
        budget: &mut TimeoutBudget,
    ) -> Result<Vec<Option<StoredMemory>>> {
        if misses.is_empty() {
            return Ok(Vec::new());
        }
        let missed_keys: Vec<_> = misses.keys().map(|index| keys[*index].clone()).collect();
        let stored = self.read_from_store(scope, &missed_keys).await?;
        let repairs: Vec<_> = (misses.values().zip(&missed_keys).zip(&stored))
            .map(|((cached, key), stored)| MemoryRepair {
                key,
                is_miss: matches!(cached, CachedMemory::Missing),
                stored: stored.as_ref(),
                requires_deletion: requires_deletion(cached, stored.as_ref()),
            })
            .collect();
        let _ = self.cache.repair_memories(&repairs, database_id, budget).await;
        Ok(stored)
    }
}

/// Postgres was read after Redis, so a higher cached version is from before a restore.
fn requires_deletion(cached: &CachedMemory, stored: Option<&StoredMemory>) -> bool {
    match cached {
        CachedMemory::Missing => false,
        CachedMemory::Unusable => true,
        CachedMemory::Found(Memory { version, .. }) | CachedMemory::OutOfScope(version) => {
            stored.is_none_or(|stored| *version > stored.memory.version)
        }
    }
}
