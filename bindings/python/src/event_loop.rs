//! The two descriptors that an event loop watches: one for calls that have ended on the runtime's
//! thread, and one for the Postgres socket of a call that the loop polls itself.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use agemem_client::binding::SocketPoller;
use async_task::Runnable;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::runtime::Handle;

thread_local! {
    /// `Some` while a [`LoopPoller`] collects the calls that it has woken.
    static WOKEN_CALLS: RefCell<Option<Vec<(Handle, Runnable)>>> = const { RefCell::new(None) };
}

/// Only a socket event keeps a call on the loop's thread. A call that yields, or needs more than one
/// response, wakes itself, and so continues on the runtime.
pub(crate) fn schedule_poll(runtime: &Handle, runnable: Runnable) {
    match WOKEN_CALLS.take() {
        Some(mut woken_calls) => {
            woken_calls.push((runtime.clone(), runnable));
            WOKEN_CALLS.set(Some(woken_calls));
        }
        None => drop(runtime.spawn(async move { runnable.run() })),
    }
}

#[derive(Default)]
struct PendingTokens {
    tokens: Vec<u64>,
    /// Whether the loop is going to take `tokens` without a further signal.
    is_signalled: bool,
}

pub(crate) struct CompletionSender {
    pending: Mutex<PendingTokens>,
    write_socket: UnixStream,
}

impl CompletionSender {
    pub(crate) fn push_token(&self, token: u64) {
        let is_signalled = {
            let mut pending = self.pending.lock();
            pending.tokens.push(token);
            std::mem::replace(&mut pending.is_signalled, true)
        };
        if !is_signalled {
            let _ = (&self.write_socket).write(&[0]);
        }
    }

    fn take_tokens(&self) -> Vec<u64> {
        std::mem::take(&mut *self.pending.lock()).tokens
    }
}

/// The tokens of the calls that have ended. Its file descriptor is readable while there are any.
#[pyclass(frozen, module = "agemem._native")]
pub(crate) struct CompletionQueue {
    pub(crate) sender: Arc<CompletionSender>,
    read_socket: UnixStream,
}

#[pymethods]
impl CompletionQueue {
    #[new]
    fn new() -> PyResult<Self> {
        let (write_socket, read_socket) = UnixStream::pair()?;
        write_socket.set_nonblocking(true).and(read_socket.set_nonblocking(true))?;
        Ok(Self {
            sender: Arc::new(CompletionSender { pending: Mutex::default(), write_socket }),
            read_socket,
        })
    }

    fn fileno(&self) -> RawFd {
        self.read_socket.as_raw_fd()
    }

    fn drain_tokens(&self) -> Vec<u64> {
        let _ = (&self.read_socket).read(&mut [0; 64]);
        self.sender.take_tokens()
    }
}

/// The Postgres socket of an event loop's only call.
#[pyclass(frozen, module = "agemem._native")]
pub(crate) struct LoopPoller {
    pub(crate) sockets: SocketPoller,
    sender: Arc<CompletionSender>,
    creator_pid: u32,
}

#[pymethods]
impl LoopPoller {
    #[new]
    fn new(queue: &CompletionQueue) -> PyResult<Self> {
        let (sender, creator_pid) = (queue.sender.clone(), std::process::id());
        Ok(Self { sockets: SocketPoller::new()?, sender, creator_pid })
    }

    fn fileno(&self) -> RawFd {
        self.sockets.as_raw_fd()
    }

    /// Polls the waiting call on this thread, and returns the tokens of the calls that have ended.
    fn drain_tokens(&self) -> Vec<u64> {
        // A forked child shares the descriptors, and must not read its parent's responses.
        if std::process::id() != self.creator_pid {
            return Vec::new();
        }
        WOKEN_CALLS.set(Some(Vec::new()));
        self.sockets.dispatch_events();
        self.sender.pending.lock().is_signalled = true;
        for (runtime, runnable) in WOKEN_CALLS.take().into_iter().flatten() {
            let _runtime_context = runtime.enter();
            self.sockets.run_scoped(|| runnable.run());
        }
        self.sender.take_tokens()
    }

    fn move_call_to_runtime(&self) {
        self.sockets.wake_calls();
    }
}
