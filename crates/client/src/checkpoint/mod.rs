//! The log of a LangGraph thread, stored in a session. [`agemem_core::checkpoint`] has its rules.
//!
//! Every read validates the cached index against Postgres, and every append expects the index's
//! cursor. So an outdated index costs a round trip, and never a wrong result.

mod listing;
mod log;
mod queue;
mod rewrite;

pub use agemem_core::checkpoint::{
    Blob, Change, ChannelHistory, Checkpoint, CheckpointRange, NewCheckpoint, Node, Removal,
    Transcript, TranscriptWrite, Version, Write,
};
pub use listing::{CheckpointListing, Threads};
pub use log::{CheckpointLog, LogPosition};
pub use queue::{ChangeOptions, ChangeOutcome};
