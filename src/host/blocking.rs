//! Blocked clients and timers.
//!
//! The server's own timeout is not used: if it fired in the same event loop iteration as the
//! unblock, the reply would be lost. The owner of a [`BlockedClient`] enforces the timeout.
//! The timeout callback runs only for `CLIENT UNBLOCK`, which ignores a client that has none.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use agemem_core::Millis;
use libc::{c_int, c_void};
use parking_lot::Mutex;
use redis_module::raw;

use super::context::Context;
use super::ffi::{OK, catch_panic};
use super::loader::get_detached_context;

pub(crate) type ReplyFn = Box<dyn FnOnce(&Context) + Send>;

/// The handles whose clients still wait, each with its reply to `CLIENT UNBLOCK`.
static CONNECTED_HANDLES: Mutex<BTreeMap<usize, ReplyFn>> = Mutex::new(BTreeMap::new());
static HAS_DISCONNECTED: AtomicBool = AtomicBool::new(false);

/// A client that waits for [`BlockedClient::unblock`].
pub(crate) struct BlockedClient(*mut raw::RedisModuleBlockedClient);

// SAFETY: the server lets any thread unblock a handle.
unsafe impl Send for BlockedClient {}

impl Context {
    /// Blocks the calling client, which must not have got a reply. `None` inside `MULTI` or Lua.
    pub(crate) fn block_client(&self, timeout_reply: ReplyFn) -> Option<BlockedClient> {
        if !self.can_block() {
            return None;
        }
        // SAFETY: the context is live, and the handle lives until it is unblocked.
        let handle = unsafe {
            let handle = api!(RedisModule_BlockClient)(
                self.raw,
                Some(send_reply),
                Some(send_timeout_reply),
                Some(free_reply_fn),
                0,
            );
            api!(RedisModule_SetDisconnectCallback)(handle, Some(on_disconnect));
            handle
        };
        CONNECTED_HANDLES.lock().insert(handle.addr(), timeout_reply);
        Some(BlockedClient(handle))
    }
}

impl BlockedClient {
    pub(crate) fn is_connected(&self) -> bool {
        CONNECTED_HANDLES.lock().contains_key(&self.0.addr())
    }

    /// Unblocks the client. `reply_fn` runs if it is still connected.
    pub(crate) fn unblock(self, reply_fn: ReplyFn) {
        CONNECTED_HANDLES.lock().remove(&self.0.addr());
        let reply_fn: Box<Option<ReplyFn>> = Box::new(Some(reply_fn));
        // SAFETY: `self` is consumed, so the handle is unblocked once. `free_reply_fn` frees the box.
        unsafe { api!(RedisModule_UnblockClient)(self.0, Box::into_raw(reply_fn).cast()) };
    }
}

unsafe extern "C" fn send_reply(
    context: *mut raw::RedisModuleCtx,
    _: *mut *mut raw::RedisModuleString,
    _: c_int,
) -> c_int {
    // SAFETY: the private data is the box that `unblock` made, and it has not been freed yet.
    let reply_fn = unsafe {
        &mut *api!(RedisModule_GetBlockedClientPrivateData)(context).cast::<Option<ReplyFn>>()
    };
    catch_panic(|| reply_fn.take().map(|reply_fn| reply_fn(&Context::from_callback(context))));
    OK
}

unsafe extern "C" fn send_timeout_reply(
    context: *mut raw::RedisModuleCtx,
    _: *mut *mut raw::RedisModuleString,
    _: c_int,
) -> c_int {
    // SAFETY: the context is that of a blocked client's callback.
    let reply_fn = detach_handle(unsafe { api!(RedisModule_GetBlockedClientHandle)(context) });
    catch_panic(|| reply_fn.map(|reply_fn| reply_fn(&Context::from_callback(context))));
    OK
}

unsafe extern "C" fn free_reply_fn(_: *mut raw::RedisModuleCtx, reply_fn: *mut c_void) {
    // SAFETY: the server frees the box that `unblock` made once.
    drop(unsafe { Box::from_raw(reply_fn.cast::<Option<ReplyFn>>()) });
}

extern "C" fn on_disconnect(
    _: *mut raw::RedisModuleCtx,
    handle: *mut raw::RedisModuleBlockedClient,
) {
    detach_handle(handle);
}

/// Records that the client no longer waits. The handle must still be unblocked, which frees it.
fn detach_handle(handle: *mut raw::RedisModuleBlockedClient) -> Option<ReplyFn> {
    HAS_DISCONNECTED.store(true, Ordering::Relaxed);
    CONNECTED_HANDLES.lock().remove(&handle.addr())
}

/// Whether a blocked client has disconnected since the last call.
pub(crate) fn take_disconnect_flag() -> bool {
    HAS_DISCONNECTED.swap(false, Ordering::Relaxed)
}

/// Work for a timer.
pub(crate) trait TimerTask {
    fn run(context: &Context);
}

/// Runs the task once, after `delay`, outside any command.
pub(crate) fn start_timer<T: TimerTask>(delay: Millis) {
    extern "C" fn run_task<T: TimerTask>(context: *mut raw::RedisModuleCtx, _: *mut c_void) {
        catch_panic(|| T::run(&Context::from_callback(context)));
    }
    // SAFETY: the detached context lives as long as the module, and we hold the server's lock.
    unsafe {
        api!(RedisModule_CreateTimer)(
            get_detached_context(),
            delay as i64,
            Some(run_task::<T>),
            ptr::null_mut(),
        )
    };
}
