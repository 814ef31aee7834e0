//! Errors. A failure of Redis is not among them, except in calls about the cache itself.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use agemem_core::InvalidInput;
use agemem_core::cursor::Cursor;

/// The error type of a loader.
pub type LoaderError = Box<dyn std::error::Error + Send + Sync>;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Only after [`Error::OutcomeUnknown`] may a failed write have been stored.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument, an option or a line of input is not valid.
    #[error("{0}")]
    Invalid(String),
    /// The session is not at the cursor that the write requires.
    #[error("conflict: {message}; its cursor is {current}")]
    Conflict {
        /// What the write required.
        message: String,
        /// The session's cursor.
        current: Cursor,
    },
    /// The memory or session row is not at the expected version.
    #[error("conflict: the stored version is {current}")]
    VersionConflict {
        /// Its version.
        current: u64,
    },
    /// An entry's id is already stored with other content.
    #[error("the entry id {0:?} is already stored with other content")]
    IdReused(String),
    /// The history at the cursor was rewritten or erased.
    #[error("the history at this cursor is no longer stored")]
    HistoryGone,
    /// There is no memory with this id.
    #[error("there is no memory with id={0:?}")]
    NotFound(String),
    /// The session has no entry with this id.
    #[error("there is no entry with id={0:?}")]
    EntryNotFound(String),
    /// The session or memory is outside the scope of the owner, or the call spans owners.
    #[error("{0}")]
    OwnerMismatch(String),
    /// Postgres cannot be reached, or did not respond in time.
    #[error("Postgres is unavailable: {0}")]
    Unavailable(String),
    /// The connection to Postgres failed during a write.
    #[error("the write may or may not be stored: {0}")]
    OutcomeUnknown(String),
    /// Too many calls already wait for Postgres.
    #[error("overloaded: more than 10,000 calls are waiting for Postgres")]
    Overloaded,
    /// Postgres rejected the call.
    #[error("Postgres refused: {0}")]
    Database(String),
    /// A call about the cache itself cannot reach it.
    #[error("the Redis cache is unavailable: {0}")]
    CacheUnavailable(String),
    /// A loader failed.
    #[error("the loader failed: {0}")]
    Loader(Arc<dyn std::error::Error + Send + Sync>),
    /// A bug in agemem.
    #[error("internal error in agemem: {0}")]
    Internal(String),
}

/// The category of an [`Error`]. Each binding has one exception class for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// [`Error::Invalid`].
    Invalid,
    /// [`Error::Conflict`] and [`Error::VersionConflict`].
    Conflict,
    /// [`Error::IdReused`].
    IdReused,
    /// [`Error::HistoryGone`].
    HistoryGone,
    /// [`Error::NotFound`] and [`Error::EntryNotFound`].
    NotFound,
    /// [`Error::OwnerMismatch`].
    OwnerMismatch,
    /// [`Error::Unavailable`] and [`Error::CacheUnavailable`].
    Unavailable,
    /// [`Error::OutcomeUnknown`].
    OutcomeUnknown,
    /// [`Error::Overloaded`].
    Overloaded,
    /// [`Error::Database`].
    Database,
    /// [`Error::Loader`].
    Loader,
    /// [`Error::Internal`].
    Internal,
}

impl ErrorKind {
    /// The name of its exception class in the bindings, such as `HistoryGoneError`.
    pub fn get_class_name(self) -> String {
        format!("{self:?}Error")
    }
}

impl Error {
    /// The file `path` cannot be read or written, or is not valid.
    pub(crate) fn from_file(path: &Path, cause: impl Display) -> Self {
        Self::Invalid(format!("{}: {cause}", path.display()))
    }

    /// `owner` is the one that the call named. The message does not disclose the stored owner.
    pub(crate) fn from_owner_mismatch(id: &str, owner: Option<&str>) -> Self {
        let owner = owner.unwrap_or_default();
        Self::OwnerMismatch(format!("id={id:?} does not belong to owner={owner:?}"))
    }

    /// Its category.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Invalid(_) => ErrorKind::Invalid,
            Self::Conflict { .. } | Self::VersionConflict { .. } => ErrorKind::Conflict,
            Self::IdReused(_) => ErrorKind::IdReused,
            Self::HistoryGone => ErrorKind::HistoryGone,
            Self::NotFound(_) | Self::EntryNotFound(_) => ErrorKind::NotFound,
            Self::OwnerMismatch(_) => ErrorKind::OwnerMismatch,
            Self::Unavailable(_) | Self::CacheUnavailable(_) => ErrorKind::Unavailable,
            Self::OutcomeUnknown(_) => ErrorKind::OutcomeUnknown,
            Self::Overloaded => ErrorKind::Overloaded,
            Self::Database(_) => ErrorKind::Database,
            Self::Loader(_) => ErrorKind::Loader,
            Self::Internal(_) => ErrorKind::Internal,
        }
    }
}

impl From<InvalidInput> for Error {
    fn from(invalid: InvalidInput) -> Self {
        Self::Invalid(invalid.0)
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! ensure_valid {
    ($condition:expr, $($message:tt)+) => {
        let is_valid: bool = $condition;
        if !is_valid {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure_valid;
