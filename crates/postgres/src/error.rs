//! Errors.

use tokio_postgres::error::DbError;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a statement failed. Only after [`Error::OutcomeUnknown`] may it have been committed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The URL or a connection parameter is not valid.
    #[error("{0}")]
    InvalidUrl(String),
    /// The server refused the connection, or is not a usable primary.
    #[error("{0}")]
    ConnectionRefused(String),
    /// The server rejected the statement and rolled it back.
    #[error("{}", .0.message())]
    Rejected(Box<DbError>),
    /// The server cannot be reached, or did not respond in time.
    #[error("{0}")]
    Unavailable(String),
    /// A write was sent, and its commit was not confirmed.
    #[error("{0}")]
    OutcomeUnknown(String),
    /// Too many calls already wait for a connection.
    #[error("too many calls are waiting for Postgres")]
    Overloaded,
}

/// An error with its sources, on one line.
pub(crate) fn format_error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let sources = std::iter::successors(Some(error), |error| error.source());
    sources.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
