//! `CTX.TAILGET … SINCE … BLOCK`.

use std::thread::{self, JoinHandle};

use agemem_testkit::data::make_cursor;
use agemem_testkit::{Redis, wait_until};

use crate::append_entries;

fn format_read(since_seq: u64, timeout: u64) -> String {
    format!("CTX.TAILGET s 9 SINCE {} BLOCK {timeout}", make_cursor("a", 1, since_seq))
}

/// Returns once the read is blocked.
fn spawn_read(redis: &Redis, since_seq: u64) -> JoinHandle<String> {
    let (mut reader, mut connection) = (redis.connect(), redis.connect());
    let waiter_count = connection.get_module_stat("waiters");
    let thread = thread::spawn(move || reader.query_text(&format_read(since_seq, 600_000)));
    wait_until("the read is blocked", || connection.get_module_stat("waiters") > waiter_count);
    thread
}

#[track_caller]
fn join_read(thread: JoinHandle<String>) -> String {
    wait_until("the read is unblocked", || thread.is_finished());
    thread.join().unwrap()
}

#[test]
fn block_wakes_on_an_append_a_reset_or_a_deletion() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    let (first, second, reset) =
        (make_cursor("a", 1, 1), make_cursor("a", 1, 2), make_cursor("a", 2, 1));
    for (command, expected) in [
        (
            &*format!("CTX.APPEND_CURSOR s {second} PREV {first} ENTRIES 2"),
            &*format!("[{second}, [2], delta]"),
        ),
        (&format!("CTX.TAILSET s {reset} 9 ENTRIES 7"), &format!("[{reset}, [7], full]")),
        ("DEL s", "nil"),
        ("PEXPIRE s 1", "nil"),
        ("RENAME s other", "nil"),
        ("FLUSHALL ASYNC", "nil"),
        ("SWAPDB 0 1", "nil"),
        ("SET s string", "WRONGTYPE Operation against a key holding the wrong kind of value"),
        ("AGEMEM.ERASE s 2", "nil"),
    ] {
        connection.run("FLUSHALL");
        append_entries(&mut connection, "s", 0, &["1".into()]);
        let reads = [spawn_read(&redis, 1), spawn_read(&redis, 1)];
        connection.run(command);
        assert_eq!(reads.map(join_read), [expected; 2], "{command}");
    }
    let read = spawn_read(&redis, 1);
    connection.run("AGEMEM.ERASE s 3");
    assert_eq!(join_read(read), "nil", "erasing an uncached session");
}

#[test]
fn block_waits_through_a_missing_key_a_lagging_cursor_and_other_writes() {
    let redis = Redis::start();
    let (mut connection, read) = (redis.connect(), spawn_read(&redis, 2));
    for seq in 0..2 {
        append_entries(&mut connection, "s", seq, &["old".into()]);
        connection.run(&format!("CTX.SESSIONSET s {seq} {{}}"));
        // This read times out in a pass that has also polled the other one.
        connection.run(&format_read(2, 5));
        assert_eq!(connection.get_module_stat("waiters"), 1);
    }
    append_entries(&mut connection, "s", 2, &["new".into()]);
    assert_eq!(join_read(read), format!("[{}, [new], delta]", make_cursor("a", 1, 3)));
}

#[test]
fn block_replies_as_a_plain_read_on_timeout_with_new_entries_and_in_multi() {
    let (redis, cursor) = (Redis::start(), make_cursor("a", 1, 1));
    let mut connection = redis.connect();
    assert_eq!(connection.query_text(&format_read(1, 5)), "nil");
    append_entries(&mut connection, "s", 0, &["1".into()]);
    assert_eq!(connection.query_text(&format_read(0, 600_000)), format!("[{cursor}, [1], delta]"));
    assert_eq!(
        connection.query_text(&(format_read(1, 5) + " COMPRESSED")),
        format!("[{cursor}, 0, [], delta]")
    );
    connection.run("MULTI");
    connection.run(&format_read(1, 600_000));
    assert_eq!(connection.query_text("EXEC"), format!("[[{cursor}, [], delta]]"));
}

#[test]
fn block_wakes_on_a_replica() {
    let primary = Redis::start();
    let replica = primary.start_replica("");
    let read = spawn_read(&replica, 0);
    append_entries(&mut primary.connect(), "s", 0, &["1".into()]);
    assert_eq!(join_read(read), format!("[{}, [1], delta]", make_cursor("a", 1, 1)));
}

#[test]
fn a_disconnected_reader_is_freed_before_its_timeout() {
    let redis = Redis::start();
    let (mut reader, mut connection) = (redis.connect(), redis.connect());
    let command = redis::Cmd::new()
        .arg(format_read(1, 600_000).split(' ').collect::<Vec<_>>())
        .get_packed_command();
    reader.0.send_packed_command(&command).unwrap();
    wait_until("the read is blocked", || connection.get_module_stat("waiters") == 1);
    drop(reader);
    wait_until("the waiter is freed", || connection.get_module_stat("waiters") == 0);
}

#[test]
fn client_unblock_ends_a_read_and_a_fetch_as_a_timeout_or_with_an_error() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    append_entries(&mut connection, "s", 0, &["1".into()]);
    connection.run("AGEMEM.FETCH k");
    for (command, timeout_reply) in [
        (format_read(1, 600_000), format!("[{}, [], delta]", make_cursor("a", 1, 1))),
        ("AGEMEM.FETCH k BLOCK 600000".into(), "[wait, nil, nil]".into()),
    ] {
        for (reason, expected) in [
            ("TIMEOUT", &*timeout_reply),
            ("ERROR", "UNBLOCKED client unblocked via CLIENT UNBLOCK"),
        ] {
            let (mut reader, command) = (redis.connect(), command.clone());
            let id = reader.query_text("CLIENT ID");
            let read = thread::spawn(move || (reader.query_text(&command), reader));
            wait_until("the client is blocked", || connection.get_module_stat("waiters") == 1);
            assert_eq!(connection.query_text(&format!("CLIENT UNBLOCK {id} {reason}")), "1");
            let (reply, mut reader) = read.join().unwrap();
            assert_eq!(reply, expected);
            wait_until("the waiter is freed", || connection.get_module_stat("waiters") == 0);
            assert_eq!(reader.query_text("ECHO next"), "next");
        }
    }
}
