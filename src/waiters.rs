//! Clients that are blocked on a key, in `AGEMEM.FETCH` or `CTX.TAILGET`.
//!
//! The server can block clients on keys, but Redis 7.0 wakes them neither on a deletion nor when a
//! lease expires, so the module has its own queues. A write only marks its key as ready. A timer then
//! polls the key's waiters in arrival order, outside any transaction or notification.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use agemem_core::Millis;
use parking_lot::Mutex;

use crate::host::{self, Arg, BlockedClient, Context, OwnedString, ReplyFn, TimerTask};

/// The maximum of a `BLOCK` option.
pub(crate) const MAX_TIMEOUT: Millis = 3_600_000;
/// The work of one pass, in reply bytes. The next pass follows a millisecond later.
const PASS_BUDGET_BYTES: usize = 4 << 20;
/// The work of polling one waiter, in the same unit.
const POLL_COST_BYTES: usize = 8 << 10;

/// The command of a blocked client.
pub(crate) trait BlockedRequest: Send {
    /// Tries to complete the command. The key's database is selected.
    fn poll(&self, context: &Context, name: &Arg, state: WaitState) -> Poll;
    /// The reply if `CLIENT UNBLOCK` ends the wait.
    fn build_timeout_reply(&self, name: &[u8]) -> ReplyFn;
}

#[derive(Clone, Copy)]
pub(crate) struct WaitState {
    pub(crate) now: Millis,
    /// If true, `poll` must return [`Poll::Ready`].
    pub(crate) is_timed_out: bool,
    /// Whether the key was deleted since the client blocked.
    pub(crate) was_deleted: bool,
}

pub(crate) enum Poll {
    Ready {
        reply: ReplyFn,
        reply_bytes: usize,
    },
    /// Poll again at `retry_at`, or earlier if the key changes.
    Pending {
        retry_at: Millis,
    },
}

/// The database and the key name.
type KeyId = (i32, Arc<[u8]>);
/// Increases in arrival order.
type WaiterId = u64;

struct Waiter {
    client: BlockedClient,
    request: Box<dyn BlockedRequest>,
    key_id: KeyId,
    deadline: Millis,
    poll_at: Millis,
    was_deleted: bool,
}

#[derive(Default)]
struct KeyQueue {
    waiter_ids: BTreeSet<WaiterId>,
    /// Waiters with a lower id were blocked before the key's last deletion.
    deleted_before_id: WaiterId,
}

struct Registry {
    waiters: BTreeMap<WaiterId, Waiter>,
    queues: BTreeMap<KeyId, KeyQueue>,
    /// Keys that changed since the last pass.
    ready_keys: BTreeSet<KeyId>,
    /// The `poll_at` of each waiter.
    schedule: BTreeSet<(Millis, WaiterId)>,
    next_id: WaiterId,
    /// When each pending timer fires, the earliest last.
    timer_deadlines: Vec<Millis>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    waiters: BTreeMap::new(),
    queues: BTreeMap::new(),
    ready_keys: BTreeSet::new(),
    schedule: BTreeSet::new(),
    next_id: 0,
    timer_deadlines: Vec::new(),
});
/// Lets writes skip the registry while no client is blocked.
static WAITER_COUNT: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn get_count() -> usize {
    WAITER_COUNT.load(Relaxed)
}

impl Registry {
    fn insert_waiter(&mut self, id: WaiterId, waiter: Waiter) {
        self.schedule.insert((waiter.poll_at, id));
        self.waiters.insert(id, waiter);
    }

    /// Takes the waiter out of the schedule. It stays in its key's queue.
    fn take_waiter(&mut self, id: WaiterId) -> Option<Waiter> {
        let mut waiter = self.waiters.remove(&id)?;
        self.schedule.remove(&(waiter.poll_at, id));
        waiter.was_deleted = id < self.queues.get(&waiter.key_id)?.deleted_before_id;
        Some(waiter)
    }

    fn take_due_waiter(&mut self, now: Millis) -> Option<(WaiterId, Waiter)> {
        let &(_, id) = self.schedule.first().filter(|(poll_at, _)| *poll_at <= now)?;
        Some((id, self.take_waiter(id)?))
    }

    fn unblock_waiter(&mut self, id: WaiterId, waiter: Waiter, reply: ReplyFn) {
        if let Some(queue) = self.queues.get_mut(&waiter.key_id) {
            queue.waiter_ids.remove(&id);
            if queue.waiter_ids.is_empty() {
                self.queues.remove(&waiter.key_id);
            }
        }
        WAITER_COUNT.fetch_sub(1, Relaxed);
        waiter.client.unblock(reply);
    }

    /// Makes the waiters of every ready key due.
    fn schedule_ready_keys(&mut self) {
        for key_id in std::mem::take(&mut self.ready_keys) {
            for id in self.queues.get(&key_id).into_iter().flat_map(|queue| &queue.waiter_ids) {
                let Some(waiter) = self.waiters.get_mut(id) else { continue };
                self.schedule.remove(&(std::mem::take(&mut waiter.poll_at), *id));
                self.schedule.insert((0, *id));
            }
        }
    }

    fn mark_ready(&mut self, key_id: KeyId, is_deletion: bool) {
        let Some(queue) = self.queues.get_mut(&key_id) else { return };
        if is_deletion {
            queue.deleted_before_id = self.next_id;
        }
        self.ready_keys.insert(key_id);
        self.start_timer(0);
    }

    /// Ensures that a pass runs when the next waiter is due, but not before `earliest`.
    fn start_timer(&mut self, earliest: Millis) {
        let next_poll = self.schedule.first().map(|(poll_at, _)| *poll_at);
        let Some(due) = (!self.ready_keys.is_empty()).then_some(0).or(next_poll) else { return };
        let due = due.max(earliest);
        if self.timer_deadlines.last().is_none_or(|next| due < *next) {
            self.timer_deadlines.push(due);
            host::start_timer::<PollPass>(due.saturating_sub(host::get_time()));
        }
    }
}

/// Blocks the calling client on the key `name` until `deadline` at most, and first polls `request` at
/// `retry_at`. Returns false if the client cannot block, as inside `MULTI` or Lua.
pub(crate) fn block_client(
    context: &Context,
    name: &[u8],
    request: impl BlockedRequest + 'static,
    retry_at: Millis,
    deadline: Millis,
) -> bool {
    let Some(client) = context.block_client(request.build_timeout_reply(name)) else {
        return false;
    };
    let (key_id, registry) = ((context.get_db(), name.into()), &mut *REGISTRY.lock());
    let (id, poll_at, request) = (registry.next_id, retry_at.min(deadline), Box::new(request));
    registry.next_id += 1;
    registry.queues.entry(KeyId::clone(&key_id)).or_default().waiter_ids.insert(id);
    registry.insert_waiter(
        id,
        Waiter { client, request, key_id, deadline, poll_at, was_deleted: false },
    );
    registry.start_timer(0);
    WAITER_COUNT.fetch_add(1, Relaxed);
    true
}

pub(crate) fn signal_write(context: &Context, name: &[u8]) {
    if get_count() > 0 {
        REGISTRY.lock().mark_ready((context.get_db(), name.into()), false);
    }
}

pub(crate) fn signal_deletion(db: i32, name: &[u8]) {
    if get_count() > 0 {
        REGISTRY.lock().mark_ready((db, name.into()), true);
    }
}

/// Signals the deletion of every key of `db`, or of all databases.
pub(crate) fn signal_flush(db: Option<i32>) {
    let registry = &mut *REGISTRY.lock();
    let key_ids = registry.queues.keys().filter(|(key_db, _)| db.is_none_or(|db| db == *key_db));
    for key_id in key_ids.cloned().collect::<Vec<_>>() {
        registry.mark_ready(key_id, true);
    }
}

/// Frees the waiters whose clients have disconnected.
pub(crate) fn remove_disconnected() {
    if !host::take_disconnect_flag() {
        return;
    }
    let registry = &mut *REGISTRY.lock();
    let disconnected = registry.waiters.iter().filter(|(_, waiter)| !waiter.client.is_connected());
    for id in disconnected.map(|(id, _)| *id).collect::<Vec<_>>() {
        if let Some(waiter) = registry.take_waiter(id) {
            registry.unblock_waiter(id, waiter, Box::new(Context::reply_null));
        }
    }
}

struct PollPass;

impl TimerTask for PollPass {
    fn run(context: &Context) {
        REGISTRY.lock().timer_deadlines.pop();
        REGISTRY.lock().schedule_ready_keys();
        let (now, mut spent_bytes) = (host::get_time(), 0);
        while spent_bytes < PASS_BUDGET_BYTES {
            let Some((id, mut waiter)) = REGISTRY.lock().take_due_waiter(now) else { break };
            spent_bytes += POLL_COST_BYTES;
            // The registry is unlocked here, because opening a key can signal its deletion.
            match waiter.poll(context, now) {
                Poll::Ready { reply, reply_bytes } => {
                    spent_bytes += reply_bytes;
                    REGISTRY.lock().unblock_waiter(id, waiter, reply);
                }
                Poll::Pending { retry_at } => {
                    waiter.poll_at = retry_at.min(waiter.deadline).max(now + 1);
                    REGISTRY.lock().insert_waiter(id, waiter);
                }
            }
        }
        REGISTRY.lock().start_timer(host::get_time() + 1);
    }
}

impl Waiter {
    fn poll(&self, context: &Context, now: Millis) -> Poll {
        if !self.client.is_connected() {
            return Poll::Ready { reply: Box::new(Context::reply_null), reply_bytes: 0 };
        }
        let (db, name) = &self.key_id;
        context.select_db(*db);
        let state =
            WaitState { now, is_timed_out: self.deadline <= now, was_deleted: self.was_deleted };
        self.request.poll(context, &OwnedString::new(name), state)
    }
}
