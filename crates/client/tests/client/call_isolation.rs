//! No call in the bindings' table reads or changes data outside its owner's scope.

use std::path::Path;
use std::time::Duration;

use agemem_client::binding::{Arguments, Receiver, Value, list_calls};
use agemem_client::checkpoint::Blob;
use agemem_client::{
    Client, Cursor, Error, Freshness, Level, LoadPolicy, NewEntry, NewMemory, Result,
};
use serde_json::json;

use crate::{Stores, flush_writes};

/// In the id of the session and of the memory that another scope holds.
const ID_MARKER: &str = "private";
/// In every value that another scope holds.
const VALUE_MARKER: &str = "secret";
const SESSION_ID: &str = "private-session";
const LOG_ID: &str = "private-log";
const MEMORY_ID: &str = "private/memory";

/// The calls that an owner's scope refuses whatever their arguments are.
const TENANT_CALLS: [&str; 6] =
    ["migrate_schema", "health", "list_tenants", "erase_tenant", "set_owner", "set_memory_owner"];

fn build_checkpoint(id: &str) -> serde_json::Value {
    json!({"namespace": "", "id": id, "body": "", "metadata": ""})
}

/// Each set of arguments with which the call aims at the stored data. A new call must be added here.
fn list_arguments(
    (receiver, name): (&str, &str),
    cursor: &Cursor,
    directory: &Path,
) -> Vec<serde_json::Value> {
    let (cursor, id, ids) = (cursor.as_str(), MEMORY_ID, [MEMORY_ID]);
    let at_levels = |levels: &[&str], arguments: serde_json::Value| -> Vec<_> {
        let add_level = |level: &&str| {
            let mut arguments = arguments.clone();
            arguments["level"] = (*level).into();
            arguments
        };
        levels.iter().map(add_level).collect()
    };
    let (levels, freshnesses) = (["cached", cursor, "strict"], ["cached", "strict"]);
    let arguments = match (receiver, name) {
        ("session", "tail" | "items") => return at_levels(&levels, json!({})),
        ("session", "window") => return at_levels(&levels, json!({"max_entries": 9})),
        ("session", "projection") => return at_levels(&levels, json!({"type": "summary"})),
        ("session", "row") => return at_levels(&freshnesses, json!({})),
        ("client", "recall") => return at_levels(&freshnesses, json!({"id": id})),
        ("client", "recall_many") => return at_levels(&freshnesses, json!({"ids": ids})),
        ("session", "append") => json!([
            {"entries": ["9"]}, {"entries": []}, {"entries": ["9"], "row": "9"}
        ]),
        ("session", "cursor" | "pop" | "clear" | "erase") => json!([{}]),
        ("session", "page") => json!([{}, {"at": cursor}]),
        ("session", "follow") => json!([{}, {"after": cursor}]),
        ("session", "get_entry") => json!([{"id": "first"}]),
        ("session", "snapshot") => json!([{}, {"limit": 0}]),
        ("session", "write") => json!([
            {"updated": ["first"], "updates": ["9"]}, {"removed": ["missing"]}, {"row": "9"}, {"from_id": "first", "entries": ["9"]}
        ]),
        ("session", "replace") => {
            json!([{"upto": cursor, "entries": ["9"], "limit": 0}, {"upto": cursor, "entries": ["9"]}])
        }
        ("session", "get_checkpoint") => json!([{"namespace": ""}]),
        ("session", "get_transcript") => json!([{"namespace": "", "id": "t", "head": 0}]),
        ("session", "get_channel_histories") => json!([{"namespace": "", "channels": ["c"]}]),
        ("session", "list_checkpoint_metadata") => json!([{}]),
        ("session", "put_checkpoint") => json!([{"checkpoint": build_checkpoint("9")}]),
        ("session", "put_writes") => json!([{"namespace": "", "id": "1"}]),
        ("session", "import_checkpoints") => json!([{"checkpoints": [build_checkpoint("9")]}]),
        ("session", "import_transcript") => json!([{"namespace": "", "id": "t"}]),
        ("session", "prune_checkpoints") => json!([{"delta_channels": []}]),
        ("session", "remove_runs") => {
            json!([{"run_ids": [], "checkpoint_ids": ["1"], "delta_channels": []}])
        }
        ("client", "list_checkpoints") => json!([{"session_id": LOG_ID}, {"prefix": LOG_ID}]),
        ("client", "write_sessions") => json!([
            {"writes": [{"id": SESSION_ID, "removed": ["first"]}, {"id": "own", "entries": ["9"]}]},
            {"writes": [{"id": "own-child", "parent": SESSION_ID, "entries": ["9"]}]}
        ]),
        ("session", "fork") => json!([{"new_id": "copy"}]),
        ("session", "set_owner") => json!([{"owner": "bob"}]),
        ("session", "import_file") => json!([{"path": directory.join("lines")}]),
        ("session", "set_row") => json!([{"json": "9"}]),
        ("session", "set_projection") => {
            json!([{"type": "summary", "cursor": cursor, "payload": "9"}])
        }
        ("client", "ready" | "close" | "stats" | "render_metrics" | "warm")
        | ("client", "migrate_schema" | "health" | "list_tenants") => json!([{}]),
        ("client", "sessions") => {
            json!([{}, {"owner": "ada"}, {"parent": SESSION_ID}, {"prefix": "p"}, {"order": "recent"}])
        }
        ("client", "memories") => json!([{}, {"owner": "ada"}, {"prefix": "p"}]),
        ("client", "search_memories") => {
            json!([{"query": VALUE_MARKER}, {"query": VALUE_MARKER, "owner": "ada"}])
        }
        ("client", "list_memory_prefixes") => json!([{"delimiter": "/"}]),
        ("client", "erase_owner") => json!([{"owner": "ada"}]),
        ("client", "erase_tenant") => json!([{"tenant": "t"}]),
        ("client", "erase_idle_sessions") => json!([{"idle_seconds": 0}]),
        ("client", "export_owner") => json!([{"owner": "ada", "path": directory.join("output")}]),
        ("client", "import_archive") => json!([{"path": directory.join("archive")}]),
        ("client", "remember" | "update") => {
            json!([{"id": id, "content": "9"}, {"id": id, "content": "9", "owner": "ada"}])
        }
        ("client", "remember_many") => json!([
            {"memories": [{"id": id, "content": "9"}]},
            {"memories": [{"id": id, "content": "9", "owner": "ada"}]},
            {"memories": [], "forget": ids}
        ]),
        ("client", "renew_memories") => json!([{"ids": ids}]),
        ("client", "set_memory_owner") => json!([{"id": id, "owner": "bob"}]),
        ("client", "forget") => json!([{"id": id}]),
        ("client", "extend_ttl") => json!([{"id": id, "importance": 1}]),
        ("client", "consolidate") => json!([{"ids": ids, "content": "9"}]),
        ("client", "archive") => json!([{"threshold": 1}]),
        ("client", "calculate_ttl") => json!([{}]),
        ("client", "begin_load") => json!([{"key": "key", "ttl": 600}]),
        ("client", "invalidate") => json!([{"key": "key"}]),
        // A cache client has no scope. The others act only on what the call that made them returned.
        ("cache", "health" | "get_value" | "set_value" | "extend_ttl")
        | ("follower", "receive_entry")
        | ("listing", "read_page")
        | ("ticket", "complete_load" | "fail_load" | "abandon_load") => json!([]),
        _ => panic!("add the call {receiver}.{name} to list_arguments"),
    };
    arguments.as_array().unwrap().clone()
}

fn to_fields(object: &serde_json::Value) -> Vec<(String, Value)> {
    let fields = object.as_object().unwrap().iter();
    fields.map(|(name, value)| (name.clone(), to_value(name, value))).collect()
}

fn to_value(name: &str, value: &serde_json::Value) -> Value {
    match value {
        serde_json::Value::Array(entries) if ["entries", "updates"].contains(&name) => {
            Value::NewEntries(
                entries
                    .iter()
                    .map(|entry| NewEntry::new(entry.as_str().unwrap().to_owned()))
                    .collect(),
            )
        }
        serde_json::Value::Array(values) => {
            Value::List(values.iter().map(|value| to_value("", value)).collect())
        }
        serde_json::Value::Object(_) => Value::Fields(to_fields(value)),
        serde_json::Value::Number(number) => Value::Integer(number.as_i64().unwrap()),
        _ if ["body", "metadata"].contains(&name) => Value::Blob(Blob::new("", VALUE_MARKER)),
        _ => Value::Text(value.as_str().unwrap().into()),
    }
}

/// All text in a result.
fn render_value(value: &Value) -> String {
    match value {
        Value::Text(text) | Value::Json(text) => text.clone(),
        Value::Bytes(bytes) => String::from_utf8_lossy(bytes).into(),
        Value::List(values) => values.iter().map(render_value).collect(),
        Value::Record(_, fields) => fields.iter().map(|(_, value)| render_value(value)).collect(),
        Value::Entries(list) | Value::Items(list) => crate::decode_entries(&list.entries).concat(),
        _ => String::new(),
    }
}

async fn run_call(
    client: &Client,
    (receiver, name): (&str, &str),
    arguments: &serde_json::Value,
) -> Result<String> {
    let receiver = match receiver {
        "session"
            if ["checkpoint", "transcript", "histories", "put_writes", "runs"]
                .iter()
                .any(|part| name.contains(part)) =>
        {
            Receiver::Session(client.session(LOG_ID)?)
        }
        "session" => Receiver::Session(client.session(SESSION_ID)?),
        _ => Receiver::Client(client.clone()),
    };
    let call = match receiver.prepare_call(name, Arguments(to_fields(arguments))) {
        Err(agemem_client::binding::ArgumentError::Invalid(error)) => return Err(error),
        call => call.unwrap_or_else(|error| panic!("{name}({arguments}): {error:?}")),
    };
    match call.await? {
        follower @ Value::Receiver(Receiver::Follower(_)) if arguments.get("after").is_some() => {
            let Value::Receiver(follower) = follower else { unreachable!() };
            let entry = follower.prepare_call("receive_entry", Arguments::default()).unwrap();
            Ok(render_value(&entry.await?))
        }
        Value::Receiver(listing @ Receiver::Listing(_)) => Ok(render_value(
            &listing.prepare_call("read_page", Arguments::default()).unwrap().await?,
        )),
        value => Ok(render_value(&value)),
    }
}

async fn load_value(client: &Client, value: &'static str) -> bytes::Bytes {
    let policy = LoadPolicy::new(Duration::from_secs(600));
    let loaded = client.get_or_load("key", policy, move || async move { Ok(Some(value)) }).await;
    loaded.unwrap().value.unwrap()
}

/// Stores a value of each type in every tier, and returns the cursor after the first entry.
async fn store_data(client: &Client, directory: &Path) -> Cursor {
    let (session, value) = (client.session(SESSION_ID).unwrap(), format!("\"{VALUE_MARKER}\""));
    let cursor = session.append([NewEntry::from(&value).with_id("first")]).await.unwrap();
    run_call(client, ("session", "put_checkpoint"), &json!({"checkpoint": build_checkpoint("1")}))
        .await
        .unwrap();
    let last_cursor = session.append([&value]).await.unwrap();
    session.set_row(value.as_bytes(), None).await.unwrap();
    session.tail(9, Level::Strict).await.unwrap();
    assert!(session.set_projection("summary", &last_cursor, value.as_bytes()).await.unwrap());
    let child = client.session("private-child").unwrap().with_parent(SESSION_ID).unwrap();
    child.append([&value]).await.unwrap();
    let memory = NewMemory { id: Some(MEMORY_ID.into()), ..NewMemory::new(VALUE_MARKER) };
    client.remember(memory).await.unwrap();
    client.recall(MEMORY_ID, Freshness::Strict).await.unwrap();
    load_value(client, VALUE_MARKER).await;
    std::fs::write(directory.join("lines"), format!("{value}\n{value}\n9\n")).unwrap();
    flush_writes(client).await;
    cursor
}

#[tokio::test]
async fn no_call_of_one_owner_reaches_the_data_of_another_or_of_none() {
    const DUMP_DATA: &str = "select s::text from agemem.sessions s where id like 'private%' \
        union all select e::text from agemem.entries e \
        union all select (id, owner, version, content)::text from agemem.memories order by 1";
    let (stores, directory) = (Stores::new(), tempfile::tempdir().unwrap());
    let clients = [
        stores.connect_client().await,
        stores.connect_client().await,
        stores.connect_without_redis().await,
    ];
    let clients = clients.map(|client| client.tenant("t").unwrap());
    for holder in [clients[0].with_owner("ada").unwrap(), clients[0].clone()] {
        let cursor = store_data(&holder, directory.path()).await;
        if clients[0].export_owner("ada", &directory.path().join("output")).await.unwrap().memories
            > 0
        {
            std::fs::rename(directory.path().join("output"), directory.path().join("archive"))
                .unwrap();
        }
        let stored_data = stores.run_sql(DUMP_DATA);
        for call in list_calls() {
            for arguments in list_arguments(call, &cursor, directory.path()) {
                for client in &clients {
                    let result =
                        run_call(&client.with_owner("bob").unwrap(), call, &arguments).await;
                    let is_isolated = match &result {
                        Ok(text) => {
                            call.0 == "client"
                                && !text.contains(ID_MARKER)
                                && !text.contains(VALUE_MARKER)
                        }
                        Err(Error::OwnerMismatch(cause)) => {
                            (!cause.contains("ada") || cause.contains("outside the scope"))
                                && !cause.contains(VALUE_MARKER)
                        }
                        Err(Error::CacheUnavailable(_)) => !client.is_caching(),
                        Err(_) => false,
                    };
                    assert!(is_isolated, "{call:?} {arguments}: {result:?}");
                }
                assert_eq!(stores.run_sql(DUMP_DATA), stored_data, "{call:?} {arguments}");
            }
        }
        assert_eq!(load_value(&holder, "reloaded").await, VALUE_MARKER);
        let projection =
            holder.session(SESSION_ID).unwrap().projection("summary", Level::Cached).await;
        assert_eq!(projection.unwrap().unwrap(), format!("\"{VALUE_MARKER}\""));
        clients[0].erase_tenant("t").await.unwrap();
    }
}

/// The control: the arguments above are valid, so a refusal is caused by the owner.
#[tokio::test]
async fn every_call_succeeds_for_the_owner() {
    let (stores, directory) = (Stores::new(), tempfile::tempdir().unwrap());
    let client = stores.connect_client().await;
    for (index, call) in list_calls().enumerate() {
        let owner = client.tenant(&index.to_string()).unwrap().with_owner("ada").unwrap();
        let cursor = store_data(&owner, directory.path()).await;
        owner.export_owner("ada", &directory.path().join("archive")).await.unwrap();
        for arguments in list_arguments(call, &cursor, directory.path()) {
            let result = run_call(&owner, call, &arguments).await;
            assert_eq!(
                result.is_err(),
                TENANT_CALLS.contains(&call.1),
                "{call:?} {arguments}: {result:?}"
            );
        }
    }
}
