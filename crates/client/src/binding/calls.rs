//! The table of calls. A missing trailing argument is null, and null is the default.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;

use super::arguments::{ArgumentError, FromValue, JsonText};
use super::results::record;
use super::{CallFuture, EntryList, Value};
use crate::error::ensure_valid;
use crate::{
    AppendOptions, Budget, CacheClient, Client, Cursor, EntryBody, Error, Follower, Freshness,
    Importance, Level, LoadPolicy, LoadTicket, MemoryAttributes, MemoryFilter, MemoryOrder,
    MemoryType, MemoryUpdate, NewEntry, NewMemory, PageRange, PrefixFilter, Result, Session,
    SessionFilter, SessionOrder, Tail, TtlUpdate,
};

/// The remaining arguments of a call.
struct Arguments(std::vec::IntoIter<Value>);

/// One parameter, or a struct of several consecutive ones.
trait Parameter: Sized {
    fn take_from(arguments: &mut Arguments, name: &str) -> Result<Self, ArgumentError>;
}

impl<T: FromValue> Parameter for T {
    fn take_from(arguments: &mut Arguments, name: &str) -> Result<Self, ArgumentError> {
        T::from_value(name.trim_start_matches("r#"), arguments.0.next().unwrap_or(Value::Null))
    }
}

/// Defines structs that are passed as consecutive arguments.
macro_rules! define_parameter_groups {
    ($($target:ty { $($parameter:ident: $parameter_type:ty),* } => $built:expr;)*) => {$(
        impl Parameter for $target {
            fn take_from(arguments: &mut Arguments, _: &str) -> Result<Self, ArgumentError> {
                $(let $parameter: $parameter_type = Parameter::take_from(arguments, stringify!($parameter))?;)*
                Ok($built)
            }
        }
    )*};
}

define_parameter_groups! {
    Budget { max_entries: Option<u64>, max_tokens: Option<u64> } => Self { max_entries, max_tokens };
    PageRange { after: Option<u64>, limit: Option<usize>, at: Option<Cursor>, before: Option<u64> } => {
        Self { at, after: after.unwrap_or(0), before, limit: limit.unwrap_or(Self::default().limit) }
    };
    SessionFilter {
        owner: Option<String>, after: Option<String>, limit: Option<usize>, order: SessionOrder, parent: Option<String>,
        prefix: Option<String>
    } => Self { owner, parent, prefix, order, after, limit: limit.unwrap_or(Self::default().limit) };
    MemoryFilter {
        owner: Option<String>, r#type: Option<MemoryType>, metadata: Option<JsonText>, prefix: Option<String>,
        after: Option<String>, limit: Option<usize>, offset: Option<usize>, order: SessionOrder
    } => {
        let (metadata, limit) = (metadata.map(|json| json.0), limit.unwrap_or(Self::default().limit));
        let order = if order == SessionOrder::Recent { MemoryOrder::Recent } else { MemoryOrder::Id };
        Self { owner, kind: r#type, metadata, prefix, after, limit, offset: offset.unwrap_or(0), order }
    };
    PrefixFilter { owner: Option<String>, prefix: Option<String>, after: Option<String>, limit: Option<usize> } => {
        Self { owner, prefix, after, limit: limit.unwrap_or(Self::default().limit) }
    };
    MemoryUpdate {
        content: Option<String>, owner: Option<String>, r#type: Option<MemoryType>, importance: Option<f64>,
        half_life_days: Option<f64>, sensitive: Option<bool>, metadata: Option<JsonText>, expires_in: Option<Duration>
    } => {
        let metadata = metadata.map(|json| json.0);
        Self { content, owner, kind: r#type, importance, half_life_days, sensitive, metadata, expires_in, expected_version: None }
    };
    NewMemory { id: Option<String>, age_days: Option<f64>, fields: MemoryUpdate } => {
        let defaults = Self::new(String::from_value("content", fields.content.into())?);
        Self {
            id,
            owner: fields.owner,
            kind: fields.kind.unwrap_or(defaults.kind),
            importance: fields.importance.unwrap_or(defaults.importance),
            half_life_days: fields.half_life_days.unwrap_or(defaults.half_life_days),
            age_days: age_days.unwrap_or(defaults.age_days),
            sensitive: fields.sensitive.unwrap_or(defaults.sensitive),
            metadata: fields.metadata,
            expires_in: fields.expires_in,
            ..defaults
        }
    };
    TtlUpdate { r#type: Option<MemoryType>, importance: Option<Importance>, accesses: Option<u32> } => {
        Self { accesses, importance, kind: r#type }
    };
    MemoryAttributes { fields: TtlUpdate, age_days: Option<f64>, half_life_days: Option<f64> } => {
        let defaults = Self::default();
        Self {
            kind: fields.kind.unwrap_or(defaults.kind),
            importance: fields.importance.unwrap_or(defaults.importance),
            accesses: fields.accesses.unwrap_or(defaults.accesses),
            age_days: age_days.unwrap_or(defaults.age_days),
            half_life_days: half_life_days.unwrap_or(defaults.half_life_days),
        }
    };
    LoadPolicy {
        ttl: Duration, stale: Option<Duration>, absent_ttl: Option<Duration>, jitter: Option<f64>, public: Option<bool>,
        load_timeout: Option<Duration>
    } => {
        let defaults = Self::new(ttl);
        Self {
            ttl,
            stale: stale.unwrap_or(defaults.stale),
            absent_ttl: absent_ttl.unwrap_or(defaults.absent_ttl),
            jitter: jitter.unwrap_or(defaults.jitter),
            public: public.unwrap_or(defaults.public),
            load_timeout: load_timeout.unwrap_or(defaults.load_timeout),
        }
    };
}

/// One flat list, with all ten arguments of each memory.
impl FromValue for Vec<NewMemory> {
    fn from_value(parameter: &str, value: Value) -> Result<Self, ArgumentError> {
        let Value::List(values) = value else {
            return Err(ArgumentError::WrongType(format!(
                "{parameter} must be a list of memories"
            )));
        };
        let (arguments, mut memories) = (&mut Arguments(values.into_iter()), Vec::new());
        while arguments.0.len() > 0 {
            memories.push(NewMemory::take_from(arguments, parameter)?);
        }
        Ok(memories)
    }
}

/// Converts and validates the arguments of `calculate_ttl`, for a calculation without a server.
pub fn convert_memory_attributes(arguments: Vec<Value>) -> Result<MemoryAttributes, ArgumentError> {
    let attributes = Parameter::take_from(&mut Arguments(arguments.into_iter()), "attributes")?;
    crate::memory::check_attributes(&attributes)?;
    Ok(attributes)
}

/// Defines a function that prepares the named calls on one type of receiver.
macro_rules! define_calls {
    (fn $function:ident($receiver:ident: $receiver_type:ty) {
        $($name:ident($($parameter:ident: $parameter_type:ty),*) => $result:expr;)*
    }) => {
        pub(super) fn $function($receiver: $receiver_type, name: &str, arguments: Vec<Value>) -> Result<CallFuture, ArgumentError> {
            let _arguments = &mut Arguments(arguments.into_iter());
            match name {
                $(stringify!($name) => {
                    $(let $parameter: $parameter_type = Parameter::take_from(_arguments, stringify!($parameter))?;)*
                    Ok(async move { Ok(Value::from($result)) }.boxed())
                })*
                _ => Err(Error::Internal(format!("there is no call named {name:?}")).into()),
            }
        }
    };
}

impl Session {
    fn to_entry_list(&self, entries: Vec<EntryBody>, first_seq: u64) -> EntryList {
        EntryList {
            entries,
            cached_range: self.has_local_cache().then(|| (self.clone(), first_seq)),
        }
    }

    pub(super) fn convert_tail(&self, tail: Tail) -> EntryList {
        let first_seq = tail.get_first_seq();
        self.to_entry_list(tail.entries, first_seq)
    }
}

define_calls! {
    fn prepare_session_call(session: Session) {
        append(entries: Vec<NewEntry>, expected: Option<Cursor>, row: Option<Bytes>) => {
            session.append_with(entries, AppendOptions { expected, row }).await?
        };
        cursor() => session.cursor().await?;
        tail(limit: Option<usize>, level: Level) => {
            let tail = session.tail(limit.unwrap_or(usize::MAX), level).await?;
            record!(Tail { cursor: tail.cursor.clone(), entries: Value::Entries(session.convert_tail(tail)) })
        };
        window(budget: Budget, level: Level) => {
            ensure_valid!(budget != Budget::default(), "a window requires max_entries or max_tokens");
            let window = session.window(budget, level).await?;
            let model_input = session.to_entry_list(window.get_model_input(), window.first_loaded_seq);
            record!(Window {
                cursor: window.cursor, entries: Value::Entries(session.to_entry_list(window.entries, window.first_loaded_seq)),
                model_input: Value::Entries(model_input), tokens: window.tokens, over_budget: window.over_budget,
            })
        };
        items(limit: Option<usize>, budget: Budget, level: Level) => {
            if limit.is_some() || budget == Budget::default() {
                Value::Items(session.convert_tail(session.tail(limit.unwrap_or(usize::MAX), level).await?))
            } else {
                let window = session.window(budget, level).await?;
                Value::Items(session.to_entry_list(window.get_model_input(), window.first_loaded_seq))
            }
        };
        page(range: PageRange) => session.page(&range).await?;
        follow(after: Option<Cursor>) => session.follow(after.as_ref()).await?;
        pop(expected: Option<Cursor>) => session.pop_at(expected.as_ref()).await?;
        clear() => session.clear().await?;
        truncate(at: Cursor, entries: Vec<NewEntry>, expected: Option<Cursor>) => {
            session.truncate_with(&at, entries, expected.as_ref()).await?
        };
        replace(upto: Cursor, entries: Vec<NewEntry>) => session.replace(&upto, entries).await?;
        fork(new_id: String, at: Option<Cursor>) => session.fork(&new_id, at.as_ref()).await.map(drop)?;
        set_owner(owner: String) => session.set_owner(&owner).await.map(drop)?;
        erase() => session.erase().await?;
        import_file(path: PathBuf) => {
            // Opening a pipe or a network file can block, and a call starts on the caller's event loop.
            let file = tokio::fs::File::open(&path).await.map_err(|cause| Error::from_file(&path, cause))?;
            session.import_file(&file.into_std().await, |_| {}).await?.added
        };
        projection(r#type: String, level: Level) => session.projection(&r#type, level).await?;
        set_projection(r#type: String, cursor: Cursor, payload: Bytes) => session.set_projection(&r#type, &cursor, &payload).await?;
        row(level: Freshness) => session.row(level).await?;
        set_row(json: Bytes, expected_version: Option<u64>) => session.set_row(&json, expected_version).await?;
    }
}

define_calls! {
    fn prepare_client_call(client: Client) {
        ready() => client.ready().await?;
        close() => client.close().await;
        stats() => client.stats();
        render_metrics() => client.render_metrics();
        health() => client.health().await?;
        sessions(filter: SessionFilter) => client.sessions(&filter).await?;
        list_tenants() => client.list_tenants().await?;
        erase_owner(owner: String) => client.erase_owner(&owner).await?;
        erase_tenant(tenant: String) => client.erase_tenant(&tenant).await?;
        erase_idle_sessions(idle_seconds: Duration) => client.erase_idle_sessions(idle_seconds).await?;
        export_owner(owner: String, path: PathBuf) => client.export_owner(&owner, &path).await?;
        import_archive(path: PathBuf) => client.import_archive(&path).await?;
        remember(memory: NewMemory) => client.remember(memory).await?;
        remember_many(memories: Vec<NewMemory>, forget: Option<Vec<String>>, owner: Option<String>) => {
            client.remember_many(memories, &forget.unwrap_or_default(), owner.as_deref()).await?
        };
        recall(id: String, level: Freshness) => client.recall(&id, level).await?;
        recall_many(ids: Vec<String>, level: Freshness) => client.recall_many(&ids, level).await?;
        renew_memories(ids: Vec<String>) => client.renew_memories(&ids).await?;
        update(id: String, expected_version: Option<u64>, update: MemoryUpdate) => {
            client.update(&id, &MemoryUpdate { expected_version, ..update }).await?
        };
        forget(id: String) => client.forget(&id).await?;
        memories(filter: MemoryFilter) => client.list(&filter).await?;
        list_memory_prefixes(delimiter: String, filter: PrefixFilter) => client.list_memory_prefixes(&delimiter, &filter).await?;
        search_memories(query: String, filter: MemoryFilter) => client.search_memories(&query, &filter).await?;
        consolidate(ids: Vec<String>, memory: NewMemory) => client.consolidate(&ids, memory).await?;
        archive(threshold: f64) => client.archive(threshold).await?;
        warm(max_bytes: u64) => client.warm(max_bytes, |_, _| {}).await?;
        calculate_ttl(attributes: MemoryAttributes) => client.calculate_ttl(&attributes).await?;
        extend_ttl(id: String, update: TtlUpdate) => client.extend_ttl(&id, &update).await?;
        begin_load(key: String, policy: LoadPolicy) => client.begin_load(&key, policy).await?;
        invalidate(key: String, soft: Option<bool>) => client.invalidate(&key, soft.unwrap_or(false)).await?;
    }
}

define_calls! {
    fn prepare_cache_call(cache: CacheClient) {
        health() => cache.health().await?;
        set_value(key: String, value: Bytes, attributes: MemoryAttributes) => cache.set_value(&key, &value, &attributes).await?;
        extend_ttl(key: String, update: TtlUpdate) => cache.extend_ttl(&key, &update).await?;
    }
}

define_calls! {
    fn prepare_follower_call(follower: Arc<tokio::sync::Mutex<Follower>>) {
        receive_entry() => follower.lock().await.receive_entry().await?;
    }
}

define_calls! {
    fn prepare_ticket_call(ticket: Arc<Mutex<Option<LoadTicket>>>) {
        complete_load(value: Option<Bytes>) => {
            let ticket = ticket.lock().take().ok_or_else(|| Error::Internal("the load is already complete".into()))?;
            ticket.complete_load(Ok(value)).await?
        };
        // `cause` describes the loader's error to the callers that wait for it. It does no I/O.
        fail_load(cause: String) => drop(ticket.lock().take().map(|ticket| ticket.complete_load(Err(cause.into()))));
        // Passes the lease to another caller.
        abandon_load() => drop(ticket.lock().take());
    }
}
