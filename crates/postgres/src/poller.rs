//! Lets a caller's event loop wait for Postgres itself. A response then wakes one thread, where the
//! runtime's I/O driver would be a second.
//!
//! A call must not depend on that loop, which may be blocked or stopped while the call holds a
//! connection. So a watchdog wakes each call that exceeds `WATCHDOG_INTERVAL`. Polled outside
//! [`SocketPoller::run_scoped`], a socket returns to the runtime.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use parking_lot::Mutex;
use socket2::Socket;

/// A call waits for the caller's loop for at most twice this long.
const WATCHDOG_INTERVAL: Duration = Duration::from_millis(10);

thread_local! {
    static CURRENT_POLLER: RefCell<Option<SocketPoller>> = const { RefCell::new(None) };
}

struct PollerState {
    poll: Poll,
    events: Events,
    /// Any event wakes them all, since a poller is meant for one call at a time.
    wakers: Vec<Waker>,
    /// Increases whenever `wakers` stops being empty.
    wait_count: u64,
    has_watchdog: bool,
}

/// A set of sockets. Its file descriptor is readable when one of them is.
#[derive(Clone)]
pub struct SocketPoller(Arc<Mutex<PollerState>>);

impl SocketPoller {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(PollerState {
            poll: Poll::new()?,
            events: Events::with_capacity(8),
            wakers: Vec::new(),
            wait_count: 0,
            has_watchdog: false,
        }))))
    }

    /// Runs `poll_call`, in which the Postgres sockets that have no data yet are registered with this
    /// poller. It must run within a Tokio runtime.
    pub fn run_scoped<T>(&self, poll_call: impl FnOnce() -> T) -> T {
        let previous = CURRENT_POLLER.replace(Some(self.clone()));
        let output = poll_call();
        CURRENT_POLLER.set(previous);
        output
    }

    /// Consumes the pending events without blocking, and wakes the waiting calls.
    pub fn dispatch_events(&self) {
        {
            let PollerState { poll, events, .. } = &mut *self.0.lock();
            // After a failure the descriptor is still readable, so the caller repeats this.
            let _ = poll.poll(events, Some(Duration::ZERO));
        }
        self.wake_calls();
    }

    /// Wakes the waiting calls, whether or not their sockets are readable.
    pub fn wake_calls(&self) {
        let wakers = std::mem::take(&mut self.0.lock().wakers);
        wakers.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn get_current() -> Option<Self> {
        CURRENT_POLLER.with_borrow(Clone::clone)
    }

    pub(crate) fn register_socket(&self, socket: &Arc<Socket>) -> io::Result<Registration> {
        let source = &mut SourceFd(&socket.as_raw_fd());
        self.0.lock().poll.registry().register(source, Token(0), Interest::READABLE)?;
        Ok(Registration { poller: Arc::downgrade(&self.0), socket: socket.clone() })
    }

    pub(crate) fn add_waker(&self, waker: &Waker) {
        let mut state = self.0.lock();
        if state.wakers.iter().any(|added| added.will_wake(waker)) {
            return;
        }
        state.wait_count += u64::from(state.wakers.is_empty());
        state.wakers.push(waker.clone());
        if !std::mem::replace(&mut state.has_watchdog, true) {
            tokio::spawn(self.clone().run_watchdog());
        }
    }

    /// Ends after an interval in which no wait has begun.
    async fn run_watchdog(self) {
        loop {
            let wait_count = self.0.lock().wait_count;
            tokio::time::sleep(WATCHDOG_INTERVAL).await;
            let mut state = self.0.lock();
            if state.wait_count == wait_count {
                state.has_watchdog = false;
                drop(state);
                return self.wake_calls();
            }
        }
    }
}

impl AsRawFd for SocketPoller {
    fn as_raw_fd(&self) -> RawFd {
        self.0.lock().poll.as_raw_fd()
    }
}

/// A socket's registration with a poller. It does not keep the poller open.
pub(crate) struct Registration {
    poller: Weak<Mutex<PollerState>>,
    socket: Arc<Socket>,
}

impl Registration {
    pub(crate) fn belongs_to(&self, poller: &SocketPoller) -> bool {
        self.poller.as_ptr() == Arc::as_ptr(&poller.0)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(state) = self.poller.upgrade() {
            let source = &mut SourceFd(&self.socket.as_raw_fd());
            let _ = state.lock().poll.registry().deregister(source);
        }
    }
}
