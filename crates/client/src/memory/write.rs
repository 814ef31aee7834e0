//! Changing memories: Postgres commits, and then Redis is updated.

use std::collections::HashMap;

use super::check_id_count;
use crate::error::ensure_valid;
use crate::metrics::Operation;
use crate::model::{
    Memory, MemoryUpdate, NewMemory, Purge, PurgeKind, ScopedId, check_name, generate_id,
};
use crate::store::WrittenMemory;
use crate::{Client, Error, Result};

/// The maximum bytes of content and metadata in one transaction.
const MAX_BATCH_BYTES: usize = 256 << 20;

impl Client {
    /// Stores a memory, in place of any with its id, and caches it under a computed TTL. It fails
    /// with [`Error::OwnerMismatch`] if that memory is outside the scope.
    pub async fn remember(&self, memory: NewMemory) -> Result<Memory> {
        Ok(self.remember_many(vec![memory], &[""; 0], None).await?.swap_remove(0))
    }

    /// In one transaction, removes the memories `forgotten_ids` and then stores `memories`, which it
    /// returns in their order. Each list has at most 10,000 elements. `owner` is as in
    /// [`Self::with_owner`].
    pub async fn remember_many(
        &self,
        mut memories: Vec<NewMemory>,
        forgotten_ids: &[impl AsRef<str>],
        owner: Option<&str>,
    ) -> Result<Vec<Memory>> {
        let _timer = self.shared.metrics.start_timer(Operation::WriteMemory);
        let forgotten_ids: Vec<_> = forgotten_ids.iter().map(AsRef::as_ref).collect();
        check_id_count("memories", memories.len())?;
        check_id_count("forget", forgotten_ids.len())?;
        let scope = self.scope.narrow_to(owner)?;
        forgotten_ids.iter().try_for_each(|id| check_name("a memory id", id))?;
        let (mut indexes, mut byte_count) = (HashMap::new(), 0);
        for (index, memory) in memories.iter_mut().enumerate() {
            memory.validate_fields()?;
            scope.narrow_to(memory.owner.as_deref())?;
            byte_count += memory.count_bytes();
            let id = memory.id.get_or_insert_with(generate_id);
            ensure_valid!(
                indexes.insert(id.clone(), index).is_none(),
                "memories has id={id:?} twice"
            );
        }
        ensure_valid!(
            byte_count <= MAX_BATCH_BYTES,
            "memories has {byte_count} bytes, more than the limit of 256 MiB"
        );
        let (written, purges) =
            self.shared.store.write_memories(&scope, &memories, &forgotten_ids).await?;
        let mut memories =
            self.publish_memories(written, (!forgotten_ids.is_empty()).then_some(purges)).await;
        memories.sort_by_cached_key(|memory| indexes[&memory.id]);
        Ok(memories)
    }

    /// Changes a memory, or fails with [`Error::NotFound`].
    pub async fn update(&self, id: &str, update: &MemoryUpdate) -> Result<Memory> {
        let _timer = self.shared.metrics.start_timer(Operation::WriteMemory);
        let key = self.scope.qualify_id("id", id)?;
        update.validate_fields()?;
        let written = self
            .shared
            .store
            .update_memory(&self.scope.narrow_to(update.owner.as_deref())?, &key, update, None)
            .await?
            .ok_or_else(|| Error::NotFound(id.into()))?;
        Ok(self.publish_memories(vec![written], None).await.swap_remove(0))
    }

    /// Assigns or transfers a memory to `owner`, or fails with [`Error::NotFound`]. It is refused in
    /// an owner's scope.
    pub async fn set_memory_owner(&self, id: &str, owner: &str) -> Result<Memory> {
        let _timer = self.shared.metrics.start_timer(Operation::WriteMemory);
        self.scope.check_spans_owners("set_memory_owner")?;
        let key = self.scope.qualify_id("id", id)?;
        check_name("owner", owner)?;
        let update = MemoryUpdate::default();
        let written =
            self.shared.store.update_memory(&self.scope, &key, &update, Some(owner)).await?;
        let written = written.ok_or_else(|| Error::NotFound(id.into()))?;
        // For the previous owner it is an erasure.
        let purge =
            Purge { kind: PurgeKind::Memory, target: key, version: written.stored.memory.version };
        Ok(self.publish_memories(vec![written], Some(vec![purge])).await.swap_remove(0))
    }

    /// Replaces the memories `ids` with one, atomically. If one of them does not exist, it fails
    /// with [`Error::NotFound`] and changes nothing. The new one has their owner, is sensitive
    /// if any of them is, and by default expires with the first of them. If only some expire,
    /// `expires_in` must be given.
    pub async fn consolidate(&self, ids: &[impl AsRef<str>], memory: NewMemory) -> Result<Memory> {
        let _timer = self.shared.metrics.start_timer(Operation::WriteMemory);
        let source_ids: Vec<_> = ids.iter().map(AsRef::as_ref).collect();
        ensure_valid!(!source_ids.is_empty(), "ids must name at least one memory");
        source_ids.iter().try_for_each(|id| check_name("a memory id", id))?;
        check_id_count("ids", source_ids.len())?;
        memory.validate_fields()?;
        let key = self.scope.qualify_id("id", &memory.id.clone().unwrap_or_else(generate_id))?;
        let (written, purges) = self
            .shared
            .store
            .consolidate_memories(
                &self.scope.narrow_to(memory.owner.as_deref())?,
                &key,
                &memory,
                &source_ids,
            )
            .await?;
        Ok(self.publish_memories(written, Some(purges)).await.swap_remove(0))
    }

    /// Removes a memory from both stores, and returns whether it existed.
    pub async fn forget(&self, id: &str) -> Result<bool> {
        let _timer = self.shared.metrics.start_timer(Operation::Erase);
        let purges =
            self.shared.store.delete_memory(&self.scope, &self.scope.qualify_id("id", id)?).await?;
        self.complete_erasure(&purges).await;
        Ok(!purges.is_empty())
    }

    /// Moves the memories whose retention is below `threshold` to the archival type, which is still
    /// readable and never cached, and returns their number. Use and importance slow the decay.
    pub async fn archive(&self, threshold: f64) -> Result<usize> {
        let _timer = self.shared.metrics.start_timer(Operation::WriteMemory);
        ensure_valid!(
            threshold > 0.0 && threshold <= 1.0,
            "threshold={threshold} must be above 0 and at most 1"
        );
        let _ = self.shared.access_counts.flush_counts(&self.shared.store).await;
        let purges = self.shared.store.archive_memories(&self.scope, threshold).await?;
        let archived_count = purges.len();
        self.shared.purger.apply_purges(purges, &mut self.shared.cache.create_budget()).await;
        Ok(archived_count)
    }

    /// Completes an erasure with these purges, and caches the memories that have been committed, which
    /// carries out the purges of their previous versions.
    async fn publish_memories(
        &self,
        written: Vec<WrittenMemory>,
        erasure: Option<Vec<Purge>>,
    ) -> Vec<Memory> {
        let (shared, budget) = (&self.shared, &mut self.shared.cache.create_budget());
        if let Some(purges) = erasure {
            shared.purger.complete_erasure(&self.scope.tenant, &purges, budget).await;
        }
        let get_key = |memory: &Memory| ScopedId {
            tenant: self.scope.tenant.clone(),
            id: memory.id.as_str().into(),
        };
        let mut expiries = Vec::new();
        if !written.is_empty()
            && let Some(database_id) = shared.purger.get_database_id().await
        {
            let memories: Vec<_> = written
                .iter()
                .map(|written| (get_key(&written.stored.memory), &written.stored))
                .collect();
            expiries = shared.cache.write_memories(&memories, database_id, budget).await;
        }
        expiries.resize(written.len(), None);
        let (mut memories, mut remaining_purges) = (Vec::new(), Vec::new());
        for (WrittenMemory { stored, has_purge }, cached_until) in written.into_iter().zip(expiries)
        {
            let memory = memories.push_mut(Memory { cached_until, ..stored.memory });
            if has_purge {
                let purge = Purge {
                    kind: PurgeKind::Memory,
                    target: get_key(memory),
                    version: memory.version,
                };
                match cached_until {
                    Some(_) => shared.purger.confirm_purge(purge),
                    None => remaining_purges.push(purge),
                }
            }
        }
        shared.purger.apply_purges(remaining_purges, budget).await;
        memories
    }
}
