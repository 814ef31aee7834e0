//! Calculating and extending TTLs, and the calls that need only Redis.

use std::sync::Arc;

use agemem_core::ttl::Policy;
use bytes::Bytes;

use crate::cache::{Cache, CacheError, CacheExpiry, TtlExtension, TtlUpdate};
use crate::model::{check_age, check_half_life};
use crate::{Client, Config, Error, Health, MemoryAttributes, Result};

pub(crate) fn check_attributes(attributes: &MemoryAttributes) -> Result<()> {
    check_age(attributes.age_days)?;
    check_half_life(attributes.half_life_days)
}

/// By the server's settings, or by the default ones if it does not answer.
async fn calculate_ttl(cache: &Cache, attributes: &MemoryAttributes) -> Result<u64> {
    check_attributes(attributes)?;
    Ok(cache
        .calculate_ttl(attributes)
        .await
        .unwrap_or_else(|_| Policy::DEFAULT.ttl_secs(attributes)))
}

fn convert_cache_error(error: CacheError) -> Error {
    match error {
        CacheError::InvalidArgument(message) | CacheError::WrongType(message) => {
            Error::Invalid(message)
        }
        error => error.into(),
    }
}

impl Client {
    /// The TTL in seconds of a memory with these attributes, without jitter.
    pub async fn calculate_ttl(&self, attributes: &MemoryAttributes) -> Result<u64> {
        calculate_ttl(&self.shared.cache, attributes).await
    }

    /// Extends the TTL of a memory's cached copy as an access does. `None` if it is not cached. The
    /// stored memory does not change.
    pub async fn extend_ttl(&self, id: &str, update: &TtlUpdate) -> Result<Option<TtlExtension>> {
        let key = self.shared.cache.format_memory_key(&self.scope.qualify_id("id", id)?);
        // Redis knows no owner, so Postgres checks it.
        if self.scope.owner.is_some()
            && self.shared.store.read_memories(&self.scope, &[id]).await?.is_empty()
        {
            return Ok(None);
        }
        Ok(self.shared.cache.extend_ttl(&key, update, None).await.ok().flatten())
    }
}

/// A client of the module alone, for values that are not durable. It needs no Postgres, and its keys
/// have no prefix.
#[derive(Clone)]
pub struct CacheClient {
    cache: Arc<Cache>,
    policy: Option<Policy>,
}

impl CacheClient {
    /// Connects in the background. It requires a Tokio runtime.
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self { cache: Arc::new(Cache::new(config)?), policy: None })
    }

    /// Makes `set_value` and `extend_ttl` compute TTLs by `policy`, if there is one, in place of the
    /// server's settings. The server's `max-ttl` still applies.
    pub fn with_policy(self, policy: Option<Policy>) -> Self {
        Self { policy, ..self }
    }

    /// `None` without a policy, and for an archival value, which the server declines.
    fn apply_policy(&self, attributes: &MemoryAttributes) -> Option<u64> {
        self.policy.map(|policy| policy.ttl_secs(attributes)).filter(|seconds| *seconds > 0)
    }

    /// Reads a value, which counts as an access.
    pub async fn get_value(&self, key: &str) -> Result<Option<Bytes>> {
        self.cache.wait_for_first_attempt().await;
        Ok(self.cache.read_value(key).await.map_err(convert_cache_error)?.map(Bytes::from))
    }

    /// The module's health report.
    pub async fn health(&self) -> Result<Health> {
        Ok(self.cache.read_health().await?)
    }

    /// The TTL in seconds of a memory with these attributes, without jitter.
    pub async fn calculate_ttl(&self, attributes: &MemoryAttributes) -> Result<u64> {
        calculate_ttl(&self.cache, attributes).await
    }

    /// Stores a value under a computed TTL. `None` if the module declines it: it is archival, holds
    /// a credential, or does not fit a full server.
    pub async fn set_value(
        &self,
        key: &str,
        value: &[u8],
        attributes: &MemoryAttributes,
    ) -> Result<Option<CacheExpiry>> {
        check_attributes(attributes)?;
        self.cache.wait_for_first_attempt().await;
        self.cache
            .set_value(key, value, attributes, self.apply_policy(attributes))
            .await
            .map_err(convert_cache_error)
    }

    /// Extends the TTL of a value as an access does. `None` if there is no value.
    pub async fn extend_ttl(&self, key: &str, update: &TtlUpdate) -> Result<Option<TtlExtension>> {
        self.cache.wait_for_first_attempt().await;
        let defaults = MemoryAttributes::default();
        let max_seconds = self.apply_policy(&MemoryAttributes {
            kind: update.kind.unwrap_or(defaults.kind),
            importance: update.importance.unwrap_or(defaults.importance),
            accesses: update.accesses.unwrap_or(defaults.accesses),
            ..defaults
        });
        self.cache.extend_ttl(key, update, max_seconds).await.map_err(convert_cache_error)
    }
}
