//! Purges, and when Redis may be trusted.
//!
//! Postgres records each purge with the change that requires it. The writer executes it at once,
//! and any client retries it until Redis has confirmed it. A client trusts Redis only after it has
//! synchronized, that is, executed the purges that Redis may have missed, and only under a lease
//! that Postgres records. An erasure with an unconfirmed purge waits for the end of such leases.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::access_counts::AccessCounts;
use crate::cache::{Cache, TimeoutBudget};
use crate::local::LocalCache;
use crate::metrics::Metrics;
use crate::model::{DatabaseId, Purge, PurgeKind};
use crate::store::Store;
use crate::{Config, Result};

const LEASE_DURATION: Duration = Duration::from_secs(3);
/// How often an erasure checks whether another client has executed its purges.
const ERASURE_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// A failed synchronization is repeated after this time, which doubles with each further failure.
const SYNC_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_SYNC_RETRY_DELAY: Duration = Duration::from_mins(15);
const PURGE_BATCH_SIZE: usize = 500;
const CONFIRMATION_BATCH_SIZE: usize = 5000;

#[derive(Clone, Copy, Default)]
struct SyncState {
    database_id: Option<DatabaseId>,
    /// The Redis connection and the count of deferred purges at the last successful synchronization.
    synchronized: Option<(u64, u64)>,
    lease_end: Option<Instant>,
    /// Whether Postgres has returned purges that Redis has not confirmed yet.
    is_purging: bool,
    finished_at: Option<Instant>,
    failure_count: u32,
    /// Set while callers wait for a synchronization, to the time at which they stop.
    wait_deadline: Option<Instant>,
}

impl SyncState {
    fn has_lease(&self) -> bool {
        self.lease_end.is_some_and(|end| Instant::now() < end)
    }
}

pub(crate) struct Purger {
    store: Arc<Store>,
    cache: Arc<Cache>,
    local: Arc<LocalCache>,
    metrics: Arc<Metrics>,
    access_counts: Arc<AccessCounts>,
    key_prefix: String,
    redis_timeout: Duration,
    sync_state: watch::Sender<SyncState>,
    pub(crate) sync_request: Arc<Notify>,
    /// Whether a read has trusted Redis since the last synchronization began.
    requires_lease: AtomicBool,
    /// How many times a purge has been deferred.
    deferral_count: AtomicU64,
    purge_backlog: AtomicU64,
    /// Purges that Redis has confirmed and Postgres does not know of yet.
    confirmed_purges: Mutex<Vec<Purge>>,
}

impl Purger {
    pub(super) fn new(
        config: &Config,
        store: &Arc<Store>,
        cache: &Arc<Cache>,
        local: &Arc<LocalCache>,
        metrics: &Arc<Metrics>,
        access_counts: &Arc<AccessCounts>,
    ) -> Self {
        Self {
            store: store.clone(),
            cache: cache.clone(),
            local: local.clone(),
            metrics: metrics.clone(),
            access_counts: access_counts.clone(),
            key_prefix: config.key_prefix.clone(),
            redis_timeout: config.redis_timeout,
            sync_state: watch::Sender::default(),
            sync_request: Arc::default(),
            requires_lease: AtomicBool::new(false),
            deferral_count: AtomicU64::new(0),
            purge_backlog: AtomicU64::new(0),
            confirmed_purges: Mutex::default(),
        }
    }

    pub(crate) fn get_purge_backlog(&self) -> u64 {
        self.purge_backlog.load(Relaxed)
    }

    pub(crate) fn confirm_purge(&self, purge: Purge) {
        self.confirmed_purges.lock().push(purge);
    }

    /// The database id for data that is written to Redis, or validated against Postgres. `None`
    /// means that the call does not use Redis.
    pub(crate) async fn get_database_id(&self) -> Option<DatabaseId> {
        if !self.cache.is_usable() {
            return None;
        }
        let database_id = self.sync_state.borrow().database_id;
        match database_id {
            Some(database_id) => Some(database_id),
            None => Box::pin(self.wait_for_synchronization()).await.database_id,
        }
    }

    /// As `get_database_id`, for a read that trusts what Redis holds. While Postgres does not
    /// answer, it does so without a lease.
    pub(crate) async fn get_trusted_database_id(&self) -> Option<DatabaseId> {
        if !self.cache.is_usable() {
            return None;
        }
        self.requires_lease.store(true, Relaxed);
        let mut state = *self.sync_state.borrow();
        while !(self.is_synchronized(&state) && state.has_lease()) {
            self.requires_lease.store(true, Relaxed);
            state = Box::pin(self.wait_for_synchronization()).await;
            // A successful attempt that began before this call may not have taken a lease.
            if state.failure_count > 0 || state.wait_deadline.is_some() || state.has_lease() {
                break;
            }
        }
        let is_trusted = self.is_synchronized(&state) && (state.has_lease() || !state.is_purging);
        state.database_id.filter(|_| is_trusted)
    }

    fn get_sync_target(&self) -> Option<(u64, u64)> {
        Some((self.cache.get_generation()?, self.deferral_count.load(Relaxed)))
    }

    fn is_synchronized(&self, state: &SyncState) -> bool {
        state.synchronized.is_some() && state.synchronized == self.get_sync_target()
    }

    /// Whether callers wait for a synchronization.
    pub(crate) fn is_sync_requested(&self) -> bool {
        self.sync_state.borrow().wait_deadline.is_some()
    }

    /// Whether a failure or a reconnect requires a synchronization, even of an idle client.
    pub(crate) fn is_sync_retry_due(&self) -> bool {
        let state = *self.sync_state.borrow();
        let delay = SYNC_RETRY_DELAY * 2u32.pow(state.failure_count.min(13));
        (state.failure_count > 0 || !self.is_synchronized(&state))
            && state
                .finished_at
                .is_none_or(|time| time.elapsed() >= delay.min(MAX_SYNC_RETRY_DELAY))
    }

    /// Waits for the pending purges to be executed, unless they have been.
    pub(crate) async fn ensure_synchronized(&self) {
        let state = *self.sync_state.borrow();
        if self.cache.is_usable() && !self.is_synchronized(&state) {
            self.wait_for_synchronization().await;
        }
    }

    /// Callers that wait for the same attempt share one deadline, so a slow Postgres delays only
    /// the calls that are made within one `redis_timeout`.
    async fn wait_for_synchronization(&self) -> SyncState {
        let (mut receiver, mut deadline) = (self.sync_state.subscribe(), None);
        self.sync_state.send_if_modified(|state| {
            if state.failure_count == 0
                || state.finished_at.is_none_or(|time| time.elapsed() >= SYNC_RETRY_DELAY)
            {
                deadline = Some(*state.wait_deadline.get_or_insert_with(|| {
                    self.sync_request.notify_one();
                    Instant::now() + self.redis_timeout
                }));
            }
            false
        });
        if let Some(deadline) = deadline.filter(|deadline| *deadline > Instant::now()) {
            let _ = timeout_at(deadline, receiver.changed()).await;
        }
        let state = *self.sync_state.borrow();
        // Another caller may already have requested the next attempt.
        let has_timed_out = deadline.is_some_and(|deadline| deadline <= Instant::now());
        SyncState { wait_deadline: state.wait_deadline.filter(|_| has_timed_out), ..state }
    }

    /// Executes the purges of a change that this client has committed.
    pub(crate) async fn apply_purges(&self, purges: Vec<Purge>, budget: &mut TimeoutBudget) {
        let confirmed_count = self.execute_purges(&purges, budget).await;
        self.confirmed_purges.lock().extend(purges.into_iter().take(confirmed_count));
    }

    /// Executes the purges of an erasure in `tenant` that this client has committed, and returns
    /// once no client serves what it erased.
    pub(crate) async fn complete_erasure(
        &self,
        tenant: &str,
        purges: &[Purge],
        budget: &mut TimeoutBudget,
    ) {
        let mut deadline = Instant::now() + LEASE_DURATION;
        let confirmed_count = self.execute_purges(purges, budget).await;
        let mut batches = purges[..confirmed_count].chunks(CONFIRMATION_BATCH_SIZE);
        let mut erased_before = None;
        loop {
            let confirmed = batches.next().unwrap_or_default();
            let result =
                self.store.get_erasure_wait(&self.key_prefix, confirmed, tenant, erased_before);
            match timeout_at(deadline.max(Instant::now() + self.redis_timeout), result).await {
                Ok(Ok(_)) if batches.len() > 0 => continue,
                Ok(Ok((checked_at, wait_time))) => {
                    erased_before.get_or_insert(checked_at);
                    deadline = deadline.min(Instant::now() + wait_time);
                }
                _ => {}
            }
            if Instant::now() >= deadline {
                return;
            }
            sleep(ERASURE_POLL_INTERVAL).await;
        }
    }

    /// Returns how many of the first purges Redis has confirmed.
    async fn execute_purges(&self, purges: &[Purge], budget: &mut TimeoutBudget) -> usize {
        for purge in purges {
            match purge.kind {
                PurgeKind::Session => _ = self.local.remove_tail(&purge.target),
                PurgeKind::Memory => self.access_counts.remove_count(&purge.target),
                PurgeKind::Row | PurgeKind::Loaded | PurgeKind::Tenant => {}
            }
        }
        for (index, batch) in purges.chunks(PURGE_BATCH_SIZE).enumerate() {
            // A bulk erasure has one budget for each batch, and stops at the first that fails.
            if index > 0 {
                *budget = self.cache.create_budget();
            }
            if self.cache.erase_keys(batch, budget).await.is_err() {
                self.defer_purges(purges.len() - index * PURGE_BATCH_SIZE);
                return index * PURGE_BATCH_SIZE;
            }
        }
        purges.len()
    }

    /// Records that Redis may still hold outdated data, so it is not trusted until it is synchronized.
    pub(crate) fn defer_purges(&self, purge_count: usize) {
        if self.cache.may_hold_data() {
            self.deferral_count.fetch_add(1, Relaxed);
            self.purge_backlog.fetch_add(purge_count as u64, Relaxed);
            self.metrics.update_stats(|stats| stats.purges_deferred += 1);
        }
    }

    pub(crate) async fn synchronize_cache(&self) -> Result<()> {
        self.cache.wait_for_first_attempt().await;
        let (target, started_at) = (self.get_sync_target(), Instant::now());
        let include_not_due = self.sync_state.borrow().synchronized != target;
        let lease = self.requires_lease.swap(false, Relaxed).then_some(LEASE_DURATION);
        let result = match target {
            Some(_) => self.retry_purges(include_not_due, lease).await,
            None => Ok(()),
        };
        self.sync_state.send_modify(|state| {
            (state.finished_at, state.wait_deadline) = (Some(Instant::now()), None);
            state.failure_count += 1;
            if target.is_some() && result.is_ok() {
                self.purge_backlog.store(0, Relaxed);
                (state.synchronized, state.failure_count, state.is_purging) = (target, 0, false);
                state.lease_end = lease.map(|lease| started_at + lease).or(state.lease_end);
            }
        });
        result
    }

    /// Executes the recorded purges that are due, or with `include_not_due` all.
    async fn retry_purges(&self, include_not_due: bool, lease: Option<Duration>) -> Result<()> {
        loop {
            self.flush_confirmed_purges().await?;
            let (database_id, purges) = (self.store)
                .claim_purges(&self.key_prefix, include_not_due, PURGE_BATCH_SIZE, lease)
                .await?;
            self.sync_state.send_if_modified(|state| {
                state.database_id = Some(database_id);
                state.is_purging |= !purges.is_empty();
                false
            });
            if purges.is_empty() {
                return Ok(());
            }
            self.purge_backlog.fetch_max(purges.len() as u64, Relaxed);
            self.cache.erase_keys(&purges, &mut self.cache.create_budget()).await?;
            self.store.confirm_purges(&self.key_prefix, &purges).await?;
            if purges.len() < PURGE_BATCH_SIZE {
                return Ok(());
            }
        }
    }

    /// A confirmation that is lost only makes a client repeat its purge.
    pub(crate) async fn flush_confirmed_purges(&self) -> Result<()> {
        let confirmed = std::mem::take(&mut *self.confirmed_purges.lock());
        for batch in confirmed.chunks(CONFIRMATION_BATCH_SIZE) {
            self.store.confirm_purges(&self.key_prefix, batch).await?;
        }
        Ok(())
    }

    /// Confirms and executes what is pending, before the client is closed.
    pub(crate) async fn flush_purges(&self) -> Result<()> {
        self.flush_confirmed_purges().await?;
        if self.store.has_connected() && self.cache.get_generation().is_some() {
            self.retry_purges(self.get_purge_backlog() > 0, None).await?;
        }
        Ok(())
    }
}
