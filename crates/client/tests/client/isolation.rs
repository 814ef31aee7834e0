//! Owners, child sessions, and databases that share a Redis.

use std::time::Duration;

use agemem_client::Level::{At, Cached, Strict};
use agemem_client::{Client, Cursor, Error, Freshness, LoadPolicy, Session, SessionFilter};
use agemem_testkit::Postgres;
use futures_util::future::join_all;

use crate::{
    Stores, begin_transaction, build_config, build_memory, connect_client, connect_to_new_database,
    flush_writes, open_session, read_history, read_tail, wait_for_lock_waiters,
};

fn open_as(client: &Client, id: &str, owner: &str) -> Session {
    client.session(id).unwrap().with_owner(owner).unwrap()
}

/// The ids and owners of the children of `parent`, or else of the sessions without a parent.
async fn list_owners(client: &Client, parent: Option<&str>) -> String {
    let filter = SessionFilter { parent: parent.map(Into::into), ..SessionFilter::default() };
    let sessions = client.sessions(&filter).await.unwrap().into_iter();
    sessions
        .map(|info| format!("{}:{}", info.id, info.owner.unwrap_or_default()))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Asserts that each read through `session` fails, without disclosing the owner `carol`.
async fn assert_reads_are_denied(session: &Session, cursor: &Cursor) {
    for level in [Cached, At(cursor.clone()), Strict] {
        let results = [
            session.tail(9, level.clone()).await.map(drop),
            session.projection("summary", level).await.map(drop),
            session.row(Freshness::Cached).await.map(drop),
        ];
        for result in results {
            let is_denied =
                matches!(&result, Err(Error::OwnerMismatch(cause)) if !cause.contains("carol"));
            assert!(is_denied, "{result:?}");
        }
    }
}

/// Puts the session's tail, row and a projection in Redis and in the local cache.
async fn fill_caches(session: &Session) -> Cursor {
    session.set_row(b"{}", None).await.unwrap();
    let cursor = session.tail(9, Strict).await.unwrap().cursor;
    assert!(session.set_projection("summary", &cursor, b"private").await.unwrap());
    cursor
}

#[tokio::test]
async fn transfer_applies_to_cached_data() {
    let stores = Stores::new();
    let (client, other_client) = (stores.connect_client().await, stores.connect_client().await);
    open_as(&client, "s", "bob").append(["1"]).await.unwrap();
    let cursor = fill_caches(&open_as(&client, "s", "bob")).await;
    open_session(&other_client).set_owner("carol").await.unwrap();
    assert_reads_are_denied(&open_as(&client, "s", "bob"), &cursor).await;
    assert_eq!(read_history(&open_as(&client, "s", "carol"), Cached).await, "1");
    assert_eq!(list_owners(&client, None).await, "s:carol");
}

#[tokio::test]
async fn one_of_two_owners_that_create_a_session_at_once_gets_it() {
    let (client, database_url) = connect_to_new_database().await;
    let other_client = connect_client(build_config(&database_url)).await;
    let results = join_all((0..40).map(async |index| {
        let session = open_as(
            [&client, &other_client][index % 2],
            &(index / 2).to_string(),
            ["ada", "bob"][index % 2],
        );
        session.append(["1"]).await
    }))
    .await;
    for pair in results.chunks(2) {
        assert!(
            matches!(
                pair,
                [Ok(_), Err(Error::OwnerMismatch(_))] | [Err(Error::OwnerMismatch(_)), Ok(_)]
            ),
            "{pair:?}"
        );
    }
}

#[tokio::test]
async fn children_have_the_owner_of_their_parent_and_are_erased_with_it() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let open_child = |id, parent| client.session(id).unwrap().with_parent(parent).unwrap();
    open_child("child", "s").with_owner("ada").unwrap().append(["1"]).await.unwrap();
    open_as(&client, "s", "ada").append(["0"]).await.unwrap();
    open_child("grandchild", "child").append(["2"]).await.unwrap();
    let list_family = async || {
        join_all([None, Some("s"), Some("child")].map(|parent| list_owners(&client, parent))).await
    };
    assert_eq!(list_family().await, ["s:ada", "child:ada", "grandchild:ada"]);
    let result = open_child("intruder", "s").with_owner("bob").unwrap().append(["1"]).await;
    assert!(matches!(result, Err(Error::OwnerMismatch(_))));
    assert!(matches!(open_child("cycle", "cycle").append(["1"]).await, Err(Error::Invalid(_))));

    open_session(&client).set_owner("bob").await.unwrap();
    assert_eq!(list_family().await, ["s:bob", "child:bob", "grandchild:bob"]);
    assert_eq!(read_history(&open_as(&client, "grandchild", "bob"), Cached).await, "2");

    // A child whose creation is in progress is erased too.
    let creation = "select agemem.append('', 'late', '{a}', '{1}', parent => 'child')";
    let creator = begin_transaction(&stores.database_url, creation).await;
    let commit = async {
        wait_for_lock_waiters(&stores.database_url, 1).await;
        creator.batch_execute("commit").await.unwrap();
    };
    let parent = open_session(&client);
    assert!(tokio::join!(parent.erase(), commit).0.unwrap());
    assert_eq!(
        stores.run_sql("select sid from agemem.sessions union select sid from agemem.entries"),
        ""
    );
    assert_eq!((client.stats().local_cache_sessions, &*stores.query_redis("DBSIZE")), (0, "0"));
}

#[tokio::test]
async fn databases_that_share_a_redis_never_read_each_others_data() {
    let stores = Stores::new();
    let first_client = stores.connect_client().await;
    open_session(&first_client).append(["0"]).await.unwrap();
    let [restored_url, unrelated_url] = [(); 2].map(|()| Postgres::get_shared().create_database());
    crate::run_dump(&restored_url, &Postgres::dump_schema(&stores.database_url));
    let connect =
        async |url| connect_client(build_config(url).with_redis(stores.redis.get_url())).await;
    let clients =
        [first_client.clone(), connect(&restored_url).await, connect(&unrelated_url).await];
    open_session(&clients[2]).append(["0"]).await.unwrap();

    let policy = LoadPolicy::new(Duration::from_secs(600));
    for (index, client) in clients.iter().enumerate() {
        let (session, text) = (open_session(client), index.to_string());
        let cursor = session.append([&text]).await.unwrap();
        session.set_row(text.as_bytes(), None).await.unwrap();
        session.set_projection("p", &cursor, text.as_bytes()).await.unwrap();
        client
            .remember(agemem_client::NewMemory { content: text, ..build_memory("m", None) })
            .await
            .unwrap();
        flush_writes(client).await;
    }
    for index in [0, 1, 2, 1, 0, 2, 2] {
        let (client, text) = (&clients[index], index.to_string());
        let projection = open_session(client).projection("p", Cached).await.unwrap();
        assert!(projection.is_none_or(|projection| projection == text));
        assert_eq!(open_session(client).row(Freshness::Cached).await.unwrap().unwrap().json, text);
        for level in [Cached, Strict] {
            assert_eq!(read_tail(client, level).await, format!("0 {text}"));
        }
        for freshness in [Freshness::Cached, Freshness::Strict] {
            assert_eq!(client.recall("m", freshness).await.unwrap().unwrap().content, text);
        }
        let loaded = client
            .get_or_load("key", policy, move || async move { Ok(Some(index.to_string())) })
            .await;
        assert_eq!(loaded.unwrap().value.unwrap(), text);
        flush_writes(client).await;
    }
}

#[tokio::test]
async fn fork_does_not_take_the_children_of_its_target() {
    let (client, _) = crate::connect_to_new_database().await;
    open_as(&client, "child", "bob").with_parent("parent").unwrap().append(["1"]).await.unwrap();
    let fork = open_as(&client, "other", "eve").fork("parent", None).await.map(drop);
    assert!(matches!(fork, Err(Error::Conflict { .. } | Error::OwnerMismatch(_))), "{fork:?}");
    assert_eq!(list_owners(&client, Some("parent")).await, "child:bob");
}
