//! `replace`, `truncate` and `fork`.

use agemem_client::Level::{At, Cached, Strict};
use agemem_client::{Error, Freshness, NewEntry, PageRange, Session, StoredEntry};
use agemem_testkit::Postgres;

use crate::{
    Stores, begin_transaction, connect_to_new_database, open_session, read_history, read_tail,
    wait_for_lock_waiters,
};

const COUNT_ORPHANED_ENTRIES: &str =
    "select count(*) from agemem.entries where sid not in (select sid from agemem.sessions)";

async fn read_stored_entries(session: &Session) -> Vec<StoredEntry> {
    session.page(&PageRange::default()).await.unwrap().entries
}

#[tokio::test]
async fn replace_keeps_later_entries_and_does_not_undo_a_clear() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let session = open_session(&client);
    let summarized = session.append(["1", "2", "3"]).await.unwrap();
    session.append([NewEntry::new("4").with_id("kept").with_tokens(7).with_pin()]).await.unwrap();
    let before = read_stored_entries(&session).await.remove(3);
    assert_eq!(read_tail(&client, Strict).await, "1 2 3 4");
    let replaced = session.replace(&summarized, ["\"summary\""]).await.unwrap();
    for level in [Cached, At(replaced.clone())] {
        assert_eq!(read_tail(&client, level).await, "\"summary\" 4");
    }
    let after = read_stored_entries(&session).await.remove(1);
    assert_eq!(
        (after.id, after.tokens, after.pinned, after.created_at),
        (before.id, Some(7), true, before.created_at)
    );
    assert_eq!(session.replace(&replaced, [""; 0]).await.unwrap().seq(), 0);

    let (empty_cursor, summarized) =
        (session.cursor().await.unwrap(), session.append(["5"]).await.unwrap());
    session.clear().await.unwrap();
    for cursor in [empty_cursor, summarized] {
        assert!(matches!(session.replace(&cursor, ["0"]).await, Err(Error::Conflict { .. })));
    }
    assert_eq!(read_tail(&client, Cached).await, "");
}

#[tokio::test]
async fn replace_that_fails_halfway_leaves_the_history_whole() {
    let (client, database_url) = connect_to_new_database().await;
    let upto = open_session(&client).append(["1", "2"]).await.unwrap();
    open_session(&client).append([NewEntry::new("3").with_id("used")]).await.unwrap();
    let result = open_session(&client)
        .replace(&upto, ["8".into(), NewEntry::new("9").with_id("used")])
        .await;
    assert!(matches!(result, Err(Error::Invalid(_))), "{result:?}");
    assert_eq!(read_tail(&client, Strict).await, "1 2 3");
    assert_eq!(Postgres::run_sql(&database_url, COUNT_ORPHANED_ENTRIES), "0");
}

#[tokio::test]
async fn replace_at_the_cursor_of_a_missing_session_is_stored_before_later_appends() {
    let (client, _) = connect_to_new_database().await;
    for (id, appended, expected_history) in [("missing", &[][..], "0"), ("appended", &["1"], "0 1")]
    {
        let session = client.session(id).unwrap();
        let cursor = session.cursor().await.unwrap();
        session.append(appended).await.unwrap();
        session.replace(&cursor, ["0"]).await.unwrap();
        assert_eq!(read_history(&session, Strict).await, expected_history);
    }
}

/// Each write commits after `replace` or `fork` has copied the history, while it waits for the lock.
#[tokio::test]
async fn replace_and_fork_account_for_writes_during_their_copy() {
    let (client, database_url) = connect_to_new_database().await;
    let (pop, erase) = ("agemem.pop('', '{id}')", "agemem.erase_sessions('', '{{id}}')");
    let append = "agemem.append('', '{id}', '{late}', '{5}')";
    for (index, (writes, expected_replaced, expected_forked)) in [
        (&[append][..], Some("0 3 4 5"), "1 2 3 4"),
        (&[pop], Some("0 3"), "1 2 3"),
        (&[pop, append], Some("0 3 5"), "1 2 3 5"),
        (&[pop, pop, pop], None, "1"),
        (&[erase], None, ""),
        (&[erase, append], None, "5"),
    ]
    .into_iter()
    .enumerate()
    {
        for is_fork in [false, true] {
            let session = client.session(&format!("{index}-{is_fork}")).unwrap();
            let upto = session.append(["1", "2"]).await.unwrap();
            session.append(["3", "4"]).await.unwrap();
            let statements: String =
                writes.iter().map(|write| format!("select {write};")).collect();
            let writer =
                begin_transaction(&database_url, &statements.replace("{id}", session.get_id()))
                    .await;
            let commit = async {
                wait_for_lock_waiters(&database_url, 1).await;
                writer.batch_execute("commit").await.unwrap();
            };
            if is_fork {
                let new_id = format!("{index}-copy");
                let forked = tokio::join!(session.fork(&new_id, None), commit).0.unwrap();
                assert_eq!(read_history(&forked, Strict).await, expected_forked);
                continue;
            }
            match (tokio::join!(session.replace(&upto, ["0"]), commit).0, expected_replaced) {
                (Ok(cursor), Some(history)) => {
                    assert_eq!(read_history(&session, At(cursor)).await, history)
                }
                (Err(Error::Conflict { .. }), None) => {
                    assert_eq!(read_history(&session, Strict).await, expected_forked)
                }
                outcome => panic!("{writes:?}: {outcome:?}"),
            }
        }
    }
    assert_eq!(Postgres::run_sql(&database_url, COUNT_ORPHANED_ENTRIES), "0");
}

#[tokio::test]
async fn concurrent_replacements_and_appends_lose_no_entry() {
    let stores = Stores::new();
    let sessions =
        [stores.connect_client().await, stores.connect_client().await].each_ref().map(open_session);
    let sum_entries = |entries: &[agemem_client::EntryBody]| {
        crate::decode_entries(entries)
            .into_iter()
            .map(|entry| entry.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    sessions[0].append(["0"]).await.unwrap();
    let append = async |session: &Session| {
        for number in 1..=60 {
            session.append([number.to_string()]).await.unwrap();
        }
    };
    let summarize = async |session: &Session| {
        for _ in 0..25 {
            let tail = session.tail(usize::MAX, Strict).await.unwrap();
            let result =
                session.replace(&tail.cursor, [sum_entries(&tail.entries).to_string()]).await;
            assert!(matches!(result, Ok(_) | Err(Error::Conflict { .. })), "{result:?}");
        }
    };
    tokio::join!(
        append(&sessions[0]),
        append(&sessions[1]),
        summarize(&sessions[0]),
        summarize(&sessions[1])
    );
    let entries = sessions[0].tail(usize::MAX, Strict).await.unwrap().entries;
    assert!(entries.len() < 121 && sum_entries(&entries) == 60 * 61);
    assert_eq!(stores.run_sql(COUNT_ORPHANED_ENTRIES), "0");
}

#[tokio::test]
async fn truncate_removes_what_follows_a_cursor_and_may_append_in_its_place() {
    let stores = Stores::new();
    let (client, reader) = (stores.connect_client().await, stores.connect_client().await);
    let session = open_session(&client);
    let last_cursor =
        session.append(["1".into(), "2".into(), NewEntry::new("3").with_pin()]).await.unwrap();
    let entries = read_stored_entries(&session).await;
    assert_eq!(read_tail(&reader, Strict).await, "1 2 3");

    let cursor = session.truncate(&entries[1].cursor).await.unwrap();
    assert_eq!(
        (read_tail(&reader, Cached).await, cursor.get_pin_counts().pinned),
        ("1 2".into(), 0)
    );
    assert_eq!(session.truncate(&cursor).await.unwrap(), cursor);
    assert!(matches!(session.truncate(&last_cursor).await, Err(Error::HistoryGone)));
    let result = session.truncate_with(&entries[0].cursor, ["9"], Some(&last_cursor)).await;
    assert!(matches!(result, Err(Error::Conflict { .. })));

    let mut at = entries[0].cursor.clone();
    // The second call removes nothing.
    for (entry, expected_history) in [("4", "1 4"), ("5", "1 4 5")] {
        crate::flush_writes(&reader).await;
        at = session.truncate_with(&at, [entry], None).await.unwrap();
        crate::flush_writes(&client).await;
        assert_eq!(read_tail(&reader, Cached).await, expected_history);
    }
}

#[tokio::test]
async fn fork_copies_history_owner_and_row_into_an_independent_session() {
    let stores = Stores::new();
    let client = stores.connect_client().await;
    let source = open_session(&client).with_owner("ada").unwrap();
    let at =
        source.append([NewEntry::new("1").with_tokens(5).with_pin(), "2".into()]).await.unwrap();
    source.append([NewEntry::new("3").with_pin()]).await.unwrap();
    source.set_row(b"{}", None).await.unwrap();
    // Redis holds the new id as an empty session.
    let target = client.session("fork").unwrap();
    target.set_projection("p", &target.cursor().await.unwrap(), b"empty").await.unwrap();

    let forked = open_session(&client).fork("fork", Some(&at)).await.unwrap();
    assert_eq!(read_history(&forked, Cached).await, "1 2");
    let get_fields =
        |entry: &StoredEntry| (entry.id.clone(), entry.tokens, entry.pinned, entry.created_at);
    let (original, copied) =
        (read_stored_entries(&source).await, read_stored_entries(&forked).await);
    assert!(copied.iter().map(get_fields).eq(original[..2].iter().map(get_fields)));
    assert_eq!(forked.row(Freshness::Cached).await.unwrap().unwrap().json, "{}");
    for new_id in ["fork", "s"] {
        assert!(matches!(source.fork(new_id, None).await, Err(Error::Conflict { .. })));
    }

    forked.append(["7"]).await.unwrap();
    source.erase().await.unwrap();
    assert!(matches!(source.fork("late", Some(&at)).await, Err(Error::HistoryGone)));
    assert_eq!(read_history(&forked, Strict).await, "1 2 7");
    assert_eq!(client.erase_owner("ada").await.unwrap().sessions, 1);
    assert_eq!(stores.run_sql("select count(*) from agemem.sessions"), "0");
}

#[tokio::test]
async fn replace_has_the_same_pin_limit_as_append() {
    let (client, _) = crate::connect_to_new_database().await;
    let session = open_session(&client);
    let build_pins = |count| (0..count).map(|_| NewEntry::new("1").with_pin());
    let first_cursor = session.append(["0"]).await.unwrap();
    session.append(build_pins(1)).await.unwrap();
    let result = session.replace(&first_cursor, build_pins(10_000)).await;
    assert!(
        matches!(&result, Err(Error::Invalid(cause)) if cause.contains("pinned")),
        "{result:?}"
    );
    assert_eq!(session.cursor().await.unwrap().seq(), 2);
}
