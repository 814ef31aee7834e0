//! The durable expiry of memories, and the TTLs of their cached copies.

use std::time::{Duration, SystemTime};

use agemem_client::Freshness::{Cached, Strict};
use agemem_client::{
    Error, Importance, MemoryAttributes, MemoryFilter, MemoryUpdate, NewMemory, PrefixFilter,
    TtlUpdate,
};

use crate::memories::{NO_IDS, list_ids, recall_content};
use crate::{Stores, build_memory, wait_until};

#[tokio::test]
async fn expired_memory_is_not_returned_from_any_tier_and_is_then_deleted() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let expires_in = Some(Duration::from_secs(4));
    let memory = client
        .remember(NewMemory { expires_in, ..build_memory("a/b", Some("ada")) })
        .await
        .unwrap();
    client.remember(NewMemory { expires_in, ..build_memory("reused", Some("ada")) }).await.unwrap();
    assert_eq!(memory.expires_at, Some(memory.created_at + Duration::from_secs(4)));
    // The cached copy outlives the memory.
    stores.query_redis("PERSIST ctx-mem:a/b");
    wait_until("both have expired", async || list_ids(&client).await.is_empty()).await;
    for freshness in [Cached, Strict] {
        assert_eq!(recall_content(&client, "a/b", freshness).await, None);
    }
    assert_eq!(client.recall_many(&["a/b"; 50], Strict).await.unwrap(), [const { None }; 50]);
    assert_eq!(client.renew_memories(&["a/b"]).await.unwrap(), [None]);
    assert_eq!(client.search_memories("b", &MemoryFilter::default()).await.unwrap(), []);
    assert!(client.list_memory_prefixes("/", &PrefixFilter::default()).await.unwrap().is_empty());
    assert!(matches!(
        client.update("a/b", &MemoryUpdate::default()).await,
        Err(Error::NotFound(_))
    ));
    assert_eq!(client.warm(1 << 20, |_, _| {}).await.unwrap(), 0);

    let reused = client.remember(build_memory("reused", Some("bob"))).await.unwrap();
    assert_eq!((reused.owner.as_deref(), reused.expires_at), (Some("bob"), None));
    let new_client = stores.connect_client().await;
    wait_until("the row is deleted", async || {
        list_ids(&new_client).await == ["reused"]
            && stores.run_sql("select id from agemem.memories") == "reused"
    })
    .await;
}

#[tokio::test]
async fn renew_memories_restarts_the_expiry_and_changes_nothing_else() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let expires_in = Some(Duration::from_hours(1));
    let memories =
        vec![NewMemory { expires_in, ..build_memory("a", None) }, build_memory("b", None)];
    client.remember_many(memories, NO_IDS, None).await.unwrap();
    let before = client.recall_many(&["a", "missing", "b"], Strict).await.unwrap();
    let after = client.renew_memories(&["a", "missing", "b"]).await.unwrap();
    assert_eq!(before[1..], after[1..]);
    let [old, mut renewed] = [&before, &after].map(|memories| memories[0].clone().unwrap());
    assert!(renewed.expires_at > old.expires_at);
    assert_eq!(client.recall("a", Strict).await.unwrap(), after[0]);
    (renewed.expires_at, renewed.version) = (old.expires_at, old.version);
    assert_eq!(renewed, old);
}

#[tokio::test]
async fn calculate_ttl_predicts_cached_until_and_extend_ttl_prolongs_it() {
    let stores = Stores::new();
    let (client, client_without_redis) =
        (stores.connect_client().await, stores.connect_without_redis().await);
    let attributes = MemoryAttributes::default();
    let ttl_seconds = client.calculate_ttl(&attributes).await.unwrap();
    assert_eq!(client_without_redis.calculate_ttl(&attributes).await.unwrap(), ttl_seconds);
    let cached_until =
        client.remember(build_memory("m", None)).await.unwrap().cached_until.unwrap();
    let remaining = cached_until.duration_since(SystemTime::now()).unwrap();
    assert!((0.7..1.3).contains(&(remaining.as_secs_f64() / ttl_seconds as f64)), "{remaining:?}");

    let update = TtlUpdate {
        importance: Some(Importance::new(1.0).unwrap()),
        accesses: Some(100),
        kind: None,
    };
    let extension = client.extend_ttl("m", &update).await.unwrap().unwrap();
    assert!(extension.ttl_seconds > extension.remaining_seconds);
    assert_eq!(client.recall("m", Strict).await.unwrap().unwrap().importance, 0.5);
    assert_eq!(client.extend_ttl("missing", &update).await.unwrap(), None);
    assert_eq!(client_without_redis.extend_ttl("m", &update).await.unwrap(), None);
    assert_eq!(
        client_without_redis.remember(build_memory("n", None)).await.unwrap().cached_until,
        None
    );
    let invalid = MemoryAttributes { age_days: f64::NAN, ..attributes };
    assert!(matches!(client.calculate_ttl(&invalid).await, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn consolidation_expires_with_its_earliest_source() {
    let (client, _) = crate::connect_to_new_database().await;
    let remember = async |id, seconds: Option<u64>| {
        let memory =
            NewMemory { expires_in: seconds.map(Duration::from_secs), ..build_memory(id, None) };
        client.remember(memory).await.unwrap().expires_at
    };
    let earliest = remember("a", Some(600)).await;
    remember("b", Some(6000)).await;
    remember("permanent", None).await;
    let merged = client.consolidate(&["a", "b"], build_memory("c", None)).await.unwrap();
    assert_eq!(merged.expires_at, earliest);

    let result = client.consolidate(&["c", "permanent"], build_memory("d", None)).await;
    assert!(
        matches!(&result, Err(Error::Invalid(cause)) if cause.contains("expires_in")),
        "{result:?}"
    );
    let memory = NewMemory { expires_in: Some(NewMemory::NO_EXPIRY), ..build_memory("d", None) };
    assert_eq!(client.consolidate(&["c", "permanent"], memory).await.unwrap().expires_at, None);
}
