//! The background task: purges, access counts and the deletion of expired rows.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use crate::state::Shared;
use crate::{Error, Result};

const TICK_INTERVAL: Duration = Duration::from_secs(1);
const ACCESS_FLUSH_INTERVAL: Duration = Duration::from_secs(5);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// A client stays active for this long after a call, so that it retries the purges of a write that
/// was cancelled or whose outcome is unknown.
const ACTIVE_PERIOD: Duration = Duration::from_millis(2500);
/// An idle client sends one statement in this time, so that a serverless Postgres can suspend.
const IDLE_INTERVAL: Duration = Duration::from_mins(15);

/// Logs failures at most once in `WARNING_INTERVAL`.
#[derive(Clone, Default)]
struct FailureLog(Arc<Mutex<Option<Instant>>>);

impl FailureLog {
    /// An outage is left out, since calls and the cache report it.
    fn log_failure<T>(&self, job: &str, result: Result<T>) -> Option<T> {
        let mut logged_at = self.0.lock();
        if let Err(error @ (Error::Database(_) | Error::Invalid(_) | Error::Internal(_))) = &result
            && logged_at.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL)
        {
            *logged_at = Some(Instant::now());
            tracing::warn!("{job} failed; run `agemem doctor`: {error}");
        }
        result.ok()
    }
}

/// When the task last did each of its jobs.
struct Schedule {
    activity_count: u64,
    active_until: Instant,
    last_access_flush_at: Instant,
    last_cleanup_at: Option<Instant>,
    /// The last tick that was active or sent the idle statement.
    idle_since: Instant,
    idle_statement_count: u64,
    /// The slower jobs, which must not delay a synchronization. It returns whether work remains.
    cleanup_task: Option<JoinHandle<bool>>,
    failure_log: FailureLog,
}

pub(crate) fn spawn_task(shared: &Arc<Shared>) {
    let (sync_request, shared) = (shared.purger.sync_request.clone(), Arc::downgrade(shared));
    tokio::spawn(async move {
        let now = Instant::now();
        let mut schedule = Schedule {
            activity_count: 0,
            active_until: now,
            last_access_flush_at: now,
            last_cleanup_at: None,
            idle_since: now,
            idle_statement_count: 0,
            cleanup_task: None,
            failure_log: FailureLog::default(),
        };
        loop {
            let _ = timeout(TICK_INTERVAL, sync_request.notified()).await;
            let Some(shared) = Weak::upgrade(&shared) else { return };
            schedule.run_tick(shared).await;
        }
    });
}

impl Schedule {
    async fn run_tick(&mut self, shared: Arc<Shared>) {
        let (purger, log) = (&shared.purger, self.failure_log.clone());
        shared.local.remove_expired();
        let ttl = Duration::from_secs(shared.config.ttl_seconds);
        let unused_count = shared.prefetch_tracker.remove_expired(ttl) as u64;
        shared.metrics.update_stats(|stats| stats.prefetched_unused += unused_count);
        if purger.is_sync_requested() {
            log.log_failure("retrying purges", purger.synchronize_cache().await);
            return;
        } else if !shared.store.has_connected() {
            return;
        }

        let activity_count = shared.metrics.get_activity_count();
        if std::mem::replace(&mut self.activity_count, activity_count) != activity_count {
            self.active_until = Instant::now() + ACTIVE_PERIOD;
        }
        let is_active = Instant::now() < self.active_until;
        let is_idle_tick = !is_active && self.idle_since.elapsed() >= IDLE_INTERVAL;
        if is_active || is_idle_tick {
            self.idle_since = Instant::now();
            self.idle_statement_count += u64::from(is_idle_tick);
        }
        let is_caching = shared.cache.get_generation().is_some();
        // The idle statement alternates between synchronization and the deletion of expired rows.
        let is_idle_sync = is_idle_tick && is_caching && self.idle_statement_count % 2 == 1;

        log.log_failure("confirming purges", purger.flush_confirmed_purges().await);
        if is_caching && (is_active || is_idle_sync || purger.is_sync_retry_due()) {
            log.log_failure("retrying purges", purger.synchronize_cache().await);
        }
        self.start_cleanup(shared, is_active, is_idle_tick && !is_idle_sync).await;
    }

    async fn start_cleanup(&mut self, shared: Arc<Shared>, is_active: bool, is_idle_cleanup: bool) {
        if let Some(task) = self.cleanup_task.take_if(|task| task.is_finished())
            && task.await.unwrap_or(false)
        {
            self.last_cleanup_at = None;
        }
        let is_flush_due = self.last_access_flush_at.elapsed() >= ACCESS_FLUSH_INTERVAL;
        let is_cleanup_due =
            is_active && self.last_cleanup_at.is_none_or(|time| time.elapsed() >= CLEANUP_INTERVAL);
        if self.cleanup_task.is_some() || !(is_flush_due || is_cleanup_due || is_idle_cleanup) {
            return;
        }
        self.last_access_flush_at = Instant::now();
        if is_cleanup_due || is_idle_cleanup {
            self.last_cleanup_at = Some(Instant::now());
        }
        let log = self.failure_log.clone();
        self.cleanup_task = Some(tokio::spawn(async move {
            let (store, mut has_more) = (&shared.store, false);
            log.log_failure("counting accesses", shared.access_counts.flush_counts(store).await);
            if is_cleanup_due || is_idle_cleanup {
                let result = store.delete_expired_rows().await;
                has_more = log.log_failure("deleting expired rows", result) == Some(true);
            }
            if is_cleanup_due {
                let result = store.index_memories().await;
                has_more |= log.log_failure("indexing memories", result) == Some(true);
            }
            has_more
        }));
    }
}
