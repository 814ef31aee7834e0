//! A Redis that is frozen, full, unusable or absent.

use std::time::{Duration, Instant};

use agemem_client::Level::{Cached, Strict};
use agemem_client::{Client, Freshness, LoadPolicy, NewMemory, Origin};
use agemem_testkit::{ProxyMode, Redis};
use futures_util::future::join_all;

use crate::{
    Stores, build_config, build_memory, capture_log, connect_client, flush_writes, open_session,
    read_tail, wait_until,
};

#[tokio::test]
async fn frozen_redis_opens_circuit_breaker_with_one_warning_and_is_used_again() {
    let mut stores = Stores::new();
    let mut config = stores.build_config();
    (config.redis_timeout, config.local_cache_bytes) = (Duration::from_millis(500), 0);
    let log = capture_log(async {
        let client = connect_client(config).await;
        wait_until("Redis serves a read", async || {
            open_session(&client).append(["1"]).await.unwrap();
            read_tail(&client, Strict).await;
            client.stats().tails_from_cache > 0
        })
        .await;
        let first_seq = open_session(&client).cursor().await.unwrap().seq() as usize + 1;
        stores.redis.suspend();
        for seq in first_seq..first_seq + 30 {
            open_session(&client).append(["1"]).await.unwrap();
            assert_eq!(read_tail(&client, Strict).await.len(), 2 * seq - 1);
            assert!(seq < first_seq + 2 || !client.is_caching(), "seq={seq}");
        }
        stores.redis.resume();
        let hit_count = client.stats().tails_from_cache;
        wait_until("Redis serves a read again", async || {
            assert_eq!(read_tail(&client, Strict).await.len(), 2 * (first_seq + 29) - 1);
            client.stats().tails_from_cache > hit_count
        })
        .await;
    })
    .await;
    assert_eq!(log.matches("WARN").count(), 1, "{log}");
    assert!(log.contains("Redis ctx cache operation failed; continuing from Postgres"), "{log}");
}

/// Each call has its own client, so that no circuit breaker shortens it. A call that waited once
/// for each of its commands would take at least twice the timeout.
#[tokio::test]
async fn redis_timeout_bounds_calls_with_several_commands() {
    const REDIS_TIMEOUT: Duration = Duration::from_secs(3);
    let mut stores = Stores::new();
    let mut config = stores.build_config();
    config.redis_timeout = REDIS_TIMEOUT;
    let run_call = async |index: usize, client: &Client| match index {
        0 => _ = client.consolidate(&["a", "b"], NewMemory::new("merged")).await.unwrap(),
        1 => assert_eq!(client.erase_tenant("1").await.unwrap().memories, 2),
        2 => {
            let policy = LoadPolicy::new(Duration::from_secs(60));
            let loaded = client.get_or_load("key", policy, || async { Ok(Some("data")) }).await;
            assert_eq!(loaded.unwrap().origin, Origin::Loader);
        }
        3 => _ = open_session(client).set_row(b"{}", None).await.unwrap(),
        4 => assert_eq!(read_tail(client, Cached).await, "1"),
        5 => assert!(client.recall("a", Freshness::Cached).await.unwrap().is_some()),
        _ => {
            let cursor = open_session(client).cursor().await.unwrap();
            open_session(client).truncate_with(&cursor, ["2"], None).await.unwrap();
        }
    };
    let clients = join_all((0..7).map(async |index| {
        let client = connect_client(config.clone()).await.tenant(&index.to_string()).unwrap();
        for id in ["a", "b"] {
            client.remember(build_memory(id, None)).await.unwrap();
        }
        open_session(&client).append(["1"]).await.unwrap();
        flush_writes(&client).await;
        client
    }))
    .await;
    stores.redis.suspend();
    join_all(clients.iter().enumerate().map(async |(index, client)| {
        let started_at = Instant::now();
        run_call(index, client).await;
        let elapsed = started_at.elapsed();
        assert!(elapsed < 2 * REDIS_TIMEOUT, "call {index} took {elapsed:?}");
    }))
    .await;
}

#[tokio::test]
async fn unusable_redis_is_reported_once_without_password_and_postgres_serves() {
    let stores = Stores::with_redis(Redis::start_without_module(""));
    let protected_redis = Redis::start_with("requirepass right");
    // Its error for an unknown command quotes the arguments.
    let redis_without_hello = Redis::start_with("rename-command HELLO \"\"");
    let add_password = |redis: &Redis| redis.get_url().replace("//", "//:hunter2@");
    for (config, expected_message) in [
        (
            stores
                .build_config()
                .with_redis(add_password(&redis_without_hello) + "?protocol=resp3"),
            "unavailable; continuing without cache",
        ),
        (
            build_config(&stores.database_url),
            "requires session.storage.redisUrl; continuing without cache",
        ),
        (
            stores.build_config(),
            "unavailable; continuing without cache: the server has not loaded the agemem module",
        ),
        (
            stores.build_config().with_redis(add_password(&protected_redis)),
            "redis ctx cache unavailable; continuing without cache",
        ),
    ] {
        let log = capture_log(async {
            let client = connect_client(config).await;
            open_session(&client).clear().await.unwrap();
            open_session(&client).append(["1"]).await.unwrap();
            // Two reconnect intervals.
            tokio::time::sleep(Duration::from_millis(450)).await;
            assert_eq!(read_tail(&client, Cached).await, "1");
        })
        .await;
        assert_eq!(log.matches("WARN").count(), 1, "{log}");
        assert!(log.contains(expected_message) && !log.contains("hunter2"), "{log}");
    }
}

#[tokio::test]
async fn full_redis_fails_no_write_and_keeps_no_outdated_data() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let build_version = |content| NewMemory { id: Some("m".into()), ..NewMemory::new(content) };
    open_session(&client).append(["1"]).await.unwrap();
    client.remember(build_version("old")).await.unwrap();
    flush_writes(&client).await;
    assert_eq!(stores.query_redis("DBSIZE"), "2");
    stores.redis.connect().run("CONFIG SET maxmemory 1");
    open_session(&client).append(["2"]).await.unwrap();
    client.remember(build_version("new")).await.unwrap();
    flush_writes(&client).await;
    assert_eq!(stores.query_redis("DBSIZE"), "0");
    assert_eq!(read_tail(&client, Cached).await, "1 2");
}

#[tokio::test]
async fn key_of_another_type_is_not_modified() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    stores.redis.connect().run("SET ctx:s foreign");
    open_session(&client).append(["1", "2"]).await.unwrap();
    open_session(&client).pop().await.unwrap();
    assert_eq!(read_tail(&client, Strict).await, "1");
    flush_writes(&client).await;
    assert_eq!(stores.query_redis("GET ctx:s"), "foreign");
    assert_eq!(client.stats().purges_deferred, 0);
}

#[tokio::test]
async fn client_starts_without_redis_and_uses_it_once_it_is_reachable() {
    let stores = Stores::new();
    stores.redis_proxy.set_mode(ProxyMode::Disconnect);
    let client = stores.connect_through_proxies().await;
    open_session(&client).append(["1"]).await.unwrap();
    assert!(!client.is_caching());
    stores.redis_proxy.set_mode(ProxyMode::Forward);
    wait_until("an append reaches Redis", async || {
        open_session(&client).append(["1"]).await.unwrap();
        stores.query_redis("EXISTS ctx:s") == "1"
    })
    .await;
}

#[tokio::test]
async fn calculate_ttl_has_the_value_of_the_formula_while_redis_is_down() {
    let stores = Stores::new();
    let (client, attributes) = (stores.connect_through_proxies().await, Default::default());
    let ttl = client.calculate_ttl(&attributes).await.unwrap();
    stores.redis_proxy.set_mode(ProxyMode::Disconnect);
    assert_eq!(client.calculate_ttl(&attributes).await.unwrap(), ttl);
}
