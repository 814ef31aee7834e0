//! Erased or outdated data is not served again, and nothing else is deleted with it.

use std::time::Duration;

use agemem_client::Freshness::{Cached, Strict};
use agemem_client::{Client, Erased, Error, Level, LoadPolicy, NewMemory, Origin};
use agemem_testkit::{Cluster, Postgres, ProxyMode, Redis};

use crate::{
    Stores, begin_transaction, build_config, build_memory, connect_client, connect_to_new_database,
    count_backends, flush_writes, open_session, read_tail, wait_for_lock_waiters, wait_until,
};

async fn load_value(client: &Client, key: &str) -> Origin {
    let policy = LoadPolicy::new(Duration::from_secs(600));
    client.get_or_load(key, policy, || async { Ok(Some("data")) }).await.unwrap().origin
}

#[tokio::test]
async fn consolidate_keeps_owner_and_sensitivity_of_its_sources() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    client.remember(NewMemory { sensitive: true, ..build_memory("a", Some("ada")) }).await.unwrap();
    client.remember(build_memory("b", Some("ada"))).await.unwrap();
    client.remember(build_memory("ownerless", None)).await.unwrap();
    client.remember(build_memory("other", Some("bob"))).await.unwrap();
    let merged = client.consolidate(&["a", "b"], build_memory("c", None)).await.unwrap();
    assert_eq!((merged.owner.as_deref(), merged.sensitive), (Some("ada"), true));
    assert_eq!(stores.query_redis("EXISTS ctx-mem:c"), "0");
    for ids in [&["c", "other"][..], &["c", "ownerless"], &[]] {
        let result = client.consolidate(ids, build_memory("d", None)).await;
        assert!(matches!(result, Err(Error::Invalid(_))), "{result:?}");
    }
    assert_eq!(client.erase_owner("ada").await.unwrap().memories, 1);
}

#[tokio::test]
async fn consolidations_into_each_other_do_not_deadlock() {
    let stores = Stores::new();
    let (first_client, second_client) =
        (stores.connect_client().await, stores.connect_client().await);
    for _ in 0..20 {
        for id in ["a", "b"] {
            first_client.remember(build_memory(id, None)).await.unwrap();
        }
        let (first, second) = tokio::join!(
            first_client.consolidate(&["a"], build_memory("b", None)),
            second_client.consolidate(&["b"], build_memory("a", None))
        );
        first.and(second).unwrap();
    }
    // A backend reports its statistics when it exits.
    drop((first_client, second_client));
    wait_until("the clients have disconnected", async || {
        count_backends(&stores.database_url, "true") == 0
    })
    .await;
    let count_deadlocks =
        "select deadlocks from pg_stat_database where datname = current_database()";
    assert_eq!(stores.run_sql(count_deadlocks), "0");
}

#[tokio::test]
async fn erase_owner_uses_the_owner_at_the_time_of_deletion() {
    let (client, database_url) = connect_to_new_database().await;
    for id in ["a", "transferred"] {
        client.remember(build_memory(id, Some("ada"))).await.unwrap();
        client.session(id).unwrap().with_owner("ada").unwrap().append(["1"]).await.unwrap();
    }
    let writes = "select agemem.set_owner('', 'transferred', 'bob'); select agemem.fork('', 'a', 'c'); \
        update agemem.memories set owner = 'bob' where id = 'transferred'; \
        select agemem.consolidate('', 'c', 'x', 'ada', 'semantic', 0.5, 7, false, 0, '{a}')";
    let writer = begin_transaction(&database_url, writes).await;
    let commit = async {
        wait_for_lock_waiters(&database_url, 1).await;
        writer.batch_execute("commit").await.unwrap();
    };
    tokio::join!(client.erase_owner("ada"), commit).0.unwrap();
    let remaining = "select id from agemem.memories union all select id from agemem.sessions";
    assert_eq!(Postgres::run_sql(&database_url, remaining), "transferred\ntransferred");
}

#[tokio::test]
async fn purge_reaches_every_key_prefix() {
    let stores = Stores::new();
    let mut config = stores.build_config();
    config.key_prefix = "app".into();
    let (reader, eraser) = (connect_client(config).await, stores.connect_client().await);
    reader.remember(build_memory("m", None)).await.unwrap();
    open_session(&reader).append(["1"]).await.unwrap();
    flush_writes(&reader).await;
    assert_eq!(stores.query_redis("EXISTS app-mem:m app:s"), "2");
    eraser.forget("m").await.unwrap();
    open_session(&eraser).erase().await.unwrap();
    wait_until("both are purged", async || {
        reader.recall("m", Cached).await.unwrap().is_none()
            && read_tail(&reader, Level::Cached).await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn erase_tenant_deletes_its_loaded_values_from_every_node() {
    let (stores, cluster) = (Stores::new(), Cluster::start());
    for url in [stores.redis.get_url(), cluster.nodes[0].get_url()] {
        let client = connect_client(stores.build_config().with_redis(url)).await;
        let count_loads = async |tenant| {
            let (client, mut load_count) = (client.tenant(tenant).unwrap(), 0);
            for key in 0..20 {
                load_count +=
                    u32::from(load_value(&client, &key.to_string()).await == Origin::Loader);
            }
            load_count
        };
        assert_eq!((count_loads("é*").await, count_loads("éb").await), (20, 20));
        client.erase_tenant("é*").await.unwrap();
        assert_eq!((count_loads("é*").await, count_loads("éb").await), (20, 0));
    }
}

#[tokio::test]
async fn late_projection_does_not_restore_an_erased_session() {
    let stores = Stores::new();
    let session = open_session(&stores.connect_client().await);
    let cursor = session.append(["1"]).await.unwrap();
    session.erase().await.unwrap();
    stores.redis.connect().run("FLUSHALL");
    assert!(!session.set_projection("summary", &cursor, b"erased").await.unwrap());
    assert_eq!(session.projection("summary", Level::Cached).await.unwrap(), None);
}

#[tokio::test]
async fn write_that_renews_the_ttl_does_not_keep_a_stale_tail_or_row() {
    let stores = Stores::new();
    let (client, client_without_redis) =
        (stores.connect_client().await, stores.connect_without_redis().await);
    let read_row =
        async |freshness| open_session(&client).row(freshness).await.unwrap().unwrap().json;
    open_session(&client).append(["1"]).await.unwrap();
    open_session(&client_without_redis).append(["2"]).await.unwrap();
    open_session(&client).set_row(b"1", None).await.unwrap();
    assert_eq!(read_tail(&client, Level::Cached).await, "1 2");
    open_session(&client_without_redis).set_row(b"2", None).await.unwrap();
    assert_eq!(read_row(Strict).await, "2");
    wait_until("the cached row is current", async || read_row(Cached).await == "2").await;
}

#[tokio::test]
async fn new_client_carries_out_the_purges_that_others_deferred() {
    let stores = Stores::new();
    let client = stores.connect_through_proxies().await;
    client.remember(build_memory("m", None)).await.unwrap();
    stores.redis_proxy.set_mode(ProxyMode::Disconnect);
    client.forget("m").await.unwrap();
    assert_eq!((client.stats().purges_deferred, &*stores.query_redis("DBSIZE")), (1, "1"));
    assert_eq!(stores.connect_client().await.recall("m", Cached).await.unwrap(), None);
    assert_eq!(stores.query_redis("DBSIZE"), "0");
}

#[tokio::test]
async fn close_carries_out_the_purges_that_are_due() {
    let stores = Stores::new();
    let idle_client = stores.connect_client().await;
    let writer = stores.connect_client().await;
    writer.remember(build_memory("m", None)).await.unwrap();
    drop(writer);
    stores.run_sql("select agemem.forget('', '{m}'); update agemem.purges set retry_at = now()");
    idle_client.close().await;
    assert_eq!(stores.query_redis("DBSIZE"), "0");
}

#[tokio::test]
async fn erasure_leaves_no_trace_in_any_tier() {
    let stores = Stores::new();
    for config in [build_config(&stores.database_url), stores.build_config()] {
        let client = connect_client(config).await;
        let tenant = client.tenant("private-tenant").unwrap();
        for (client, id) in [(&client, "private-1"), (&client, "private-2"), (&tenant, "private-3")]
        {
            let session = client.session(id).unwrap().with_owner("private-owner").unwrap();
            session.append(["\"private\"", "2"]).await.unwrap();
            session.pop().await.unwrap();
            session.set_row(b"\"private\"", None).await.unwrap();
            session.tail(9, Level::Strict).await.unwrap();
            client.remember(build_memory(id, Some("private-owner"))).await.unwrap();
        }
        load_value(&tenant, "private-key").await;
        assert_eq!(client.stats().local_cache_sessions, 3);

        assert!(client.session("private-1").unwrap().erase().await.unwrap());
        assert_eq!(
            client.erase_owner("private-owner").await.unwrap(),
            Erased { sessions: 1, memories: 2 }
        );
        assert_eq!(
            client.erase_tenant("private-tenant").await.unwrap(),
            Erased { sessions: 1, memories: 1 }
        );
        wait_until("the purges are confirmed", async || {
            flush_writes(&client).await;
            stores.run_sql("select count(*) from agemem.purges") == "0"
        })
        .await;
        let dump = Postgres::dump_schema(&stores.database_url);
        assert!(!dump.contains("private-") && !dump.contains("INSERT INTO agemem.entries"));
        assert_eq!((client.stats().local_cache_bytes, &*stores.query_redis("DBSIZE")), (0, "0"));
    }
}

#[tokio::test]
async fn read_at_a_cursor_of_an_erased_session_fails_in_every_client() {
    let stores = Stores::new();
    let clients = [
        stores.connect_client().await,
        stores.connect_client().await,
        stores.connect_without_redis().await,
    ];
    let sessions = clients.each_ref().map(open_session);
    let cursor = sessions[0].append(["1"]).await.unwrap();
    for session in &sessions {
        assert_eq!(session.tail(9, Level::At(cursor.clone())).await.unwrap().entries, ["1"]);
    }
    sessions[0].erase().await.unwrap();
    for (client, session) in clients.iter().zip(&sessions) {
        let result = session.tail(9, Level::At(cursor.clone())).await;
        assert!(matches!(result, Err(Error::HistoryGone)), "{result:?}");
        assert_eq!(client.stats().local_cache_sessions, 0);
    }
}

#[tokio::test]
async fn erasure_on_a_full_redis_rejects_a_late_write() {
    let stores = Stores::new();
    let (writer, eraser) = (stores.connect_through_proxies().await, stores.connect_client().await);
    open_session(&eraser).append(["1"]).await.unwrap();
    flush_writes(&eraser).await;
    stores.redis_proxy.set_mode(ProxyMode::DisconnectAndHold("CTX.APPEND_CURSOR"));
    open_session(&writer).append(["2"]).await.unwrap();
    stores.redis.connect().run("CONFIG SET maxmemory 1");
    open_session(&eraser).erase().await.unwrap();
    stores.redis.connect().run("CONFIG SET maxmemory 0");
    stores.redis_proxy.deliver_held_request();
    assert_eq!((eraser.stats().purges_deferred, &*stores.query_redis("DBSIZE")), (0, "0"));
}

#[tokio::test]
async fn data_erased_or_invalidated_while_redis_is_down_is_not_served_again() {
    let stores = Stores::new();
    let client = stores.connect_through_proxies().await;
    let tenant = client.tenant("t").unwrap();
    for (client, key) in [(&client, "invalidated"), (&client, "kept"), (&tenant, "erased")] {
        assert_eq!(load_value(client, key).await, Origin::Loader);
    }
    open_session(&tenant).append(["1"]).await.unwrap();
    flush_writes(&client).await;
    stores.redis_proxy.set_mode(ProxyMode::Disconnect);
    assert!(!client.invalidate("invalidated", false).await.unwrap());
    client.erase_tenant("t").await.unwrap();
    assert_eq!(stores.query_redis("DBSIZE"), "4");
    stores.redis_proxy.set_mode(ProxyMode::Forward);
    wait_until("Redis is reconnected", async || client.is_caching()).await;
    assert_eq!(read_tail(&tenant, Level::Cached).await, "");
    assert_eq!(load_value(&client, "invalidated").await, Origin::Loader);
    assert_eq!(load_value(&tenant, "erased").await, Origin::Loader);
    wait_until("Redis is trusted", async || load_value(&client, "kept").await == Origin::Fresh)
        .await;
}

#[tokio::test]
async fn bulk_erasure_of_uncached_sessions_takes_no_memory_in_redis() {
    let stores =
        Stores::with_redis(Redis::start_with("maxmemory 32mb\nmaxmemory-policy volatile-lfu"));
    let client = stores.connect_client().await;
    for index in 0..20 {
        client.remember(build_memory(&index.to_string(), None)).await.unwrap();
    }
    stores.run_sql(
        "select count(agemem.lock_session('', n::text, 'ada')) from generate_series(1, 3000) n",
    );
    assert_eq!(client.erase_owner("ada").await.unwrap().sessions, 3000);
    assert_eq!((client.stats().purges_deferred, &*stores.query_redis("DBSIZE")), (0, "20"));
}
