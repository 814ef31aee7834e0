//! The data types that the store, the cache, the local cache and the policy layer exchange.

mod entry;
mod loaded;
mod memory;
mod metadata_filter;
mod names;
mod scope;
mod session;
mod write;

pub(crate) use entry::EntryBatch;
pub use entry::{BINARY_MARKER, EntryBody, NewEntry, StoredEntry};
pub use loaded::{LoadPolicy, Loaded, Origin};
pub use memory::{Memory, MemoryFilter, MemoryOrder, MemoryUpdate, NewMemory, PrefixFilter};
pub(crate) use memory::{StoredMemory, check_age, check_half_life};
pub(crate) use metadata_filter::MetadataFilter;
pub(crate) use names::{ScopedId, check_name, check_optional_name, check_text, generate_id};
pub(crate) use scope::Scope;
pub(crate) use session::{Head, SessionRef};
pub use session::{Page, PageRange, Row, SessionFilter, SessionInfo, SessionOrder, Tail};
pub(crate) use write::ValidatedWrite;
pub use write::{AppendOptions, EntryKey, SessionWrite, Truncation};

/// Distinguishes a database from all others, including its own restored copies: 16 hex digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct DatabaseId(pub(crate) [u8; 16]);

/// The kinds of cached data that a purge deletes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PurgeKind {
    Session,
    Row,
    Memory,
    /// One value of `get_or_load`.
    Loaded,
    /// All of a tenant's values of `get_or_load` whose ids start with the target's.
    Tenant,
}

/// Cached data older than `version` that must be deleted.
#[derive(Debug, Clone)]
pub(crate) struct Purge {
    pub(crate) kind: PurgeKind,
    pub(crate) target: ScopedId,
    pub(crate) version: u64,
}
