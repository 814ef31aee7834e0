//! An erasure is final, whatever is in flight when it starts.

use std::time::Duration;

use agemem_client::Level::Strict;
use agemem_client::{Client, Error, LoadPolicy, NewEntry, Origin};
use agemem_testkit::ProxyMode;
use futures_util::FutureExt;

use crate::{Stores, build_memory, open_session, read_tail, wait_until};

const ERASURES: [&str; 4] = ["erase", "clear", "erase_owner", "erase_tenant"];

async fn run_erasure(tenant: &Client, name: &str) {
    match name {
        "erase" => open_session(tenant).erase().await.map(drop),
        "clear" => open_session(tenant).clear().await,
        "erase_owner" => tenant.erase_owner("ada").await.map(drop),
        _ => tenant.erase_tenant("t").await.map(drop),
    }
    .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn cancelled_append_is_not_stored_after_an_erasure() {
    let stores = Stores::new();
    let tenant = stores.connect_client().await.tenant("t").unwrap();
    let session = open_session(&tenant).with_owner("ada").unwrap();
    for round in 0..200 {
        let entry = NewEntry::new("1");
        // An entry without an id is batched.
        let entry = if round % 8 < 4 { entry } else { entry.with_id(round.to_string()) };
        drop(session.append([entry]).now_or_never());
        run_erasure(&tenant, ERASURES[round % 4]).await;
        tokio::time::sleep(Duration::from_millis(5)).await;
        assert_eq!(read_tail(&tenant, Strict).await, "", "round {round}");
    }
}

#[tokio::test]
async fn write_that_was_sent_before_the_erasure_of_another_process_stores_nothing() {
    let stores = Stores::new();
    let eraser = stores.connect_client().await.tenant("t").unwrap();
    for name in ["erase", "erase_owner", "erase_tenant", "forget"] {
        for statement in ["agemem.append", "agemem.set_row", "agemem.write_memories"] {
            if (name == "erase" && statement == "agemem.write_memories")
                || (name == "forget" && statement != "agemem.write_memories")
            {
                continue;
            }
            let writer = stores.connect_through_proxies().await.tenant("t").unwrap();
            let writer = writer.with_owner("ada").unwrap();
            stores.postgres_proxy.set_mode(ProxyMode::DisconnectAndHold(statement));
            // The first attempt stays in the network, whatever becomes of the call.
            let _ = match statement {
                "agemem.append" => open_session(&writer).append(["1"]).await.map(drop),
                "agemem.set_row" => open_session(&writer).set_row(b"1", None).await.map(drop),
                _ => writer.remember(build_memory("m", None)).await.map(drop),
            };
            match name {
                "forget" => drop(eraser.forget("m").await.unwrap()),
                _ => run_erasure(&eraser, name).await,
            }
            stores.postgres_proxy.deliver_held_request();
            let count_rows =
                "select (select count(*) from agemem.sessions) + count(*) from agemem.memories";
            assert_eq!(stores.run_sql(count_rows), "0", "{statement} before {name}");
        }
    }
}

#[tokio::test]
async fn erasure_that_cannot_reach_redis_is_final_when_it_returns() {
    let stores = Stores::new();
    let reader = stores.connect_client().await.tenant("t").unwrap().with_owner("ada").unwrap();
    let eraser = stores.connect_through_proxies().await.tenant("t").unwrap();
    stores.redis_proxy.set_mode(ProxyMode::Disconnect);
    let load_value = async || {
        let policy = LoadPolicy::new(Duration::from_secs(600));
        reader.get_or_load("key", policy, || async { Ok(Some("data")) }).await.unwrap().origin
    };
    for name in ["erase_tenant", "erase_owner"] {
        wait_until("the value is cached", async || load_value().await == Origin::Fresh).await;
        run_erasure(&eraser, name).await;
        assert_eq!(load_value().await, Origin::Loader, "{name}");
    }
}

#[tokio::test]
async fn import_and_restore_end_at_an_erasure() {
    let (stores, directory) = (Stores::new(), tempfile::tempdir().unwrap());
    let (client, eraser) = (stores.connect_client().await, stores.connect_client().await);
    let (ada, path) = (client.with_owner("ada").unwrap(), directory.path().join("file"));
    let erase_in_between = async || {
        wait_until("the first entries are stored", async || {
            open_session(&eraser).cursor().await.unwrap().seq() > 0
        })
        .await;
        eraser.erase_owner("ada").await.unwrap();
    };
    let assert_ended = |error: Option<Error>| {
        assert!(matches!(error, Some(Error::HistoryGone)), "{error:?}");
        assert_eq!(stores.run_sql("select count(*) from agemem.sessions"), "0");
    };
    std::fs::write(&path, "1\n".repeat(500_000)).unwrap();
    let (session, file) = (open_session(&ada), std::fs::File::open(&path).unwrap());
    assert_ended(tokio::join!(session.import_file(&file, |_| {}), erase_in_between()).0.err());

    stores.run_sql("select count(agemem.append('', 's' || coalesce(nullif(n, 0)::text, ''), '{a}', '{1}', owner => 'ada')) from generate_series(0, 1500) n");
    ada.export_owner("ada", &path).await.unwrap();
    ada.erase_owner("ada").await.unwrap();
    assert_ended(tokio::join!(client.import_archive(&path), erase_in_between()).0.err());
}
