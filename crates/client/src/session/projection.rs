//! Projections: data that a caller derived from the history at a cursor. Only Redis holds them.

use bytes::Bytes;

use super::{Level, Session};
use crate::cache::ScopeTag;
use crate::error::ensure_valid;
use crate::metrics::Operation;
use crate::{Cursor, Result};

const MAX_TYPE_BYTES: usize = 256;

fn check_projection_type(kind: &str) -> Result<()> {
    let length = kind.len();
    ensure_valid!(
        (1..=MAX_TYPE_BYTES).contains(&length),
        "type must be 1 to {MAX_TYPE_BYTES} bytes long, but has {length}"
    );
    Ok(())
}

impl Session {
    /// The projection of this type, if one is cached that was built from the history at `level`.
    pub async fn projection(&self, kind: &str, level: Level) -> Result<Option<Bytes>> {
        let shared = self.get_shared();
        let _timer = shared.metrics.start_timer(Operation::Projection);
        check_projection_type(kind)?;
        let is_strict = level == Level::Strict;
        let (at, database_id) = match level {
            Level::Strict => (
                Some(shared.store.read_head(&self.target).await?.cursor),
                shared.purger.get_database_id().await,
            ),
            Level::At(cursor) => (Some(cursor), shared.purger.get_trusted_database_id().await),
            Level::Cached => (None, shared.purger.get_trusted_database_id().await),
        };
        self.check_cursor("level", at.as_ref())?;
        let budget = &mut shared.cache.create_budget();
        if let Some(database_id) = database_id
            && let Ok(Some(payload)) = shared
                .cache
                .read_projection(&self.target, database_id, kind, at.as_ref(), budget)
                .await
        {
            return Ok(Some(payload));
        }
        // Postgres tells a miss from a session that is outside the scope.
        if self.target.scope.owner.is_some() && !is_strict {
            shared.store.read_head(&self.target).await?;
        }
        Ok(None)
    }

    /// Caches what the caller derived from the history at `cursor`, and returns whether it will be
    /// served. Projections are not durable.
    pub async fn set_projection(
        &self,
        kind: &str,
        cursor: &Cursor,
        payload: &[u8],
    ) -> Result<bool> {
        let shared = self.get_shared();
        let _timer = shared.metrics.start_timer(Operation::Projection);
        self.check_cursor("cursor", Some(cursor))?;
        check_projection_type(kind)?;
        // Redis may no longer remember that this history was changed or erased.
        let head = match shared.store.read_head(&self.target).await {
            Err(crate::Error::Unavailable(_)) => return Ok(false),
            head => head?,
        };
        let Some(database_id) =
            shared.purger.get_database_id().await.filter(|_| head.cursor == *cursor)
        else {
            return Ok(false);
        };
        let (scope, budget) =
            (ScopeTag::new(database_id, head.owner.as_deref()), &mut shared.cache.create_budget());
        Ok(shared
            .cache
            .write_projection(&self.target.key, kind, &head.cursor, scope, payload, budget)
            .await
            .unwrap_or(false))
    }
}
