//! `scripts/chaos`: several client processes make random calls on shared keys while faults are
//! injected, and the history of each key is checked for linearizability and two invariants.

mod driver;
mod faults;
mod history;
mod invariants;
mod linearizability;
mod model;
mod protocol;
mod supervisor;
mod worker;
mod workload;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use agemem_client::{Client, Config};
use agemem_testkit::Postgres;
use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use fastrand::Rng;
use futures_util::future::{join_all, try_join_all};
use serde_json::json;

use driver::{Driver, RunState};
use faults::{Environment, Fault, STATEMENT_TIMEOUT};
use supervisor::WorkerHandle;
pub(crate) use worker::run_worker;

/// The `local_cache_bytes` of the workers, in turn: none, one that evicts all the time, and two that do not.
const LOCAL_CACHE_SIZES: [usize; 4] = [0, 256 << 10, 8 << 20, 8 << 20];
const DEFAULT_SECONDS: u64 = 600;

#[derive(Clone, Copy, ValueEnum)]
enum PlantedBug {
    /// A retried append stores its entries again
    DuplicateAppends,
    /// Postgres checks no owner
    SkipOwnerCheck,
    /// A write that was sent before an erasure may be stored after it
    SkipErasureFence,
}

impl PlantedBug {
    fn get_sql(self) -> &'static str {
        match self {
            Self::DuplicateAppends => {
                "create function change_id() returns trigger language plpgsql as $$
                     begin new.id := gen_random_uuid(); return new; end $$;
                 create trigger change_id before insert on agemem.entries
                     for each row execute function change_id()"
            }
            Self::SkipOwnerCheck => {
                "create or replace function agemem.is_other_owner(stored_owner text, owner text)
                 returns boolean language sql immutable return false"
            }
            Self::SkipErasureFence => {
                "create function reset_fence() returns trigger language plpgsql as $$
                     begin new.erased_at := null; return new; end $$;
                 create trigger reset_fence before insert or update on agemem.sessions
                     for each row execute function reset_fence()"
            }
        }
    }
}

#[derive(Clone, clap::Args)]
pub(crate) struct Options {
    /// Stop after this time [default: 600, or no limit with --calls]
    #[arg(long)]
    seconds: Option<u64>,
    /// Stop after this many checked calls
    #[arg(long)]
    calls: Option<u64>,
    /// The seed of the random calls and faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Only these faults [default: all, in turn]
    #[arg(long, value_delimiter = ',')]
    faults: Vec<Fault>,
    /// Run this script as two workers, beside two Rust ones. It can be repeated;
    /// crates/lab/src/chaos/protocol.rs has the protocol
    #[arg(long = "worker", value_name = "SCRIPT")]
    worker_scripts: Vec<PathBuf>,
    /// Do not stop at the first violation
    #[arg(long)]
    keep_going: bool,
    /// The number of keys that get calls at the same time
    #[arg(long, default_value_t = 24, value_parser = clap::value_parser!(u16).range(1..))]
    keys: u16,
    /// Print memory usage at this interval
    #[arg(long, value_name = "SECONDS")]
    memory: Option<u64>,
    /// Check cached reads as if they were strict, which should fail
    #[arg(long)]
    cached: bool,
    /// Plant a bug in the schema, which the check should detect
    #[arg(long, value_name = "BUG")]
    plant_bug: Option<PlantedBug>,
}

impl Options {
    pub(crate) async fn run_checker(self) -> Result<()> {
        let worker_count = 2 + 2 * self.worker_scripts.len().max(1);
        let mut environment = Environment::start(worker_count);
        let mut config = Config::new(environment.postgres.primary.get_url());
        (config.local_cache_bytes, config.statement_timeout) = (0, Duration::from_secs(30));
        let reference_client = Client::connect(config).await?;
        if let Some(bug) = self.plant_bug {
            Postgres::run_sql(&environment.postgres.primary.get_url(), bug.get_sql());
        }
        let (workers, supervisors): (Vec<_>, Vec<_>) = (0..worker_count)
            .map(|index| Ok(WorkerHandle::new(self.build_worker_command(&environment, index)?)))
            .collect::<Result<_>>()?;

        let (state, started_at) = (Arc::new(RunState::default()), Instant::now());
        let mut rng = Rng::with_seed(self.seed);
        let injector = std::thread::spawn({
            let (options, workers, state, mut rng) =
                (self.clone(), workers.clone(), state.clone(), rng.fork());
            move || {
                let result = catch_unwind(AssertUnwindSafe(|| {
                    options.inject_faults(&mut environment, &workers, &state, &mut rng)
                }));
                state.is_stopping.store(true, Relaxed);
                // The servers must outlive the driver's last calls.
                (result, environment)
            }
        });
        let driver = Driver {
            workers: &workers,
            reference_client: &reference_client,
            state: &state,
            reads_cached: self.cached,
        };
        let run_keys = join_all((0..self.keys).map(|_| driver.run_keys(rng.fork())));
        tokio::select! {
            biased;
            result = try_join_all(supervisors) => drop(result?),
            _ = run_keys => {}
        }
        let seconds = started_at.elapsed().as_secs_f64();
        let Ok((Ok(fault_counts), _environment)) = injector.join() else {
            bail!("a fault could not be injected");
        };
        print_summary(&state, &fault_counts?, seconds)
    }

    fn build_worker_command(&self, environment: &Environment, index: usize) -> Result<Command> {
        let script = (index / 2).checked_sub(1).and_then(|index| self.worker_scripts.get(index));
        let mut command = match script {
            Some(script) => crate::system::build_script_command(script)?,
            None => crate::system::build_subcommand("chaos-worker")?,
        };
        let (database_url, redis_url) = environment.get_worker_urls(index);
        let size_index =
            (index + self.seed as usize % LOCAL_CACHE_SIZES.len()) % LOCAL_CACHE_SIZES.len();
        let options = json!({
            "database_url": database_url,
            "redis_url": redis_url,
            "ttl_seconds": 10,
            "pool_size": 8,
            "local_cache_bytes": LOCAL_CACHE_SIZES[size_index],
            "statement_timeout": STATEMENT_TIMEOUT.as_secs_f64(),
        });
        command.arg(options.to_string());
        Ok(command)
    }

    /// Injects each fault at least once, unless there is a violation, and returns their counts.
    fn inject_faults(
        &self,
        environment: &mut Environment,
        workers: &[WorkerHandle],
        state: &RunState,
        rng: &mut Rng,
    ) -> Result<BTreeMap<Fault, u64>> {
        let max_seconds = self.seconds.or(self.calls.is_none().then_some(DEFAULT_SECONDS));
        let mut faults =
            if self.faults.is_empty() { Fault::value_variants() } else { &self.faults }.to_vec();
        let (started_at, mut fault_counts, mut report_count) = (Instant::now(), BTreeMap::new(), 0);
        loop {
            rng.shuffle(&mut faults);
            for fault in &faults {
                std::thread::sleep(Duration::from_millis(rng.u64(150..350)));
                if !self.keep_going && !state.violation_counts.lock().is_empty() {
                    return Ok(fault_counts);
                }
                environment.inject_fault(*fault, workers, state, rng)?;
                *fault_counts.entry(*fault).or_default() += 1;
            }
            let (seconds, call_count) =
                (started_at.elapsed().as_secs(), state.checked_call_count.load(Relaxed));
            if self.memory.is_some_and(|interval| seconds >= interval * (report_count + 1)) {
                report_count += 1;
                print_memory_usage(environment, workers, seconds);
            }
            if max_seconds.is_some_and(|limit| seconds >= limit)
                || self.calls.is_some_and(|limit| call_count >= limit)
            {
                return Ok(fault_counts);
            }
        }
    }
}

fn print_memory_usage(environment: &Environment, workers: &[WorkerHandle], seconds: u64) {
    let redis_mb = environment.redis.connect().get_info_number("memory", "used_memory") / 1e6;
    let worker_bytes = workers.iter().filter_map(WorkerHandle::get_resident_bytes).max();
    let worker_mb = worker_bytes.unwrap_or(0) as f64 / 1e6;
    println!("{seconds:>5} s: Redis uses {redis_mb:.1} MB, the largest worker {worker_mb:.1} MB");
}

fn print_summary(
    state: &RunState,
    fault_counts: &BTreeMap<Fault, u64>,
    seconds: f64,
) -> Result<()> {
    let (checked_count, violation_counts) =
        (state.checked_call_count.load(Relaxed), state.violation_counts.lock());
    println!("faults: {} {fault_counts:?}", fault_counts.values().sum::<u64>());
    println!(
        "checked calls: {checked_count} on {} keys, {:.0} per second",
        state.key_count.load(Relaxed),
        checked_count as f64 / seconds
    );
    println!(
        "writes with an unknown outcome: {}; calls that failed without effect: {}",
        state.unknown_call_count.load(Relaxed),
        state.failed_call_count.load(Relaxed)
    );
    let slowest_read_ms = state.slowest_read_micros.load(Relaxed) / 1000;
    println!("slowest read while Postgres was up: {slowest_read_ms} ms");
    println!(
        "keys with a violation: {} {violation_counts:?}",
        violation_counts.values().sum::<u64>()
    );
    ensure!(violation_counts.is_empty(), "the history has violations");
    ensure!(checked_count > 0, "no call was checked");
    Ok(())
}
