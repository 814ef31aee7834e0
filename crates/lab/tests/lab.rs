//! The demonstration, short runs of the fault checker, and the benchmarks on little data.

use std::process::Command;

/// Whether it succeeded, and all that it printed.
fn run_lab(arguments: &[&str]) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_agemem-lab")).args(arguments).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_finds_violation(kind: &str, options: &[&str]) {
    // It stops at the first violation.
    let (has_succeeded, output) = run_lab(&[&["chaos", "--seconds", "120"], options].concat());
    assert!(!has_succeeded && output.contains(kind), "{output}");
}

#[test]
fn demo_runs_to_its_end() {
    let (has_succeeded, output) = run_lab(&["demo"]);
    assert!(has_succeeded && output.contains("Redis was killed"), "{output}");
}

#[test]
fn with_passes_delayed_urls_of_the_same_servers() {
    let script = r#"redis-cli -u "$REDIS_URL" set key shared && redis-cli -u "$DELAYED_REDIS_URL" get key
        psql -Xq "$DATABASE_URL" -c 'create table seen ()' && psql -X "$DELAYED_DATABASE_URL" -c 'table seen'"#;
    let (has_succeeded, output) = run_lab(&["with", "sh", "-c", script]);
    assert!(has_succeeded && output.contains("shared") && output.contains("0 rows"), "{output}");
}

#[test]
fn chaos_finds_no_violation_under_any_fault() {
    let (has_succeeded, output) = run_lab(&["chaos", "--calls", "5000"]);
    assert!(has_succeeded, "{output}");
}

#[test]
fn chaos_detects_stale_cached_reads() {
    assert_finds_violation("NotLinearizable", &["--faults", "disconnect-redis", "--cached"]);
}

#[test]
fn chaos_detects_planted_bug_that_doubles_retried_appends() {
    assert_finds_violation(
        "NotLinearizable",
        &["--faults", "drop-write-reply", "--plant-bug", "duplicate-appends"],
    );
}

#[test]
fn chaos_detects_planted_bug_that_crosses_owners() {
    assert_finds_violation(
        "CrossedOwners",
        &["--faults", "flush-redis", "--plant-bug", "skip-owner-check"],
    );
}

#[test]
fn chaos_detects_planted_bug_that_stores_writes_after_an_erasure() {
    let faults = "cancel-delayed-calls,kill-delayed-worker";
    assert_finds_violation(
        "ErasedDataReturned",
        &["--faults", faults, "--plant-bug", "skip-erasure-fence"],
    );
}

#[test]
fn bench_smoke_test_prints_every_table() {
    let suites = ["client", "local-cache", "follow", "stampede", "prefetch", "wide"];
    let (has_succeeded, output) = run_lab(&[&["bench", "--smoke"], &suites[..]].concat());
    assert!(has_succeeded && output.matches("\n|---").count() == 11, "{output}");
}
