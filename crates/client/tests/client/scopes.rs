//! Kinds, and the rules of owners that the table of calls does not show.

use std::time::Duration;

use agemem_client::Level::{Cached, Strict};
use agemem_client::{Client, Error, Freshness, LoadPolicy, MemoryFilter, NewMemory, SessionFilter};
use agemem_testkit::Postgres;

use crate::{
    Stores, build_config, build_memory, connect_client, connect_to_new_database, flush_writes,
    open_session, read_tail,
};

async fn list_ids(client: &Client) -> String {
    let sessions = client.sessions(&SessionFilter::default()).await.unwrap();
    let memories = client.list(&MemoryFilter::default()).await.unwrap();
    let session_ids = sessions.into_iter().map(|session| session.id);
    session_ids.chain(memories.into_iter().map(|memory| memory.id)).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn kinds_do_not_mix_and_are_erased_with_their_owner() {
    let stores = Stores::new();
    let client = stores.connect_client().await.with_owner("ada").unwrap();
    let adapter = client.with_kind("adapter").unwrap();
    open_session(&adapter).append(["1"]).await.unwrap();
    adapter.remember(build_memory("item", None)).await.unwrap();
    client.remember(build_memory("fact", None)).await.unwrap();
    assert_eq!([list_ids(&client).await, list_ids(&adapter).await], ["fact", "s item"]);
    let found = client.search_memories("item", &MemoryFilter::default()).await.unwrap();
    assert_eq!((found.len(), client.archive(1.0).await.unwrap()), (0, 1));

    let session = open_session(&client);
    let results = [
        session.append(["2"]).await.map(drop),
        session.pop().await.map(drop),
        session.set_row(b"{}", None).await.map(drop),
        client.session("langgraph/42").unwrap().append(["2"]).await.map(drop),
        client.remember(build_memory("item", None)).await.map(drop),
        client.consolidate(&["item"], build_memory("merged", None)).await.map(drop),
    ];
    for (index, result) in results.into_iter().enumerate() {
        assert!(
            matches!(&result, Err(Error::Invalid(cause)) if cause.contains("kind")),
            "{index}: {result:?}"
        );
    }
    assert_eq!(read_tail(&adapter, Strict).await, "1");
    let erased = client.erase_owner("ada").await.unwrap();
    assert_eq!((erased.sessions, erased.memories), (1, 2));
}

#[tokio::test]
async fn child_cannot_be_transferred_without_its_parent() {
    let (client, _) = connect_to_new_database().await;
    let ada = client.with_owner("ada").unwrap();
    open_session(&ada).append(["1"]).await.unwrap();
    ada.session("child").unwrap().with_parent("s").unwrap().append(["1"]).await.unwrap();
    let result = client.session("child").unwrap().set_owner("bob").await.map(drop);
    assert!(
        matches!(&result, Err(Error::Invalid(cause)) if cause.contains("parent")),
        "{result:?}"
    );
    assert_eq!(client.erase_owner("ada").await.unwrap().sessions, 2);
}

#[tokio::test]
async fn append_to_a_child_does_not_list_its_erased_parent() {
    let (client, _) = connect_to_new_database().await;
    let child = client.session("child").unwrap().with_parent("s").unwrap();
    open_session(&client).append(["1"]).await.unwrap();
    child.append(["1"]).await.unwrap();
    open_session(&client).erase().await.unwrap();
    child.append(["2"]).await.unwrap();
    assert_eq!(list_ids(&client).await, "");
    open_session(&client).append(["3"]).await.unwrap();
    assert_eq!(list_ids(&client).await, "s");
}

#[tokio::test]
async fn physical_copy_of_a_database_does_not_share_its_cached_data() {
    let (stores, original) = (Stores::new(), Postgres::start());
    original.write("pg_hba.conf", "host all,replication postgres 127.0.0.1/32 trust\n");
    original.set_parameter("wal_keep_size", "1GB");
    let connect = async |url: String| {
        connect_client(build_config(&url).with_redis(stores.redis.get_url())).await
    };
    let first_client = connect(original.get_url()).await;
    open_session(&first_client).append(["0"]).await.unwrap();
    let copy = original.start_standby();
    assert_eq!(Postgres::run_sql(&copy.get_url(), "select pg_promote()"), "t");
    let clients = [first_client, connect(copy.get_url()).await];
    for (index, client) in clients.iter().enumerate() {
        open_session(client).append([index.to_string()]).await.unwrap();
        let memory = NewMemory { content: index.to_string(), ..build_memory("m", None) };
        client.remember(memory).await.unwrap();
        flush_writes(client).await;
    }
    for index in [0, 1, 1, 0, 0] {
        let (client, text) = (&clients[index], index.to_string());
        assert_eq!(read_tail(client, Cached).await, format!("0 {text}"));
        assert_eq!(client.recall("m", Freshness::Cached).await.unwrap().unwrap().content, text);
        let policy = LoadPolicy::new(Duration::from_secs(600));
        let loader = move || async move { Ok(Some(index.to_string())) };
        assert_eq!(client.get_or_load("key", policy, loader).await.unwrap().value.unwrap(), text);
        flush_writes(client).await;
    }
}
