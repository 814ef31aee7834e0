//! The native side of a client, a session or another receiver of calls. It survives a fork.

use std::sync::{Arc, Weak};

use agemem_client::binding::{CallFuture, HandlePath, Receiver, SharedClients, Value};
use agemem_client::{Attachment, Client, ClientOptions, Config, Cursor, Session};
use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio::task::JoinHandle;

use crate::arguments::convert_arguments;
use crate::errors::{convert_argument_error, convert_error};
use crate::logging::log_warnings;
use crate::runtime::{PerProcess, get_runtime};

static ALL_CLIENTS: Mutex<Vec<Weak<ClientSource>>> = Mutex::new(Vec::new());
static SHARED_CLIENTS: SharedClients<Arc<ClientSource>> = SharedClients::new();
/// The tasks that close collected clients. The process waits for them at exit.
static CLOSING_TASKS: PerProcess<Mutex<Vec<JoinHandle<()>>>> = PerProcess::new();

/// A configuration, and its client in the current process.
struct ClientSource {
    config: Config,
    client: PerProcess<Client>,
}

impl ClientSource {
    fn new(py: Python, config: &Config) -> PyResult<Arc<Self>> {
        let source = Arc::new(Self { config: config.clone(), client: PerProcess::new() });
        source.get_client(py)?;
        let mut all_clients = ALL_CLIENTS.lock();
        all_clients.retain(|source| source.strong_count() > 0);
        all_clients.push(Arc::downgrade(&source));
        Ok(source)
    }

    fn get_client(&self, py: Python) -> PyResult<Client> {
        let create_client = || {
            let runtime =
                get_runtime().map_err(|error| agemem_client::Error::Internal(error.to_string()))?;
            let _runtime_context = runtime.enter();
            Client::new(self.config.clone())
        };
        self.client
            .get_or_create(create_client, Client::clone)
            .map_err(|error| convert_error(py, error))
    }

    fn get_existing_client(&self) -> Option<Client> {
        self.client.get_or_create(|| Err(()), Client::clone).ok()
    }
}

impl Drop for ClientSource {
    fn drop(&mut self) {
        if let (Some(client), Ok(runtime)) = (self.get_existing_client(), get_runtime()) {
            let task = runtime.spawn(async move { client.close().await });
            let add_task = |tasks: &Mutex<Vec<JoinHandle<()>>>| {
                let mut tasks = tasks.lock();
                tasks.retain(|task| !task.is_finished());
                tasks.push(task);
            };
            let _ = CLOSING_TASKS.get_or_create(|| Ok::<_, ()>(Mutex::default()), add_task);
        }
    }
}

#[derive(Clone)]
struct Scope {
    source: Arc<ClientSource>,
    path: HandlePath,
}

impl Scope {
    fn resolve_receiver(&self, py: Python) -> PyResult<Receiver> {
        self.path
            .resolve_receiver(self.source.get_client(py)?)
            .map_err(|error| convert_error(py, error))
    }
}

#[pyclass(frozen, module = "agemem._native")]
pub(crate) struct Handle {
    /// How to resolve the receiver again after a fork. Followers and tickets do not survive one.
    scope: Option<Scope>,
    receiver: PerProcess<(Receiver, tokio::runtime::Handle)>,
}

impl Handle {
    pub(crate) fn from_receiver(receiver: Receiver) -> PyResult<Self> {
        let (handle, runtime) = (Self { scope: None, receiver: PerProcess::new() }, get_runtime()?);
        handle.receiver.get_or_create(|| Ok::<_, PyErr>((receiver, runtime)), |_| ())?;
        Ok(handle)
    }

    fn from_scope(py: Python, scope: Scope) -> PyResult<Self> {
        let receiver = scope.resolve_receiver(py)?;
        Ok(Self { scope: Some(scope), ..Self::from_receiver(receiver)? })
    }

    pub(crate) fn get_receiver(&self, py: Python) -> PyResult<(Receiver, tokio::runtime::Handle)> {
        match self.receiver.get_or_create(|| Err(()), Clone::clone) {
            Ok(receiver) => Ok(receiver),
            Err(()) => {
                let resolved = (self.get_scope(py)?.resolve_receiver(py)?, get_runtime()?);
                self.receiver.get_or_create(|| Ok::<_, PyErr>(resolved), Clone::clone)
            }
        }
    }

    fn get_session(&self, py: Python) -> PyResult<Session> {
        match self.get_receiver(py)?.0 {
            Receiver::Session(session) => Ok(session),
            _ => Err(convert_error(py, agemem_client::Error::Internal("not a session".into()))),
        }
    }

    fn get_scope(&self, py: Python) -> PyResult<Scope> {
        let message = "an iterator of follow() or a running loader cannot be used after a fork";
        self.scope
            .clone()
            .ok_or_else(|| convert_error(py, agemem_client::Error::Invalid(message.into())))
    }
}

#[pymethods]
impl Handle {
    /// A handle in a narrower scope, or to a session.
    fn derive_handle(&self, py: Python, arguments: &Bound<PyDict>) -> PyResult<Self> {
        let Scope { source, path } = self.get_scope(py)?;
        let path = path
            .extend_path(convert_arguments(arguments)?)
            .map_err(|error| convert_argument_error(py, error))?;
        Self::from_scope(py, Scope { source, path })
    }

    fn get_attachment(&self, py: Python) -> PyResult<Option<Py<PyAny>>> {
        let attachment = self.get_session(py)?.get_attachment();
        Ok(attachment.and_then(|value| Some(value.downcast_ref::<Py<PyAny>>()?.clone_ref(py))))
    }

    fn set_attachment(
        &self,
        py: Python,
        cursor: &str,
        value: Py<PyAny>,
        size_bytes: usize,
    ) -> PyResult<bool> {
        let cursor =
            Cursor::parse(cursor.as_bytes()).map_err(|error| convert_error(py, error.into()))?;
        let value: Attachment = Arc::new(value);
        Ok(self.get_session(py)?.set_attachment(&cursor, &value, size_bytes))
    }
}

/// A client for a JSON object of options. With `is_shared`, equal configurations get the same one.
#[pyfunction]
pub(crate) fn create_client(py: Python, options: &[u8], is_shared: bool) -> PyResult<Handle> {
    let config = ClientOptions::from_json(options)
        .and_then(ClientOptions::resolve_config)
        .map_err(|error| convert_error(py, error))?;
    let source = match is_shared {
        true => SHARED_CLIENTS.get_or_create(config, |config| ClientSource::new(py, config))?,
        false => ClientSource::new(py, &config)?,
    };
    log_warnings(py)?;
    Handle::from_scope(py, Scope { source, path: HandlePath::default() })
}

/// Finishes the pending work of every client of this process, unless there is none.
pub(crate) fn prepare_closing() -> Option<CallFuture> {
    let sources: Vec<_> = ALL_CLIENTS.lock().iter().filter_map(Weak::upgrade).collect();
    let clients: Vec<_> =
        sources.iter().filter_map(|source| source.get_existing_client()).collect();
    let closing_tasks = CLOSING_TASKS
        .get_or_create(|| Err(()), |tasks| std::mem::take(&mut *tasks.lock()))
        .unwrap_or_default();
    let has_work = !(clients.is_empty() && closing_tasks.is_empty());
    let close_clients = async move {
        join_all(clients.iter().map(Client::close)).await;
        join_all(closing_tasks).await;
        Ok(Value::Null)
    };
    has_work.then(|| close_clients.boxed())
}
