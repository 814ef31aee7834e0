//! What calls on memories take and return.

use std::time::{Duration, SystemTime};

use agemem_core::entry;
use agemem_core::ttl::{DEFAULT_HALF_LIFE_DAYS, Importance};

use super::{check_optional_name, check_text};
use crate::error::ensure_valid;
use crate::{Error, MemoryType, Result};

const MAX_METADATA_BYTES: usize = 16 << 20;
/// Postgres returns a number with all its digits, so `1e99999` would be too long to decode.
const MAX_EXPONENT: u32 = 324;

/// A stored memory.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Memory {
    /// Its id, unique within the tenant.
    pub id: String,
    /// Its owner.
    pub owner: Option<String>,
    /// Its text.
    pub content: String,
    /// Its type.
    pub kind: MemoryType,
    /// From 0 to 1.
    pub importance: f64,
    /// Days in which its retention halves.
    pub half_life_days: f64,
    /// Whether it must stay out of the cache.
    pub sensitive: bool,
    /// Increases with every change.
    pub version: u64,
    /// When it was formed.
    pub formed_at: SystemTime,
    /// When its id was first stored. A replacement keeps it.
    pub created_at: SystemTime,
    /// How often it has been recalled. Only listings and searches set it.
    pub accesses: Option<u64>,
    /// A JSON object to filter by.
    pub metadata: Option<String>,
    /// When it is deleted.
    pub expires_at: Option<SystemTime>,
    /// The time that `expires_at` was last set from, and that a renewal counts again.
    pub expires_in: Option<Duration>,
    /// When its cached copy expires. Only writes set it, and only if Redis stored the memory.
    pub cached_until: Option<SystemTime>,
    /// Its text relevance to the query, above 0. Only searches set it.
    pub score: Option<f64>,
}

impl Memory {
    /// Days since it was formed.
    pub fn get_age_days(&self) -> f64 {
        self.formed_at.elapsed().unwrap_or_default().as_secs_f64() / 86_400.0
    }
}

/// A memory with its access count in Postgres.
#[derive(Debug, Clone)]
pub(crate) struct StoredMemory {
    pub(crate) memory: Memory,
    pub(crate) access_count: u64,
    /// The kind of [`Client::with_kind`](crate::Client::with_kind), or empty.
    pub(crate) adapter_kind: String,
}

impl StoredMemory {
    pub(crate) fn into_listed(self) -> Memory {
        Memory { accesses: Some(self.access_count), ..self.memory }
    }
}

/// A memory to store.
#[derive(Debug, Clone, PartialEq)]
pub struct NewMemory {
    /// Its text, up to 64 MiB.
    pub content: String,
    /// Generated if not given. A memory that has this id is replaced.
    pub id: Option<String>,
    /// As [`Client::with_owner`](crate::Client::with_owner).
    pub owner: Option<String>,
    /// Episodic by default.
    pub kind: MemoryType,
    /// From 0 to 1; 0.5 by default.
    pub importance: f64,
    /// 7 by default.
    pub half_life_days: f64,
    /// Its age when it is stored.
    pub age_days: f64,
    /// Keeps it out of the cache.
    pub sensitive: bool,
    /// A JSON object of up to 16 MiB to filter by.
    pub metadata: Option<String>,
    /// After this time it is never returned, and is then deleted.
    pub expires_in: Option<Duration>,
}

impl NewMemory {
    /// As `expires_in`, it removes an expiry, or keeps a consolidation from taking that of its sources.
    pub const NO_EXPIRY: Duration = Duration::MAX;

    /// A memory with the default attributes.
    pub fn new(content: impl Into<String>) -> Self {
        Self {
            content: content.into(),
            id: None,
            owner: None,
            kind: MemoryType::default(),
            importance: Importance::default().get(),
            half_life_days: DEFAULT_HALF_LIFE_DAYS,
            age_days: 0.0,
            sensitive: false,
            metadata: None,
            expires_in: None,
        }
    }

    pub(crate) fn count_bytes(&self) -> usize {
        self.content.len() + self.metadata.as_ref().map_or(0, String::len)
    }

    pub(crate) fn validate_fields(&self) -> Result<()> {
        check_age(self.age_days)?;
        check_optional_name("id", self.id.as_deref())?;
        check_content(&self.content)?;
        Importance::new(self.importance)?;
        check_half_life(self.half_life_days)?;
        check_metadata(self.metadata.as_deref())
    }
}

/// What to change in a memory. Its age and access count stay.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct MemoryUpdate {
    /// New text.
    pub content: Option<String>,
    /// As [`Client::with_owner`](crate::Client::with_owner).
    pub owner: Option<String>,
    /// A new type.
    pub kind: Option<MemoryType>,
    /// A new importance.
    pub importance: Option<f64>,
    /// A new half-life.
    pub half_life_days: Option<f64>,
    /// Whether it must stay out of the cache.
    pub sensitive: Option<bool>,
    /// New metadata, in place of the old.
    pub metadata: Option<String>,
    /// A new expiry, counted from now, or [`NewMemory::NO_EXPIRY`].
    pub expires_in: Option<Duration>,
    /// Fail with [`Error::VersionConflict`] unless this is the stored version.
    pub expected_version: Option<u64>,
}

impl MemoryUpdate {
    pub(crate) fn validate_fields(&self) -> Result<()> {
        self.content.as_deref().map(check_content).transpose()?;
        self.importance.map(Importance::new).transpose()?;
        self.half_life_days.map(check_half_life).transpose()?;
        check_metadata(self.metadata.as_deref())
    }
}

/// The order of a listing of memories.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum MemoryOrder {
    /// By id.
    #[default]
    Id,
    /// The most recently formed first, and then by id.
    Recent,
}

/// Which memories to list or search.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemoryFilter {
    /// As [`Client::with_owner`](crate::Client::with_owner).
    pub owner: Option<String>,
    /// Only those of this type.
    pub kind: Option<MemoryType>,
    /// Only those whose metadata contains this JSON object. In place of a value it may have
    /// comparisons, as in `{"stars":{"$gte":3}}`: `$eq`, `$ne`, `$gt`, `$gte`, `$lt` and `$lte`.
    pub metadata: Option<String>,
    /// Only those whose id starts with this.
    pub prefix: Option<String>,
    /// Only those whose id sorts after this one: the last id of the previous page by id.
    pub after: Option<String>,
    /// The maximum number of memories; 100 by default.
    pub limit: usize,
    /// How many memories to skip.
    pub offset: usize,
    /// The order of a listing. A search ignores it.
    pub order: MemoryOrder,
}

impl Default for MemoryFilter {
    fn default() -> Self {
        Self {
            owner: None,
            kind: None,
            metadata: None,
            prefix: None,
            after: None,
            limit: 100,
            offset: 0,
            order: MemoryOrder::Id,
        }
    }
}

impl MemoryFilter {
    pub(crate) fn validate_fields(&self) -> Result<()> {
        check_text("prefix", self.prefix.as_deref())?;
        check_text("after", self.after.as_deref())?;
        ensure_valid!(
            self.after.is_none() || self.order == MemoryOrder::Id,
            r#"after requires order="id": page order="recent" with offset"#
        );
        check_metadata(self.metadata.as_deref())
    }
}

/// Which starts of memory ids to list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PrefixFilter {
    /// As [`Client::with_owner`](crate::Client::with_owner).
    pub owner: Option<String>,
    /// Only those that start with this. The delimiter is searched for after it.
    pub prefix: Option<String>,
    /// Only those that sort after this one: the last of the previous page.
    pub after: Option<String>,
    /// The maximum number of prefixes; 100 by default.
    pub limit: usize,
}

impl Default for PrefixFilter {
    fn default() -> Self {
        Self { owner: None, prefix: None, after: None, limit: 100 }
    }
}

impl PrefixFilter {
    pub(crate) fn validate_fields(&self) -> Result<()> {
        check_text("prefix", self.prefix.as_deref())?;
        check_text("after", self.after.as_deref())
    }
}

fn check_content(content: &str) -> Result<()> {
    let length = content.len();
    ensure_valid!(
        length <= entry::MAX_BYTES,
        "content has {length} bytes, more than the limit of 64 MiB"
    );
    Ok(())
}

pub(crate) fn check_age(days: f64) -> Result<()> {
    ensure_valid!((0.0..=1e6).contains(&days), "age_days={days} must be from 0 to 1000000");
    Ok(())
}

pub(crate) fn check_half_life(days: f64) -> Result<()> {
    ensure_valid!(
        (1e-6..=1e6).contains(&days),
        "half_life_days={days} must be from 0.000001 to 1000000"
    );
    Ok(())
}

fn check_metadata(metadata: Option<&str>) -> Result<()> {
    let Some(metadata) = metadata else { return Ok(()) };
    let length = metadata.len();
    ensure_valid!(
        length <= MAX_METADATA_BYTES,
        "metadata has {length} bytes, more than the limit of 16 MiB"
    );
    entry::validate_json(metadata.as_bytes())
        .map_err(|cause| Error::Invalid(format!("metadata is {cause}")))?;
    ensure_valid!(metadata.trim_start().starts_with('{'), "metadata must be a JSON object");
    ensure_valid!(
        !has_large_exponent(metadata),
        "metadata has a number whose exponent is beyond the limit of {MAX_EXPONENT}"
    );
    Ok(())
}

/// `json` is valid JSON.
fn has_large_exponent(json: &str) -> bool {
    let (mut is_in_string, mut is_escaped, mut exponent) = (false, false, None);
    json.bytes().any(|byte| {
        match (is_in_string, byte) {
            _ if is_escaped => is_escaped = false,
            (_, b'"') => is_in_string = !is_in_string,
            (true, _) => is_escaped = byte == b'\\',
            (_, b'e' | b'E') => exponent = Some(0),
            (_, b'0'..=b'9') => {
                exponent = exponent.map(|value| 10 * value + u32::from(byte - b'0'))
            }
            (_, b'+' | b'-') => {}
            _ => exponent = None,
        }
        exponent > Some(MAX_EXPONENT)
    })
}
