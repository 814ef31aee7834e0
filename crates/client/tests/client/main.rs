//! The client on real servers, one file for each concern.

mod archive;
mod call_isolation;
mod connections;
mod deployments;
mod doctor;
mod edits;
mod erasure;
mod erasure_races;
mod follow;
mod history;
mod input_files;
mod isolation;
mod listing;
mod loading;
mod local_cache;
mod memories;
mod memory_expiry;
mod memory_listing;
mod postgres_failures;
mod reads;
mod redis_failures;
mod redis_tls;
mod retention;
mod rewrites;
mod schema;
mod scopes;
mod search;
mod sql_interface;
mod standby;
mod windows;

use std::io::{Read, Seek};
use std::sync::Arc;
use std::time::Duration;

use agemem_client::{Client, Config, EntryBody, Level, NewMemory, Session};
use agemem_testkit::{Postgres, Proxy, Redis};

/// A timeout that no call reaches on a loaded machine.
const LONG_TIMEOUT: Duration = Duration::from_secs(60);

/// A database and a Redis, each with a proxy that can inject faults.
struct Stores {
    redis: Redis,
    database_url: String,
    redis_proxy: Proxy,
    postgres_proxy: Proxy,
}

impl Stores {
    fn new() -> Self {
        Self::with_redis(Redis::start())
    }

    fn with_redis(redis: Redis) -> Self {
        let postgres = Postgres::get_shared();
        Self {
            database_url: postgres.create_database(),
            redis_proxy: Proxy::start(redis.port),
            postgres_proxy: Proxy::start(postgres.port),
            redis,
        }
    }

    fn build_config(&self) -> Config {
        build_config(&self.database_url).with_redis(self.redis.get_url())
    }

    fn build_proxied_config(&self) -> Config {
        build_config(&self.postgres_proxy.rewrite_url(&self.database_url))
            .with_redis(self.redis_proxy.rewrite_url(&self.redis.get_url()))
    }

    async fn connect_client(&self) -> Client {
        connect_client(self.build_config()).await
    }

    async fn connect_through_proxies(&self) -> Client {
        connect_client(self.build_proxied_config()).await
    }

    /// A client none of whose writes reaches Redis.
    async fn connect_without_redis(&self) -> Client {
        connect_client(build_config(&self.database_url)).await
    }

    /// A client that reads from Redis or Postgres every time.
    async fn connect_without_local_cache(&self) -> Client {
        let mut config = self.build_config();
        config.local_cache_bytes = 0;
        connect_client(config).await
    }

    fn run_sql(&self, statements: &str) -> String {
        Postgres::run_sql(&self.database_url, statements)
    }

    fn query_redis(&self, command: &str) -> String {
        self.redis.connect().query_text(command)
    }
}

/// Postgres alone, with timeouts that do not depend on the machine's load.
fn build_config(database_url: &str) -> Config {
    let mut config = Config::new(database_url);
    (config.statement_timeout, config.redis_timeout) = (LONG_TIMEOUT, LONG_TIMEOUT);
    config
}

async fn connect_client(config: Config) -> Client {
    Client::connect(config).await.unwrap()
}

/// A client that has brought the schema up to date.
async fn connect_and_migrate(config: Config) -> Client {
    let client = Client::new(config).unwrap();
    client.migrate_schema().await.unwrap();
    client.ready().await.unwrap();
    client
}

/// Runs the statements of a dump, which may be longer than an argument of a program.
fn run_dump(database_url: &str, dump: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, dump).unwrap();
    Postgres::run_sql(database_url, &format!("\\i {}", file.path().display()));
}

/// A client of a new database without Redis, and that database's URL.
async fn connect_to_new_database() -> (Client, String) {
    let database_url = Postgres::get_shared().create_database();
    (connect_client(build_config(&database_url)).await, database_url)
}

/// Creates a role with a password, runs `setup` with its name for `{role}`, and returns its URL.
fn create_role(database_url: &str, setup: &str) -> String {
    let role = format!("role{}", fastrand::u64(..));
    let setup = setup.replace("{role}", &role);
    Postgres::run_sql(database_url, &format!("create user {role} password 'secret'; {setup}"));
    database_url.replace("postgres@", &format!("{role}:secret@"))
}

/// A new handle to the session `s`.
fn open_session(client: &Client) -> Session {
    client.session("s").unwrap()
}

/// A memory whose content is its id.
fn build_memory(id: &str, owner: Option<&str>) -> NewMemory {
    NewMemory { id: Some(id.into()), owner: owner.map(Into::into), ..NewMemory::new(id) }
}

fn decode_entries(entries: &[EntryBody]) -> Vec<&str> {
    entries.iter().map(|entry| str::from_utf8(entry).unwrap()).collect()
}

/// The whole history, joined by spaces.
async fn read_history(session: &Session, level: Level) -> String {
    decode_entries(&session.tail(usize::MAX, level).await.unwrap().entries).join(" ")
}

/// The last 50 entries of the session `s`, joined by spaces.
async fn read_tail(client: &Client, level: Level) -> String {
    decode_entries(&open_session(client).tail(50, level).await.unwrap().entries).join(" ")
}

/// Waits for the client's enqueued Redis writes and purge confirmations. It stays usable.
async fn flush_writes(client: &Client) {
    client.close().await;
}

/// A connection on which `statements` have run in a transaction that is still open.
async fn begin_transaction(database_url: &str, statements: &str) -> tokio_postgres::Client {
    let (connection, driver) =
        tokio_postgres::connect(database_url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(driver);
    connection.batch_execute(&format!("begin; {statements}")).await.unwrap();
    connection
}

/// The number of this database's other backends that meet the SQL `condition`.
fn count_backends(database_url: &str, condition: &str) -> usize {
    let query = format!(
        "select count(*) from pg_stat_activity where datname = current_database() \
         and backend_type = 'client backend' and pid <> pg_backend_pid() and {condition}"
    );
    Postgres::run_sql(database_url, &query).parse().unwrap()
}

/// Waits until exactly `expected_count` backends of this database are waiting for a lock.
async fn wait_for_lock_waiters(database_url: &str, expected_count: usize) {
    wait_until(&format!("{expected_count} backends wait for a lock"), async || {
        count_backends(database_url, "wait_event_type = 'Lock'") == expected_count
    })
    .await;
}

/// What is logged on this thread while `work` runs.
async fn capture_log(work: impl Future<Output = ()>) -> String {
    // With only one subscriber, `tracing` caches for each call site whether the thread that reaches
    // it first has that subscriber.
    let _second_subscriber = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let (file, mut log) = (Arc::new(tempfile::tempfile().unwrap()), String::new());
    let subscriber = tracing_subscriber::fmt().with_writer(file.clone()).finish();
    let _guard = tracing::subscriber::set_default(subscriber);
    work.await;
    (&*file).rewind().and_then(|()| (&*file).read_to_string(&mut log)).unwrap();
    log
}

async fn wait_until(description: &str, mut is_done: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !is_done().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let result = tokio::time::timeout(LONG_TIMEOUT, poll).await;
    result.unwrap_or_else(|_| panic!("timed out waiting until {description}"));
}
