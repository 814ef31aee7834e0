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

use super::arguments::{Arguments, Converted, List};
use super::parameters::{Fields, NamedWrite, Omittable, Parameter};
use super::results::record;
use super::value::Value;
use crate::checkpoint::{
    Blob, Change, ChangeOptions, Checkpoint, CheckpointListing, CheckpointRange, NewCheckpoint,
    Removal, Threads, TranscriptWrite, Write,
};
use crate::error::ensure_valid;
use crate::{
    AppendOptions, Budget, CacheClient, Client, Cursor, Error, Follower, Freshness, Level,
    LoadPolicy, LoadTicket, MemoryAttributes, MemoryFilter, MemoryOrder, MemoryUpdate, NewEntry,
    NewMemory, PageRange, PrefixFilter, Result, Session, SessionFilter, SessionWrite, Snapshot,
    TtlUpdate,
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
        append(entries: Vec<NewEntry>, options: AppendOptions) => session.append_with(entries, options).await?;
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
        items(limit: Option<usize>, budget: Budget, level: Level, with_cursor: Option<bool>) => {
            let (cursor, items) = if limit.is_some() || budget == Budget::default() {
                let tail = session.tail(limit.unwrap_or(usize::MAX), level).await?;
                (tail.cursor.clone(), Value::Items(session.convert_tail(tail)))
            } else {
                let window = session.window(budget, level).await?;
                (window.cursor.clone(), Value::Items(session.to_entry_list(window.get_model_input(), window.first_loaded_seq)))
            };
            if with_cursor == Some(true) { Value::from((cursor, items)) } else { items }
        };
        page(range: PageRange) => session.page(&range).await?;
        follow(after: Option<Cursor>) => session.follow(after.as_ref()).await?;
        pop(expected: Option<Cursor>) => session.pop_at(expected.as_ref()).await?;
        clear() => session.clear().await?;
        get_entry(id: String) => session.get_entry(&id).await?;
        snapshot(limit: Option<usize>) => {
            let Snapshot { tail, row } = session.snapshot(limit.unwrap_or(usize::MAX)).await?;
            record!(Snapshot { cursor: tail.cursor.clone(), entries: Value::Entries(session.convert_tail(tail)), row: row })
        };
        write(write: SessionWrite) => session.write(write).await?;
        replace(upto: Cursor, entries: Vec<NewEntry>, limit: Option<usize>, budget: Budget) => {
            match limit.is_none() && budget == Budget::default() {
                true => session.replace(&upto, entries).await?,
                false => session.replace_covered(&upto, budget, limit.unwrap_or(usize::MAX), entries).await?,
            }
        };
        fork(new_id: String, at: Option<Cursor>) => session.fork(&new_id, at.as_ref()).await.map(drop)?;
        set_owner(owner: String) => session.set_owner(&owner).await.map(drop)?;
        erase(expected: Option<Cursor>, expected_row_version: Option<u64>) => session.erase_at(expected.as_ref(), expected_row_version).await?;
        import_file(path: PathBuf) => {
            // Opening a pipe or a network file can block, and a call starts on the caller's event loop.
            let file = tokio::fs::File::open(&path).await.map_err(|cause| Error::from_file(&path, cause))?;
            session.import_file(&file.into_std().await, |_| {}).await?.added
        };
        projection(r#type: String, level: Level) => session.projection(&r#type, level).await?;
        set_projection(r#type: String, cursor: Cursor, payload: Bytes) => session.set_projection(&r#type, &cursor, &payload).await?;
        row(level: Freshness) => session.row(level).await?;
        set_row(json: Bytes, expected_version: Option<u64>) => session.set_row(&json, expected_version).await?;

        get_checkpoint(namespace: String, id: Option<String>) => session.open_checkpoint_log().get_checkpoint(&namespace, id.as_deref()).await?;
        get_transcript(namespace: String, id: String, head: u64) => session.open_checkpoint_log().get_transcript(&namespace, &id, head).await?;
        get_channel_histories(namespace: String, id: Option<String>, channels: Vec<String>) => {
            session.open_checkpoint_log().get_channel_histories(&namespace, id.as_deref(), &channels).await?
        };
        list_checkpoint_metadata() => session.open_checkpoint_log().list_metadata().await?;
        put_checkpoint(checkpoint: NewCheckpoint, options: ChangeOptions) => {
            session.open_checkpoint_log().append_change(Change::Checkpoint(checkpoint.into()), options).await?
        };
        put_writes(namespace: String, id: String, writes: List<Fields<Write>>, options: ChangeOptions) => {
            session.open_checkpoint_log().append_change(Change::Writes((namespace, id), writes.into_groups()), options).await?
        };
        import_checkpoints(checkpoints: List<Fields<Checkpoint>>) => {
            session.open_checkpoint_log().append_change(Change::Import(checkpoints.into_groups()), ChangeOptions::default()).await?.added_count
        };
        import_transcript(namespace: String, id: String, entries: List<(String, Blob)>) => {
            let transcript = TranscriptWrite { channel: String::new(), id, base: 0, fork: None, entries: entries.0 };
            session.open_checkpoint_log().append_change(Change::ImportTranscript(namespace, transcript), ChangeOptions::default()).await.map(drop)?
        };
        prune_checkpoints(delta_channels: Vec<String>) => session.open_checkpoint_log().remove_checkpoints(&Removal::Superseded, &delta_channels).await?;
        remove_runs(run_ids: Vec<String>, checkpoint_ids: Vec<String>, delta_channels: Vec<String>) => {
            session.open_checkpoint_log().remove_checkpoints(&Removal::Runs { run_ids, checkpoint_ids }, &delta_channels).await?
        };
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
        write_sessions(writes: List<Fields<NamedWrite>>) => {
            let open_session = |NamedWrite { id, parent, write }| {
                Ok((parent.iter().try_fold(client.session(&id)?, |session, parent| session.with_parent(parent))?, write))
            };
            client.write_sessions(writes.into_groups().into_iter().map(open_session).collect::<Result<_>>()?).await?
        };
        list_checkpoints(session_id: Option<String>, prefix: Option<String>, range: CheckpointRange, limit: Option<usize>) => {
            let threads = session_id.map_or_else(|| Threads::WithPrefix(prefix.unwrap_or_default()), Threads::One);
            client.list_checkpoints(threads, range, limit.unwrap_or(usize::MAX))
        };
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
    listing: Arc<tokio::sync::Mutex<CheckpointListing>> {
        read_page() => listing.lock().await.read_page().await?;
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
