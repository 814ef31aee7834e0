//! A private redis-server. `AGEMEM_REDIS_SERVER` names the program and `AGEMEM_MODULE` the module.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use agemem_servers::{RedisServer, ServerProcess};
use redis::{FromRedisValue, RedisResult, Value};
use rustix::process::Signal;

use crate::wait_until;

/// The module under test. Unless `AGEMEM_MODULE` names one, it is built first.
pub fn get_module_path() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        std::env::var_os("AGEMEM_MODULE").map(PathBuf::from).unwrap_or_else(|| {
            let mut cargo = Command::new(env!("CARGO"));
            cargo.args(["build", "--release", "-p", "agemem", "--message-format=json"]);
            let built = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
            assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
            let messages = String::from_utf8(built.stdout).unwrap();
            messages.split('"').rfind(|text| text.ends_with("libagemem.so")).unwrap().into()
        })
    });
    &PATH
}

/// A running server.
pub struct Redis {
    server: RedisServer,
    /// Its port.
    pub port: u16,
}

impl Redis {
    /// With the module, and no persistence.
    pub fn start() -> Self {
        Self::start_with("")
    }

    /// With the module and these lines of configuration.
    pub fn start_with(config: &str) -> Self {
        Self::start_without_module(&format!(
            "loadmodule \"{}\"\n{config}",
            get_module_path().display()
        ))
    }

    /// Without the module.
    pub fn start_without_module(config: &str) -> Self {
        let base = "save \"\"\nenable-debug-command yes\nrepl-diskless-sync-delay 0";
        let mut redis = Self::configure(&format!("{base}\n{config}"));
        redis.restart();
        redis
    }

    /// A sentinel with these lines of configuration.
    pub fn start_sentinel(config: &str) -> Self {
        let mut sentinel = Self::configure(config);
        sentinel.restart_with(|command| _ = command.arg("--sentinel"));
        sentinel
    }

    pub(crate) fn configure(config: &str) -> Self {
        let server = RedisServer::create(config, None).unwrap();
        Self { port: server.port, server }
    }

    /// Kills it if it runs, and starts it on what it has saved.
    pub fn restart(&mut self) {
        self.restart_with(|_| {});
    }

    /// As `restart`, with a change to its command line or environment.
    pub fn restart_with(&mut self, adjust: impl FnOnce(&mut Command)) {
        self.server.restart(adjust).unwrap_or_else(|cause| panic!("{cause}"));
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.server.process = None;
    }

    /// Stops it, with its sockets open.
    pub fn suspend(&mut self) {
        self.server.process.as_mut().unwrap().send_signal(Signal::STOP);
    }

    /// Undoes `suspend`.
    pub fn resume(&mut self) {
        self.server.process.as_mut().unwrap().send_signal(Signal::CONT);
    }

    /// Whether its process lives.
    pub fn is_running(&mut self) -> bool {
        self.server.process.as_mut().is_some_and(ServerProcess::is_running)
    }

    /// Its working directory.
    pub fn get_directory(&self) -> &Path {
        self.server.get_directory()
    }

    /// All that it has logged.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.get_directory().join("log")).unwrap())
            .into_owned()
    }

    /// Whether its log shows a crash, or a panic that the module caught.
    pub fn has_crashed(&self) -> bool {
        ["BUG REPORT", "panicked"].iter().any(|sign| self.read_log().contains(sign))
    }

    /// Its URL.
    pub fn get_url(&self) -> String {
        self.server.get_url()
    }

    /// A new connection.
    pub fn connect(&self) -> Connection {
        Connection::open(&self.get_url())
    }

    /// A replica of it, in sync.
    pub fn start_replica(&self, config: &str) -> Self {
        let replica = Self::start_with(&format!("replicaof 127.0.0.1 {}\n{config}", self.port));
        replica.wait_for_primary();
        replica
    }

    /// Waits until its connection to its primary is up.
    pub fn wait_for_primary(&self) {
        let mut connection = self.connect();
        wait_until("the replica is in sync", || {
            connection.get_info("replication")["master_link_status"] == "up"
        });
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || !self.has_crashed(), "{}", self.read_log());
    }
}

/// A blocking connection that takes commands as they are typed.
pub struct Connection(pub redis::Connection);

impl Connection {
    /// Connects.
    pub fn open(url: &str) -> Self {
        Self(redis::Client::open(url).unwrap().get_connection().unwrap())
    }

    /// Sends these arguments.
    pub fn send<T: FromRedisValue>(&mut self, args: &[impl AsRef<[u8]>]) -> RedisResult<T> {
        let mut command = redis::Cmd::new();
        args.iter().fold(&mut command, |command, arg| command.arg(arg.as_ref())).query(&mut self.0)
    }

    /// Sends the words of `line`. `""` is an empty argument.
    pub fn try_query<T: FromRedisValue>(&mut self, line: &str) -> RedisResult<T> {
        let words = line.split_whitespace().map(|word| if word == "\"\"" { "" } else { word });
        self.send(&words.collect::<Vec<_>>())
    }

    /// The reply to a command that must succeed.
    #[track_caller]
    pub fn get<T: FromRedisValue>(&mut self, line: &str) -> T {
        match self.try_query(line) {
            Ok(reply) => reply,
            Err(error) => panic!("{line}: {error}"),
        }
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn run(&mut self, line: &str) {
        self.get::<Value>(line);
    }

    /// The reply on one line, like `[hit, value, nil]`, or the error.
    pub fn query_text(&mut self, line: &str) -> String {
        fn format_reply(value: &Value) -> String {
            match value {
                Value::Nil => "nil".into(),
                Value::Array(items) => {
                    format!("[{}]", items.iter().map(format_reply).collect::<Vec<_>>().join(", "))
                }
                other => String::from_redis_value_ref(other).unwrap(),
            }
        }
        match self.try_query(line) {
            Ok(value) => format_reply(&value),
            Err(error) => format!("{} {}", error.code().unwrap(), error.detail().unwrap_or("")),
        }
    }

    /// The fields of an `INFO` section.
    pub fn get_info(&mut self, section: &str) -> HashMap<String, String> {
        let text: String = self.get(&format!("INFO {section}"));
        let fields = text.lines().filter_map(|line| line.split_once(':'));
        fields.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// One number of an `INFO` section.
    pub fn get_info_number(&mut self, section: &str, field: &str) -> f64 {
        self.get_info(section)[field].parse().unwrap()
    }

    /// One count of the module's `INFO` section.
    pub fn get_module_stat(&mut self, field: &str) -> u64 {
        self.get_info_number("agemem", &format!("agemem_{field}")) as u64
    }
}
