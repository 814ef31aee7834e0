//! The one background task: purges, access counts and the deletion of expired rows.
//!
//! Postgres records each purge with the change that requires it. The writer executes it at once,
//! and any client retries it until Redis has confirmed it. A client trusts Redis only after it has
//! synchronized, that is, executed the purges that Redis may have missed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::cache::TimeoutBudget;
use crate::client::Shared;
use crate::model::{DatabaseId, Purge, PurgeKind, ScopedId};
use crate::{Error, Result};

const TICK_INTERVAL: Duration = Duration::from_secs(1);
const ACCESS_FLUSH_INTERVAL: Duration = Duration::from_secs(5);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
/// A client stays active for this long after a call, so that it retries the purges of a write that
/// was cancelled or whose outcome is unknown.
const ACTIVE_PERIOD: Duration = Duration::from_millis(2500);
/// An idle client sends one statement in this time, so that a serverless Postgres can suspend.
const IDLE_INTERVAL: Duration = Duration::from_mins(15);
/// This long after the last attempt to synchronize, a read that trusts Redis waits for one.
const MAX_SYNC_AGE: Duration = Duration::from_secs(3);
/// A failed synchronization is repeated after this time, which doubles with each further failure.
const SYNC_RETRY_DELAY: Duration = Duration::from_millis(200);
const PURGE_BATCH_SIZE: usize = 500;
const CONFIRMATION_BATCH_SIZE: usize = 5000;
const ACCESS_BATCH_SIZE: usize = 1000;
const MAX_PENDING_ACCESS_COUNTS: usize = 200_000;

#[derive(Clone, Copy, Default)]
struct SyncState {
    database_id: Option<DatabaseId>,
    /// The Redis connection and the count of deferred purges at the last successful synchronization.
    synchronized: Option<(u64, u64)>,
    finished_at: Option<Instant>,
    failure_count: u32,
    /// Set while callers wait for a synchronization, to the time at which they stop.
    wait_deadline: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Maintenance {
    sync_state: watch::Sender<SyncState>,
    sync_request: Arc<Notify>,
    /// How many times a purge has been deferred.
    deferral_count: AtomicU64,
    purge_backlog: AtomicU64,
    /// Purges that Redis has confirmed and Postgres does not know of yet.
    confirmed_purges: Mutex<Vec<Purge>>,
    /// Accesses that Postgres does not know of yet. They only affect TTLs, so a batch whose outcome
    /// is unknown is dropped rather than counted twice.
    access_counts: Mutex<foldhash::HashMap<ScopedId, u64>>,
}

impl Maintenance {
    pub(crate) fn spawn_task(shared: &Arc<Shared>) {
        tokio::spawn(run_task(Arc::downgrade(shared), shared.maintenance.sync_request.clone()));
    }

    pub(crate) fn get_purge_backlog(&self) -> u64 {
        self.purge_backlog.load(Relaxed)
    }

    pub(crate) fn confirm_purge(&self, purge: Purge) {
        self.confirmed_purges.lock().push(purge);
    }

    /// Adds to a memory's access count, and returns how much of it Postgres does not know of yet.
    pub(crate) fn add_accesses(&self, key: &ScopedId, count: u64) -> u64 {
        let mut counts = self.access_counts.lock();
        if let Some(pending_count) = counts.get_mut(key) {
            *pending_count += count;
            return *pending_count;
        }
        if counts.len() < MAX_PENDING_ACCESS_COUNTS {
            counts.insert(key.clone(), count);
        }
        count
    }
}

impl Shared {
    /// The database id for data that is written to Redis, or validated against Postgres. `None` means that the
    /// call does not use Redis.
    pub(crate) async fn get_database_id(&self) -> Option<DatabaseId> {
        if !self.cache.is_usable() {
            return None;
        }
        let database_id = self.maintenance.sync_state.borrow().database_id;
        match database_id {
            Some(database_id) => Some(database_id),
            None => Box::pin(self.wait_for_synchronization()).await.database_id,
        }
    }

    /// As `get_database_id`, for a read that trusts what Redis holds.
    pub(crate) async fn get_trusted_database_id(&self) -> Option<DatabaseId> {
        if !self.cache.is_usable() {
            return None;
        }
        let mut state = *self.maintenance.sync_state.borrow();
        if !self.is_synchronized(&state)
            || state.finished_at.is_none_or(|time| time.elapsed() > MAX_SYNC_AGE)
        {
            state = Box::pin(self.wait_for_synchronization()).await;
        }
        state.database_id.filter(|_| self.is_synchronized(&state))
    }

    fn get_sync_target(&self) -> Option<(u64, u64)> {
        Some((self.cache.get_generation()?, self.maintenance.deferral_count.load(Relaxed)))
    }

    fn is_synchronized(&self, state: &SyncState) -> bool {
        state.synchronized.is_some() && state.synchronized == self.get_sync_target()
    }

    /// Callers that wait for the same attempt share one deadline, so a slow Postgres delays only
    /// the calls that are made within one `redis_timeout`.
    async fn wait_for_synchronization(&self) -> SyncState {
        let Maintenance { sync_state, sync_request, .. } = &self.maintenance;
        let (mut receiver, mut deadline) = (sync_state.subscribe(), None);
        sync_state.send_if_modified(|state| {
            if state.failure_count == 0
                || state.finished_at.is_none_or(|time| time.elapsed() >= SYNC_RETRY_DELAY)
            {
                deadline = Some(*state.wait_deadline.get_or_insert_with(|| {
                    sync_request.notify_one();
                    Instant::now() + self.config.redis_timeout
                }));
            }
            false
        });
        if let Some(deadline) = deadline.filter(|deadline| *deadline > Instant::now()) {
            let _ = timeout_at(deadline, receiver.changed()).await;
        }
        *sync_state.borrow()
    }

    /// Executes the purges of a change that this client has committed.
    pub(crate) async fn apply_purges(&self, purges: Vec<Purge>, budget: &mut TimeoutBudget) {
        for purge in &purges {
            match purge.kind {
                PurgeKind::Session => _ = self.local.remove_tail(&purge.target),
                PurgeKind::Memory => {
                    _ = self.maintenance.access_counts.lock().remove(&purge.target)
                }
                PurgeKind::Row | PurgeKind::Loaded | PurgeKind::Tenant => {}
            }
        }
        for (index, batch) in purges.chunks(PURGE_BATCH_SIZE).enumerate() {
            // A bulk erasure has one budget for each batch, and stops at the first that fails.
            if index > 0 {
                *budget = self.cache.create_budget();
            }
            if self.cache.erase_keys(batch, budget).await.is_err() {
                return self.defer_purges(purges.len() - index * PURGE_BATCH_SIZE);
            }
            self.maintenance.confirmed_purges.lock().extend_from_slice(batch);
        }
    }

    /// Records that Redis may still hold outdated data, so it is not trusted until it is synchronized.
    pub(crate) fn defer_purges(&self, purge_count: usize) {
        if self.cache.may_hold_data() {
            self.maintenance.deferral_count.fetch_add(1, Relaxed);
            self.maintenance.purge_backlog.fetch_add(purge_count as u64, Relaxed);
            self.metrics.update_stats(|stats| stats.purges_deferred += 1);
        }
    }

    async fn synchronize_cache(&self) {
        self.cache.wait_for_first_attempt().await;
        let target = self.get_sync_target();
        let include_not_due = self.maintenance.sync_state.borrow().synchronized != target;
        let is_successful = target.is_some() && self.retry_purges(include_not_due).await.is_ok();
        if is_successful {
            self.maintenance.purge_backlog.store(0, Relaxed);
        }
        self.maintenance.sync_state.send_modify(|state| {
            (state.finished_at, state.wait_deadline) = (Some(Instant::now()), None);
            state.failure_count = if is_successful { 0 } else { state.failure_count + 1 };
            state.synchronized = if is_successful { target } else { state.synchronized };
        });
    }

    /// Executes the recorded purges that are due, or with `include_not_due` all.
    async fn retry_purges(&self, include_not_due: bool) -> Result<()> {
        loop {
            self.flush_confirmed_purges().await?;
            let (database_id, purges) = self
                .store
                .claim_purges(&self.config.key_prefix, include_not_due, PURGE_BATCH_SIZE)
                .await?;
            self.maintenance.sync_state.send_if_modified(|state| {
                state.database_id = Some(database_id);
                false
            });
            if purges.is_empty() {
                return Ok(());
            }
            self.maintenance.purge_backlog.fetch_max(purges.len() as u64, Relaxed);
            self.cache.erase_keys(&purges, &mut self.cache.create_budget()).await?;
            self.store.confirm_purges(&self.config.key_prefix, &purges).await?;
            if purges.len() < PURGE_BATCH_SIZE {
                return Ok(());
            }
        }
    }

    /// A confirmation that is lost only makes a client repeat its purge.
    async fn flush_confirmed_purges(&self) -> Result<()> {
        let confirmed = std::mem::take(&mut *self.maintenance.confirmed_purges.lock());
        for batch in confirmed.chunks(CONFIRMATION_BATCH_SIZE) {
            self.store.confirm_purges(&self.config.key_prefix, batch).await?;
        }
        Ok(())
    }

    pub(crate) async fn flush_access_counts(&self) {
        let counts: Vec<_> =
            std::mem::take(&mut *self.maintenance.access_counts.lock()).into_iter().collect();
        for (index, batch) in counts.chunks(ACCESS_BATCH_SIZE).enumerate() {
            match self.store.add_access_counts(batch).await {
                Ok(()) => {}
                Err(Error::Unavailable(_) | Error::Overloaded) => {
                    let unsent = &counts[index * ACCESS_BATCH_SIZE..];
                    return unsent
                        .iter()
                        .for_each(|(key, count)| _ = self.maintenance.add_accesses(key, *count));
                }
                Err(_) => return,
            }
        }
    }

    pub(crate) async fn flush_pending_work(&self) {
        let flush_purges = async {
            let _ = self.flush_confirmed_purges().await;
            if self.store.has_connected() && self.cache.get_generation().is_some() {
                let _ = self.retry_purges(self.maintenance.get_purge_backlog() > 0).await;
            }
        };
        tokio::join!(self.flush_access_counts(), flush_purges, self.cache.flush_writes());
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
}

async fn run_task(shared: Weak<Shared>, sync_request: Arc<Notify>) {
    let now = Instant::now();
    let mut schedule = Schedule {
        activity_count: 0,
        active_until: now,
        last_access_flush_at: now,
        last_cleanup_at: None,
        idle_since: now,
        idle_statement_count: 0,
    };
    loop {
        let _ = timeout(TICK_INTERVAL, sync_request.notified()).await;
        let Some(shared) = shared.upgrade() else { return };
        shared.local.remove_expired();
        shared.expire_prefetched();
        let is_requested = shared.maintenance.sync_state.borrow().wait_deadline.is_some();
        if is_requested {
            shared.synchronize_cache().await;
        } else if shared.store.has_connected() {
            run_tick(&shared, &mut schedule).await;
        }
    }
}

async fn run_tick(shared: &Shared, schedule: &mut Schedule) {
    let activity_count = shared.metrics.get_activity_count();
    if std::mem::replace(&mut schedule.activity_count, activity_count) != activity_count {
        schedule.active_until = Instant::now() + ACTIVE_PERIOD;
    }
    let is_active = Instant::now() < schedule.active_until;
    let is_idle_tick = !is_active && schedule.idle_since.elapsed() >= IDLE_INTERVAL;
    if is_active || is_idle_tick {
        schedule.idle_since = Instant::now();
        schedule.idle_statement_count += u64::from(is_idle_tick);
    }
    let (state, is_caching) =
        (*shared.maintenance.sync_state.borrow(), shared.cache.get_generation().is_some());
    // The idle statement alternates between synchronization and the deletion of expired rows.
    let is_idle_sync = is_idle_tick && is_caching && schedule.idle_statement_count % 2 == 1;
    let retry_delay = (SYNC_RETRY_DELAY * 2u32.pow(state.failure_count.min(13))).min(IDLE_INTERVAL);
    let has_failed_or_reconnected = state.failure_count > 0 || !shared.is_synchronized(&state);
    let is_retry_due = has_failed_or_reconnected
        && state.finished_at.is_none_or(|time| time.elapsed() >= retry_delay);

    let _ = shared.flush_confirmed_purges().await;
    if is_caching && (is_active || is_idle_sync || is_retry_due) {
        shared.synchronize_cache().await;
    }
    if schedule.last_access_flush_at.elapsed() >= ACCESS_FLUSH_INTERVAL {
        schedule.last_access_flush_at = Instant::now();
        shared.flush_access_counts().await;
    }
    let is_cleanup_due =
        is_active && schedule.last_cleanup_at.is_none_or(|time| time.elapsed() >= CLEANUP_INTERVAL);
    if is_cleanup_due || (is_idle_tick && !is_idle_sync) {
        let mut has_more = shared.store.delete_expired_rows().await.unwrap_or(false);
        if is_cleanup_due {
            has_more |= shared.store.index_memories().await.unwrap_or(false);
        }
        schedule.last_cleanup_at = (!has_more).then(Instant::now);
    }
}
