//! A private Postgres with durable commits, and a PgBouncer before it.

use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use agemem_servers::{
    PostgresServer, ServerProcess, TempDirectory, build_unprivileged_command,
    find_postgres_program, run_command,
};
use rustix::process::Signal;

use crate::{find_free_port, wait_until};

fn run_checked(command: &mut Command) -> String {
    run_command(command).unwrap_or_else(|cause| panic!("{command:?}: {cause}"))
}

fn wait_until_ready(port: u16) {
    let mut ready = Command::new(find_postgres_program("pg_isready"));
    ready.args(["-q", "-h", "127.0.0.1", "-U", "postgres", "-p", &port.to_string()]);
    wait_until("Postgres answers", || ready.status().unwrap().success());
}

/// A running server. The user `postgres` needs no password; any other does.
pub struct Postgres {
    server: PostgresServer,
    /// Its port.
    pub port: u16,
}

impl Postgres {
    /// A server of the caller's own.
    pub fn start() -> Self {
        let mut server = PostgresServer::create(None).unwrap();
        server.restart().unwrap();
        Self { port: server.port, server }
    }

    /// The server that the tests of one process share.
    pub fn get_shared() -> &'static Self {
        static SHARED: LazyLock<Postgres> = LazyLock::new(Postgres::start);
        &SHARED
    }

    /// Writes a file in its data directory that it alone can read.
    pub fn write(&self, name: &str, text: &str) {
        self.server.write_file(&format!("data/{name}"), text).unwrap();
    }

    /// Changes a parameter in its configuration, and reloads that.
    pub fn set_parameter(&self, name: &str, value: &str) {
        Self::run_sql(&self.get_url(), &format!("alter system set {name} = '{value}'"));
        Self::run_sql(&self.get_url(), "select pg_reload_conf()");
    }

    /// A running standby of it. Its `pg_hba.conf` must allow replication.
    pub fn start_standby(&self) -> Self {
        let mut server = self.server.create_standby().unwrap();
        server.restart().unwrap();
        Self { port: server.port, server }
    }

    /// Restarts it as a standby that has no primary.
    pub fn restart_as_standby(&mut self) {
        self.kill();
        self.write("standby.signal", "");
        self.restart();
    }

    /// Stops it as a crash would.
    pub fn kill(&mut self) {
        self.server.process = None;
    }

    /// Kills it if it runs, and starts it.
    pub fn restart(&mut self) {
        self.server.restart().unwrap();
    }

    /// As `restart`, on another port.
    pub fn restart_on_port(&mut self, port: u16) {
        (self.port, self.server.port) = (port, port);
        self.restart();
    }

    /// The URL of its first database.
    pub fn get_url(&self) -> String {
        self.server.get_url("postgres")
    }

    /// The URL of a new, empty database.
    pub fn create_database(&self) -> String {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("db{}", NEXT.fetch_add(1, Ordering::Relaxed));
        Self::run_sql(&self.get_url(), &format!("create database {name}"));
        self.server.get_url(&name)
    }

    /// What `psql` prints for these statements, without headers.
    pub fn run_sql(url: &str, statements: &str) -> String {
        run_checked(
            Command::new(find_postgres_program("psql")).args(["-XqAt", url, "-c", statements]),
        )
    }

    /// Runs `psql` with only these environment variables, and returns its output or its error.
    pub fn try_psql(
        url: &str,
        statements: &str,
        variables: &[(&str, &str)],
    ) -> Result<String, String> {
        let mut psql = Command::new(find_postgres_program("psql"));
        psql.args(["-XqAtw", "-v", "VERBOSITY=verbose", url, "-c", statements]);
        let output =
            psql.env_clear().envs(variables.iter().copied()).output().expect("psql starts");
        let decode = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
        if output.status.success() {
            Ok(decode(&output.stdout))
        } else {
            Err(decode(&output.stderr))
        }
    }

    /// The shared buffers that the first plan in the output of `explain (analyze, buffers)` touched.
    pub fn parse_page_count(plan: &str) -> u64 {
        let counts = plan.split("Buffers: shared ").nth(1).expect("the plan reports buffers");
        let fields = counts.lines().next().unwrap().split(',').next().unwrap().split(' ');
        let accesses =
            fields.filter_map(|field| field.strip_prefix("hit=").or(field.strip_prefix("read=")));
        accesses.map(|count| count.parse::<u64>().unwrap()).sum()
    }

    /// A backup of the schema `agemem`, as statements for [`Postgres::run_sql`].
    pub fn dump_schema(url: &str) -> String {
        let dump = run_checked(Command::new(find_postgres_program("pg_dump")).args([
            "--inserts",
            "-O",
            "-n",
            "agemem",
            url,
        ]));
        let statements = dump.lines().filter(|line| !line.starts_with('\\'));
        statements.collect::<Vec<_>>().join("\n")
    }

    /// The CPU time that it and all its backends have used.
    pub fn get_cpu_seconds(&self) -> f64 {
        let postmaster = self.server.process.as_ref().unwrap().get_id().to_string();
        let of_process = |directory: std::fs::DirEntry| {
            let stat = std::fs::read_to_string(directory.path().join("stat")).ok()?;
            let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
            // The parent, then user and system time, then those of children that have ended.
            (fields[1] == postmaster || directory.file_name() == *postmaster).then(|| {
                fields[11..15].iter().map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
            })
        };
        let ticks: f64 = std::fs::read_dir("/proc").unwrap().flatten().filter_map(of_process).sum();
        ticks / rustix::param::clock_ticks_per_second() as f64
    }
}

/// A PgBouncer in transaction mode, with two server connections for each database.
pub struct PgBouncer {
    server: ServerProcess,
    directory: TempDirectory,
    server_port: u16,
    /// Its port.
    pub port: u16,
}

impl PgBouncer {
    /// Starts one before `postgres`.
    pub fn start(postgres: &Postgres) -> Self {
        Self::start_for_port(postgres.port)
    }

    /// Starts one before the server, or the proxy, at `server_port` on loopback.
    pub fn start_for_port(server_port: u16) -> Self {
        let (directory, port) = (TempDirectory::new().unwrap(), find_free_port());
        let config = format!(
            "[databases]\n* = host=127.0.0.1 port={server_port} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n\
             default_pool_size = 2\n"
        );
        std::fs::write(directory.path.join("pgbouncer.ini"), config).unwrap();
        let mut command = build_unprivileged_command("pgbouncer", &directory.path).unwrap();
        command.arg("pgbouncer.ini").env("PATH", "/usr/sbin:/usr/bin:/usr/local/bin");
        let server =
            ServerProcess::start(&mut command, &directory.path.join("log"), Signal::KILL).unwrap();
        wait_until_ready(port);
        Self { server, directory, server_port, port }
    }

    /// Replaces the server's port in `url` with its own.
    pub fn rewrite_url(&self, url: &str) -> String {
        url.replace(&format!(":{}", self.server_port), &format!(":{}", self.port))
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        if !self.server.is_running() {
            let log = std::fs::read_to_string(self.directory.path.join("log")).unwrap_or_default();
            eprintln!("{log}");
            assert!(std::thread::panicking(), "PgBouncer has exited");
        }
    }
}
