//! Creating and migrating the schema, and opening the dumps in `tests/fixtures`.

use std::path::{Path, PathBuf};

use agemem_client::Level::{At, Cached, Strict};
use agemem_client::{
    CheckStatus, Client, Cursor, Erased, Error, Freshness, MemoryFilter, NewEntry, NewMemory,
    PageRange, SCHEMA_VERSION, SessionFilter, SessionOrder,
};
use agemem_testkit::Postgres;
use agemem_testkit::data::make_cursor;
use futures_util::future::join_all;

use crate::{
    Stores, build_config, build_memory, connect_and_migrate, connect_client,
    connect_to_new_database, create_role, flush_writes, open_session, read_history, read_tail,
    run_dump, wait_until,
};

/// The SQL functions of release 0.1 wrote it.
const DUMP_WITH_PURGES: &str = "format-1/schema_with_purges.sql";

fn get_fixture_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

fn restore_dump(database_url: &str, path: impl AsRef<Path>) {
    let dump = std::fs::read_to_string(get_fixture_directory().join(path)).unwrap();
    run_dump(database_url, &dump);
}

#[tokio::test]
async fn many_clients_create_or_migrate_the_schema_at_once() {
    for dump in [None, Some(DUMP_WITH_PURGES)] {
        let database_url = Postgres::get_shared().create_database();
        dump.inspect(|dump| restore_dump(&database_url, dump));
        join_all((0..12).map(async |_| {
            open_session(&connect_and_migrate(build_config(&database_url)).await)
                .append(["1"])
                .await
                .unwrap()
        }))
        .await;
        let version =
            Postgres::run_sql(&database_url, "select max(version) from agemem.migrations");
        assert_eq!(version, SCHEMA_VERSION.to_string());
    }
}

#[tokio::test]
async fn client_works_after_a_compatible_migration_and_refuses_a_higher_min_client_version() {
    let (running_client, database_url) = connect_to_new_database().await;
    open_session(&running_client).append(["1"]).await.unwrap();
    running_client.remember(build_memory("m", None)).await.unwrap();
    let migration = "insert into agemem.migrations values (999); \
        alter table agemem.sessions add future integer; alter table agemem.entries add future integer; \
        alter table agemem.memories add future integer; alter table agemem.purges add future integer; \
        insert into agemem.prefixes values ('ctx', now()); \
        update agemem.schema_info set functions_version = 990000, functions_hash = 'newer'";
    Postgres::run_sql(&database_url, migration);
    let starting_client = connect_client(build_config(&database_url)).await;
    for client in [running_client, starting_client] {
        let cursor = open_session(&client).append(["2", "3"]).await.unwrap();
        open_session(&client).replace(&cursor, ["4"]).await.unwrap();
        assert_eq!(read_tail(&client, Strict).await, "4");
        assert_eq!(client.sessions(&SessionFilter::default()).await.unwrap().len(), 1);
        client.remember(build_memory("m", None)).await.unwrap();
        assert!(client.recall("m", Freshness::Strict).await.unwrap().is_some());
    }
    let functions_hash =
        Postgres::run_sql(&database_url, "select functions_hash from agemem.schema_info");
    assert_eq!(functions_hash, "newer", "an older client must not install its functions");

    Postgres::run_sql(&database_url, "update agemem.schema_info set min_client_version = 990100");
    let error = Client::connect(build_config(&database_url)).await.err().unwrap().to_string();
    assert!(error.contains("99.1.0") && error.contains("upgrade the client"), "{error}");
}

#[tokio::test]
async fn client_replaces_the_functions_of_an_older_client() {
    let (_, database_url) = connect_to_new_database().await;
    let downgrade = "update agemem.schema_info set functions_version = 1, functions_hash = 'older'; \
        create or replace function agemem.list_tenants() returns setof text language sql as 'select ''outdated'''";
    Postgres::run_sql(&database_url, downgrade);
    let client = connect_client(build_config(&database_url)).await;
    assert!(client.list_tenants().await.unwrap().is_empty());
}

/// To add a fixture, run this with `AGEMEM_WRITE_FIXTURE=<directory>`.
#[tokio::test]
async fn every_fixture_opens_with_its_data() {
    if let Some(name) = std::env::var_os("AGEMEM_WRITE_FIXTURE") {
        let (client, database_url) = connect_to_new_database().await;
        let client = client.tenant("acme").unwrap();
        let entries = [NewEntry::new("1").with_id("a").with_tokens(5), NewEntry::new("2")];
        open_session(&client).append(entries).await.unwrap();
        open_session(&client).set_row(b"{}", None).await.unwrap();
        let memory = NewMemory { content: "fact".into(), ..build_memory("m", Some("ada")) };
        client.remember(memory).await.unwrap();
        let path = get_fixture_directory().join(name).join("schema.sql");
        std::fs::write(path, Postgres::dump_schema(&database_url)).unwrap();
    }
    for directory in std::fs::read_dir(get_fixture_directory()).unwrap() {
        let path = directory.unwrap().path().join("schema.sql");
        if path.with_file_name("dump.sql.xz").exists() {
            // It holds the adapters' data, and the Python package's `test_upgrade.py` opens it.
            continue;
        }
        let database_url = Postgres::get_shared().create_database();
        restore_dump(&database_url, path);
        let client = connect_and_migrate(build_config(&database_url)).await.tenant("acme").unwrap();
        let session = open_session(&client);
        session.append([NewEntry::new("1").with_id("a"), NewEntry::new("3")]).await.unwrap();
        assert_eq!(read_tail(&client, Strict).await, "1 2 3");
        assert_eq!(session.page(&PageRange::default()).await.unwrap().entries[0].tokens, Some(5));
        assert_eq!(session.row(Freshness::Strict).await.unwrap().unwrap().json, "{}");
        let memory = client.recall("m", Freshness::Strict).await.unwrap().unwrap();
        assert_eq!((&*memory.content, memory.owner.as_deref()), ("fact", Some("ada")));
    }
}

#[tokio::test]
async fn upgrade_keeps_data_cursors_and_owners_without_rewriting_entries() {
    let database_url = Postgres::get_shared().create_database();
    restore_dump(&database_url, DUMP_WITH_PURGES);
    let run_sql = |statements| Postgres::run_sql(&database_url, statements);
    let locate_entries =
        "select pg_relation_filenode('agemem.entries'), ctid, xmin from agemem.entries";
    let entry_locations = run_sql(locate_entries);
    let old_cursor: Cursor =
        run_sql("select cursor from agemem.sessions where id = 's'").parse().unwrap();

    let client = connect_and_migrate(build_config(&database_url)).await;
    assert_eq!(run_sql(locate_entries), entry_locations);
    let filter = SessionFilter { order: SessionOrder::Recent, ..SessionFilter::default() };
    let listed = client.sessions(&filter).await.unwrap();
    let summaries: Vec<_> = listed
        .iter()
        .map(|info| (&*info.id, info.owner.as_deref(), info.entries, info.created_at))
        .collect();
    assert_eq!(summaries, [("replaced", None, 2, None), ("popped", Some("bob"), 2, None)]);
    for (id, expected_history) in [("replaced", "0 3"), ("popped", "1 2")] {
        let session = client.session(id).unwrap();
        assert_eq!(read_history(&session, Strict).await, expected_history);
        // The new functions compute the same chain as the old ones.
        let cursor = session.cursor().await.unwrap();
        session.replace(&cursor, expected_history.split(' ')).await.unwrap();
        assert_eq!(read_history(&session, At(cursor)).await, expected_history);
    }

    let tenant = client.tenant("acme").unwrap();
    let result = open_session(&tenant).with_owner("bob").unwrap().tail(9, Strict).await;
    assert!(matches!(result, Err(Error::OwnerMismatch(_))));
    let session = open_session(&tenant).with_owner("ada").unwrap();
    session.append_at(&old_cursor, ["3"]).await.unwrap();
    let entries = session.page(&PageRange::default()).await.unwrap().entries;
    let fields: Vec<_> =
        entries.iter().map(|entry| (entry.tokens, entry.created_at.is_some())).collect();
    assert_eq!(fields, [(Some(5), false), (None, false), (None, true)]);
    assert_eq!(entries[1].cursor.as_str(), old_cursor.as_str());
    assert_eq!(session.row(Freshness::Strict).await.unwrap().unwrap().json, "{}");
    assert_eq!(tenant.list(&MemoryFilter::default()).await.unwrap()[0].accesses, Some(3));
    assert_eq!(tenant.erase_owner("ada").await.unwrap(), Erased { sessions: 1, memories: 1 });
}

#[tokio::test]
async fn upgrade_keeps_unconfirmed_purges_and_does_not_trust_old_cache_entries() {
    let stores = Stores::new();
    restore_dump(&stores.database_url, DUMP_WITH_PURGES);
    let mut redis = stores.redis.connect();
    for prefix in ["ctx", "app"] {
        redis.run(&format!(
            "CTX.APPEND_CURSOR {prefix}:erased {} ENTRIES 1",
            make_cursor("a", 1, 1)
        ));
        redis.run(&format!("AGEMEM.SET {prefix}-mem:forgotten outdated EX 600"));
    }
    redis.run("AGEMEM.SET app-mem:forgotten-in-ctx outdated EX 600");
    let old_cursor = stores.run_sql("select cursor from agemem.sessions where id = 'popped'");
    redis.run(&format!("CTX.TAILSET ctx:popped {old_cursor} 9 ENTRIES 1 2"));

    let client = connect_and_migrate(stores.build_config()).await;
    assert_eq!(redis.query_text("DBSIZE"), "4");
    let mut config = stores.build_config();
    config.key_prefix = "app".into();
    flush_writes(&connect_client(config).await).await;
    assert_eq!(redis.query_text("KEYS *"), "[ctx:popped]");
    assert_eq!(stores.run_sql("select count(*) from agemem.purges"), "0");
    let result = client.session("popped").unwrap().with_owner("ada").unwrap().tail(9, Cached).await;
    assert!(matches!(result, Err(Error::OwnerMismatch(_))));
}

#[tokio::test]
async fn role_that_cannot_migrate_is_told_what_to_run_and_keeps_its_grants() {
    let database_url = Postgres::get_shared().create_database();
    restore_dump(&database_url, DUMP_WITH_PURGES);
    let grants = "grant usage on schema agemem to {role}; \
        grant select, insert, update, delete on all tables in schema agemem to {role}";
    let role_url = create_role(&database_url, grants);
    let error = Client::connect(build_config(&role_url)).await.err().unwrap().to_string();
    assert!(error.contains("agemem migrate"), "{error}");
    connect_and_migrate(build_config(&database_url)).await;
    let client = connect_client(build_config(&role_url)).await;
    assert_eq!(client.erase_owner("bob").await.unwrap().sessions, 1);
    open_session(&client).append(["1"]).await.unwrap();
}

#[tokio::test]
async fn only_migrate_schema_applies_a_migration_that_locks_out_older_clients() {
    let database_url = Postgres::get_shared().create_database();
    restore_dump(&database_url, DUMP_WITH_PURGES);
    let (config, dump) = (build_config(&database_url), Postgres::dump_schema(&database_url));
    let error = Client::connect(config.clone()).await.err().unwrap().to_string();
    assert!(error.contains("agemem migrate"), "{error}");
    let checks = config.diagnose_deployment().await;
    assert!(
        checks.iter().any(|check| check.name == "schema" && check.status == CheckStatus::Failed),
        "{checks:?}"
    );
    assert!(Postgres::dump_schema(&database_url) == dump, "the schema has changed");
}

#[tokio::test]
async fn migration_and_cleanup_work_with_a_publication_and_unusual_settings() {
    let database_url = Postgres::get_shared().create_database();
    let database = database_url.rsplit('/').next().unwrap();
    let setup = format!(
        "set client_min_messages = error; create publication everything for all tables; \
         revoke temporary on database {database} from public; \
         grant create on database {database} to {{role}}; \
         alter role {{role}} set standard_conforming_strings = off"
    );
    let role_url = create_role(&database_url, &setup);
    restore_dump(&role_url, DUMP_WITH_PURGES);
    let client = connect_and_migrate(build_config(&role_url)).await;
    let expires_in = Some(std::time::Duration::from_millis(1));
    client.remember(NewMemory { expires_in, ..build_memory("expired", None) }).await.unwrap();
    client.remember(build_memory("a\\b café", None)).await.unwrap();
    assert_eq!(client.search_memories("cafe", &MemoryFilter::default()).await.unwrap().len(), 1);
    open_session(&client).append([r#""a\\b""#]).await.unwrap();
    assert!(open_session(&client).erase().await.unwrap());
    wait_until("the expired memory is deleted", async || {
        flush_writes(&connect_client(build_config(&role_url)).await).await;
        Postgres::run_sql(
            &database_url,
            "select count(*) from agemem.memories where id = 'expired'",
        ) == "0"
    })
    .await;
}

#[tokio::test]
async fn reinstalling_the_functions_leaves_one_definition_of_each() {
    let (_, database_url) = connect_to_new_database().await;
    let downgrade = "update agemem.schema_info set functions_version = 1, functions_hash = 'older'; \
        create function agemem.pop(tenant text, id text) returns integer language sql as 'select 1'";
    Postgres::run_sql(&database_url, downgrade);
    connect_client(build_config(&database_url)).await;
    let count_definitions = "select count(*) from pg_proc where pronamespace = 'agemem'::regnamespace and proname = 'pop'";
    assert_eq!(Postgres::run_sql(&database_url, count_definitions), "1");
}

#[tokio::test]
async fn migrate_schema_repairs_the_functions_and_keeps_their_privileges() {
    let (client, database_url) = connect_to_new_database().await;
    let grants = "grant usage on schema agemem to {role}; grant all on all tables in schema agemem to {role}";
    let other_url = create_role(
        &database_url,
        &format!("{grants}; revoke execute on all routines in schema agemem from public"),
    );
    let role_url = create_role(
        &database_url,
        &format!("{grants}; grant execute on all routines in schema agemem to {{role}}"),
    );
    Postgres::run_sql(&database_url, "drop function agemem.forget");
    let list_failures = async |url: &str| {
        let checks = build_config(url).diagnose_deployment().await.into_iter();
        checks
            .filter(|check| check.status == CheckStatus::Failed)
            .map(|check| check.name)
            .collect::<Vec<_>>()
    };
    assert_eq!(list_failures(&role_url).await, ["schema"]);
    client.migrate_schema().await.unwrap();
    assert!(!connect_client(build_config(&role_url)).await.forget("m").await.unwrap());
    assert_eq!(list_failures(&other_url).await, ["privileges"]);
}
