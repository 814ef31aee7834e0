//! `get_or_load`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use agemem_client::{Client, Error, LoadPolicy, LoadStep, LoadTicket, Loaded, Origin, Result};
use agemem_testkit::Redis;
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::{Stores, wait_until};

const MINUTE: Duration = Duration::from_secs(60);

/// Loaders that count their runs.
#[derive(Default)]
struct CountingSource(Arc<AtomicU32>);

impl CountingSource {
    /// The loader fails for the value `fail`, and finds nothing for `none`.
    async fn load_value(
        &self,
        client: &Client,
        policy: LoadPolicy,
        value: &'static str,
    ) -> Result<Loaded> {
        let load_count = self.0.clone();
        let loader = move || async move {
            load_count.fetch_add(1, Ordering::Relaxed);
            match value {
                "fail" => Err("the source is down".into()),
                value => Ok((value != "none").then_some(value)),
            }
        };
        client.get_or_load("key", policy, loader).await
    }

    fn get_load_count(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Starts a load of `key` that lasts until the ticket is completed.
async fn acquire_ticket(client: &Client, policy: LoadPolicy) -> LoadTicket {
    match client.begin_load("key", policy).await.unwrap() {
        LoadStep::Load(ticket) => ticket,
        LoadStep::Ready(loaded, _) => panic!("the key is cached: {loaded:?}"),
    }
}

async fn wait_for_blocked_clients(stores: &Stores, expected_count: u64) {
    wait_until("the clients block in Redis", async || {
        stores.redis.connect().get_module_stat("waiters") == expected_count
    })
    .await;
}

#[tokio::test]
async fn callers_of_many_clients_share_one_load_that_outlasts_the_lease() {
    let stores = Stores::with_redis(Redis::start_with("agemem.lease-ms 2500"));
    let (source, policy) = (CountingSource::default(), LoadPolicy::new(MINUTE));
    let clients = join_all((0..4).map(|_| stores.connect_client())).await;
    let ticket = acquire_ticket(&clients[0], policy).await;
    let callers =
        join_all((0..200).map(|index| source.load_value(&clients[index % 4], policy, "other")));
    let complete = async {
        wait_for_blocked_clients(&stores, 4).await;
        assert!(clients[0].health().await.is_ok(), "a blocked caller stalls no other command");
        sleep(Duration::from_millis(2700)).await;
        ticket.complete_load(Ok(Some("value".into()))).await.unwrap();
    };
    let (results, ()) = tokio::join!(callers, complete);
    assert!(results.into_iter().all(|loaded| loaded.unwrap().value.unwrap() == "value"));
    assert_eq!(source.get_load_count(), 0);
}

#[tokio::test]
async fn waiter_takes_over_when_the_loader_fails() {
    let (stores, source, policy) =
        (Stores::new(), CountingSource::default(), LoadPolicy::new(MINUTE));
    let client = stores.connect_client().await;
    let ticket = acquire_ticket(&client, policy).await;
    let fail = async {
        wait_for_blocked_clients(&stores, 1).await;
        ticket.complete_load(Err("the source is down".into())).await
    };
    let (first, second) = tokio::join!(fail, source.load_value(&client, policy, "value"));
    assert!(
        matches!(first, Err(Error::Loader(cause)) if cause.to_string() == "the source is down")
    );
    assert_eq!(second.unwrap().value.unwrap(), "value");
}

#[tokio::test]
async fn lease_of_a_hung_loader_passes_on_after_load_timeout() {
    let (stores, source) = (Stores::new(), CountingSource::default());
    let policy = LoadPolicy { load_timeout: Duration::from_millis(300), ..LoadPolicy::new(MINUTE) };
    let clients = [
        stores.connect_client().await,
        stores.connect_client().await,
        stores.connect_without_redis().await,
    ];
    for (holder, waiter) in [(0, 0), (0, 1), (2, 2)] {
        clients[holder].invalidate("key", false).await.unwrap();
        let ticket = acquire_ticket(&clients[holder], policy).await;
        let loaded =
            source.load_value(&clients[waiter], LoadPolicy::new(MINUTE), "new").await.unwrap();
        assert_eq!((loaded.value.unwrap(), loaded.origin), ("new".into(), Origin::Loader));
        let late = ticket.complete_load(Ok(Some("late".into()))).await.unwrap();
        assert_eq!(late.value.unwrap(), "late");
        let value = source.load_value(&clients[holder], policy, "other").await.unwrap().value;
        assert_eq!(value.unwrap(), if clients[holder].is_caching() { "new" } else { "other" });
    }
}

#[tokio::test]
async fn panic_of_a_loader_is_an_error_and_releases_the_key() {
    let (stores, source, policy) =
        (Stores::new(), CountingSource::default(), LoadPolicy::new(MINUTE));
    let client = stores.connect_client().await;
    let result =
        client.get_or_load::<_, &str>("key", policy, || async { panic!("expected") }).await;
    assert!(matches!(result, Err(Error::Loader(_))));
    assert_eq!(source.load_value(&client, policy, "value").await.unwrap().origin, Origin::Loader);
}

#[tokio::test]
async fn stale_value_is_served_while_the_loader_fails_and_is_then_refreshed() {
    let (stores, source) =
        (Stores::with_redis(Redis::start_with("agemem.lease-ms 300")), CountingSource::default());
    let (client, policy) = (
        stores.connect_client().await,
        LoadPolicy::new(Duration::from_millis(50)).with_stale(MINUTE),
    );
    wait_until("the value is cached", async || {
        source.load_value(&client, policy, "old").await.unwrap().origin == Origin::Stale
    })
    .await;
    sleep(Duration::from_millis(60)).await;
    let final_count = source.get_load_count() + 3;
    wait_until("three refreshes have failed", async || {
        assert_eq!(source.load_value(&client, policy, "fail").await.unwrap().value.unwrap(), "old");
        source.get_load_count() >= final_count
    })
    .await;
    wait_until("it is refreshed", async || {
        source.load_value(&client, policy, "new").await.unwrap().value.unwrap() == "new"
    })
    .await;
}

#[tokio::test]
async fn invalidate_voids_a_load_in_progress() {
    let (stores, source, policy) =
        (Stores::new(), CountingSource::default(), LoadPolicy::new(MINUTE));
    let client = stores.connect_client().await;
    let ticket = acquire_ticket(&client, policy).await;
    assert!(client.invalidate("key", false).await.unwrap());
    ticket.complete_load(Ok(Some("old".into()))).await.unwrap();
    assert_eq!(source.load_value(&client, policy, "new").await.unwrap().value.unwrap(), "new");
}

#[tokio::test]
async fn not_found_is_cached() {
    let (stores, source, policy) =
        (Stores::new(), CountingSource::default(), LoadPolicy::new(MINUTE));
    let client = stores.connect_client().await;
    source.load_value(&client, policy, "none").await.unwrap();
    assert_eq!(source.load_value(&client, policy, "value").await.unwrap().value, None);
    assert_eq!(source.get_load_count(), 1);
}

#[tokio::test]
async fn without_a_usable_redis_concurrent_callers_share_one_load() {
    let (mut stores, plain_redis) = (Stores::new(), Redis::start_without_module(""));
    let (source, policy) = (CountingSource::default(), LoadPolicy::new(MINUTE));
    let clients = [
        stores.connect_client().await,
        stores.connect_without_redis().await,
        crate::connect_client(stores.build_config().with_redis(plain_redis.get_url())).await,
    ];
    stores.redis.kill();
    for client in clients {
        let ticket = acquire_ticket(&client, policy).await;
        assert!(!client.is_caching());
        let callers = join_all((0..20).map(|_| source.load_value(&client, policy, "other")));
        let complete = async { ticket.complete_load(Ok(Some("value".into()))).await.unwrap() };
        let (results, _) = tokio::join!(biased; callers, complete);
        assert!(results.into_iter().all(|loaded| loaded.unwrap().value.unwrap() == "value"));
    }
    assert_eq!(source.get_load_count(), 0);
}

#[tokio::test]
async fn loaded_value_gives_matching_http_headers() {
    let (stores, source) = (Stores::new(), CountingSource::default());
    let (client, policy) =
        (stores.connect_client().await, LoadPolicy::new(MINUTE).with_stale(5 * MINUTE));
    let first = source.load_value(&client, policy, "value").await.unwrap();
    sleep(Duration::from_millis(50)).await;
    let second = source.load_value(&client, policy, "other").await.unwrap();
    assert_eq!(
        second.cache_control(),
        "private, max-age=60, stale-while-revalidate=300, stale-if-error=300"
    );
    assert!(second.etag().is_some() && second.etag() == first.etag());
    assert!(second.age >= Duration::from_millis(50));
}

#[tokio::test]
async fn on_a_full_server_callers_share_only_a_load_that_began_after_them() {
    let (stores, source) =
        (Stores::with_redis(Redis::start_with("maxmemory 1")), CountingSource::default());
    let (client, policy) = (stores.connect_client().await, LoadPolicy::new(MINUTE));
    let ticket = acquire_ticket(&client, policy).await;
    assert!(stores.connect_client().await.invalidate("key", false).await.unwrap());
    let callers = join_all((0..20).map(|_| source.load_value(&client, policy, "new")));
    let complete = async {
        // Its reply follows those of the callers on the same connection.
        client.health().await.unwrap();
        ticket.complete_load(Ok(Some("old".into()))).await.unwrap();
    };
    let (results, ()) = tokio::join!(biased; callers, complete);
    assert!(results.into_iter().all(|loaded| loaded.unwrap().value.unwrap() == "new"));
    assert!(source.get_load_count() < 20);
}

#[tokio::test]
async fn ttl_above_max_ttl_is_invalid() {
    let stores = Stores::with_redis(Redis::start_with("agemem.max-ttl 600"));
    let (client, policy) = (stores.connect_client().await, LoadPolicy::new(MINUTE * 11));
    let result = CountingSource::default().load_value(&client, policy, "value").await;
    assert!(matches!(result, Err(Error::Invalid(cause)) if cause.contains("max-ttl")));
}
