//! The log of a LangGraph thread, over opaque blobs: its records, the index that replaying them
//! builds, and the records that each change adds. `record.rs` describes the stored format.

mod compaction;
mod definitions;
mod index;
mod put;
mod record;
mod transcript;
mod value;
mod writer;

pub use compaction::{Removal, build_segment, rebuild_log, start_empty_segment};
pub use index::{CheckpointRange, ThreadIndex};
pub use put::{Change, NewCheckpoint};
pub use record::get_segment_offset;
pub use transcript::{Transcript, TranscriptWrite};
pub use value::{Blob, ChannelHistory, Checkpoint, Node, Version, Write};
pub use writer::RecordWriter;

/// Why the log cannot answer a query or take a change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LogError {
    /// The answer may be in a segment that the index has not loaded.
    NotLoaded,
    /// An argument is not valid.
    Invalid(String),
    /// The stored records are not valid.
    Damaged(&'static str),
    /// Another writer has appended to a transcript.
    TranscriptConflict(String),
    /// No stored checkpoint has the versions of these channels, whose values were omitted.
    MissingValues(Vec<String>),
}

type Result<T> = std::result::Result<T, LogError>;

/// A namespace, and the id of a checkpoint or a transcript.
type Key = (String, String);

fn to_key(namespace: &str, id: &str) -> Key {
    (namespace.into(), id.into())
}
