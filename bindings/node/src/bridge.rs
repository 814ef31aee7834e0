//! The one native object of each JavaScript thread: its clients and its calls in progress.

#![expect(missing_docs, reason = "`napi` generates undocumented public items")]

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use agemem_client::binding::{self, CallFuture, HandlePath, Receiver, SharedClients, Value};
use agemem_client::{
    Attachment, CacheClient, Client, ClientOptions, Config, Cursor, Error, NewEntry,
};
use agemem_core::entry;
use async_task::{Runnable, Task};
use futures_util::FutureExt;
use futures_util::future::join_all;
use napi::bindgen_prelude::*;
use napi_derive::napi;
use parking_lot::Mutex;

use crate::arguments::convert_arguments;
use crate::handle::{ClientSource, Handle, Scope};
use crate::hooks::{EventSender, Fallible, Hooks};
use crate::results::ResultConverter;
use crate::runtime::{get_runtime, take_warnings};
use crate::templates::{TemplateGuard, Templates};
use crate::ttl::read_policy;

#[napi]
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
#[napi]
pub const MAX_DEPTH: u32 = entry::MAX_DEPTH as u32;
#[napi]
pub const MAX_ENTRY_BYTES: u32 = entry::MAX_BYTES as u32;
#[napi]
pub const MAX_ENTRIES_PER_CALL: u32 = NewEntry::MAX_PER_CALL as u32;
#[napi]
pub const MAX_BYTES_PER_CALL: u32 = NewEntry::MAX_BYTES_PER_CALL as u32;

struct RunningCall {
    /// Dropping it cancels the call.
    _task: Task<()>,
    result: Arc<Mutex<Option<agemem_client::Result<Value>>>>,
}

/// The interface `Bridge` of `lib/native.ts`.
#[napi]
pub struct Bridge {
    hooks: ObjectRef<false>,
    events: EventSender,
    templates: Templates,
    calls: RefCell<HashMap<u32, RunningCall>>,
    all_sources: RefCell<Vec<Weak<ClientSource>>>,
    shared_sources: SharedClients<Rc<ClientSource>>,
}

fn prepare_call(handle: &Handle, name: &str, arguments: &Array) -> Fallible<CallFuture> {
    let arguments = convert_arguments(arguments)?;
    Ok(handle.resolve_receiver()?.prepare_call(name, arguments)?)
}

impl Bridge {
    /// Runs `operation`, emits the pending warnings, and converts a failure to its exception.
    fn run_with_hooks<'env, T>(
        &self,
        env: &'env Env,
        operation: impl FnOnce(&Hooks<'env>) -> Fallible<T>,
    ) -> Result<T> {
        let hooks = Hooks { env, object: self.hooks.get_value(env)? };
        take_warnings().into_iter().try_for_each(|message| hooks.emit_warning(message))?;
        operation(&hooks).map_err(|failure| hooks.convert_failure(failure))
    }

    fn create_source(&self, options: &ClientOptions) -> Rc<ClientSource> {
        let source = Rc::new(ClientSource::new(options.clone()));
        let mut all_sources = self.all_sources.borrow_mut();
        all_sources.retain(|source| source.strong_count() > 0);
        all_sources.push(Rc::downgrade(&source));
        source
    }
}

#[napi]
impl Bridge {
    #[napi(constructor, catch_unwind)]
    pub fn new(env: &Env, hooks: Object) -> Result<Self> {
        let (env, reference) = (*env, hooks.create_ref::<false>()?);
        binding::set_variable_reader(move |name| {
            let hooks = Hooks { env: &env, object: reference.get_value(&env).ok()? };
            hooks.get_hook("readVariable").ok()?.call(name).ok()?
        });
        let events = EventSender::new(&hooks)?;
        Ok(Self {
            hooks: hooks.create_ref()?,
            templates: Templates::new(events.clone()),
            events,
            calls: RefCell::default(),
            all_sources: RefCell::default(),
            shared_sources: SharedClients::new(),
        })
    }

    /// With `is_shared`, equal configurations get the same client. An error that depends on the
    /// environment, such as a missing URL or file, is deferred to the first call.
    #[napi(catch_unwind)]
    pub fn create_client(
        &self,
        env: &Env,
        options_json: String,
        is_shared: bool,
    ) -> Result<External<Handle>> {
        self.run_with_hooks(env, |_| {
            // Starting the runtime also starts the capture of warnings about the options.
            get_runtime()?;
            let options = ClientOptions::from_json(options_json.as_bytes())?;
            let open_source = |config: &Config| {
                let source = self.create_source(&options);
                source.open_client(config).map(|_| source)
            };
            let source = options.clone().resolve_config().and_then(|config| match is_shared {
                true => self.shared_sources.get_or_create(config, open_source),
                false => open_source(&config),
            });
            let source = source.or_else(|_| {
                let explicit = ClientOptions { config: None, session: None, ..options.clone() };
                explicit.resolve_config().map(|_| self.create_source(&options))
            })?;
            Ok(Handle::from_scope(Scope { source, path: HandlePath::default() })?.into())
        })
    }

    /// If any of `variables` is set, they replace the server's TTL settings.
    #[napi(catch_unwind)]
    pub fn create_cache_client(
        &self,
        env: &Env,
        redis_url: String,
        variables: HashMap<String, String>,
    ) -> Result<External<Handle>> {
        self.run_with_hooks(env, |_| {
            let _runtime_context = get_runtime()?.enter();
            let has_settings = variables.values().any(|value| !value.trim().is_empty());
            let policy = has_settings.then(|| read_policy(variables)).transpose()?;
            let cache =
                CacheClient::new(&Config::new("").with_redis(redis_url))?.with_policy(policy);
            Ok(Handle::from_receiver(Receiver::Cache(cache)).into())
        })
    }

    /// A handle in a narrower scope, or to a session.
    #[napi(catch_unwind)]
    pub fn derive_handle(
        &self,
        env: &Env,
        client: &External<Handle>,
        arguments: Array,
    ) -> Result<External<Handle>> {
        self.run_with_hooks(env, |_| {
            let Scope { source, path } = client.get_scope()?;
            let path = path.extend_path(convert_arguments(&arguments)?)?;
            Ok(Handle::from_scope(Scope { source: source.clone(), path })?.into())
        })
    }

    /// Whether the client of `handle` has been used since it was last released.
    #[napi(catch_unwind)]
    pub fn is_client_open(&self, handle: &External<Handle>) -> bool {
        handle.get_scope().is_ok_and(|scope| scope.source.get_open_client().is_some())
    }

    #[napi(catch_unwind)]
    pub fn release_handle(&self, handle: &External<Handle>) {
        handle.release_receiver();
    }

    /// Sends the event `token` when the call ends. The first poll, which sends the request on a
    /// non-blocking socket, runs on this thread and saves a thread switch.
    #[napi(catch_unwind)]
    pub fn start_call(
        &self,
        env: &Env,
        token: u32,
        handle: &External<Handle>,
        name: String,
        arguments: Array,
    ) -> Result<()> {
        self.run_with_hooks(env, |_| {
            let (future, runtime) = (prepare_call(handle, &name, &arguments)?, get_runtime()?);
            let result = Arc::new(Mutex::new(None));
            let (result_slot, events) = (result.clone(), self.events.clone());
            let run_call = async move {
                let result = future.await;
                *result_slot.lock() = Some(result);
                events.send_event(token);
            };
            let schedule_poll =
                move |runnable: Runnable| drop(runtime.spawn(async move { runnable.run() }));
            let (runnable, task) = async_task::spawn(run_call, schedule_poll);
            self.calls.borrow_mut().insert(token, RunningCall { _task: task, result });
            let _runtime_context = runtime.enter();
            runnable.run();
            Ok(())
        })
    }

    /// The result of a call that has ended.
    #[napi(catch_unwind)]
    pub fn take_result<'env>(&self, env: &'env Env, token: u32) -> Result<Unknown<'env>> {
        let call = self.calls.borrow_mut().remove(&token);
        let result = call.and_then(|call| call.result.lock().take());
        self.run_with_hooks(env, |hooks| {
            let value =
                result.ok_or_else(|| Error::Internal("the call has not ended".into()))??;
            ResultConverter { hooks, templates: &self.templates }.convert_value(value)
        })
    }

    #[napi(catch_unwind)]
    pub fn cancel_call(&self, token: u32) {
        let _runtime_context = get_runtime().map(|runtime| runtime.enter());
        let _call = self.calls.borrow_mut().remove(&token);
    }

    /// Runs a call that does no I/O.
    #[napi(catch_unwind)]
    pub fn run_sync_call<'env>(
        &self,
        env: &'env Env,
        handle: &External<Handle>,
        name: String,
        arguments: Array,
    ) -> Result<Unknown<'env>> {
        self.run_with_hooks(env, |hooks| {
            let _runtime_context = get_runtime()?.enter();
            let result = prepare_call(handle, &name, &arguments)?.now_or_never();
            let value = result.ok_or_else(|| Error::Internal(format!("{name} requires I/O")))??;
            ResultConverter { hooks, templates: &self.templates }.convert_value(value)
        })
    }

    #[napi(catch_unwind)]
    pub fn take_released_ids<'env>(&self, env: &'env Env) -> Result<Uint32ArraySlice<'env>> {
        Uint32ArraySlice::copy_from(env, self.templates.take_released_ids())
    }

    /// The id under which JavaScript holds the session's attachment.
    #[napi(catch_unwind)]
    pub fn get_attachment_id(&self, env: &Env, session: &External<Handle>) -> Result<Option<u32>> {
        self.run_with_hooks(env, |_| {
            let attachment = session.resolve_session()?.get_attachment();
            Ok(attachment.and_then(|value| Some(value.downcast_ref::<TemplateGuard>()?.id)))
        })
    }

    /// The id for a new attachment, unless the local cache declines it.
    #[napi(catch_unwind)]
    pub fn create_attachment_id(
        &self,
        env: &Env,
        session: &External<Handle>,
        cursor_json: String,
        size_bytes: f64,
    ) -> Result<Option<u32>> {
        self.run_with_hooks(env, |_| {
            let cursor: Cursor = cursor_json.parse().map_err(Error::from)?;
            let guard = self.templates.allocate_id();
            let (id, value): (_, Attachment) = (guard.id, Arc::new(guard));
            let session = session.resolve_session()?;
            Ok(session.set_attachment(&cursor, &value, size_bytes as usize).then_some(id))
        })
    }

    /// Blocks until every client has finished its pending work, or that has timed out.
    #[napi(catch_unwind)]
    pub fn flush_all_clients(&self) {
        let sources = self.all_sources.borrow();
        let clients: Vec<_> =
            sources.iter().filter_map(|source| source.upgrade()?.get_open_client()).collect();
        if !clients.is_empty()
            && let Ok(runtime) = get_runtime()
        {
            runtime.block_on(join_all(clients.iter().map(Client::close)));
        }
    }

    #[napi(catch_unwind)]
    pub fn check_call_size(&self, env: &Env, entry_count: u32, byte_count: f64) -> Result<()> {
        self.run_with_hooks(env, |_| {
            Ok(NewEntry::check_call_size(entry_count as usize, byte_count as usize)?)
        })
    }

    /// The minimum and the maximum TTL under the environment `variables`.
    #[napi(catch_unwind)]
    pub fn get_ttl_bounds(&self, variables: HashMap<String, String>) -> Vec<f64> {
        let policy = read_policy(variables).unwrap_or(agemem_core::ttl::Policy::DEFAULT);
        vec![policy.min_secs as f64, policy.max_secs as f64]
    }

    /// `arguments` are those of the call `calculate_ttl`.
    #[napi(catch_unwind)]
    pub fn calculate_ttl(
        &self,
        env: &Env,
        variables: HashMap<String, String>,
        arguments: Array,
    ) -> Result<f64> {
        self.run_with_hooks(env, |_| {
            let attributes = binding::convert_memory_attributes(convert_arguments(&arguments)?)?;
            Ok(read_policy(variables)?.ttl_secs(&attributes) as f64)
        })
    }
}
