//! Writing, recalling and caching memories.

use std::collections::HashMap;
use std::time::Duration;

use agemem_client::Freshness::{self, Cached, Strict};
use agemem_client::{Client, Error, Level, MemoryFilter, MemoryType, MemoryUpdate, NewMemory};
use agemem_testkit::Postgres;
use futures_util::future::try_join_all;

use crate::{
    Stores, build_config, build_memory, connect_client, connect_to_new_database, flush_writes,
    open_session, read_tail, wait_until,
};

pub(crate) const NO_IDS: &[&str] = &[];

pub(crate) async fn recall_content(
    client: &Client,
    id: &str,
    freshness: Freshness,
) -> Option<String> {
    client.recall(id, freshness).await.unwrap().map(|memory| memory.content)
}

pub(crate) async fn list_ids(client: &Client) -> Vec<String> {
    let memories = client.list(&MemoryFilter::default()).await.unwrap();
    memories.into_iter().map(|memory| memory.id).collect()
}

fn count_cached_memories(stores: &Stores) -> u64 {
    stores.redis.connect().get_module_stat("total_keys")
}

fn get_cached_attribute(stores: &Stores, id: &str, name: &str) -> f64 {
    let info: HashMap<String, Option<String>> =
        stores.redis.connect().get(&format!("AGEMEM.INFO ctx-mem:{id}"));
    info[name].as_ref().unwrap().parse::<f64>().unwrap().round()
}

#[tokio::test]
async fn recall_returns_the_same_memory_from_both_stores_and_refills_with_age_and_count() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let new_memory = NewMemory {
        content: "a\0\n🦀".into(),
        importance: 0.1 + 0.2,
        age_days: 30_000.0,
        kind: MemoryType::Semantic,
        metadata: Some(r#"{"a":[1.50,"\n"]}"#.into()),
        expires_in: Some(Duration::from_hours(1)),
        ..build_memory("m", Some("ada"))
    };
    let mut stored = client.remember(new_memory).await.unwrap();
    assert!(stored.cached_until.take().is_some());
    for _ in 0..4 {
        let recalled = client.recall_many(&["none", "m"], Cached).await.unwrap();
        assert_eq!(recalled, [None, Some(stored.clone())]);
    }
    flush_writes(&client).await;
    wait_until("the accesses are stored", async || {
        stores.run_sql("select accesses from agemem.memories") == "4"
    })
    .await;
    stores.query_redis("FLUSHALL");
    assert_eq!(client.recall("m", Cached).await.unwrap(), Some(stored));
    let attributes = ["accesses", "age_days"].map(|name| get_cached_attribute(&stores, "m", name));
    assert_eq!(attributes, [5.0, 30_000.0]);
    assert_eq!((client.stats().memories_from_cache, client.stats().memories_from_database), (4, 1));
}

#[tokio::test]
async fn strict_recall_sees_writes_that_redis_missed() {
    let stores = Stores::new();
    let (client, other_client) =
        (stores.connect_client().await, stores.connect_without_redis().await);
    let version = client.remember(build_memory("m", Some("ada"))).await.unwrap().version;
    let update = MemoryUpdate {
        content: Some("new".into()),
        expected_version: Some(version),
        ..MemoryUpdate::default()
    };
    assert_eq!(other_client.update("m", &update).await.unwrap().owner.unwrap(), "ada");
    assert_eq!(recall_content(&client, "m", Strict).await.unwrap(), "new");
    assert!(matches!(client.update("m", &update).await, Err(Error::VersionConflict { .. })));
    assert!(other_client.forget("m").await.unwrap());
    assert_eq!(recall_content(&client, "m", Strict).await, None);
    wait_until("the purge is retried", async || {
        recall_content(&client, "m", Cached).await.is_none()
    })
    .await;
    assert!(matches!(client.update("m", &update).await, Err(Error::NotFound(_))));
}

#[tokio::test]
async fn strict_recall_many_refills_redis_and_counts_each_access_once() {
    let stores = Stores::new();
    let ids: Vec<_> = (0..50).map(|index| index.to_string()).collect();
    let memories = ids.iter().map(|id| build_memory(id, None)).collect();
    stores.connect_without_redis().await.remember_many(memories, NO_IDS, None).await.unwrap();
    let client = stores.connect_client().await;
    let recalled = client.recall_many(&ids, Strict).await.unwrap();
    assert_eq!(Vec::from_iter(recalled.into_iter().map(|memory| memory.unwrap().content)), ids);
    wait_until("they are cached", async || count_cached_memories(&stores) == 50).await;
    client.recall_many(&ids, Strict).await.unwrap();
    wait_until("Redis counts the access", async || {
        get_cached_attribute(&stores, "7", "accesses") == 2.0
    })
    .await;
    flush_writes(&client).await;
    wait_until("Postgres counts each access once", async || {
        stores.run_sql("select distinct accesses from agemem.memories") == "2"
    })
    .await;
    assert_eq!(
        (client.stats().memories_from_cache, client.stats().memories_from_database),
        (50, 50)
    );
}

#[tokio::test]
async fn strict_recall_many_of_a_hit_and_a_miss_is_one_snapshot() {
    let stores = Stores::new();
    let (reader, writer) = (stores.connect_client().await, stores.connect_client().await);
    let write_pair = async |number: usize| {
        let build_member = |id: &str, sensitive| NewMemory {
            id: Some(id.into()),
            sensitive,
            ..NewMemory::new(number.to_string())
        };
        let pair = vec![build_member("cached", false), build_member("uncached", true)];
        writer.remember_many(pair, NO_IDS, None).await.unwrap();
    };
    write_pair(0).await;
    let write_pairs = async {
        for number in 1..500 {
            write_pair(number).await;
        }
    };
    let read_pairs = async {
        loop {
            let pair = reader.recall_many(&["cached", "uncached"], Strict).await.unwrap();
            let [first, second] = [0, 1].map(|index| &pair[index].as_ref().unwrap().content);
            assert_eq!(first, second);
        }
    };
    tokio::select! {
        () = write_pairs => assert!(reader.stats().memories_from_cache > 0),
        () = read_pairs => {}
    }
}

#[tokio::test]
async fn remember_rejects_another_owner_and_set_memory_owner_transfers() {
    let (client, _) = connect_to_new_database().await;
    let first = client.remember(build_memory("diet", Some("a"))).await.unwrap();
    let result = client.remember(build_memory("diet", Some("b"))).await;
    assert!(matches!(result, Err(Error::OwnerMismatch(_))));
    let replaced = client.remember(build_memory("diet", None)).await.unwrap();
    assert_eq!((replaced.owner.as_deref(), replaced.created_at), (Some("a"), first.created_at));
    assert!(replaced.version > first.version && replaced.formed_at > first.formed_at);
    client.set_memory_owner("diet", "b").await.unwrap();
    assert_eq!(client.erase_owner("a").await.unwrap().memories, 0);
    assert_eq!(client.erase_owner("b").await.unwrap().memories, 1);
}

#[tokio::test]
async fn remember_many_is_atomic_and_returns_memories_in_their_order() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let build_memories = |ids: &[&str]| ids.iter().map(|id| build_memory(id, None)).collect();
    let stored =
        client.remember_many(build_memories(&["z", "a", "m"]), NO_IDS, Some("ada")).await.unwrap();
    assert_eq!(Vec::from_iter(stored.iter().map(|memory| &*memory.id)), ["z", "a", "m"]);
    assert!(
        stored
            .iter()
            .all(|memory| memory.cached_until.is_some() && memory.owner.as_deref() == Some("ada"))
    );
    for (ids, forgotten_ids) in [(&["b", "z"][..], NO_IDS), (&["b"], &["z"])] {
        let result = client.remember_many(build_memories(ids), forgotten_ids, Some("bob")).await;
        assert!(matches!(result, Err(Error::OwnerMismatch(_))));
    }
    let result = client.remember_many(build_memories(&["b", "b"]), &["z"], None).await;
    assert!(matches!(result, Err(Error::Invalid(message)) if message.contains("twice")));
    assert_eq!(list_ids(&client).await, ["a", "m", "z"]);

    let replacement = NewMemory { content: "new".into(), ..build_memory("m", None) };
    client.remember_many(vec![replacement], &["m", "z", "missing"], Some("ada")).await.unwrap();
    assert_eq!(recall_content(&client, "m", Cached).await.unwrap(), "new");
    assert_eq!(
        (recall_content(&client, "z", Cached).await, count_cached_memories(&stores)),
        (None, 2)
    );
}

#[tokio::test]
async fn concurrent_batches_in_opposite_orders_do_not_deadlock() {
    let (client, _) = connect_to_new_database().await;
    let write_batch = async |index: usize| {
        let mut memories: Vec<_> = (0..100).map(|id| build_memory(&id.to_string(), None)).collect();
        if index % 2 == 1 {
            memories.reverse();
        }
        client.remember_many(memories, NO_IDS, None).await
    };
    try_join_all((0..12).map(write_batch)).await.unwrap();
    assert_eq!(list_ids(&client).await.len(), 100);
}

#[tokio::test]
async fn cached_recall_never_returns_the_memory_of_another_database() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    client.remember(build_memory("m", None)).await.unwrap();
    let restored_url = Postgres::get_shared().create_database();
    let dump = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&dump, Postgres::dump_schema(&stores.database_url)).unwrap();
    Postgres::run_sql(&restored_url, &format!("\\i {}", dump.path().display()));
    // The versions are equal, so only the database's identity tells the copies apart.
    Postgres::run_sql(&restored_url, "update agemem.memories set content = 'restored'");
    let restored_client =
        connect_client(build_config(&restored_url).with_redis(stores.redis.get_url())).await;
    for freshness in [Cached, Strict, Cached] {
        assert_eq!(recall_content(&restored_client, "m", freshness).await.unwrap(), "restored");
        assert_eq!(recall_content(&client, "m", freshness).await.unwrap(), "m");
    }
}

#[tokio::test]
async fn archival_and_sensitive_memories_and_credentials_are_never_cached() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let random_text = "a1B2c3D4e5".repeat(12);
    let prefixes = ["sk-", "AQ.", "ghs_12345_", "ABSK", "xapp-1-", "glrt-", "\u{1b}[32msk-proj-"];
    let credentials = prefixes.map(|prefix| format!("{prefix}{random_text}")).into_iter().chain([
        "postgres://app:hunter2@db/app".into(),
        "eyJ0eXAiOiJKV1QiLCJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl".into(),
    ]);
    let base = build_memory("m", None);
    let mut memories = vec![
        NewMemory { kind: MemoryType::Archival, ..base.clone() },
        NewMemory { sensitive: true, ..base.clone() },
    ];
    for credential in credentials {
        let metadata = serde_json::json!({ "note": format!("key:\n{credential}") }).to_string();
        memories.push(NewMemory { metadata: Some(metadata), ..base.clone() });
        memories.push(NewMemory { content: format!("the key is {credential}"), ..base.clone() });
    }
    for memory in memories {
        assert!(client.remember(base.clone()).await.unwrap().cached_until.is_some());
        assert_eq!(client.remember(memory.clone()).await.unwrap().cached_until, None, "{memory:?}");
        assert_eq!(recall_content(&client, "m", Cached).await.unwrap(), memory.content);
        assert_eq!(
            (client.warm(1 << 20, |_, _| {}).await.unwrap(), count_cached_memories(&stores)),
            (0, 0)
        );
    }
}

#[tokio::test]
async fn consolidate_is_atomic() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    for id in ["a", "b"] {
        client.remember(build_memory(id, None)).await.unwrap();
    }
    let result = client.consolidate(&["a", "x"], build_memory("c", None)).await;
    assert!(matches!(result, Err(Error::NotFound(id)) if id == "x"));
    assert_eq!(list_ids(&client).await, ["a", "b"]);
    client
        .consolidate(&["a", "b"], NewMemory { content: "both".into(), ..build_memory("a", None) })
        .await
        .unwrap();
    assert_eq!(recall_content(&client, "a", Cached).await.unwrap(), "both");
    assert_eq!(
        (recall_content(&client, "b", Cached).await, count_cached_memories(&stores)),
        (None, 1)
    );
}

#[tokio::test]
async fn archive_moves_decayed_memories_and_keeps_used_and_important_ones() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    for (id, age_days, importance) in [
        ("young", 20.0, 0.5),
        ("old", 24.0, 0.5),
        ("ancient", 1e5, 1.0),
        ("important", 24.0, 1.0),
        ("used", 24.0, 0.5),
    ] {
        client
            .remember(NewMemory { age_days, importance, ..build_memory(id, None) })
            .await
            .unwrap();
    }
    client.recall_many(&["used"; 200], Strict).await.unwrap();
    flush_writes(&client).await;
    wait_until("the accesses are stored", async || {
        stores.run_sql("select max(accesses) from agemem.memories") == "200"
    })
    .await;
    assert_eq!(client.archive(0.1).await.unwrap(), 2);
    let filter = MemoryFilter { kind: Some(MemoryType::Archival), ..MemoryFilter::default() };
    let archived = client.list(&filter).await.unwrap();
    assert_eq!(Vec::from_iter(archived.iter().map(|memory| &*memory.id)), ["ancient", "old"]);
    assert_eq!(recall_content(&client, "old", Cached).await.unwrap(), "old");
    assert_eq!(count_cached_memories(&stores), 3);
}

#[tokio::test]
async fn erase_owner_and_its_confirmation_are_linear_after_analyze_of_empty_purges() {
    let stores = Stores::new();
    stores.connect_without_redis().await;
    stores.run_sql("insert into agemem.prefixes values ('p', now())");
    let count_pages = |memory_count: u64| {
        stores.run_sql(&format!(
            "select count(*) from generate_series(1, {memory_count}) n, agemem.remember('', n::text, '', 'ada')"
        ));
        stores.run_sql("vacuum analyze agemem.purges");
        [
            "select count(*) from agemem.erase_all('', 'ada')",
            "select agemem.confirm_purges('p', array_agg(kind), array_agg(tenant), array_agg(id), array_agg(version)) from agemem.purges",
        ]
        .map(|statement| Postgres::parse_page_count(&stores.run_sql(&format!("explain (analyze, buffers) {statement}"))))
    };
    let (small_counts, large_counts) = (count_pages(1000), count_pages(8000));
    for (small_count, large_count) in small_counts.into_iter().zip(large_counts) {
        assert!(large_count < 16 * small_count, "{small_count} and {large_count} pages");
    }
    assert_eq!(stores.run_sql("select count(*) from agemem.purges"), "0");
}

#[tokio::test]
async fn metadata_that_jsonb_cannot_hold_is_rejected_with_its_name() {
    let (client, _) = connect_to_new_database().await;
    client.remember(build_memory("m", None)).await.unwrap();
    let oversized = format!(r#"{{"a":"{}"}}"#, "x".repeat(16 << 20));
    for metadata in [
        r#"{"a":"\u0000"}"#,
        r#"{"\ud800":1}"#,
        r#"{"a":1e99999}"#,
        r#"{"a":NaN}"#,
        "[1]",
        "{",
        &oversized,
    ] {
        let metadata = Some(metadata.to_owned());
        let errors = [
            client
                .remember(NewMemory { metadata: metadata.clone(), ..build_memory("m", None) })
                .await
                .err(),
            client
                .update(
                    "m",
                    &MemoryUpdate { metadata: metadata.clone(), ..MemoryUpdate::default() },
                )
                .await
                .err(),
            client.list(&MemoryFilter { metadata, ..MemoryFilter::default() }).await.err(),
        ];
        for error in errors {
            assert!(
                matches!(&error, Some(Error::Invalid(message)) if message.starts_with("metadata")),
                "{error:?}"
            );
        }
    }
    let metadata = Some(r#"{"a":"\"1e999","b":[true,999,5e-324]}"#.into());
    client.remember(NewMemory { metadata, ..build_memory("m", None) }).await.unwrap();
}

#[tokio::test]
async fn warm_caches_the_most_valuable_memories_that_fit() {
    let stores = Stores::new();
    let writer = stores.connect_without_redis().await.tenant("acme").unwrap();
    for (id, importance, age_days) in
        [("a", 0.1, 0.0), ("b", 0.9, 0.0), ("c", 1.0, 90.0), ("d", 0.6, 0.0)]
    {
        writer
            .remember(NewMemory { importance, age_days, ..build_memory(id, None) })
            .await
            .unwrap();
    }
    assert_eq!(stores.connect_client().await.warm(600, |_, _| {}).await.unwrap(), 2);
    assert_eq!(stores.query_redis("EXISTS ctx-mem:@acme:b ctx-mem:@acme:d"), "2");
    assert!(matches!(writer.warm(600, |_, _| {}).await, Err(Error::CacheUnavailable(_))));
}

#[tokio::test]
async fn resumed_conversation_prefetches_its_owners_best_memories() {
    let stores = Stores::new();
    let writer = stores.connect_without_redis().await;
    open_session(&writer).with_owner("ada").unwrap().append(["1"]).await.unwrap();
    for (id, importance) in [("a", 0.1), ("b", 0.9), ("c", 0.8)] {
        writer.remember(NewMemory { importance, ..build_memory(id, Some("ada")) }).await.unwrap();
    }
    let mut config = stores.build_config();
    (config.prefetch, config.ttl_seconds) = (2, 5);
    let client = connect_client(config).await;
    read_tail(&client, Level::Strict).await;
    wait_until("they are prefetched", async || client.stats().prefetched == 2).await;
    recall_content(&client, "b", Cached).await;
    wait_until("the other counts as unused", async || client.stats().prefetched_unused == 1).await;
    assert_eq!((client.stats().prefetched_used, client.stats().memories_from_cache), (1, 1));
}
