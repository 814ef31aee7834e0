//! The commands on sessions.

use std::io::{BufRead, BufReader};

use agemem_client::{Client, Config, NewEntry};
use agemem_testkit::wait_until;
use serde_json::json;

use crate::Cli;

#[test]
fn append_stores_lines_byte_for_byte_or_none() {
    let cli = Cli::new();
    let first_cursor = cli.run_with_input("append s", "{\"z\": 1,  \"a\":\"é\"}\n2\n");
    cli.run_with_input(&format!("append s --expect {first_cursor}"), "3");
    cli.assert_fails_with_input(&format!("append s --expect {first_cursor}"), "4", "conflict");
    cli.assert_fails_with_input("append s", "5\n{\n", "line 2 is not one JSON value");
    assert_eq!(cli.run_command("tail s"), "{\"z\": 1,  \"a\":\"é\"}\n2\n3\n");
    assert_eq!(cli.run_command(&format!("tail s -n 1 --at {first_cursor}")), "2\n");
    assert_eq!(cli.run_command("window s -n 2"), "2\n3\n");
    cli.run_command("erase s");
    assert_eq!(cli.run_command("tail s --cached"), "");
}

#[test]
fn window_includes_pinned_append() {
    let cli = Cli::new();
    cli.run_with_input("append s --pinned", "0");
    cli.run_with_input("append s", "1\n2\n3\n4\n");
    assert_eq!(cli.run_command("window s -n 2"), "0\n4\n");
    assert_eq!(cli.run_command("window s --tokens 9000"), "0\n1\n2\n3\n4\n");
}

#[test]
fn page_goes_backward_and_its_cursors_fork_and_truncate() {
    let cli = Cli::new();
    cli.run_with_input("append s", "10\n20\n30\n40\n1e400\n");
    assert!(cli.run_command("page s -n 1").contains(r#""entry":1e400,"#));
    assert_eq!(cli.read_column("page s -n 2 --before 5", "entry"), [30, 40]);
    assert_eq!(cli.read_column("page s -n 2 --after 0", "seq"), [1, 2]);
    let second = cli.read_json("page s -n 1 --before 3");
    let created_at = humantime::parse_rfc3339(second["created_at"].as_str().unwrap()).unwrap();
    assert!(created_at.elapsed().unwrap().as_secs() < 600);

    let cursor = &second["cursor"];
    assert_eq!(cli.read_json(&format!("fork s branch --at {cursor}"))["sessionId"], "branch");
    cli.assert_fails("fork s branch", "already exists");
    assert_eq!(cli.run_command("export s").lines().count(), 5);
    assert_eq!(cli.read_json(&format!("truncate s --at {cursor}"))["seq"], 2);
    assert_eq!([cli.run_command("tail s"), cli.run_command("tail branch")], ["10\n20\n"; 2]);
}

#[test]
fn follow_prints_each_entry_at_once_and_fails_on_rewrite() {
    let cli = Cli::new();
    let cursor = cli.run_with_input("append s", "1");
    let mut follower = cli.build_command(&format!("follow s --after {cursor}")).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    for entry in ["2", "3"] {
        cli.run_with_input("append s", entry);
        assert_eq!(lines.next().unwrap().unwrap(), entry);
    }
    let bounded = format!("follow s --after {cursor} --count 2 --json");
    assert_eq!(cli.read_column(&bounded, "seq"), [2, 3]);
    cli.run_command("erase s");
    let output = follower.wait_with_output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("no longer stored"));
}

#[test]
fn sessions_lists_by_id_or_by_last_append() {
    let cli = Cli::new();
    for arguments in ["b --owner ada", r#"c --row {"title":"Tea"}"#, "a", "t --tenant acme"] {
        cli.run_with_input(&format!("append {arguments}"), "1");
    }
    assert_eq!(cli.read_column("sessions --json", "id"), ["a", "b", "c"]);
    assert_eq!(cli.read_column("sessions --json --recent -n 2", "id"), ["a", "c"]);
    assert_eq!(cli.read_json("sessions --json --prefix c")["row"], json!({"title": "Tea"}));
    let line = cli.run_command("sessions --owner ada");
    assert!(line.starts_with("b\t1\t20") && line.ends_with("Z\tada\n"), "{line}");
    assert_eq!(cli.run_command("tenants"), "acme\n");

    cli.run_sql(
        "select count(agemem.append('', 's' || n, '{a}', '{1}')) from generate_series(1, 2500) n",
    );
    for order in ["", "--recent"] {
        assert_eq!(cli.run_command(&format!("sessions {order}")).lines().count(), 2503);
    }
}

#[test]
fn set_owner_transfers_session_and_memory() {
    let cli = Cli::new();
    cli.run_with_input("append s --owner ada", "1");
    cli.run_command("remember tea --id m --owner ada");
    cli.assert_fails("tail s --owner bob", "does not belong to owner=\"bob\"");
    cli.run_command("set-owner s bob");
    cli.run_command("set-owner m bob --memory");
    assert_eq!(cli.run_command("tail s --owner bob"), "1\n");
    cli.assert_fails_with_input("append s --owner ada", "2", "does not belong");
    assert_eq!(cli.read_column("memories --owner bob", "id"), ["m"]);
}

#[test]
fn erase_idle_keeps_active_sessions_and_requires_clear_unit() {
    let cli = Cli::new();
    ["old", "new"].iter().for_each(|id| _ = cli.run_with_input(&format!("append {id}"), "1"));
    cli.run_sql(
        "update agemem.sessions set updated_at = instant, appended_at = instant,
                activity_bucket = agemem.to_activity_bucket(instant)
           from (select now() - interval '91 days') past(instant) where id = 'old'",
    );
    cli.assert_fails("erase --idle 90", "unit");
    cli.assert_fails("erase --idle 3m", "min or months");
    assert_eq!(cli.try_command("erase --idle 90d", "").stderr, "erased 1 sessions\n");
    assert_eq!(cli.read_column("sessions --json", "id"), ["new"]);
}

#[test]
fn restore_brings_back_exported_owner() {
    let cli = Cli::new();
    cli.run_with_input(r#"append s --owner ada --pinned --row {"a":1}"#, "1\n2\n");
    cli.run_command(r#"remember tea --owner ada --metadata {"topic":"drinks"}"#);
    let read_data = || {
        let entry_fields = ["id", "created_at", "pinned", "entry"];
        let columns = entry_fields.map(|field| cli.read_column("page s", field));
        (
            columns,
            cli.read_column("sessions --json", "row"),
            cli.read_column("memories", "metadata"),
        )
    };
    let (expected, archive) = (read_data(), cli.run_command("export --owner ada"));
    cli.run_command("export --owner ada --output archive");
    for (path, input) in [("archive", ""), ("/dev/stdin", &archive)] {
        cli.run_command("erase --owner ada");
        assert_eq!(cli.run_command("sessions"), "");
        let output = cli.try_command(&format!("restore {path}"), input);
        assert_eq!(output.stderr, "restored 1 sessions, 2 entries and 1 memories\n");
        assert_eq!(read_data(), expected);
    }
    std::os::unix::fs::symlink("archive", cli.directory.path().join("link")).unwrap();
    cli.assert_fails("export --owner ada --output link", "not a regular file");
}

#[tokio::test]
async fn binary_and_multiline_entries_print_as_one_json_line_each() {
    let cli = Cli::new();
    let client = Client::connect(Config::new(&cli.database_url)).await.unwrap();
    let session = client.session("s").unwrap();
    let start = session.cursor().await.unwrap();
    session.append([NewEntry::from_binary(b"\xff\n\0"), NewEntry::new("[1,\n2]")]).await.unwrap();
    for line in ["tail s", "window s", "export s", &format!("follow s --count 2 --after {start}")] {
        assert_eq!(cli.run_command(line), "{\"$binary\":\"/woA\"}\n[1, 2]\n", "{line}");
    }
    assert_eq!(cli.read_column("page s", "entry"), [json!({"$binary": "/woA"}), json!([1, 2])]);
}

#[test]
fn statement_timeout_ends_lock_wait() {
    let cli = Cli::new();
    cli.run_with_input("append s", "1");
    std::thread::scope(|scope| {
        let hold_lock = "select from agemem.sessions for update; select pg_sleep(60)";
        scope.spawn(|| agemem_testkit::Postgres::try_psql(&cli.database_url, hold_lock, &[]));
        let sleepers =
            "from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()";
        wait_until("the lock is held", || {
            cli.run_sql(&format!("select count(*) {sleepers}")) == "1"
        });
        cli.assert_fails_with_input("append s --statement-timeout 700ms", "2", "statement_timeout");
        cli.run_sql(&format!("select pg_cancel_backend(pid) {sleepers}"));
    });
    cli.assert_fails("tail s --pool-size 0", "pool_size=0");
    assert_eq!(cli.run_command("tail s --local-cache-bytes 0"), "1\n");
}

#[test]
fn cursor_options_accept_cursor_without_epoch_and_chain() {
    let cli = Cli::new();
    let mut cursor: serde_json::Value = cli.run_with_input("append s", "1").parse().unwrap();
    cursor.as_object_mut().unwrap().retain(|name, _| name != "epoch" && name != "chain");
    cli.run_with_input(&format!("append s --expect {cursor}"), "2");
    cli.assert_fails_with_input(&format!("append s --expect {cursor}"), "3", "cursor");
    for command in ["tail", "window"] {
        assert_eq!(cli.run_command(&format!("{command} s --at {cursor}")), "1\n");
    }
    assert_eq!(cli.run_command(&format!("follow s --count 1 --after {cursor}")), "2\n");
    for command in ["page s", "fork s copy", "truncate s"] {
        assert_eq!(cli.read_json(&format!("{command} --at {cursor}"))["seq"], 1);
    }
}
