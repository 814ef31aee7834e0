//! Finding a call in the table.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

use super::arguments::{ArgumentError, Arguments};
use super::calls::{self, CallFuture};
use super::value::{EntryList, Receiver, Value};
use crate::{Cursor, Error, Session};

/// The parameters of session calls that may be cursors.
const CURSOR_PARAMETERS: [&str; 6] = ["after", "at", "cursor", "expected", "level", "upto"];

fn parse_partial_cursor((name, value): &(String, Value)) -> Option<Cursor> {
    let Value::Text(text) = value else { return None };
    // The text is searched first, so that a full cursor is not parsed twice.
    let is_candidate = CURSOR_PARAMETERS.contains(&&**name)
        && text.starts_with('{')
        && !text.contains(r#""chain":"#);
    is_candidate.then(|| text.parse().ok())?.filter(Cursor::is_partial)
}

/// Resolves the partial cursors among `arguments`, and then runs the call.
async fn run_with_full_cursors(
    session: Session,
    name: String,
    mut arguments: Arguments,
) -> crate::Result<Value> {
    for argument in &mut arguments.0 {
        if let Some(cursor) = parse_partial_cursor(argument) {
            argument.1 = Value::Text(session.resolve_cursor(cursor).await?.to_string());
        }
    }
    match calls::session::prepare_call(session, &name, arguments) {
        Ok(call) => call.await,
        Err(ArgumentError::Invalid(error)) => Err(error),
        Err(ArgumentError::WrongType(message) | ArgumentError::OutOfRange(message)) => {
            Err(Error::Invalid(message))
        }
    }
}

/// What a call of `items` will probably return. A binding can convert it while it waits for Postgres.
pub struct ItemPrediction {
    session: Session,
    limit: usize,
}

impl ItemPrediction {
    /// The entries in the local cache. They are not validated, so only those that the call's result
    /// also holds may be returned.
    pub fn get_entries(&self) -> Option<EntryList> {
        Some(self.session.convert_tail(self.session.get_local_tail(self.limit)?))
    }
}

/// The receiver and the name of every call in the table.
pub fn list_calls() -> impl Iterator<Item = (&'static str, &'static str)> {
    let tables = [
        ("client", calls::client::NAMES),
        ("session", calls::session::NAMES),
        ("cache", calls::cache::NAMES),
        ("follower", calls::follower::NAMES),
        ("listing", calls::listing::NAMES),
        ("ticket", calls::ticket::NAMES),
    ];
    tables.into_iter().flat_map(|(receiver, names)| names.iter().map(move |name| (receiver, *name)))
}

impl Receiver {
    /// `Some` if the call returns a session's last entries as [`Value::Items`].
    pub fn predict_items(&self, name: &str, arguments: &Arguments) -> Option<ItemPrediction> {
        let (Self::Session(session), "items") = (self, name) else { return None };
        let limit =
            match ["limit", "max_entries", "max_tokens"].map(|name| arguments.get_value(name)) {
                [Value::Integer(limit), ..] => usize::try_from(*limit).ok()?,
                [Value::Null, Value::Null, Value::Null] => usize::MAX,
                _ => return None,
            };
        Some(ItemPrediction { session: session.clone(), limit })
    }

    /// Converts the arguments of the call `name`, and returns it unstarted. It must be
    /// polled within a Tokio runtime. A panic becomes [`Error::Internal`].
    pub fn prepare_call(
        self,
        name: &str,
        arguments: Arguments,
    ) -> Result<CallFuture, ArgumentError> {
        let call = match self {
            Self::Client(client) => calls::client::prepare_call(client, name, arguments),
            Self::Session(session)
                if arguments.0.iter().find_map(parse_partial_cursor).is_some() =>
            {
                Ok(run_with_full_cursors(session, name.into(), arguments).boxed())
            }
            Self::Session(session) => calls::session::prepare_call(session, name, arguments),
            Self::Cache(cache) => calls::cache::prepare_call(cache, name, arguments),
            Self::Follower(follower) => calls::follower::prepare_call(follower, name, arguments),
            Self::Listing(listing) => calls::listing::prepare_call(listing, name, arguments),
            Self::Ticket(ticket) => calls::ticket::prepare_call(ticket, name, arguments),
        }?;
        let convert_panic = |panic: Box<dyn std::any::Any + Send>| {
            let message = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            Err(Error::Internal(message.unwrap_or("a panic").into()))
        };
        Ok(AssertUnwindSafe(call)
            .catch_unwind()
            .map(move |result| result.unwrap_or_else(convert_panic))
            .boxed())
    }
}
