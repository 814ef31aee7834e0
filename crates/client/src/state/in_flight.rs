//! Callers in one process share a wait for another process's load, or a load without a lease.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Result;
use crate::model::{Loaded, ScopedId};

type ResultReceiver = watch::Receiver<Option<Result<Loaded>>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The leader waits in Redis, so its result will be newer than any caller that joins.
    Waiting,
    Loading,
    /// The key was invalidated during the wait or the load.
    Outdated,
}

struct InFlightLoad {
    receiver: ResultReceiver,
    phase: Phase,
}

#[derive(Default, Clone)]
pub(crate) struct InFlightLoads(Arc<Mutex<HashMap<ScopedId, InFlightLoad>>>);

pub(crate) enum Role {
    Leader(InFlightGuard),
    Waiter(Waiter),
}

impl InFlightLoads {
    /// With `may_share_load`, a caller accepts the result of a load that began before it did.
    pub(crate) fn join_or_lead(&self, key: &ScopedId, may_share_load: bool) -> Role {
        let mut loads = self.0.lock();
        if let Some(load) = loads.get(key) {
            let accepts_result =
                load.phase == Phase::Waiting || (load.phase == Phase::Loading && may_share_load);
            return Role::Waiter(Waiter { receiver: load.receiver.clone(), accepts_result });
        }
        let (sender, receiver) = watch::channel(None);
        loads.insert(key.clone(), InFlightLoad { receiver, phase: Phase::Waiting });
        Role::Leader(InFlightGuard { loads: self.clone(), key: key.clone(), sender })
    }

    /// Keeps later callers from sharing the loads in progress of these keys.
    pub(crate) fn mark_outdated(&self, is_affected: impl Fn(&ScopedId) -> bool) {
        let mut loads = self.0.lock();
        let affected = loads.iter_mut().filter(|(key, _)| is_affected(key));
        affected.for_each(|(_, load)| load.phase = Phase::Outdated);
    }
}

pub(crate) struct Waiter {
    receiver: ResultReceiver,
    accepts_result: bool,
}

impl Waiter {
    /// Waits for the leader. `None` means that the caller must start again.
    pub(crate) async fn wait_for_result(mut self) -> Option<Result<Loaded>> {
        self.receiver.wait_for(Option::is_some).await.ok()?.clone().filter(|_| self.accepts_result)
    }
}

/// The leader's entry. If it is dropped without a result, one of the waiters takes over.
pub(crate) struct InFlightGuard {
    loads: InFlightLoads,
    key: ScopedId,
    sender: watch::Sender<Option<Result<Loaded>>>,
}

impl InFlightGuard {
    pub(crate) fn start_loading(&self) {
        if let Some(load) = self.loads.0.lock().get_mut(&self.key) {
            load.phase = Phase::Loading;
        }
    }

    pub(crate) fn publish_result(self, result: &Result<Loaded>) {
        let sender = self.sender.clone();
        drop(self);
        sender.send_replace(Some(result.clone()));
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.loads.0.lock().remove(&self.key);
    }
}
