//! When the followers of a client look for new entries. One connection receives the notifications
//! for all of them, and a shared poll covers any that are lost.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::model::{Page, PageRange, ScopedId, SessionRef};
use crate::store::Store;
use crate::{Cursor, Result};

/// The poll interval without notifications. With them, every tenth poll remains.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const POLLS_PER_NOTIFIED_POLL: u64 = 10;
/// Postgres keeps a registration for two minutes.
const REGISTRATION_INTERVAL: Duration = Duration::from_secs(45);
const LISTEN_RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long the task and its connection outlive the last follower.
const LINGER_TIME: Duration = Duration::from_secs(5);

/// Why a follower was woken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WakeReason {
    Notification,
    Poll,
}

/// The reason and the time of a wake-up. A read that starts after that time sees its cause.
pub(crate) type Wake = (WakeReason, Instant);
type PageFuture = BoxFuture<'static, Result<Page>>;

/// A read of new entries in flight, which followers at the same cursor share.
struct PageRead {
    after: Cursor,
    owner: Option<Arc<str>>,
    started_at: Instant,
    future: WeakShared<PageFuture>,
}

struct FollowedSession {
    wake_sender: watch::Sender<Wake>,
    bucket: Option<i32>,
    reads: Vec<PageRead>,
}

#[derive(Default)]
struct Registry {
    sessions: HashMap<ScopedId, FollowedSession>,
    keys_by_bucket: HashMap<i32, Vec<ScopedId>>,
    is_task_running: bool,
    is_listening: bool,
}

/// The followers of one client.
#[derive(Default)]
pub(crate) struct Followers {
    registry: Mutex<Registry>,
    registration_request: Notify,
}

impl Followers {
    pub(crate) fn subscribe_to(
        self: &Arc<Self>,
        key: &ScopedId,
        store: &Arc<Store>,
    ) -> watch::Receiver<Wake> {
        let mut registry = self.registry.lock();
        if !std::mem::replace(&mut registry.is_task_running, true) {
            tokio::spawn(self.clone().run_task(store.clone()));
        }
        let followed = registry.sessions.entry(key.clone()).or_insert_with(|| {
            self.registration_request.notify_one();
            let wake_sender = watch::Sender::new((WakeReason::Poll, Instant::now()));
            FollowedSession { wake_sender, bucket: None, reads: Vec::new() }
        });
        followed.wake_sender.subscribe()
    }

    /// Joins a read of the entries after the cursor `after` that started since `woken_at`, or else
    /// starts one.
    pub(crate) fn share_page_read(
        &self,
        store: &Arc<Store>,
        target: &SessionRef,
        after: &Cursor,
        woken_at: Instant,
    ) -> Shared<PageFuture> {
        let (mut registry, mut unshared_reads) = (self.registry.lock(), Vec::new());
        let followed = registry.sessions.get_mut(&target.key);
        let reads = followed.map_or(&mut unshared_reads, |followed| &mut followed.reads);
        let mut usable_reads = reads.iter().filter(|read| {
            read.started_at >= woken_at && read.after == *after && read.owner == target.scope.owner
        });
        if let Some(future) = usable_reads.find_map(|read| read.future.upgrade()) {
            return future;
        }
        let (store, session, base) = (store.clone(), target.clone(), after.clone());
        let range = PageRange { after: after.seq(), ..PageRange::default() };
        let future = async move { store.read_page(&session, &range, Some(&base)).await };
        let future = future.boxed().shared();
        reads.retain(|read| read.started_at >= woken_at && read.future.upgrade().is_some());
        reads.extend(future.downgrade().map(|future| PageRead {
            after: after.clone(),
            owner: target.scope.owner.clone(),
            started_at: Instant::now(),
            future,
        }));
        future
    }

    /// Polls until there has been no follower for a while.
    async fn run_task(self: Arc<Self>, store: Arc<Store>) {
        let listen = self.clone().receive_notifications(store.clone());
        let _helpers = [tokio::spawn(listen), tokio::spawn(self.clone().register_sessions(store))]
            .map(AbortOnDropHandle::new);
        let (mut ticks, mut last_followed) = (interval(POLL_INTERVAL), Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for poll_count in 0u64.. {
            ticks.tick().await;
            let mut registry = self.registry.lock();
            if registry.is_listening && poll_count % POLLS_PER_NOTIFIED_POLL != 0 {
                continue;
            }
            registry.sessions.retain(|_, followed| {
                followed.wake_sender.send((WakeReason::Poll, Instant::now())).is_ok()
            });
            if !registry.sessions.is_empty() {
                last_followed = Instant::now();
            } else if last_followed.elapsed() >= LINGER_TIME {
                *registry = Registry::default();
                return;
            }
        }
    }

    async fn receive_notifications(self: Arc<Self>, store: Arc<Store>) {
        loop {
            match store.open_listener().await {
                Ok(Some(mut listener)) => {
                    self.registry.lock().is_listening = true;
                    self.registration_request.notify_one();
                    while let Some(bucket) = listener.receive_bucket().await {
                        let registry = self.registry.lock();
                        let keys = registry.keys_by_bucket.get(&bucket).into_iter().flatten();
                        keys.filter_map(|key| registry.sessions.get(key)).for_each(|followed| {
                            _ = followed
                                .wake_sender
                                .send((WakeReason::Notification, Instant::now()))
                        });
                    }
                    self.registry.lock().is_listening = false;
                }
                Ok(None) => return,
                Err(_) => {}
            }
            sleep(LISTEN_RETRY_DELAY).await;
        }
    }

    /// Tells Postgres which sessions are followed: new ones at once, and all at intervals.
    async fn register_sessions(self: Arc<Self>, store: Arc<Store>) {
        let mut renewals = interval(REGISTRATION_INTERVAL);
        loop {
            let is_renewal = tokio::select! {
                _ = renewals.tick() => true,
                () = self.registration_request.notified() => false,
            };
            let keys: Vec<_> = {
                let registry = self.registry.lock();
                let due = registry.sessions.iter().filter(|(_, followed)| {
                    registry.is_listening && (is_renewal || followed.bucket.is_none())
                });
                due.map(|(key, _)| key.clone()).collect()
            };
            if keys.is_empty() {
                continue;
            }
            let Ok(buckets) = store.register_followed_sessions(&keys).await else {
                renewals.reset_after(LISTEN_RETRY_DELAY);
                continue;
            };
            let registry = &mut *self.registry.lock();
            if is_renewal {
                registry.keys_by_bucket.clear();
            }
            for (key, bucket) in keys.into_iter().zip(buckets) {
                let Some(followed) = registry.sessions.get_mut(&key) else { continue };
                // A write before the registration sent no notification.
                if followed.bucket.replace(bucket).is_none() {
                    let _ = followed.wake_sender.send((WakeReason::Poll, Instant::now()));
                }
                registry.keys_by_bucket.entry(bucket).or_default().push(key);
            }
        }
    }
}
