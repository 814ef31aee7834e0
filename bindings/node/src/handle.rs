//! The native side of a client, a session or another receiver of calls.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use agemem_client::binding::{HandlePath, Receiver};
use agemem_client::{Client, ClientOptions, Config, Error, Result, Session};

use crate::runtime::get_runtime;

/// A configuration, and its client while that is open. Handles hold this in place of the client, so
/// closing the connections does not wait for the garbage collector.
pub(crate) struct ClientSource {
    options: ClientOptions,
    /// Empty until a client could be created: a build may lack the variables and files it needs.
    config: OnceCell<Config>,
    client: RefCell<Option<Client>>,
}

impl ClientSource {
    pub(crate) fn new(options: ClientOptions) -> Self {
        Self { options, config: OnceCell::new(), client: RefCell::default() }
    }

    /// Creates the client if it is not open.
    pub(crate) fn get_client(&self) -> Result<Client> {
        if let Some(client) = self.get_open_client() {
            return Ok(client);
        }
        let resolve_config = || self.options.clone().resolve_config();
        self.open_client(&self.config.get().cloned().map_or_else(resolve_config, Ok)?)
    }

    pub(crate) fn open_client(&self, config: &Config) -> Result<Client> {
        let _runtime_context = get_runtime()?.enter();
        let client = Client::new(config.clone())?;
        self.config.get_or_init(|| config.clone());
        self.client.replace(Some(client.clone()));
        Ok(client)
    }

    pub(crate) fn get_open_client(&self) -> Option<Client> {
        self.client.borrow().clone()
    }
}

impl Drop for ClientSource {
    fn drop(&mut self) {
        if let (Some(client), Ok(runtime)) = (self.client.take(), get_runtime()) {
            runtime.spawn(async move { client.close().await });
        }
    }
}

/// The names from which a client or a session is resolved for each call.
pub(crate) struct Scope {
    pub(crate) source: Rc<ClientSource>,
    pub(crate) path: HandlePath,
}

impl Scope {
    fn resolve_receiver(&self) -> Result<Receiver> {
        self.path.resolve_receiver(self.source.get_client()?)
    }
}

enum Target {
    Scope(Scope),
    /// Empty once it has been released.
    Receiver(RefCell<Option<Receiver>>),
}

/// What JavaScript names as the receiver of a call.
pub struct Handle(Target);

impl Handle {
    /// Validates the names in `scope` if its client is open. Each call validates them too.
    pub(crate) fn from_scope(scope: Scope) -> Result<Self> {
        if let Some(client) = scope.source.get_open_client() {
            scope.path.resolve_receiver(client)?;
        }
        Ok(Self(Target::Scope(scope)))
    }

    pub(crate) fn from_receiver(receiver: Receiver) -> Self {
        Self(Target::Receiver(RefCell::new(Some(receiver))))
    }

    pub(crate) fn get_scope(&self) -> Result<&Scope> {
        match &self.0 {
            Target::Scope(scope) => Ok(scope),
            Target::Receiver(_) => Err(Error::Internal("the handle is not a client's".into())),
        }
    }

    pub(crate) fn resolve_receiver(&self) -> Result<Receiver> {
        match &self.0 {
            Target::Scope(scope) => scope.resolve_receiver(),
            Target::Receiver(receiver) => (receiver.borrow().clone())
                .ok_or_else(|| Error::Internal("the handle has been released".into())),
        }
    }

    pub(crate) fn resolve_session(&self) -> Result<Session> {
        match self.resolve_receiver()? {
            Receiver::Session(session) => Ok(session),
            _ => Err(Error::Internal("the handle is not a session's".into())),
        }
    }

    /// Drops the receiver, or the client of a scope. Calls in progress keep their own reference.
    pub(crate) fn release_receiver(&self) {
        let _runtime_context = get_runtime().map(|runtime| runtime.enter());
        match &self.0 {
            Target::Scope(scope) => drop(scope.source.client.take()),
            Target::Receiver(receiver) => drop(receiver.take()),
        }
    }
}
