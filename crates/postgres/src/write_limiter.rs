//! Orders the writes to one target, and bounds the connections that writes can hold while they wait
//! for locks: one for each target, and never the whole pool.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::unconstrained;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_postgres::Row;

use crate::connection::{Params, Sql};
use crate::error::{Error, Result};
use crate::pool::{BULK_TIMEOUT_FACTOR, Pool, StatementKind};

struct TargetQueue {
    slots: Arc<Semaphore>,
    /// When a write last ended without a timeout.
    advanced_at: Mutex<Instant>,
}

/// The queues of writes, by what they lock.
pub struct WriteLimiter<Target> {
    pool: Arc<Pool>,
    queues: Mutex<HashMap<Target, Arc<TargetQueue>>>,
    pool_slots: Semaphore,
}

/// A write's slot of its target, or its position in the queue for one.
pub struct TargetPermit<'a, Target: Eq + Hash> {
    limiter: &'a WriteLimiter<Target>,
    target: Target,
    queue: Option<Arc<TargetQueue>>,
    slot: Option<(OwnedSemaphorePermit, Instant)>,
}

fn get_wait_limit(pool: &Pool, kind: StatementKind) -> Duration {
    let is_long = matches!(kind, StatementKind::Bulk | StatementKind::Rewrite);
    pool.statement_timeout * if is_long { BULK_TIMEOUT_FACTOR } else { 1 }
}

fn to_timeout_error(limit: Duration) -> Error {
    Error::Unavailable(format!("earlier writes did not finish within statement_timeout={limit:?}"))
}

impl<Target: Clone + Eq + Hash> WriteLimiter<Target> {
    /// A quarter of the pool stays free for statements that wait for no lock.
    pub fn new(pool: Arc<Pool>) -> Self {
        let pool_size = pool.get_status().max_size;
        let pool_slots = Semaphore::new((pool_size - pool_size.div_ceil(4)).max(1));
        Self { pool, queues: Mutex::default(), pool_slots }
    }

    /// Waits for one of the target's `slot_count` slots. Writes get them in the order of their first
    /// polls. The wait times out only while the queue does not advance.
    pub async fn acquire_permit(
        &self,
        target: Target,
        slot_count: usize,
        kind: StatementKind,
    ) -> Result<TargetPermit<'_, Target>> {
        let queued_at = Instant::now();
        let create_queue = || {
            let slots = Arc::new(Semaphore::new(slot_count));
            Arc::new(TargetQueue { slots, advanced_at: Mutex::new(queued_at) })
        };
        let queue = self.queues.lock().entry(target.clone()).or_insert_with(create_queue).clone();
        let mut permit = TargetPermit { limiter: self, target, queue: Some(queue), slot: None };
        let queue = permit.queue.as_deref().expect("`queue` is `Some` until drop");
        let slot = match queue.slots.clone().try_acquire_owned() {
            Ok(slot) => slot,
            Err(_) => Box::pin(self.wait_for_slot(queue, queued_at, kind)).await?,
        };
        permit.slot = Some((slot, Instant::now()));
        Ok(permit)
    }

    async fn wait_for_slot(
        &self,
        queue: &TargetQueue,
        queued_at: Instant,
        kind: StatementKind,
    ) -> Result<OwnedSemaphorePermit> {
        let (_waiting_call, limit) = (self.pool.admit_call()?, get_wait_limit(&self.pool, kind));
        // A task that has used up its budget would otherwise not join the queue in this poll.
        let mut acquire_slot = std::pin::pin!(unconstrained(queue.slots.clone().acquire_owned()));
        let mut deadline = queued_at + limit;
        loop {
            if let Ok(slot) = timeout_at(deadline, &mut acquire_slot).await {
                self.pool.check_outage_since(queued_at)?;
                return Ok(slot.expect("the semaphore is never closed"));
            }
            deadline = *queue.advanced_at.lock() + limit;
            if deadline <= Instant::now() {
                return Err(to_timeout_error(limit));
            }
        }
    }
}

impl<Target: Eq + Hash> TargetPermit<'_, Target> {
    /// Runs a statement that may wait for locks on the target.
    pub async fn run_query(
        &self,
        sql: impl Into<Sql>,
        params: &Params<'_>,
        kind: StatementKind,
    ) -> Result<Vec<Row>> {
        let WriteLimiter { pool, pool_slots, .. } = self.limiter;
        let (waiting_call, queued_at) = (pool.admit_call()?, Instant::now());
        let limit = get_wait_limit(pool, kind);
        let _slot =
            timeout(limit, pool_slots.acquire()).await.map_err(|_| to_timeout_error(limit))?;
        drop(waiting_call);
        pool.check_outage_since(queued_at)?;
        pool.run_query(sql, params, kind).await
    }
}

impl<Target: Eq + Hash> Drop for TargetPermit<'_, Target> {
    fn drop(&mut self) {
        let mut queues = self.limiter.queues.lock();
        if let Some((queue, (_slot, acquired_at))) = self.queue.take().zip(self.slot.take())
            && acquired_at.elapsed() < self.limiter.pool.statement_timeout
        {
            *queue.advanced_at.lock() = Instant::now();
        }
        if queues.get(&self.target).is_some_and(|queue| Arc::strong_count(queue) == 1) {
            queues.remove(&self.target);
        }
    }
}
