//! The server's own commands and features, on the module's keys.

use agemem_testkit::data::{TextGenerator, make_cursor};
use agemem_testkit::{Connection, Redis, wait_until};

use crate::{append_entries, get_memory_field, populate_keys, take_snapshot};

#[test]
fn dump_restore_copy_and_rename_preserve_the_state() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    populate_keys(&mut connection);
    let before = take_snapshot(&mut connection);
    for (key, _, deadline) in &before {
        let dump: Vec<u8> = connection.get(&format!("DUMP {key}"));
        let restore =
            [b"RESTORE", &b"restored"[..], deadline.to_string().as_bytes(), &dump, b"ABSTTL"]
                .map(<[u8]>::to_vec);
        connection.send::<()>(&restore).unwrap();
        connection.run("COPY restored copied");
        connection.run(&format!("RENAME copied {key}"));
        connection.run("UNLINK restored");
    }
    assert_eq!(take_snapshot(&mut connection), before);
}

#[test]
fn move_and_copy_to_another_database_keep_the_selected_database() {
    let primary = Redis::start();
    let (replica, mut connection) = (primary.start_replica(""), primary.connect());
    connection.run("SELECT 1");
    for write in ["SET k value", "AGEMEM.SET k value"] {
        for commands in ["MOVE k 2", "copy k k DB 2", "MULTI,MOVE k 2,EXEC", "COPY k other"] {
            connection.run("FLUSHALL");
            connection.run(write);
            commands.split(',').for_each(|command| connection.run(command));
            assert!(connection.query_text("CLIENT INFO").contains(" db=1 "), "{commands}");
            connection.run("SET next 1");
            connection.run("WAIT 1 0");
            let mut on_replica = replica.connect();
            on_replica.run("SELECT 1");
            assert_eq!(on_replica.query_text("GET next"), "1", "{commands}");
        }
    }
}

#[test]
fn expire_updates_the_deadline_in_the_state() {
    let redis = Redis::start();
    let mut connection = redis.connect();
    connection.run("AGEMEM.SET key value EX 10");
    connection.run("EXPIRE key 5000");
    connection.run("AGEMEM.GET key");
    assert_eq!(
        get_memory_field(&mut connection, "key", "expires_at"),
        connection.query_text("PEXPIRETIME key")
    );
    assert!(connection.get::<u64>("TTL key") > 4990);
}

#[test]
fn watch_and_tracking_are_invalidated_only_by_changes() {
    let redis = Redis::start();
    let (mut connection, mut watcher) =
        (redis.connect(), Connection::open(&format!("{}?protocol=resp3", redis.get_url())));
    let (sender, pushes) = std::sync::mpsc::channel();
    watcher.0.set_push_sender(sender);
    watcher.run("CLIENT TRACKING ON");
    connection.run("AGEMEM.SET key value");
    connection.run("CTX.SESSIONSET s 5 {}");
    let unobserved =
        ["AGEMEM.GET key", "AGEMEM.SET key other NX", "CTX.SESSIONSET s 4 {}", "CTX.TAILGET s 1"]
            .map(|command| (command, false));
    let observed = ["AGEMEM.SET key other", "AGEMEM.INVALIDATE key", "CTX.SESSIONSET s 6 {}"]
        .map(|command| (command, true));
    for (command, is_change) in unobserved.into_iter().chain(observed) {
        ["AGEMEM.PEEK key", "CTX.SESSIONGET s", "WATCH key s"]
            .into_iter()
            .for_each(|command| watcher.run(command));
        connection.run(command);
        watcher.run("MULTI");
        assert_eq!(watcher.query_text("EXEC") == "nil", is_change, "{command}");
        assert_eq!(pushes.try_iter().count() > 0, is_change, "{command}");
    }
}

#[test]
fn memory_usage_matches_used_memory_and_flush_frees_it() {
    let redis = Redis::start_with("lazyfree-lazy-user-del yes");
    let (mut connection, entries) =
        (redis.connect(), TextGenerator::new(4).generate_transcript(200));
    append_entries(&mut connection, "warm-up", 0, &entries);
    let before = connection.get_info_number("memory", "used_memory");
    for key in 0..50 {
        entries.chunks(10).zip((0..).step_by(10)).for_each(|(batch, seq)| {
            _ = append_entries(&mut connection, &key.to_string(), seq, batch)
        });
    }
    let (used, reported) = (
        connection.get_info_number("memory", "used_memory") - before,
        50.0 * connection.get::<f64>("MEMORY USAGE 7"),
    );
    assert!((0.75..1.1).contains(&(reported / used)), "{reported} of {used}");
    connection.run("FLUSHALL ASYNC");
    wait_until("it is freed", || {
        connection.get_info_number("memory", "used_memory") < before + 200_000.0
    });
}

#[test]
fn defrag_moves_records_and_session_buffers_and_keeps_their_contents() {
    const KEY_COUNT: usize = 10_000;
    let (redis, cursor) = (Redis::start(), make_cursor("a", 1, 1));
    let (mut connection, mut pipeline) = (redis.connect(), redis::pipe());
    // Memories and tails fragment different size classes, about 20 MB and 30 MB of them.
    for key in 0..KEY_COUNT {
        pipeline.cmd("AGEMEM.SET").arg(format!("m{key}")).arg(format!("{key:01900}"));
        pipeline.cmd("CTX.TAILSET").arg(format!("s{key}")).arg(&cursor).arg(1);
        pipeline.arg("ENTRIES").arg(format!("{key:03000}"));
    }
    for key in (0..KEY_COUNT).filter(|key| key % 3 != 0) {
        pipeline.cmd("DEL").arg(format!("m{key}")).arg(format!("s{key}"));
    }
    pipeline.exec(&mut connection.0).unwrap();
    populate_keys(&mut connection);
    let before = take_snapshot(&mut connection);
    let settings = "active-defrag-ignore-bytes 1 active-defrag-threshold-lower 1 active-defrag-cycle-min 50 active-defrag-cycle-max 75";
    let is_jemalloc = connection.get_info("memory")["mem_allocator"].starts_with("jemalloc");
    let get_fragmentation =
        |connection: &mut Connection| connection.get_info_number("memory", "allocator_frag_bytes");
    wait_until("memory is fragmented", || {
        !is_jemalloc || get_fragmentation(&mut connection) > 25e6
    });
    let reply = connection.query_text(&format!("CONFIG SET {settings} activedefrag yes"));
    if reply.contains("requires a Redis server compiled with a modified Jemalloc") || !is_jemalloc {
        // Debian's Redis 7.0 is such a build. The runs on Redis 8 and Valkey cover this test.
        return eprintln!("skipped: {reply}");
    }
    assert_eq!(reply, "OK");
    wait_until("both size classes are compact", || get_fragmentation(&mut connection) < 8e6);
    assert!(take_snapshot(&mut connection) == before);
}
