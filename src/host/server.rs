//! Subscriptions to the server's events, and the `INFO` section.

use std::ffi::CStr;

use libc::{c_char, c_int, c_void};
use redis_module::raw;

use super::context::{Arg, Context};
use super::ffi::{OK, catch_panic};
use super::loader::Loader;
use super::replication::{CONSUMER_EVENT_IDS, enable_propagation, refresh_propagation};
use super::reply::Field;
use super::selected_db::restore_selected_db;

/// Receives the server's events.
pub(crate) trait EventHandler {
    /// A keyspace event of the generic, string, expired or evicted class.
    fn on_key_event(context: &Context, event: &[u8], name: &Arg);
    /// The server's cron, ten times a second by default.
    fn on_cron(context: &Context);
    /// A database was flushed; all of them if `db` is `None`.
    fn on_flush(db: Option<i32>);
    fn on_swap(first_db: i32, second_db: i32);
    /// The module's `INFO` section.
    fn get_info() -> Field;
}

unsafe extern "C" fn dispatch_key_event<H: EventHandler>(
    context: *mut raw::RedisModuleCtx,
    _: c_int,
    event: *const c_char,
    key: *mut raw::RedisModuleString,
) -> c_int {
    // SAFETY: the server passes the event's name as a C string.
    let event = unsafe { CStr::from_ptr(event) }.to_bytes();
    let context = Context::from_callback(context);
    catch_panic(|| H::on_key_event(&context, event, &Arg(key)));
    restore_selected_db(&context, event);
    OK
}

unsafe extern "C" fn dispatch_server_event<H: EventHandler>(
    context: *mut raw::RedisModuleCtx,
    event: raw::RedisModuleEvent,
    phase: u64,
    data: *mut c_void,
) {
    catch_panic(|| match event.id {
        raw::REDISMODULE_EVENT_CRON_LOOP => {
            let context = Context::from_callback(context);
            refresh_propagation(&context);
            H::on_cron(&context);
        }
        id if CONSUMER_EVENT_IDS.contains(&id) => enable_propagation(),
        raw::REDISMODULE_EVENT_FLUSHDB if phase == raw::REDISMODULE_SUBEVENT_FLUSHDB_END => {
            // SAFETY: this is the event's documented data.
            let db = unsafe { (*data.cast::<raw::RedisModuleFlushInfo>()).dbnum };
            H::on_flush((db >= 0).then_some(db));
        }
        raw::REDISMODULE_EVENT_SWAPDB => {
            // SAFETY: this is the event's documented data.
            let swap = unsafe { &*data.cast::<raw::RedisModuleSwapDbInfo>() };
            H::on_swap(swap.dbnum_first, swap.dbnum_second);
        }
        _ => {}
    });
}

unsafe extern "C" fn add_info_section<H: EventHandler>(
    info: *mut raw::RedisModuleInfoCtx,
    for_crash_report: c_int,
) {
    // After a crash our locks may be held, so the section is left out.
    if for_crash_report == 0
        // SAFETY: `info` is live.
        && unsafe { api!(RedisModule_InfoAddSection)(info, c"".as_ptr()) } == OK
    {
        catch_panic(|| H::get_info().add_to_info(info, ""));
    }
}

impl Loader {
    pub(crate) fn subscribe<H: EventHandler>(&self) -> Result<(), String> {
        let context = self.0.raw;
        let event_classes = raw::REDISMODULE_NOTIFY_GENERIC
            | raw::REDISMODULE_NOTIFY_STRING
            | raw::REDISMODULE_NOTIFY_EXPIRED
            | raw::REDISMODULE_NOTIFY_EVICTED;
        let event_ids = [
            raw::REDISMODULE_EVENT_CRON_LOOP,
            raw::REDISMODULE_EVENT_FLUSHDB,
            raw::REDISMODULE_EVENT_SWAPDB,
        ];
        // SAFETY: the context is that of `OnLoad`.
        let is_subscribed = unsafe {
            event_ids.into_iter().chain(CONSUMER_EVENT_IDS).all(|id| {
                api!(RedisModule_SubscribeToServerEvent)(
                    context,
                    raw::RedisModuleEvent { id, dataver: 1 },
                    Some(dispatch_server_event::<H>),
                ) == OK
            }) && api!(RedisModule_SubscribeToKeyspaceEvents)(
                context,
                event_classes,
                Some(dispatch_key_event::<H>),
            ) == OK
                && api!(RedisModule_RegisterInfoFunc)(context, Some(add_info_section::<H>)) == OK
        };
        if is_subscribed { Ok(()) } else { Err("cannot subscribe to the server's events".into()) }
    }
}
