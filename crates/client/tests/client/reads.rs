//! The three read levels, holes and projections.

use agemem_client::Level::{At, Cached, Strict};
use agemem_client::{Cursor, Error};
use agemem_testkit::data::TextGenerator;
use agemem_testkit::{Postgres, ProxyMode};
use futures_util::future::join_all;

use crate::{
    Stores, connect_client, decode_entries, flush_writes, open_session, read_history, read_tail,
    wait_until,
};

#[tokio::test]
async fn conversation_is_served_from_the_caches_and_equals_what_was_appended() {
    let stores = Stores::new();
    let (writer, reader) =
        (stores.connect_without_local_cache().await, stores.connect_client().await);
    let entries = TextGenerator::new(1).generate_transcript(150);
    for seq in 1..=entries.len() {
        open_session(&writer).append(&entries[seq - 1..seq]).await.unwrap();
        for client in [&writer, &reader] {
            let tail = open_session(client).tail(50, Strict).await.unwrap();
            assert!(decode_entries(&tail.entries) == entries[seq.saturating_sub(50)..seq]);
        }
    }
    assert_eq!((writer.stats().tails_from_cache, writer.stats().tails_from_database), (150, 0));
    assert_eq!((reader.stats().tails_from_cache, reader.stats().tails_from_local), (1, 149));
}

#[tokio::test]
async fn tail_of_zero_entries_or_of_missing_session_is_empty() {
    let stores = Stores::new();
    let session = open_session(&stores.connect_client().await);
    for level in [Strict, Cached] {
        assert_eq!(session.tail(9, level).await.unwrap().cursor.seq(), 0);
    }
    assert_eq!(stores.query_redis("DBSIZE"), "0");
    let cursor =
        open_session(&stores.connect_without_redis().await).append(["1", "2"]).await.unwrap();
    for level in [Cached, Strict, At(cursor.clone())] {
        let tail = session.tail(0, level).await.unwrap();
        assert_eq!((&tail.cursor, tail.entries.len()), (&cursor, 0));
    }
    assert_eq!(read_history(&session, Cached).await, "1 2");
}

#[tokio::test]
async fn strict_read_sees_and_repairs_an_append_that_redis_missed() {
    let stores = Stores::new();
    let (warm_reader, cold_reader) =
        (stores.connect_client().await, stores.connect_without_local_cache().await);
    open_session(&warm_reader).append(["1"]).await.unwrap();
    assert_eq!(read_tail(&warm_reader, Strict).await, "1");
    open_session(&stores.connect_without_redis().await).append(["2"]).await.unwrap();
    for reader in [&warm_reader, &cold_reader] {
        assert_eq!(read_tail(reader, Cached).await, "1");
        assert_eq!(read_tail(reader, Strict).await, "1 2");
        assert_eq!(read_tail(reader, Cached).await, "1 2");
    }
    assert!(stores.query_redis("CTX.TAILGET ctx:s 9").ends_with("[1, 2]]"));
}

#[tokio::test]
async fn read_at_cursor_is_exact_or_fails_and_a_hit_requires_no_postgres() {
    let stores = Stores::new();
    let client = stores.connect_through_proxies().await;
    let first_cursor = open_session(&client).append(["1"]).await.unwrap();
    let second_cursor = open_session(&client).append(["2"]).await.unwrap();
    stores.postgres_proxy.set_mode(ProxyMode::Disconnect);
    for level in [At(second_cursor.clone()), Cached] {
        assert_eq!(read_tail(&client, level).await, "1 2");
    }
    stores.postgres_proxy.set_mode(ProxyMode::Forward);
    assert_eq!(read_tail(&client, At(first_cursor.clone())).await, "1");
    assert_eq!(open_session(&client).pop().await.unwrap().unwrap(), "2");
    open_session(&client).append(["3"]).await.unwrap();
    assert_eq!(read_tail(&client, At(first_cursor.clone())).await, "1");
    assert!(matches!(
        open_session(&client).tail(9, At(second_cursor)).await,
        Err(Error::HistoryGone)
    ));
    let result = client.session("other").unwrap().tail(9, At(first_cursor)).await;
    assert!(matches!(result, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn cursor_that_postgres_cannot_parse_is_invalid() {
    let stores = Stores::new();
    let session = open_session(&stores.connect_client().await);
    session.append(["1"]).await.unwrap();
    for fields in [
        r#""seq":18446744073709551615"#,
        r#""seq":1,"epoch":18446744073709551615"#,
        r#""seq":1,"note":"\u0000""#,
        r#""seq":1,"note":"\ud800""#,
    ] {
        let text = format!(r#"{{"backend":"postgres","sessionId":"s","rawSha256":"",{fields}}}"#);
        let cursor: Cursor = text.parse().unwrap();
        let results = [
            session.follow(Some(&cursor)).await.map(drop),
            session.append_at(&cursor, ["2"]).await.map(drop),
            session.tail(1, At(cursor)).await.map(drop),
        ];
        for result in results {
            assert!(
                matches!(&result, Err(Error::Invalid(cause)) if cause.contains("malformed cursor")),
                "{result:?}"
            );
        }
    }
}

#[tokio::test]
async fn large_and_secret_entries_are_holes_in_redis_and_are_still_returned() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let (large, secret) =
        (format!("\"{}\"", "x".repeat(70_000)), format!("\"ghp_{}\"", "a1".repeat(18)));
    let entries = ["1", &large, r#"{"metadata":{"largePayloadRefs":[1]}}"#, &secret, "5"];
    open_session(&client).append(entries).await.unwrap();
    assert_eq!(read_tail(&client, Strict).await, entries.join(" "));
    assert_eq!((client.stats().tails_from_cache, client.stats().holes_filled), (1, 3));
    assert!(stores.query_redis("CTX.TAILGET ctx:s 9").ends_with("[1, nil, nil, nil, 5]]"));

    // A hole among the entries that a cached read adds to its local tail.
    let writer = stores.connect_client().await;
    open_session(&writer).append([&secret, "7"]).await.unwrap();
    flush_writes(&writer).await;
    assert_eq!(read_tail(&client, Cached).await, format!("{} {secret} 7", entries.join(" ")));
}

#[tokio::test]
async fn late_fill_is_rejected_after_an_append_a_pop_or_an_erasure() {
    let stores = Stores::new();
    let (writer, writer_without_redis) =
        (stores.connect_client().await, stores.connect_without_redis().await);
    for (id, expected_history) in [("append", "1 2 3"), ("pop", "1"), ("erase", "")] {
        let reader = connect_client(stores.build_proxied_config()).await;
        writer_without_redis.session(id).unwrap().append(["1", "2"]).await.unwrap();
        stores.redis_proxy.set_mode(ProxyMode::DisconnectAndHold("CTX.TAILSET"));
        assert_eq!(read_history(&reader.session(id).unwrap(), Strict).await, "1 2");
        wait_until("the fill is held", async || {
            stores.redis_proxy.get_mode() == ProxyMode::Forward
        })
        .await;

        let session = writer.session(id).unwrap();
        match id {
            "append" => _ = session.append(["3"]).await.unwrap(),
            "pop" => _ = session.pop().await.unwrap(),
            _ => _ = session.erase().await.unwrap(),
        }
        flush_writes(&writer).await;
        assert_eq!(stores.redis_proxy.deliver_held_request(), ":0\r\n", "{id}");
        assert!(!stores.query_redis(&format!("CTX.TAILGET ctx:{id} 2")).ends_with("[1, 2]]"));
        assert_eq!(read_history(&session, Cached).await, expected_history);
    }
    assert_eq!(stores.query_redis("EXISTS ctx:erase"), "0");
}

#[tokio::test]
async fn history_lost_by_a_restore_of_postgres_is_not_served() {
    let stores = Stores::new();
    let writer = stores.connect_without_redis().await;
    let readers = [stores.connect_client().await, stores.connect_without_local_cache().await];
    open_session(&readers[0]).append(["1"]).await.unwrap();
    let backup = Postgres::dump_schema(&stores.database_url);
    for new_entries in [&["7", "3"][..], &["8"]] {
        open_session(&readers[0]).append(["2", "3"]).await.unwrap();
        read_tail(&readers[0], Strict).await;
        join_all(readers.iter().map(flush_writes)).await;
        crate::run_dump(&stores.database_url, &format!("drop schema agemem cascade; {backup}"));
        open_session(&writer).append(new_entries).await.unwrap();
        for reader in &readers {
            for level in [Strict, Strict, Cached] {
                assert_eq!(read_tail(reader, level).await, format!("1 {}", new_entries.join(" ")));
            }
        }
    }
}

#[tokio::test]
async fn projection_is_served_only_at_its_cursor() {
    let stores = Stores::new();
    let session = open_session(&stores.connect_client().await);
    let cursor = session.append(["1"]).await.unwrap();
    assert!(session.set_projection("summary", &cursor, b"short").await.unwrap());
    assert_eq!(session.projection("summary", Strict).await.unwrap().unwrap(), "short");
    open_session(&stores.connect_without_redis().await).append(["2"]).await.unwrap();
    assert_eq!(session.projection("summary", Strict).await.unwrap(), None);
    assert_eq!(session.projection("summary", At(cursor)).await.unwrap().unwrap(), "short");
}

#[tokio::test]
async fn purge_of_a_row_that_a_new_client_repeats_leaves_the_tail_cached() {
    let stores = Stores::new();
    let writer = stores.connect_client().await;
    open_session(&writer).append(["1"]).await.unwrap();
    for row in [b"1", b"2"] {
        open_session(&writer).set_row(row, None).await.unwrap();
    }
    let reader = stores.connect_without_local_cache().await;
    assert_eq!(read_tail(&reader, Strict).await, "1");
    assert_eq!(reader.stats().tails_from_cache, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn appends_that_are_not_awaited_are_stored_in_call_order() {
    let stores = Stores::new();
    let session = open_session(&stores.connect_client().await);
    let bodies: Vec<_> = (0..200).map(|index| index.to_string()).collect();
    let appends = bodies.iter().enumerate().map(|(index, body)| {
        let entry = agemem_client::NewEntry::new(body.clone());
        session.append([if index % 3 == 0 { entry.with_id(body) } else { entry }])
    });
    futures_util::future::try_join_all(appends).await.unwrap();
    assert_eq!(crate::read_history(&session, Strict).await, bodies.join(" "));
}
