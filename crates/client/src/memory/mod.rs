//! The durable memory store: the policy for reading, writing and caching memories.

mod list;
mod prefetch;
mod recall;
mod ttl;
mod warm;
mod write;

pub use ttl::CacheClient;
pub(crate) use ttl::check_attributes;

use crate::Result;
use crate::error::ensure_valid;

const MAX_IDS: usize = 10_000;

fn check_id_count(parameter: &str, count: usize) -> Result<()> {
    ensure_valid!(
        count <= MAX_IDS,
        "{parameter} has {count} elements, more than the limit of {MAX_IDS}"
    );
    Ok(())
}

/// What a read of memories, or of a session row, must reflect.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Freshness {
    /// Every write that was acknowledged before the read began, whatever happened to Redis.
    #[default]
    Strict,
    /// What Redis holds, which is stale until a lost cache write has been retried.
    Cached,
}
