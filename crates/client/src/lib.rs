//! Conversation history and memories for AI agents. Postgres is the only durable store. A local
//! cache and Redis with the agemem module make reads fast, and either may fail at any moment.
//!
//! ```no_run
//! use agemem_client::{Client, Config, Level};
//!
//! # async fn run_example() -> agemem_client::Result<()> {
//! let config = Config::new("postgres://localhost/agents").with_redis("redis://localhost");
//! let client = Client::connect(config).await?;
//! let session = client.session("s1")?;
//! session.append([r#"{"role":"user","content":"Hello"}"#]).await?;
//! let tail = session.tail(50, Level::Strict).await?;
//! assert_eq!(tail.entries.len(), 1);
//! # Ok(()) }
//! ```
//!
//! The modules `store` (SQL), `cache` (Redis commands) and `local` import neither each other nor
//! `state`, and none of these imports the policy modules: `session`, `checkpoint`, `memory`, `read_through`, `retention` and `archive`.

mod archive;
pub mod binding;
mod cache;
pub mod checkpoint;
mod client;
mod doctor;
mod error;
pub mod jsonl;
mod local;
mod maintenance;
mod memory;
mod metrics;
mod model;
mod options;
mod read_through;
mod retention;
mod session;
mod state;
mod store;

pub use agemem_core::cursor::Cursor;
pub use agemem_core::ttl::{Importance, MemoryAttributes, MemoryType};
pub use agemem_core::window::Budget;
pub use archive::ArchiveCounts;
pub use bytes::Bytes;
pub use cache::{
    AdaptiveHealth, CacheExpiry, EventCounts, Health, KeyStats, PeriodHealth, SessionHealth,
    TtlExtension, TtlUpdate,
};
pub use client::Client;
pub use doctor::{Check, CheckStatus};
pub use error::{Error, ErrorKind, LoaderError, Result};
pub use local::Attachment;
pub use memory::{CacheClient, Freshness};
pub use metrics::Stats;
pub use model::{
    AppendOptions, BINARY_MARKER, EntryBody, EntryKey, LoadPolicy, Loaded, Memory, MemoryFilter,
    MemoryOrder, MemoryUpdate, NewEntry, NewMemory, Origin, Page, PageRange, PrefixFilter, Row,
    SessionFilter, SessionInfo, SessionOrder, SessionWrite, StoredEntry, Tail, Truncation,
};
pub use options::{ClientOptions, Config, SessionBlock};
pub use read_through::{LoadStep, LoadTicket};
pub use retention::Erased;
pub use session::{Follower, Imported, Level, Session, Snapshot, Window};
pub use store::SCHEMA_VERSION;

/// This release as major * 10000 + minor * 100 + patch, as the module and the schema state versions.
const VERSION_NUMBER: u64 = {
    const fn parse_part(part: &str) -> u64 {
        let Ok(number) = u64::from_str_radix(part, 10) else {
            panic!("a version has numeric parts")
        };
        number
    }
    parse_part(env!("CARGO_PKG_VERSION_MAJOR")) * 10_000
        + parse_part(env!("CARGO_PKG_VERSION_MINOR")) * 100
        + parse_part(env!("CARGO_PKG_VERSION_PATCH"))
};

fn format_version(number: u64) -> String {
    format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100)
}
