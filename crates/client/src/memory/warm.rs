//! Caching the most valuable memories before they are requested, as after a restart of Redis.

use crate::cache::MAX_CACHED_VALUE_BYTES;
use crate::model::{DatabaseId, Scope, ScopedId};
use crate::state::Shared;
use crate::store::RankingSizes;
use crate::{Client, Error, Result};

/// The bytes of Redis that one round trip fills, apart from its first memory.
const BATCH_BYTES: u64 = 256 << 10;
/// The approximate bytes that a cached memory takes in Redis beside its content.
const OVERHEAD_BYTES: u64 = 256;

impl Client {
    /// Caches the most valuable memories that fit `max_bytes` of Redis, under jittered TTLs, and
    /// returns how many it added. A client with no tenant and no owner warms every tenant's. `report_progress`
    /// gets how many are done, and of how many.
    pub async fn warm(
        &self,
        max_bytes: u64,
        mut report_progress: impl FnMut(usize, usize),
    ) -> Result<usize> {
        let shared = &self.shared;
        self.ready().await?;
        shared.cache.get_module_version()?;
        let database_id = shared.purger.get_database_id().await.ok_or_else(|| {
            Error::CacheUnavailable("the key prefix is not registered in Postgres".into())
        })?;
        let sizes = RankingSizes {
            max_content_bytes: MAX_CACHED_VALUE_BYTES,
            overhead_bytes: OVERHEAD_BYTES,
            max_total_bytes: max_bytes,
        };
        let ranked = shared.store.rank_memories(&self.scope, sizes, usize::MAX).await?;
        let (mut done_count, mut added_count) = (0, 0);
        for batch in ranked.chunk_by(|(_, first_total), (_, second_total)| {
            first_total / BATCH_BYTES == second_total / BATCH_BYTES
        }) {
            added_count += shared
                .add_to_cache(batch.iter().map(|(key, _)| key).collect(), database_id)
                .await?
                .len();
            done_count += batch.len();
            report_progress(done_count, ranked.len());
        }
        Ok(added_count)
    }
}

impl Shared {
    /// Caches those of these memories that are not cached yet, and returns their keys.
    pub(super) async fn add_to_cache(
        &self,
        mut keys: Vec<&ScopedId>,
        database_id: DatabaseId,
    ) -> Result<Vec<ScopedId>> {
        keys.sort_by_key(|key| &key.tenant);
        let mut memories = Vec::new();
        for keys in keys.chunk_by(|first, second| first.tenant == second.tenant) {
            let (tenant, ids): (_, Vec<_>) =
                (&keys[0].tenant, keys.iter().map(|key| &*key.id).collect());
            let scope = Scope { tenant: tenant.clone(), ..Scope::default() };
            for stored in self.store.read_memories(&scope, &ids).await? {
                memories.push((
                    ScopedId { tenant: tenant.clone(), id: stored.memory.id.as_str().into() },
                    stored,
                ));
            }
        }
        Ok(self.cache.add_memories(memories, database_id).await?)
    }
}
