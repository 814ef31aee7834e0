//! RDB and AOF, today's and those in `tests/fixtures`.

use std::path::Path;

use agemem_testkit::data::make_cursor;
use agemem_testkit::{Connection, Redis, wait_until};

use crate::{append_entries, get_memory_field, populate_keys, sleep_millis, take_snapshot};

fn rewrite_aof(connection: &mut Connection) {
    connection.run("BGREWRITEAOF");
    wait_until("the rewrite ends", || {
        let info = connection.get_info("persistence");
        info["aof_rewrite_in_progress"] == "0" && info["aof_rewrite_scheduled"] == "0"
    });
}

#[test]
fn a_restart_restores_every_state_and_deadline() {
    let aof = "appendonly yes\nappendfsync always\naof-use-rdb-preamble";
    for (config, step) in [
        (String::new(), "save"),
        (format!("{aof} no"), "log"),
        (format!("{aof} no"), "rewrite"),
        (format!("{aof} yes"), "rewrite"),
    ] {
        let mut redis = Redis::start_with(&config);
        let mut connection = redis.connect();
        populate_keys(&mut connection);
        match step {
            "save" => connection.run("SAVE"),
            "rewrite" => rewrite_aof(&mut connection),
            _ => {}
        }
        let before = take_snapshot(&mut connection);
        sleep_millis(20);
        redis.restart_with(|server| {
            _ = server.args(["--agemem.ctx-max-entries", "5", "--agemem.max-value-bytes", "1"])
        });
        assert!(take_snapshot(&mut redis.connect()) == before, "{config} {step}");
    }
}

/// Each directory holds what one format version wrote, with deadlines ten years off. To add one, run
/// this with `AGEMEM_WRITE_FIXTURE=<directory>` on Redis 7.0, whose files every server reads.
#[test]
fn every_fixture_loads_completely() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    if let Some(name) = std::env::var_os("AGEMEM_WRITE_FIXTURE") {
        write_fixture(&fixtures.join(name));
    }
    let directories = std::fs::read_dir(fixtures).unwrap().map(|entry| entry.unwrap());
    for directory in
        directories.filter(|entry| entry.file_name().to_string_lossy().starts_with("format-"))
    {
        for (file, append_only) in [("dump.rdb", "no"), ("appendonly.aof", "yes")] {
            let mut redis = Redis::start();
            std::fs::copy(directory.path().join(file), redis.get_directory().join(file)).unwrap();
            redis.restart_with(|server| _ = server.args(["--appendonly", append_only]));
            let mut connection = redis.connect();
            assert_eq!(connection.query_text("AGEMEM.PEEK memory"), "value");
            let fields = ["type", "importance", "accesses", "half_life_days", "version", "expiry"];
            assert_eq!(
                fields.map(|name| get_memory_field(&mut connection, "memory", name)),
                ["semantic", "0.9", "1", "30", "4", "sliding"]
            );
            assert_eq!(get_memory_field(&mut connection, "absent", "state"), "absent");
            let head = make_cursor("a", 1, 3);
            assert_eq!(connection.query_text("CTX.TAILGET s 9"), format!("[{head}, [1, nil, 3]]"));
            assert_eq!(
                connection.query_text(&format!("CTX.TAILGET s 9 SINCE {}", make_cursor("a", 1, 2))),
                format!("[{head}, [3], delta]")
            );
            assert_eq!(
                (
                    connection.query_text("CTX.PROJGET s summary"),
                    connection.query_text("CTX.SESSIONGET s WITHVERSION")
                ),
                ("text".into(), "[3, {}]".into())
            );
        }
    }
}

fn write_fixture(directory: &Path) {
    let redis = Redis::start_with("appendonly yes\nappendfsync always\nagemem.max-ttl 315360000");
    let mut connection = redis.connect();
    connection.run("AGEMEM.SET memory value IMPORTANCE 0.9 TYPE semantic HALFLIFE 30 VERSION 4 EX 315360000 SLIDING STALE 60");
    connection.run("AGEMEM.GET memory");
    connection.run("AGEMEM.SETABSENT absent EX 315360000");
    append_entries(&mut connection, "s", 0, &["1".into(), String::new()]);
    append_entries(&mut connection, "s", 2, &["3".into()]);
    connection.run(&format!("CTX.PROJSET s summary {} text", make_cursor("a", 1, 3)));
    connection.run("CTX.SESSIONSET s 3 {} EX 315360000");
    connection.run("SAVE");
    std::fs::create_dir_all(directory).unwrap();
    std::fs::copy(redis.get_directory().join("dump.rdb"), directory.join("dump.rdb")).unwrap();
    std::fs::copy(
        redis.get_directory().join("appendonlydir/appendonly.aof.1.incr.aof"),
        directory.join("appendonly.aof"),
    )
    .unwrap();
}

#[test]
fn writes_right_after_enabling_the_aof_are_logged_as_results() {
    let mut redis = Redis::start_with("appendfsync always");
    let mut connection = redis.connect();
    // After a cron run, a server without replicas or an AOF encodes no results.
    sleep_millis(300);
    let mut pipeline = redis::pipe();
    pipeline
        .cmd("CONFIG")
        .arg(&["SET", "appendonly", "yes"])
        .cmd("AGEMEM.SET")
        .arg(&["key", "value"]);
    pipeline.exec(&mut connection.0).unwrap();
    wait_until("the rewrite ends", || {
        connection.get_info("persistence")["aof_rewrite_in_progress"] == "0"
    });
    let before = take_snapshot(&mut connection);
    redis.restart_with(|server| _ = server.args(["--appendonly", "yes"]));
    assert!(before.len() == 1 && take_snapshot(&mut redis.connect()) == before);
}
