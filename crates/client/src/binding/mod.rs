//! What every language binding shares: one table of calls, whose arguments and results are
//! [`Value`]s. A binding converts values, and waits for the call in its own way.

mod arguments;
mod calls;
mod results;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hashlink::LruCache;
use parking_lot::Mutex;

pub use agemem_postgres::SocketPoller;
pub use arguments::ArgumentError;
pub use calls::convert_memory_attributes;

use crate::{
    CacheClient, Client, Config, Cursor, EntryBody, Error, Follower, LoadTicket, NewEntry, Result,
    Session,
};

const MAX_SHARED_CLIENTS: usize = 64;

/// An argument or a result.
pub enum Value {
    /// An absent argument or result.
    Null,
    /// A boolean.
    Bool(bool),
    /// An integer.
    Integer(i64),
    /// A number.
    Float(f64),
    /// A string.
    Text(String),
    /// A byte string.
    Bytes(Bytes),
    /// A list.
    List(Vec<Value>),
    /// An argument of a type that no call accepts, with the name of that type.
    Unsupported(String),
    /// An argument: entries that the binding has encoded.
    NewEntries(Vec<NewEntry>),
    /// A result: a cursor.
    Cursor(Cursor),
    /// A result: a point in time.
    Time(SystemTime),
    /// A result: JSON text to decode.
    Json(String),
    /// A result: an object of the named class, with its fields in order.
    Record(&'static str, Vec<(&'static str, Value)>),
    /// A result: entries that are converted on demand.
    Entries(EntryList),
    /// A result: entries to decode at once.
    Items(EntryList),
    /// A result: an object with calls of its own.
    Receiver(Receiver),
}

/// Entries that a read has returned.
pub struct EntryList {
    /// Their exact bytes.
    pub entries: Vec<EntryBody>,
    /// The session whose local cache holds them, and the lowest seq of its tail among them.
    cached_range: Option<(Session, u64)>,
}

impl EntryList {
    /// Whether a decoded form that is attached to an entry can serve later reads.
    pub fn is_cached(&self) -> bool {
        self.cached_range.is_some()
    }

    /// Makes the local cache count the decoded forms that have been attached to the entries.
    pub fn record_decoded(&self) {
        if let Some((session, first_seq)) = &self.cached_range {
            session.record_decoded(*first_seq);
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

/// The object that a call is made on.
#[derive(Clone)]
pub enum Receiver {
    /// A client, possibly of a tenant.
    Client(Client),
    /// A session.
    Session(Session),
    /// A client of the module alone.
    Cache(CacheClient),
    /// The result of `follow`.
    Follower(Arc<tokio::sync::Mutex<Follower>>),
    /// The right to run a loader, until it is completed.
    Ticket(Arc<Mutex<Option<LoadTicket>>>),
}

/// A call in progress. Dropping it cancels the call.
pub type CallFuture = BoxFuture<'static, Result<Value>>;

impl Receiver {
    /// `Some` if the call returns a session's last entries as [`Value::Items`].
    pub fn predict_items(&self, name: &str, arguments: &[Value]) -> Option<ItemPrediction> {
        let (Self::Session(session), "items") = (self, name) else { return None };
        let limit = match arguments {
            [Value::Integer(limit), ..] => usize::try_from(*limit).ok()?,
            [Value::Null, Value::Null, Value::Null, ..] => usize::MAX,
            _ => return None,
        };
        Some(ItemPrediction { session: session.clone(), limit })
    }

    /// Converts the positional arguments of the call `name`, and returns it unstarted. It must be
    /// polled within a Tokio runtime. A panic becomes [`Error::Internal`].
    pub fn prepare_call(
        self,
        name: &str,
        arguments: Vec<Value>,
    ) -> Result<CallFuture, ArgumentError> {
        let call = match self {
            Self::Client(client) => calls::prepare_client_call(client, name, arguments),
            Self::Session(session) => calls::prepare_session_call(session, name, arguments),
            Self::Cache(cache) => calls::prepare_cache_call(cache, name, arguments),
            Self::Follower(follower) => calls::prepare_follower_call(follower, name, arguments),
            Self::Ticket(ticket) => calls::prepare_ticket_call(ticket, name, arguments),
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

/// One client for each configuration, so that creating an adapter for each request opens no
/// connection. `T` is the binding's wrapper of a client.
pub struct SharedClients<T>(Mutex<Option<LruCache<Config, T>>>);

impl<T: Clone> SharedClients<T> {
    /// An empty registry.
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// The client for `config`, which `create_client` makes on first use.
    pub fn get_or_create<E>(
        &self,
        config: Config,
        create_client: impl FnOnce(&Config) -> Result<T, E>,
    ) -> Result<T, E> {
        if let Some(client) = self.0.lock().as_mut().and_then(|clients| clients.get(&config)) {
            return Ok(client.clone());
        }
        let client = create_client(&config)?;
        self.0
            .lock()
            .get_or_insert_with(|| LruCache::new(MAX_SHARED_CLIENTS))
            .insert(config, client.clone());
        Ok(client)
    }
}

impl<T: Clone> Default for SharedClients<T> {
    fn default() -> Self {
        Self::new()
    }
}
