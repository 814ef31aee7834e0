//! Appends, and what the history then holds.

use std::time::Duration;

use agemem_client::Level::{Cached, Strict};
use agemem_client::{AppendOptions, Error, Freshness, NewEntry, SessionFilter};
use agemem_testkit::{Postgres, ProxyMode};
use futures_util::future::join_all;

use crate::{
    Stores, begin_transaction, build_config, connect_client, connect_to_new_database,
    decode_entries, flush_writes, open_session, read_history, read_tail, wait_for_lock_waiters,
    wait_until,
};

#[tokio::test]
async fn entries_are_returned_byte_for_byte_and_in_order_from_every_tier() {
    let stores = Stores::new();
    let (client, client_without_redis) =
        (stores.connect_client().await, stores.connect_without_redis().await);
    let entries = [
        r#""\u0000""#,
        r#""\ud800""#,
        "\"🦀\"",
        "123456789012345678901234567890",
        r#"{"zebra":1, "alpha":2}"#,
        " [\n1 ] ",
    ];
    open_session(&client).append(entries).await.unwrap();
    for reader in [&client, &client, &client_without_redis] {
        let tail = open_session(reader).tail(50, Strict).await.unwrap();
        assert_eq!(decode_entries(&tail.entries), entries);
    }
    assert_eq!((client.stats().tails_from_cache, client.stats().tails_from_local), (1, 1));
    assert_eq!(client_without_redis.stats().tails_from_database, 1);
}

#[tokio::test]
async fn binary_entries_are_returned_from_every_tier() {
    let stores = Stores::new();
    let (client, data) = (stores.connect_client().await, [&b""[..], b"\0\xff\n{"]);
    open_session(&client).append(data.map(NewEntry::from_binary)).await.unwrap();
    for reader in [&client, &client, &stores.connect_without_redis().await] {
        let tail = open_session(reader).tail(9, Strict).await.unwrap();
        assert!(tail.entries.iter().map(|entry| entry.as_binary().unwrap()).eq(data));
    }
}

#[tokio::test]
async fn append_with_invalid_entry_stores_nothing() {
    let (client, _) = connect_to_new_database().await;
    let nest_arrays = |depth| "[".repeat(depth) + &"]".repeat(depth);
    for (entry, expected_cause) in [
        ("{".into(), "entry 2 is not one JSON value"),
        (String::new(), "entry 2 is not one JSON value"),
        ("\0binary".into(), "entry 2 is not one JSON value"),
        (nest_arrays(1000), "entry 2 is nested deeper than the limit of 200"),
        ("7".repeat(5000), "5000 digits"),
    ] {
        let result = open_session(&client).append(["1", &entry]).await;
        assert!(
            matches!(&result, Err(Error::Invalid(cause)) if cause.contains(expected_cause)),
            "{result:?}"
        );
    }
    let duplicates = ["1", "2"].map(|body| NewEntry::new(body).with_id("a"));
    assert!(matches!(open_session(&client).append(duplicates).await, Err(Error::Invalid(_))));
    assert_eq!(client.sessions(&SessionFilter::default()).await.unwrap(), []);
    open_session(&client).append([nest_arrays(200), "7".repeat(4300)]).await.unwrap();
}

#[tokio::test]
async fn append_stops_consuming_an_endless_iterator() {
    let (client, _) = connect_to_new_database().await;
    let large_entry = NewEntry::from_binary(&vec![0; 32 << 20]);
    let result = open_session(&client).append(std::iter::repeat(large_entry)).await;
    assert!(
        matches!(&result, Err(Error::Invalid(cause)) if cause.contains("256 MiB")),
        "{result:?}"
    );
    let small_entry = NewEntry::from_binary(b"").with_id("a");
    let result = open_session(&client).append(std::iter::repeat(small_entry)).await;
    assert!(
        matches!(&result, Err(Error::Invalid(cause)) if cause.contains("1,000,000")),
        "{result:?}"
    );
}

#[tokio::test]
async fn entry_may_have_64_mib_and_no_more() {
    let stores = Stores::new();
    let (client, entry) =
        (stores.connect_client().await, format!("\"{}\"", "x".repeat((64 << 20) - 2)));
    open_session(&client).append([&entry]).await.unwrap();
    assert!(open_session(&client).tail(1, Strict).await.unwrap().entries == [&entry]);
    let error = open_session(&client).append([entry + " "]).await.unwrap_err();
    assert!(error.to_string().contains("64 MiB"));
}

#[tokio::test]
async fn entry_id_is_stored_once_and_never_with_other_content() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let build_entry = |body: &'static str, id: &str| NewEntry::new(body).with_id(id);
    let session = open_session(&client);
    let empty_cursor = session.cursor().await.unwrap();
    let first_cursor = session.append([build_entry("1", "a")]).await.unwrap();
    assert_eq!(read_tail(&client, Strict).await, "1");
    session.append([build_entry("1", "a"), build_entry("2", "b")]).await.unwrap();
    assert_eq!(
        session.append_at(&empty_cursor, [build_entry("1", "a")]).await.unwrap(),
        first_cursor
    );
    let result = session.append([build_entry("3", "c"), build_entry("9", "a")]).await;
    assert!(matches!(result, Err(Error::IdReused(id)) if id == "a"));
    for level in [Cached, Strict] {
        assert_eq!(read_tail(&client, level).await, "1 2");
    }
}

#[tokio::test]
async fn lost_response_stores_append_once_and_leaves_pop_unknown() {
    let stores = Stores::new();
    let client = stores.connect_through_proxies().await;
    open_session(&client).append(["1", "2"]).await.unwrap();
    assert_eq!(read_tail(&client, Strict).await, "1 2");
    stores.postgres_proxy.set_mode(ProxyMode::DropReplyTo("agemem.append"));
    assert_eq!(open_session(&client).append(["3"]).await.unwrap().seq(), 3);
    assert_eq!(stores.postgres_proxy.get_mode(), ProxyMode::Forward);
    assert_eq!(read_tail(&client, Cached).await, "1 2 3");
    stores.postgres_proxy.set_mode(ProxyMode::DropReplyTo("agemem.pop"));
    assert!(matches!(open_session(&client).pop().await, Err(Error::OutcomeUnknown(_))));
    // No further call is made, and the client still carries out the purge of its write.
    wait_until("the outdated key is deleted", async || stores.query_redis("EXISTS ctx:s") == "0")
        .await;
    assert_eq!(read_tail(&client, Strict).await, "1 2");
}

#[tokio::test]
async fn first_attempt_that_arrives_after_its_retry_and_an_erasure_is_rejected() {
    let stores = Stores::new();
    let client = stores.connect_through_proxies().await;
    // The first is batched, and the second is not.
    for (id, entry) in [("a", NewEntry::new("1")), ("b", NewEntry::new("1").with_id("named"))] {
        let session = client.session(id).unwrap();
        stores.postgres_proxy.set_mode(ProxyMode::DisconnectAndHold("agemem.append"));
        assert_eq!(session.append([entry.clone()]).await.unwrap().seq(), 1);
        assert!(session.erase().await.unwrap());
        assert!(stores.postgres_proxy.deliver_held_request().contains("AG008"));
        assert_eq!(session.cursor().await.unwrap().seq(), 0);
        assert_eq!(session.append([entry]).await.unwrap().seq(), 1, "a new call may store it");
    }
}

#[tokio::test]
async fn late_first_attempt_at_a_locally_cached_cursor_stores_nothing() {
    let stores = Stores::new();
    let client = stores.connect_through_proxies().await;
    let session = open_session(&client);
    session.append(["1"]).await.unwrap();
    assert_eq!(read_tail(&client, Strict).await, "1");
    stores.postgres_proxy.set_mode(ProxyMode::DisconnectAndHold("agemem.append"));
    assert_eq!(session.append(["2"]).await.unwrap().seq(), 2);
    session.pop().await.unwrap();
    stores.postgres_proxy.deliver_held_request();
    assert_eq!(read_tail(&client, Strict).await, "1");
}

#[tokio::test]
async fn first_attempt_is_rejected_even_if_its_retry_failed() {
    let stores = Stores::new();
    let (client, eraser) = (stores.connect_through_proxies().await, stores.connect_client().await);
    open_session(&client).append(["1"]).await.unwrap();
    // The lock holds the retry back until the session is erased.
    let blocker =
        begin_transaction(&stores.database_url, "lock table agemem.retries in share mode").await;
    stores.postgres_proxy.set_mode(ProxyMode::DisconnectAndHold("agemem.append"));
    let erase = async {
        wait_for_lock_waiters(&stores.database_url, 1).await;
        assert!(open_session(&eraser).erase().await.unwrap());
        blocker.batch_execute("commit").await.unwrap();
    };
    let session = open_session(&client);
    let (result, ()) = tokio::join!(session.append(["2"]), erase);
    assert!(matches!(result, Err(Error::OutcomeUnknown(_))), "{result:?}");
    assert!(stores.postgres_proxy.deliver_held_request().contains("AG008"));
    assert_eq!(stores.run_sql("select count(*) from agemem.sessions"), "0");
}

#[tokio::test]
async fn one_of_two_writers_that_expect_the_same_cursor_gets_a_conflict() {
    let stores = Stores::new();
    let sessions =
        [&stores.connect_client().await, &stores.connect_client().await].map(open_session);
    // The session does not exist in the first round.
    for _ in 0..3 {
        let cursor = sessions[0].cursor().await.unwrap();
        match tokio::join!(
            sessions[0].append_at(&cursor, ["1"]),
            sessions[1].append_at(&cursor, ["2"])
        ) {
            (Ok(stored), Err(Error::Conflict { current, .. }))
            | (Err(Error::Conflict { current, .. }), Ok(stored)) => assert_eq!(stored, current),
            results => panic!("{results:?}"),
        }
    }
    let (first, second) = tokio::join!(sessions[0].append(["3"]), sessions[1].append(["4"]));
    assert_eq!(first.unwrap().seq() + second.unwrap().seq(), 4 + 5);
}

#[tokio::test]
async fn no_id_reaches_another_tenant_or_session() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let names = [
        ("", "s1"),
        ("a", "s1"),
        ("b", "s1"),
        ("", "@a:s1"),
        ("a", "b:c"),
        ("a:b", "c"),
        ("", "%40a:s1"),
        ("", "{x} \"'\\\n*\u{1}\\u0000"),
        ("é", "é"),
    ];
    let open_named = |(tenant, id): (&str, &str)| match tenant {
        "" => client.session(id).unwrap(),
        tenant => client.tenant(tenant).unwrap().session(id).unwrap(),
    };
    for (index, name) in names.into_iter().enumerate() {
        let cursor = open_named(name).cursor().await.unwrap();
        open_named(name).append_at(&cursor, [index.to_string()]).await.unwrap();
    }
    assert!(open_named(("b", "s1")).erase().await.unwrap());
    for level in [Cached, Strict] {
        for (index, name) in names.into_iter().enumerate() {
            let expected = if index == 2 { String::new() } else { index.to_string() };
            assert_eq!(read_history(&open_named(name), level.clone()).await, expected);
        }
    }
    assert_eq!((client.stats().tails_from_cache, client.stats().tails_from_local), (8, 9));
    assert_eq!(stores.query_redis("EXISTS ctx:s1 ctx:@a:s1"), "2");
    for name in ["", "\0", &"x".repeat(513)] {
        assert!(client.session(name).is_err() && client.tenant(name).is_err());
        assert!(open_session(&client).with_owner(name).is_err());
    }
}

/// Counts the pages that an append touches, which does not depend on the machine's load.
#[tokio::test]
async fn append_to_long_session_costs_as_much_as_to_new_one() {
    let (client, database_url) = connect_to_new_database().await;
    open_session(&client).append(vec!["0"; 100_000]).await.unwrap();
    let append = async |writer: u32| open_session(&client).append([writer.to_string()]).await;
    let mut seqs: Vec<_> = join_all((0..20).map(append))
        .await
        .into_iter()
        .map(|cursor| cursor.unwrap().seq())
        .collect();
    seqs.sort_unstable();
    assert!(seqs.into_iter().eq(100_001..=100_020));
    let count_pages = |id: &str| {
        let append = |entry_id| {
            format!("select agemem.append('', '{id}', array['{entry_id}'], array['1'::bytea]);")
        };
        let statements =
            format!("{} explain (analyze, buffers) {}", append("first"), append("second"));
        Postgres::parse_page_count(&Postgres::run_sql(&database_url, &statements))
    };
    assert!(count_pages("s") < count_pages("new") + 10);
}

#[tokio::test]
async fn session_row_is_versioned_survives_clear_and_is_erased() {
    let stores = Stores::new();
    let session = open_session(&stores.connect_client().await);
    let version = session.set_row(b"{\"a\": 1}", Some(0)).await.unwrap();
    let result = session.set_row(b"{}", Some(0)).await;
    assert!(matches!(result, Err(Error::VersionConflict { current }) if current == version));
    session.append(["1"]).await.unwrap();
    session.clear().await.unwrap();
    for freshness in [Freshness::Strict, Freshness::Cached, Freshness::Cached] {
        let row = session.row(freshness).await.unwrap().unwrap();
        assert_eq!((row.version, row.json), (version, "{\"a\": 1}".into()));
    }
    session.erase().await.unwrap();
    assert_eq!(session.row(Freshness::Cached).await.unwrap(), None);
}

#[tokio::test]
async fn append_with_row_stores_both_or_neither() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let session = open_session(&client);
    let empty_cursor = session.cursor().await.unwrap();
    let append = async |entry: NewEntry, row: &'static str, expected| {
        session
            .append_with(
                [entry],
                AppendOptions { expected, row: Some(row.into()), ..AppendOptions::default() },
            )
            .await
    };
    let first_entry = NewEntry::new("1").with_id("a");
    append(first_entry.clone(), r#""first""#, None).await.unwrap();
    assert!(matches!(
        append("2".into(), "{}", Some(empty_cursor)).await,
        Err(Error::Conflict { .. })
    ));
    assert!(matches!(append("2".into(), "{", None).await, Err(Error::Invalid(_))));
    assert_eq!(session.row(Freshness::Cached).await.unwrap().unwrap().json, r#""first""#);
    append("2".into(), r#""second""#, None).await.unwrap();
    // A repeated call does not restore its row.
    append(first_entry, r#""first""#, None).await.unwrap();
    for freshness in [Freshness::Strict, Freshness::Cached] {
        assert_eq!(session.row(freshness).await.unwrap().unwrap().json, r#""second""#);
    }
    assert_eq!(read_tail(&client, Cached).await, "1 2");
    flush_writes(&client).await;
    assert_eq!(stores.run_sql("select count(*) from agemem.purges"), "0");
}

#[tokio::test]
async fn concurrent_appends_share_commits_and_keep_their_own_entries() {
    let (client, database_url) = connect_to_new_database().await;
    let open_numbered = |index: usize| client.session(&(index % 50).to_string()).unwrap();
    let cursors = join_all((0..100).map(async |index| {
        open_numbered(index).append(vec![index.to_string(); 1 + index % 5]).await.unwrap()
    }))
    .await;
    for (index, cursor) in cursors.into_iter().enumerate() {
        let tail = open_numbered(index).tail(1 + index % 5, agemem_client::Level::At(cursor)).await;
        assert_eq!(decode_entries(&tail.unwrap().entries), vec![index.to_string(); 1 + index % 5]);
    }
    let commit_count =
        Postgres::run_sql(&database_url, "select count(distinct xmin::text) from agemem.entries");
    assert!(commit_count.parse::<u32>().unwrap() < 75, "commit_count={commit_count}");
}

#[tokio::test]
async fn lock_or_error_of_one_session_does_not_affect_its_batch() {
    let database_url = Postgres::get_shared().create_database();
    let client = connect_client(build_config(&database_url)).await;
    let open_owned = |id: &str, owner| client.session(id).unwrap().with_owner(owner).unwrap();
    for (id, owner) in [("locked", "ada"), ("foreign", "bob")] {
        open_owned(id, owner).append(["0"]).await.unwrap();
    }
    Postgres::run_sql(&database_url, "alter table agemem.sessions add check (id <> 'rejected')");
    let locks = "select from agemem.sessions where id = 'locked' for update; \
        select agemem.append('', 'being created', '{a}', '{0}', owner => 'ada')";
    let blocker = begin_transaction(&database_url, locks).await;

    let mut ids: Vec<_> = (0..40).map(|index| index.to_string()).collect();
    for (index, id) in [(5, "locked"), (10, "foreign"), (15, "rejected"), (20, "being created")] {
        ids.insert(index, id.into());
    }
    let tasks = ids.into_iter().map(|id| {
        let session = open_owned(&id, "ada");
        (id, tokio::spawn(async move { session.append(["1"]).await.map(|cursor| cursor.seq()) }))
    });
    let mut blocked_tasks = Vec::new();
    for (id, task) in tasks.collect::<Vec<_>>() {
        if matches!(&*id, "locked" | "being created") {
            blocked_tasks.push(task);
            continue;
        }
        match (&*id, tokio::time::timeout(Duration::from_secs(30), task).await.unwrap().unwrap()) {
            ("foreign", Err(Error::OwnerMismatch(_))) | ("rejected", Err(Error::Database(_))) => {}
            (id, Ok(1)) if id.parse::<u32>().is_ok() => {}
            outcome => panic!("{outcome:?}"),
        }
    }
    wait_for_lock_waiters(&database_url, 2).await;
    blocker.batch_execute("commit").await.unwrap();
    for task in blocked_tasks {
        assert_eq!(task.await.unwrap().unwrap(), 2);
    }
    assert_eq!(Postgres::run_sql(&database_url, "select count(*) from agemem.entries"), "45");
}
