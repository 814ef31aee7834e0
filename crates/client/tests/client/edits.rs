//! Entries by id, and writes that combine changes.

use agemem_client::Level::Strict;
use agemem_client::{
    AppendOptions, Budget, EntryKey, Error, NewEntry, PageRange, SessionWrite, Truncation,
};
use futures_util::future::try_join_all;

use crate::{Stores, connect_to_new_database, decode_entries, open_session, read_history};

#[tokio::test]
async fn random_writes_match_a_list_and_keep_the_chain() {
    let stores = Stores::new();
    let clients = [
        stores.connect_client().await,
        stores.connect_client().await,
        stores.connect_without_redis().await,
    ];
    let (mut rng, mut expected) =
        (fastrand::Rng::with_seed(1), Vec::<(String, String, bool)>::new());
    for step in 0..150 {
        let session = open_session(&clients[rng.usize(..3)]);
        let before = session.page(&PageRange::default()).await.unwrap();
        let mut write = SessionWrite::default();
        write.options.expected = Some(before.cursor.clone());
        for (seq, entry) in (1..).zip(std::mem::take(&mut expected)) {
            let key = if rng.bool() { EntryKey::Id(entry.0.clone()) } else { EntryKey::Seq(seq) };
            match rng.u8(..60) {
                0 => {
                    write.truncation = Some(Truncation::From(key));
                    break;
                }
                1..4 => write.removed.push(key),
                4..7 => {
                    write.updates.push((key, NewEntry::new(step.to_string())));
                    expected.push((entry.0, step.to_string(), entry.2));
                }
                _ => expected.push(entry),
            }
        }
        for index in 0..rng.usize(..4) {
            let (id, body, is_pinned) = expected
                .push_mut((format!("{step}-{index}"), index.to_string(), rng.u8(..4) == 0))
                .clone();
            write.entries.push_mut(NewEntry::new(body).with_id(id)).pinned = is_pinned;
        }
        let cursor = session.write(write).await.unwrap();

        let entries = session.page(&PageRange::default()).await.unwrap().entries;
        let actual: Vec<_> = entries
            .iter()
            .map(|entry| {
                (entry.id.clone(), String::from_utf8(entry.body.to_vec()).unwrap(), entry.pinned)
            })
            .collect();
        assert_eq!(actual, expected, "step {step}");
        for (old, new) in
            before.entries.iter().flat_map(|old| entries.iter().map(move |new| (old, new)))
        {
            assert!(old.id != new.id || old.created_at == new.created_at);
        }
        let bodies: Vec<_> = expected.iter().map(|entry| entry.1.as_str()).collect();
        assert_eq!(
            read_history(&open_session(&clients[rng.usize(..3)]), Strict).await,
            bodies.join(" ")
        );
        if step % 10 == 0 && cursor.seq() > 0 {
            // `replace` computes the chain anew, and a cursor is found by its chain.
            let copies = expected.iter().map(|(id, body, is_pinned)| {
                let entry = NewEntry::new(body.clone()).with_id(id);
                if *is_pinned { entry.with_pin() } else { entry }
            });
            session.replace(&cursor, copies).await.unwrap();
            session.page(&PageRange { at: Some(cursor), ..PageRange::default() }).await.unwrap();
        }
    }
}

#[tokio::test]
async fn update_of_a_newest_entry_keeps_the_local_cache_of_every_client() {
    let stores = Stores::new();
    let clients = [stores.connect_client().await, stores.connect_without_redis().await];
    let (sessions, mut first_entries) = (clients.each_ref().map(open_session), Vec::new());
    sessions[0]
        .append((0..500).map(|index| NewEntry::new("1").with_id(index.to_string())))
        .await
        .unwrap();
    for session in &sessions {
        first_entries.push(session.tail(usize::MAX, Strict).await.unwrap().entries.remove(0));
    }
    sessions[0].update_entry("498", "2").await.unwrap();
    for (session, first_entry) in sessions.iter().zip(first_entries) {
        let entries = session.tail(usize::MAX, Strict).await.unwrap().entries;
        assert_eq!(decode_entries(&entries[497..]), ["1", "2", "1"]);
        assert!(entries[0].is_clone_of(&first_entry));
    }
}

#[tokio::test]
async fn replace_covered_keeps_what_the_read_did_not_cover() {
    let (client, _) = connect_to_new_database().await;
    let session = open_session(&client);
    let build_message = |role, index| format!(r#"{{"role":"{role}","content":"{index}"}}"#);
    let messages: Vec<_> = (0..30)
        .map(|index| build_message(if index == 0 { "system" } else { "user" }, index))
        .collect();
    let budget = Budget { max_entries: Some(6), max_tokens: None };
    session.append(&messages).await.unwrap();
    for summary in [r#""first""#, r#""second""#] {
        let (window, history) =
            (session.window(budget, Strict).await.unwrap(), read_history(&session, Strict).await);
        session.append(["0"]).await.unwrap();
        session
            .replace_covered(&window.cursor, budget, usize::MAX, vec![summary.into()])
            .await
            .unwrap();
        let covered = decode_entries(&window.entries[1..]);
        let kept: Vec<_> = history.split(' ').filter(|entry| !covered.contains(entry)).collect();
        assert_eq!(read_history(&session, Strict).await, format!("{} {summary} 0", kept.join(" ")));
        session
            .append((30..50).map(|index| build_message("user", index + 100 * summary.len())))
            .await
            .unwrap();
    }
    let cursor = session.cursor().await.unwrap();
    assert_eq!(cursor.get_pin_counts().pinned, 1);
    let replace_newest =
        async || session.replace_covered(&cursor, Budget::default(), 3, vec!["7".into()]).await;
    assert_eq!(replace_newest().await.unwrap().seq(), cursor.seq() - 2);
    assert!(matches!(replace_newest().await, Err(Error::Conflict { .. })));
}

#[tokio::test]
async fn concurrent_transactions_on_two_sessions_are_atomic_in_either_order() {
    let stores = Stores::new();
    let clients = [stores.connect_client().await, stores.connect_client().await];
    let write_pair = async |index: usize| {
        let (client, ids) = (&clients[index % 2], [["a", "b"], ["b", "a"]][index % 2]);
        let write =
            SessionWrite { entries: vec![index.to_string().into()], ..SessionWrite::default() };
        client
            .write_sessions(ids.map(|id| (client.session(id).unwrap(), write.clone())).into())
            .await
    };
    try_join_all((0..40).map(write_pair)).await.unwrap();
    let [first, second] = ["a", "b"].map(|id| clients[0].session(id).unwrap());
    let options = AppendOptions { expected_row_version: Some(5), ..AppendOptions::default() };
    let writes = vec![
        (
            first.clone(),
            SessionWrite {
                truncation: Some(Truncation::After(
                    first.page(&PageRange::default()).await.unwrap().entries[0].cursor.clone(),
                )),
                ..SessionWrite::default()
            },
        ),
        (second.clone(), SessionWrite { options, ..SessionWrite::default() }),
    ];
    assert!(matches!(
        clients[0].write_sessions(writes).await,
        Err(Error::VersionConflict { current: 0 })
    ));
    assert_eq!(read_history(&first, Strict).await, read_history(&second, Strict).await);
    assert_eq!(first.snapshot(0).await.unwrap().tail.cursor.seq(), 40);
}
