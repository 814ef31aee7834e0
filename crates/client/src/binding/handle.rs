//! How a binding's handles name clients and sessions.

use hashlink::LruCache;
use parking_lot::Mutex;

use super::arguments::{ArgumentError, Arguments};
use super::value::Receiver;
use crate::{Client, Config, Result};

const MAX_SHARED_CLIENTS: usize = 64;

type ScopeMethod = fn(&Client, &str) -> Result<Client>;

/// The names that lead from a client to a handle's receiver. A binding resolves them again after a
/// fork or a reconnect.
#[derive(Clone, Default)]
pub struct HandlePath {
    /// Each is a method that returns a client in another scope, and its argument.
    scopes: Vec<(ScopeMethod, String)>,
    session_id: Option<String>,
    parent: Option<String>,
}

impl HandlePath {
    /// This path, followed by the arguments `tenant`, `owner`, `kind`, `id` and `parent`. Only
    /// `parent` may be null.
    pub fn extend_path(&self, mut arguments: Arguments) -> Result<Self, ArgumentError> {
        let mut scopes = self.scopes.clone();
        let methods: [(_, ScopeMethod); _] = [
            ("tenant", Client::tenant),
            ("owner", Client::with_owner),
            ("kind", Client::with_kind),
        ];
        for (name, method) in methods {
            scopes.extend(arguments.take_name(name)?.map(|value| (method, value)));
        }
        let (session_id, parent) = (arguments.take_name("id")?, arguments.take_argument("parent")?);
        arguments.check_consumed()?;
        Ok(Self { scopes, session_id, parent })
    }

    /// Validates the names, and returns the client or the session that they lead to.
    pub fn resolve_receiver(&self, client: Client) -> Result<Receiver> {
        let client =
            self.scopes.iter().try_fold(client, |client, (method, name)| method(&client, name))?;
        let Some(id) = &self.session_id else { return Ok(Receiver::Client(client)) };
        let session = self
            .parent
            .iter()
            .try_fold(client.session(id)?, |session, parent| session.with_parent(parent));
        session.map(Receiver::Session)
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
