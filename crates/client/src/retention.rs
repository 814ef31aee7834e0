//! Erasing in bulk: an owner, a tenant, or idle sessions.

use std::time::Duration;

use crate::metrics::Operation;
use crate::model::{Purge, PurgeKind};
use crate::store::RetentionPosition;
use crate::{Client, Result};

/// What an erasure removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Erased {
    /// The number of sessions.
    pub sessions: usize,
    /// The number of memories.
    pub memories: usize,
}

impl Client {
    /// Removes an owner's sessions, memories and `get_or_load` values from every tier.
    pub async fn erase_owner(&self, owner: &str) -> Result<Erased> {
        self.with_owner(owner)?.erase_scope().await
    }

    /// Removes a tenant's sessions, memories and `get_or_load` values from every tier.
    pub async fn erase_tenant(&self, tenant: &str) -> Result<Erased> {
        self.scope.check_spans_owners("erase_tenant")?;
        self.tenant(tenant)?.erase_scope().await
    }

    async fn erase_scope(&self) -> Result<Erased> {
        let _timer = self.shared.metrics.start_timer(Operation::Erase);
        let id_prefix = self.scope.format_loaded_prefix();
        (self.shared.in_flight_loads)
            .mark_outdated(|key| key.tenant == self.scope.tenant && key.id.starts_with(&id_prefix));
        let purges = self.shared.store.erase_all(&self.scope).await?;
        self.complete_erasure(&purges).await;
        let count_kind = |kind| purges.iter().filter(|purge| purge.kind == kind).count();
        Ok(Erased {
            sessions: count_kind(PurgeKind::Session),
            memories: count_kind(PurgeKind::Memory),
        })
    }

    pub(crate) async fn complete_erasure(&self, purges: &[Purge]) {
        let budget = &mut self.shared.cache.create_budget();
        self.shared.purger.complete_erasure(&self.scope.tenant, purges, budget).await;
    }

    /// Erases this scope's sessions that, with their children, have not changed for `idle_time`, and
    /// returns their number. It commits in bounded batches, and skips a family that is being written.
    pub async fn erase_idle_sessions(&self, idle_time: Duration) -> Result<usize> {
        let shared = &self.shared;
        let _timer = shared.metrics.start_timer(Operation::Erase);
        let cutoff = shared.store.get_cutoff_time(idle_time).await?;
        let (mut next_position, mut erased_count) = (Some(RetentionPosition::default()), 0);
        while let Some(position) = next_position {
            let purges;
            (purges, next_position) =
                shared.store.erase_idle_sessions(&self.scope, cutoff, position).await?;
            erased_count += purges.len();
            shared.purger.apply_purges(purges, &mut shared.cache.create_budget()).await;
        }
        // One wait covers all batches.
        let _ = shared.purger.flush_confirmed_purges().await;
        self.complete_erasure(&[]).await;
        Ok(erased_count)
    }

    /// The tenants that have a session or a memory, in order.
    pub async fn list_tenants(&self) -> Result<Vec<String>> {
        let _timer = self.shared.metrics.start_timer(Operation::List);
        self.shared.store.list_tenants(&self.scope).await
    }
}
