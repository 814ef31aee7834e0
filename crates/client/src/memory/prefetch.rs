//! Caching an owner's most valuable memories when one of the owner's conversations resumes.

use std::sync::Arc;

use crate::Result;
use crate::model::{DatabaseId, Scope, ScopedId};
use crate::state::Shared;
use crate::store::RankingSizes;

const SIZES: RankingSizes =
    RankingSizes { max_content_bytes: 256 << 10, overhead_bytes: 0, max_total_bytes: 256 << 10 };

impl Shared {
    /// Starts a prefetch for `owner`, at most once in a session's TTL.
    pub(crate) fn prefetch_memories(
        self: &Arc<Self>,
        tenant: &Arc<str>,
        owner: &str,
        database_id: DatabaseId,
    ) {
        if self.config.prefetch == 0 {
            return;
        }
        let key = ScopedId { tenant: tenant.clone(), id: owner.into() };
        if self.prefetch_tracker.register_owner(&key) {
            let (shared, scope) = (
                self.clone(),
                Scope { tenant: key.tenant, owner: Some(key.id), ..Scope::default() },
            );
            tokio::spawn(async move { shared.run_prefetch(&scope, database_id).await });
        }
    }

    async fn run_prefetch(&self, scope: &Scope, database_id: DatabaseId) -> Result<()> {
        let ranked = self.store.rank_memories(scope, SIZES, self.config.prefetch).await?;
        let added_keys =
            self.add_to_cache(ranked.iter().map(|(key, _)| key).collect(), database_id).await?;
        let added_count = added_keys.len() as u64;
        self.prefetch_tracker.add_memories(added_keys);
        self.metrics.update_stats(|stats| stats.prefetched += added_count);
        Ok(())
    }

    pub(super) fn record_prefetch_use(&self, key: &ScopedId) {
        if self.config.prefetch > 0 && self.prefetch_tracker.mark_used(key) {
            self.metrics.update_stats(|stats| stats.prefetched_used += 1);
        }
    }
}
