//! Converting the errors of Postgres, and those that the SQL functions raise.

use agemem_postgres::{Error as PostgresError, QueryFailure};
use tokio_postgres::error::{DbError, SqlState};

use crate::Error;

impl From<PostgresError> for Error {
    fn from(error: PostgresError) -> Self {
        match error {
            PostgresError::InvalidUrl(message) => Self::Invalid(message),
            PostgresError::ConnectionRefused(message) => Self::Database(message),
            PostgresError::Rejected(error) => convert_rejection(&error),
            PostgresError::Unavailable(message) => Self::Unavailable(message),
            PostgresError::OutcomeUnknown(message) => Self::OutcomeUnknown(message),
            PostgresError::Overloaded => Self::Overloaded,
        }
    }
}

impl From<QueryFailure> for Error {
    fn from(failure: QueryFailure) -> Self {
        PostgresError::from(failure).into()
    }
}

/// The server's time in Unix microseconds, if it refused a write that was sent before an erasure.
pub(super) fn parse_fence_time(error: &PostgresError) -> Option<u64> {
    match error {
        PostgresError::Rejected(error) if error.code().code() == "AG008" => {
            error.detail()?.parse().ok()
        }
        _ => None,
    }
}

fn convert_rejection(error: &DbError) -> Error {
    let (message, detail) = (error.message().to_owned(), error.detail().unwrap_or_default());
    match error.code().code() {
        "AG001" => match detail.parse() {
            Ok(current) => Error::VersionConflict { current },
            Err(_) => detail
                .parse()
                .map_or_else(Error::from, |current| Error::Conflict { message, current }),
        },
        "AG002" => Error::HistoryGone,
        "AG003" => Error::IdReused(detail.into()),
        "AG004" => Error::OutcomeUnknown(message),
        "AG005" => Error::NotFound(detail.into()),
        "AG006" | "22023" => Error::Invalid(message),
        "AG009" => Error::EntryNotFound(detail.into()),
        "AG007" => Error::OwnerMismatch(message),
        // Only metadata is converted from text by Postgres, whose `jsonb` is narrower than JSON.
        "22P02" | "22P05" | "22003" => {
            Error::Invalid(format!("metadata cannot be stored: {message}"))
        }
        _ if *error.code() == SqlState::UNIQUE_VIOLATION && error.table() == Some("entries") => {
            Error::Invalid("an entry id occurs twice in the history".into())
        }
        _ => Error::Database(message),
    }
}
