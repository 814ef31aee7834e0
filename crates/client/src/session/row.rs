//! The session row: a durable, versioned JSON document.

use agemem_core::entry;
use bytes::Bytes;

use super::Session;
use crate::cache::{ScopeTag, TimeoutBudget};
use crate::metrics::Operation;
use crate::model::{Head, Purge, PurgeKind, Row};
use crate::{Error, Freshness, Result};

pub(super) fn validate_row(json: &[u8]) -> Result<()> {
    entry::validate_json(json)
        .map_err(|cause| Error::Invalid(format!("the session row is {cause}")))
}

impl Session {
    /// The session row. Checking its version would cost as much as reading it, so a strict read
    /// goes to Postgres.
    pub async fn row(&self, freshness: Freshness) -> Result<Option<Row>> {
        let shared = self.get_shared();
        let _timer = shared.metrics.start_timer(Operation::ReadRow);
        let budget = &mut shared.cache.create_budget();
        if freshness == Freshness::Cached
            && let Some(database_id) = shared.purger.get_trusted_database_id().await
            && let Ok(Some(row)) = shared.cache.read_row(&self.target, database_id, budget).await
        {
            return Ok(Some(row));
        }
        let Some((row, head)) = shared.store.read_row(&self.target).await? else { return Ok(None) };
        if freshness == Freshness::Cached {
            self.cache_row(&row, &head, budget).await;
        }
        Ok(Some(row))
    }

    /// Stores the session row and returns its version. With `expected_version`, which is 0 for no
    /// row, it fails with [`Error::VersionConflict`] unless that is the stored version.
    pub async fn set_row(&self, json: &[u8], expected_version: Option<u64>) -> Result<u64> {
        let shared = self.get_shared();
        let _timer = shared.metrics.start_timer(Operation::WriteRow);
        validate_row(json)?;
        let (version, head) = shared.store.write_row(&self.target, json, expected_version).await?;
        self.publish_row(
            &Row { version, json: Bytes::copy_from_slice(json) },
            &head,
            &mut shared.cache.create_budget(),
        )
        .await;
        Ok(version)
    }

    /// Caches a row that has been committed, which carries out the purge of the previous one.
    pub(super) async fn publish_row(&self, row: &Row, head: &Head, budget: &mut TimeoutBudget) {
        let shared = self.get_shared();
        match self.cache_row(row, head, budget).await {
            true => shared.purger.confirm_purge(Purge {
                kind: PurgeKind::Row,
                target: self.target.key.clone(),
                version: row.version,
            }),
            false => shared.purger.defer_purges(1),
        }
    }

    /// Returns whether Redis confirmed that it serves no older row.
    async fn cache_row(&self, row: &Row, head: &Head, budget: &mut TimeoutBudget) -> bool {
        let shared = self.get_shared();
        let Some(database_id) = shared.purger.get_database_id().await else { return false };
        let scope = ScopeTag::new(database_id, head.owner.as_deref());
        shared.cache.write_row(&self.target.key, &head.cursor, scope, row, budget).await.is_ok()
    }
}
