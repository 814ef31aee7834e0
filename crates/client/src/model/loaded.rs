//! What `get_or_load` takes and returns.

use std::time::Duration;

use bytes::Bytes;

use crate::Result;
use crate::error::ensure_valid;

/// How loaded data is cached.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LoadPolicy {
    /// How long it is fresh.
    pub ttl: Duration,
    /// How long after that it is still served, while one caller refreshes it or the loader fails.
    pub stale: Duration,
    /// How long "not found" is cached.
    pub absent_ttl: Duration,
    /// The fraction by which the TTL is spread either way.
    pub jitter: f64,
    /// Whether shared HTTP caches may store it.
    pub public: bool,
    /// After this time, the lease of a running loader passes to another caller.
    pub load_timeout: Duration,
}

impl LoadPolicy {
    /// Fresh for exactly `ttl`, never stale and private, with 30 seconds for "not found" and for
    /// the loader.
    pub fn new(ttl: Duration) -> Self {
        let (absent_ttl, load_timeout) = (Duration::from_secs(30), Duration::from_secs(30));
        Self { ttl, stale: Duration::ZERO, absent_ttl, jitter: 0.0, public: false, load_timeout }
    }

    /// Sets how long it may be served stale.
    pub fn with_stale(self, stale: Duration) -> Self {
        Self { stale, ..self }
    }

    pub(crate) fn validate_fields(&self) -> Result<()> {
        let Self { ttl, jitter, load_timeout, .. } = self;
        ensure_valid!(ttl.as_millis() > 0, "ttl={ttl:?} must be at least 1 ms");
        ensure_valid!(
            load_timeout.as_millis() > 0,
            "load_timeout={load_timeout:?} must be at least 1 ms"
        );
        ensure_valid!((0.0..=1.0).contains(jitter), "jitter={jitter} must be from 0 to 1");
        Ok(())
    }
}

/// Where a value came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The cache, within its TTL.
    Fresh,
    /// The cache, past its TTL.
    Stale,
    /// A loader in this process.
    Loader,
    /// Another caller's loader, which this one waited for.
    Awaited,
}

/// The result of `get_or_load`.
#[derive(Debug, Clone, PartialEq)]
pub struct Loaded {
    /// `None` for "not found".
    pub value: Option<Bytes>,
    /// Where it came from.
    pub origin: Origin,
    /// The time since it was loaded, for the `Age` header.
    pub age: Duration,
    pub(crate) policy: LoadPolicy,
}

impl Loaded {
    /// The matching `Cache-Control` header.
    pub fn cache_control(&self) -> String {
        let LoadPolicy { ttl, stale, absent_ttl, public, .. } = self.policy;
        let scope = if public { "public" } else { "private" };
        match (&self.value, stale.as_secs()) {
            (Some(value), _) if agemem_core::entry::contains_credential(value) => "no-store".into(),
            (None, _) => format!("{scope}, max-age={}", absent_ttl.as_secs()),
            (_, 0) => format!("{scope}, max-age={}", ttl.as_secs()),
            (_, stale) => format!(
                "{scope}, max-age={}, stale-while-revalidate={stale}, stale-if-error={stale}",
                ttl.as_secs()
            ),
        }
    }

    /// The `ETag` header: a hash of the value, in quotes.
    pub fn etag(&self) -> Option<String> {
        self.value.as_ref().map(|value| format!("\"{:032x}\"", xxhash_rust::xxh3::xxh3_128(value)))
    }
}
