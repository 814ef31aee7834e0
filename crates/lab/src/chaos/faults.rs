//! The servers of a run, and the faults that are injected into them and into the workers.

use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::Duration;

use agemem_testkit::{Postgres, Proxy, ProxyMode, Redis, SynchronousPair, wait_until};
use anyhow::{Result, ensure};
use fastrand::Rng;

use super::driver::{MAX_WRITE_DELAY, RunState};
use super::supervisor::WorkerHandle;
use crate::system::get_monotonic_micros;

/// The workers' `statement_timeout`. Some lock waits exceed it.
pub(super) const STATEMENT_TIMEOUT: Duration = Duration::from_secs(1);
/// After Postgres is back, a client may take this long to ask it for pending purges again.
const RECONNECT_MICROS: u64 = 1_000_000;
/// Short TTLs, so that a long run sees keys expire.
const REDIS_CONFIG: &str =
    "agemem.min-ttl 5\nagemem.max-ttl 20\nagemem.tombstone-ttl 10\nagemem.memory-budget 1mb";
/// Parts of the statements whose reply `DropWriteReply` drops. Half are appends, which are retried.
const WRITE_STATEMENTS: [&str; 10] = [
    "agemem.append",
    "agemem.append",
    "agemem.append_to_sessions",
    "agemem.append_entries",
    "agemem.append_entries",
    "agemem.pop",
    "agemem.write_sessions",
    "agemem.replace",
    "agemem.set_row",
    "agemem.write_memories",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(super) enum Fault {
    /// Kill Redis, and start it empty
    KillRedis,
    /// Suspend Redis with its sockets open
    SuspendRedis,
    /// FLUSHALL
    FlushRedis,
    /// Restart Redis from an outdated snapshot
    RestoreOldSnapshot,
    /// Fail over to a replica that lacks the latest writes
    PromoteLaggingReplica,
    /// Disconnect one worker from Redis
    DisconnectRedis,
    /// Delay one worker's requests to Redis
    DelayRedisRequests,
    /// Kill a worker between a commit and its cache write
    KillWorker,
    /// Crash Postgres, and start it again
    RestartPostgres,
    /// Stop the synchronous standby, at times beyond statement_timeout, and start it again
    StopStandby,
    /// Stop the synchronous standby, then fail over to it, and attach a new one
    PromoteStoppedStandby,
    /// Drop the reply to a committed write
    DropWriteReply,
    /// Disconnect a worker from Postgres, and deliver its append later
    DelayAppend,
    /// Cancel calls at random times
    CancelCalls,
    /// Cancel calls while one worker's requests to Postgres are delayed
    CancelDelayedCalls,
    /// Kill a worker while its requests to Postgres are delayed
    KillDelayedWorker,
    /// Hold the locks of active sessions and memories, at times beyond statement_timeout
    HoldLocks,
}

pub(super) struct Environment {
    redis_proxies: Vec<Proxy>,
    /// One for each worker with an even index. The others connect directly, as only then does a
    /// client prepare its statements.
    postgres_proxies: Vec<Proxy>,
    pub(super) redis: Redis,
    pub(super) postgres: SynchronousPair,
}

impl Environment {
    pub(super) fn start(worker_count: usize) -> Self {
        let (redis, postgres) = (Redis::start_with(REDIS_CONFIG), SynchronousPair::start());
        for server in [&postgres.primary, &postgres.standby] {
            // Only processes crash here, so a commit is durable once the kernel has it.
            server.set_parameter("fsync", "off");
            server.set_parameter("wal_retrieve_retry_interval", "20ms");
            server.set_parameter("wal_keep_size", "128MB");
        }
        let start_proxies = |port, count| (0..count).map(|_| Proxy::start(port)).collect();
        Self {
            redis_proxies: start_proxies(redis.port, worker_count),
            postgres_proxies: start_proxies(postgres.primary.port, worker_count.div_ceil(2)),
            redis,
            postgres,
        }
    }

    /// The worker's `database_url` and `redis_url`.
    pub(super) fn get_worker_urls(&self, worker_index: usize) -> (String, String) {
        let mut database_url = self.postgres.primary.get_url();
        if worker_index.is_multiple_of(2) {
            database_url = self.postgres_proxies[worker_index / 2].rewrite_url(&database_url);
        }
        (database_url, self.redis_proxies[worker_index].rewrite_url(&self.redis.get_url()))
    }

    /// Returns once the fault has ended.
    pub(super) fn inject_fault(
        &mut self,
        fault: Fault,
        workers: &[WorkerHandle],
        state: &RunState,
        rng: &mut Rng,
    ) -> Result<()> {
        ensure!(self.redis.is_running(), "Redis has crashed:\n{}", self.redis.read_log());
        let (duration, worker_index) =
            (Duration::from_millis(rng.u64(30..400)), rng.usize(..workers.len()));
        let (redis_proxy, postgres_proxy) =
            (&self.redis_proxies[worker_index], &self.postgres_proxies[worker_index / 2]);
        let long_duration =
            duration + if rng.u8(..3) == 0 { STATEMENT_TIMEOUT } else { Duration::ZERO };
        let is_postgres_outage = matches!(
            fault,
            Fault::RestartPostgres | Fault::StopStandby | Fault::PromoteStoppedStandby
        );
        let loses_purges = is_postgres_outage
            || matches!(fault, Fault::RestoreOldSnapshot | Fault::PromoteLaggingReplica);
        let earlier_loss_micros = state.fault_times.lock().purge_loss_micros;
        let record_fault_end = |end_micros: u64| {
            let mut times = state.fault_times.lock();
            if loses_purges {
                let reconnect_micros = if is_postgres_outage { RECONNECT_MICROS } else { 0 };
                times.purge_loss_micros =
                    end_micros.saturating_add(reconnect_micros).max(earlier_loss_micros);
            }
            if is_postgres_outage {
                times.postgres_outage_micros = end_micros;
            }
            if fault == Fault::PromoteStoppedStandby {
                times.failover_micros = end_micros;
            }
        };
        record_fault_end(u64::MAX);
        let set_mode_for_duration = |proxy: &Proxy, mode| {
            proxy.set_mode(mode);
            sleep(duration);
            proxy.set_mode(ProxyMode::Forward);
        };
        let set_mode_until_triggered = |proxy: &Proxy, mode| {
            proxy.set_mode(mode);
            wait_until(&format!("a request triggers {mode:?}"), || {
                proxy.get_mode() == ProxyMode::Forward || state.is_stopping.load(Relaxed)
            });
        };
        match fault {
            Fault::KillRedis => {
                self.redis.kill();
                let _ = std::fs::remove_file(self.redis.get_directory().join("dump.rdb"));
                sleep(duration / 2);
                self.redis.restart();
            }
            Fault::SuspendRedis => {
                self.redis.suspend();
                sleep(duration * 2);
                self.redis.resume();
            }
            Fault::FlushRedis => self.redis.connect().run("FLUSHALL ASYNC"),
            Fault::RestoreOldSnapshot => {
                self.redis.connect().run("SAVE");
                sleep(duration);
                self.redis.restart();
            }
            Fault::PromoteLaggingReplica => self.promote_lagging_replica(duration),
            Fault::DisconnectRedis => set_mode_for_duration(redis_proxy, ProxyMode::Disconnect),
            Fault::DelayRedisRequests => {
                set_mode_for_duration(redis_proxy, ProxyMode::Delay(duration))
            }
            Fault::KillWorker => {
                set_mode_until_triggered(redis_proxy, ProxyMode::DropRequest("CTX.APPEND_CURSOR"));
                workers[worker_index].kill_process();
            }
            Fault::RestartPostgres => self.postgres.primary.restart(),
            Fault::StopStandby => {
                self.postgres.stop_standby();
                sleep(long_duration);
                self.postgres.restart_standby();
            }
            Fault::PromoteStoppedStandby => self.promote_stopped_standby(long_duration),
            Fault::DropWriteReply => {
                let statement = WRITE_STATEMENTS[rng.usize(..WRITE_STATEMENTS.len())];
                set_mode_until_triggered(postgres_proxy, ProxyMode::DropReplyTo(statement));
            }
            Fault::DelayAppend => {
                let mode = ProxyMode::DisconnectAndDelay("agemem.append", duration);
                set_mode_until_triggered(postgres_proxy, mode);
            }
            Fault::CancelCalls => {
                state.is_cancelling.store(true, Relaxed);
                sleep(duration);
                state.is_cancelling.store(false, Relaxed);
            }
            Fault::CancelDelayedCalls => {
                state.is_cancelling.store(true, Relaxed);
                set_mode_for_duration(postgres_proxy, ProxyMode::Delay(MAX_WRITE_DELAY / 2));
                state.is_cancelling.store(false, Relaxed);
            }
            Fault::KillDelayedWorker => {
                postgres_proxy.set_mode(ProxyMode::Delay(MAX_WRITE_DELAY));
                sleep(MAX_WRITE_DELAY / 4);
                workers[worker_index / 2 * 2].kill_process();
                postgres_proxy.set_mode(ProxyMode::Forward);
            }
            Fault::HoldLocks => {
                state.is_cancelling.store(rng.bool(), Relaxed);
                self.hold_locks(long_duration);
                state.is_cancelling.store(false, Relaxed);
            }
        }
        record_fault_end(get_monotonic_micros());
        if fault == Fault::PromoteStoppedStandby {
            self.postgres.standby = self.postgres.primary.start_standby();
            self.postgres.primary.set_parameter("synchronous_standby_names", "*");
        }
        Ok(())
    }

    fn promote_stopped_standby(&mut self, outage: Duration) {
        let url = self.postgres.primary.get_url();
        // Reads that ended before this fault may have seen any commit up to here.
        let position = Postgres::run_sql(&url, "select pg_current_wal_lsn()");
        let statement = format!(
            "select flush_lsn >= '{position}' from pg_stat_replication where sync_state = 'sync'"
        );
        wait_until("the standby has caught up", || Postgres::run_sql(&url, &statement) == "t");
        self.postgres.stop_standby();
        sleep(outage);

        let SynchronousPair { primary, standby } = &mut self.postgres;
        primary.kill();
        // It takes the primary's address, which the workers without a proxy use.
        standby.restart_on_port(primary.port);
        std::mem::swap(primary, standby);
        primary.set_parameter("synchronous_standby_names", "");
        Postgres::run_sql(&url, "select pg_promote()");
    }

    fn promote_lagging_replica(&mut self, lag: Duration) {
        let (proxy, replica) = (Proxy::start(self.redis.port), Redis::start_with(REDIS_CONFIG));
        replica.connect().run(&format!("REPLICAOF 127.0.0.1 {}", proxy.port));
        replica.wait_for_primary();
        proxy.set_mode(ProxyMode::Pause);
        sleep(lag);
        replica.connect().run("REPLICAOF NO ONE");
        self.redis_proxies.iter().for_each(|proxy| proxy.redirect_to(replica.port));
        self.redis = replica;
    }

    fn hold_locks(&self, duration: Duration) {
        let statements = format!(
            "select from agemem.sessions order by updated_at desc limit 3 for update skip locked;
             select from agemem.memories order by version desc limit 1 for update skip locked;
             select pg_sleep({})",
            duration.as_secs_f64()
        );
        Postgres::run_sql(&self.postgres.primary.get_url(), &statements);
    }
}
