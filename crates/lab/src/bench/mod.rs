//! `scripts/bench`: each row is measured beside its peer in the same run, and printed as Markdown.

mod budget;
mod client;
mod follow;
mod local_cache;
mod measure;
mod plain;
mod prefetch;
mod seed;
mod server;
mod stampede;
mod wide;

use std::path::{Path, PathBuf};
use std::time::Duration;

use agemem_client::{Client, Config};
use anyhow::Result;
use clap::ValueEnum;

use crate::system::build_script_command;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Suite {
    /// CPU per command, and RAM
    Server,
    /// The Rust client beside Postgres alone
    Client,
    /// The Python adapter beside the OpenAI Agents SDK's stores
    Python,
    /// The Node package beside node-redis and pg
    Node,
    /// The LangGraph saver beside LangGraph's own
    Langgraph,
    /// The LangGraph store beside `PostgresStore`
    LanggraphStore,
    /// The local cache's memory beside its limit
    LocalCache,
    /// The latency of `follow` beside LISTEN
    Follow,
    /// Leases and XFetch
    Stampede,
    /// Eviction policies, and the simulator beside a live server
    Budget,
    /// Resuming a conversation, with and without prefetching
    Prefetch,
    /// Each call at a million sessions beside a thousand, and an import beside COPY
    Wide,
}

/// The suites that are scripts, with their names in `benchmarks`. Each runs as `with` runs a command.
const SCRIPTS: [(Suite, &str); 4] = [
    (Suite::Python, "python_sessions.py"),
    (Suite::Node, "node_sessions.ts"),
    (Suite::Langgraph, "langgraph_saver.py"),
    (Suite::LanggraphStore, "langgraph_store.py"),
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// [default: all]
    suites: Vec<Suite>,
    /// A JSON Lines transcript to use in place of synthetic entries
    #[arg(long)]
    transcript: Option<PathBuf>,
    /// A directory with other Lua peers, named like those in crates/lab/lua
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/lua"), hide_default_value = true)]
    lua: PathBuf,
    /// Run the Rust client's suites on little data, only to check that they work
    #[arg(long)]
    smoke: bool,
}

/// What the suites of the Rust client run on.
#[derive(Clone, Copy)]
struct Input<'a> {
    entries: &'a [String],
    is_smoke_test: bool,
}

impl Input<'_> {
    fn choose_size(self, full_size: usize, smoke_size: usize) -> usize {
        if self.is_smoke_test { smoke_size } else { full_size }
    }
}

impl Options {
    pub(crate) async fn run_suites(self) -> Result<()> {
        let entries = &crate::load_transcript(self.transcript.as_deref(), 1000)?;
        let input = Input { entries, is_smoke_test: self.smoke };
        for suite in if self.suites.is_empty() { Suite::value_variants() } else { &self.suites } {
            match suite {
                Suite::Server => server::run_suite(entries, &self.lua)?,
                Suite::Client => client::run_suite(input).await?,
                Suite::LocalCache => local_cache::run_suite(input).await?,
                Suite::Follow => follow::run_suite(input).await?,
                Suite::Stampede => stampede::run_suite(input).await?,
                Suite::Budget => budget::run_suite()?,
                Suite::Prefetch => prefetch::run_suite(input).await?,
                Suite::Wide => wide::run_suite(input).await?,
                Suite::Python | Suite::Node | Suite::Langgraph | Suite::LanggraphStore => {
                    run_script(*suite, entries)?
                }
            }
        }
        Ok(())
    }
}

fn run_script(suite: Suite, entries: &[String]) -> Result<()> {
    let (_, path) = SCRIPTS.iter().find(|row| row.0 == suite).expect("the suite has a script");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../benchmarks").join(path);
    crate::run_with_servers(&mut build_script_command(&script)?, entries)
}

/// The child processes of the suites.
#[derive(clap::Subcommand)]
pub(crate) enum WorkerCommand {
    #[command(hide = true)]
    StampedeWorker { database_url: String, redis_url: String, caller_count: usize },
    #[command(hide = true)]
    LocalCacheWorker { database_url: String, session_count: usize, local_cache_bytes: usize },
}

impl WorkerCommand {
    pub(crate) async fn run_worker(self) -> Result<()> {
        match self {
            Self::StampedeWorker { database_url, redis_url, caller_count } => {
                stampede::run_worker(&database_url, &redis_url, caller_count).await
            }
            Self::LocalCacheWorker { database_url, session_count, local_cache_bytes } => {
                local_cache::run_worker(&database_url, session_count, local_cache_bytes).await
            }
        }
    }
}

/// A client whose timeouts a busy machine does not reach. `adjust_config` may change its defaults.
async fn connect_client(
    database_url: &str,
    redis_url: Option<&str>,
    adjust_config: impl FnOnce(&mut Config),
) -> Result<Client> {
    let mut config = Config::new(database_url);
    config.redis_url = redis_url.map(Into::into);
    (config.statement_timeout, config.redis_timeout) =
        (Duration::from_secs(60), Duration::from_secs(5));
    adjust_config(&mut config);
    Ok(Client::connect(config).await?)
}
