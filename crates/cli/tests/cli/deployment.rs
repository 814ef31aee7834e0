//! `health`, `doctor`, `migrate` and `dev`.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use agemem_testkit::{Postgres, Redis, find_free_port, get_module_path, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::Cli;

#[test]
fn health_prints_tables_and_recommendations() {
    let cli = Cli::with_redis(Redis::start_with("agemem.memory-budget 1mb"));
    let mut connection = cli.redis.connect();
    connection.run("AGEMEM.SET a value TYPE working EX 7200");
    connection.run("AGEMEM.SET b value TYPE procedural");
    (0..150).for_each(|_| connection.run("AGEMEM.GET none TYPE semantic"));
    let report = cli.run_command("health --markdown");
    let report = report.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "| Total Keys | 2 | +2 |",
        "| 1-6 hours | 1 | 50.0% | ███",
        "| Working | 1 |",
        "| procedural | medium | 1: ",
        "0.0% of reads of semantic",
    ] {
        assert!(report.contains(expected), "{expected} is not in {report}");
    }
    assert!(cli.run_command("health").contains("TTL Distribution"));
    assert_eq!(cli.read_json("health --json")["by_type"]["semantic"]["misses"], 150);
}

#[test]
fn doctor_prints_remedy_for_each_finding() {
    let cli = Cli::new();
    assert!(cli.run_command("doctor").contains("not created yet"));
    cli.run_command("migrate");
    assert!(cli.run_command("doctor").contains("Set `maxmemory`"));
    cli.redis.connect().run("CONFIG SET maxmemory 1gb maxmemory-policy volatile-lfu");
    let report = cli.run_command("doctor");
    assert!(report.lines().count() >= 5 && report.lines().all(|line| line.starts_with("ok")));
    let address = format!("hunter2@127.0.0.1:{}", find_free_port());
    cli.assert_fails(&format!("doctor --redis-url redis://:{address}"), "Check that Redis runs");
    let line = format!("doctor --database-url postgres://u:{address}");
    cli.assert_fails(&line, "Postgres is unavailable");
    Cli::with_redis(Redis::start_without_module("")).assert_fails("doctor", "loadmodule");
}

#[test]
fn migrate_creates_schema_and_can_be_repeated() {
    let cli = Cli::new();
    for _ in 0..2 {
        let output = cli.try_command("migrate", "");
        let version = cli.run_sql("select max(version) from agemem.migrations");
        assert_eq!([output.stdout.trim_end(), &output.stderr], [&version, ""]);
    }
    cli.run_sql("update agemem.schema_info set min_client_version = 990000");
    cli.assert_fails("migrate", "upgrade the client");
}

/// A running `agemem dev`, with the URLs that it printed.
struct DevProcess {
    child: Child,
    urls: [String; 2],
    notice: String,
    temp_directory: TempDir,
}

impl DevProcess {
    fn start(mut command: Command) -> Self {
        // Under root, Postgres runs as another user.
        let permissions = PermissionsExt::from_mode(0o755);
        let temp_directory = tempfile::Builder::new().permissions(permissions).tempdir().unwrap();
        command.arg("dev").env("TMPDIR", temp_directory.path());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut notice = String::new();
        BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut notice).unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let urls = ["DATABASE_URL", "REDIS_URL"].map(|name| {
            let line = lines.next().expect(&notice).unwrap();
            line.strip_prefix(&format!("export {name}=")).unwrap().trim_matches('\'').to_owned()
        });
        Self { child, urls, notice, temp_directory }
    }

    fn run_doctor(&self) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_agemem"));
        command.args(["doctor", "--statement-timeout", "60s", "--redis-timeout", "10s"]);
        command.env("DATABASE_URL", &self.urls[0]).env("REDIS_URL", &self.urls[1]);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    }

    fn count_files(&self) -> usize {
        self.temp_directory.path().read_dir().unwrap().count()
    }

    fn count_listening_servers(&self) -> usize {
        let addresses = self.urls.iter().flat_map(|url| url.split_once('@')?.1.split('/').next());
        addresses.filter(|address| TcpStream::connect(address).is_ok()).count()
    }
}

impl Drop for DevProcess {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn dev_serves_until_terminated_and_cleans_up() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_agemem"));
    command.env("AGEMEM_MODULE", get_module_path());
    let mut dev = DevProcess::start(command);
    let report = dev.run_doctor();
    assert!(report.contains("ok      module") && !report.contains("FAILED"), "{report}");
    assert!(dev.notice.contains("Redis has loaded"), "{}", dev.notice);
    assert_eq!([dev.count_files(), dev.count_listening_servers()], [2, 2]);
    let without_password =
        format!("postgres://postgres@{}", dev.urls[0].split_once('@').unwrap().1);
    let error = Postgres::try_psql(&without_password, "select 1", &[]).unwrap_err();
    assert!(error.contains("password"), "{error}");

    kill_process(Pid::from_child(&dev.child), Signal::TERM).unwrap();
    assert!(dev.child.wait().unwrap().success());
    assert_eq!([dev.count_files(), dev.count_listening_servers()], [0, 0]);
}

#[test]
fn dev_reports_missing_module_and_cleans_up_after_sigkill() {
    // A link to the program, with no module beside it.
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = directory.path().join("agemem");
    std::fs::hard_link(env!("CARGO_BIN_EXE_agemem"), &program).unwrap();
    let mut command = Command::new(program);
    command.env_remove("AGEMEM_MODULE");
    let mut dev = DevProcess::start(command);
    let is_installed = Path::new("/usr/lib/redis/modules/libagemem.so").exists();
    assert_eq!(dev.notice.contains("without the module"), !is_installed, "{}", dev.notice);
    assert!(dev.run_doctor().contains("ok      postgres"));

    dev.child.kill().unwrap();
    wait_until("the servers and their files are gone", || {
        dev.count_files() + dev.count_listening_servers() == 0
    });
}

#[test]
fn dev_names_unusable_module() {
    let cli = Cli::new();
    cli.assert_fails("dev --module missing.so", "the module missing.so: No such file");
    cli.write_file("text.so", "text");
    cli.assert_fails("dev --module text.so", "Redis exited");
}
