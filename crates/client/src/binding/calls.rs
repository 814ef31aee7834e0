//! The table of calls: the one declaration of their names, parameters and defaults. An omitted
//! argument is null, and null is the default. Each call of a client also takes `owner` and `kind`,
//! which narrow the client before the call runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::arguments::{Arguments, Converted};
use super::parameters::{Omittable, Parameter};
use super::results::record;
use super::value::Value;
use crate::error::ensure_valid;
use crate::{
    AppendOptions, Budget, CacheClient, Client, Cursor, Error, Follower, Freshness, Level,
    LoadPolicy, LoadTicket, MemoryAttributes, MemoryFilter, MemoryOrder, MemoryUpdate, NewEntry,
    NewMemory, PageRange, PrefixFilter, Result, Session, SessionFilter, TtlUpdate,
};

/// A call in progress. Dropping it cancels the call.
pub type CallFuture = BoxFuture<'static, Result<Value>>;

fn narrow_client(mut client: Client, arguments: &mut Arguments) -> Converted<Client> {
    if let Some(owner) = arguments.take_name("owner")? {
        client = client.with_owner(&owner)?;
    }
    Ok(arguments
        .take_name("kind")?
        .iter()
        .try_fold(client, |client, kind| client.with_kind(kind))?)
}

/// Defines a module that prepares the named calls on one type of receiver.
macro_rules! define_calls {
    ($receiver:ident: $receiver_type:ty $(| $narrow_receiver:ident)? {
        $($name:ident($($parameter:ident: $parameter_type:ty),*) => $result:expr;)*
    }) => {
        pub(super) mod $receiver {
            use super::*;

            pub(crate) const NAMES: &[&str] = &[$(stringify!($name)),*];

            pub(crate) fn prepare_call(receiver: $receiver_type, name: &str, mut arguments: Arguments) -> Converted<CallFuture> {
                let resolve_receiver = |arguments: &mut Arguments| {
                    $(let receiver = $narrow_receiver(receiver, arguments)?;)?
                    arguments.check_consumed().map(|()| receiver)
                };
                match name {
                    $(stringify!($name) => {
                        $(let $parameter: $parameter_type = Parameter::take_from(&mut arguments, stringify!($parameter))?;)*
                        let $receiver = resolve_receiver(&mut arguments)?;
                        Ok(async move { Ok(Value::from($result)) }.boxed())
                    })*
                    _ => Err(Error::Internal(format!("there is no call named {name:?}")).into()),
                }
            }
        }
    };
}

define_calls! {
    session: Session {
        append(entries: Vec<NewEntry>, expected: Option<Cursor>, row: Option<Bytes>) => {
            session.append_with(entries, AppendOptions { expected, row }).await?
        };
        cursor() => session.cursor().await?;
        tail(limit: Omittable<Option<usize>>, level: Level) => {
            let tail = session.tail(limit.0.map_or(50, |limit| limit.unwrap_or(usize::MAX)), level).await?;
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
        truncate(at: Cursor, entries: Option<Vec<NewEntry>>, expected: Option<Cursor>) => {
            session.truncate_with(&at, entries.unwrap_or_default(), expected.as_ref()).await?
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
    client: Client | narrow_client {
        ready() => client.ready().await?;
        migrate_schema() => client.migrate_schema().await?;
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
        remember_many(memories: Vec<NewMemory>, forget: Option<Vec<String>>) => {
            client.remember_many(memories, &forget.unwrap_or_default(), None).await?
        };
        recall(id: String, level: Freshness) => client.recall(&id, level).await?;
        recall_many(ids: Vec<String>, level: Freshness) => client.recall_many(&ids, level).await?;
        renew_memories(ids: Vec<String>) => client.renew_memories(&ids).await?;
        update(id: String, expected_version: Option<u64>, update: MemoryUpdate) => {
            client.update(&id, &MemoryUpdate { expected_version, ..update }).await?
        };
        set_memory_owner(id: String, owner: String) => client.set_memory_owner(&id, &owner).await?;
        forget(id: String) => client.forget(&id).await?;
        memories(filter: MemoryFilter, after: Option<String>, limit: Option<usize>, order: MemoryOrder) => {
            client.list(&MemoryFilter { after, order, limit: limit.unwrap_or(filter.limit), ..filter }).await?
        };
        list_memory_prefixes(delimiter: String, filter: PrefixFilter) => client.list_memory_prefixes(&delimiter, &filter).await?;
        search_memories(query: String, filter: MemoryFilter, limit: Option<usize>) => {
            client.search_memories(&query, &MemoryFilter { limit: limit.unwrap_or(10), ..filter }).await?
        };
        consolidate(ids: Vec<String>, memory: NewMemory) => client.consolidate(&ids, memory).await?;
        archive(threshold: Option<f64>) => client.archive(threshold.unwrap_or(0.1)).await?;
        warm(max_bytes: Option<u64>) => client.warm(max_bytes.unwrap_or(64 << 20), |_, _| {}).await?;
        calculate_ttl(attributes: MemoryAttributes) => client.calculate_ttl(&attributes).await?;
        extend_ttl(id: String, update: TtlUpdate) => client.extend_ttl(&id, &update).await?;
        begin_load(key: String, policy: LoadPolicy) => client.begin_load(&key, policy).await?;
        invalidate(key: String, soft: Option<bool>) => client.invalidate(&key, soft.unwrap_or(false)).await?;
    }
}

define_calls! {
    cache: CacheClient {
        health() => cache.health().await?;
        set_value(key: String, value: Bytes, attributes: MemoryAttributes) => cache.set_value(&key, &value, &attributes).await?;
        get_value(key: String) => cache.get_value(&key).await?;
        extend_ttl(key: String, update: TtlUpdate) => cache.extend_ttl(&key, &update).await?;
    }
}

define_calls! {
    follower: Arc<tokio::sync::Mutex<Follower>> {
        receive_entry() => follower.lock().await.receive_entry().await?;
    }
}

define_calls! {
    ticket: Arc<Mutex<Option<LoadTicket>>> {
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
