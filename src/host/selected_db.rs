//! Valkey 8.1 to 9.1 selects the database of a keyspace event on the client that caused it, if any
//! module subscribes to the event. After `MOVE` or `COPY … DB`, this selects the client's own again.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use redis_module::raw;

use super::context::{Arg, Context};
use super::ffi::OK;

/// As `0x00MMmmpp`. Redis has these versions too, so the server's name is checked as well.
const AFFECTED_VERSIONS: std::ops::Range<i32> = 0x08_01_00..0x09_02_00;

/// The database of the last `move_from` event.
static MOVE_SOURCE_DB: AtomicI32 = AtomicI32::new(0);
/// The client id and the database of the last `COPY`, which emits no event in its source database.
static COPY_SOURCE: Mutex<Option<(u64, i32)>> = Mutex::new(None);

/// Call it on Valkey only, from `OnLoad`.
pub(super) fn register_copy_filter(context: &Context) {
    // SAFETY: the context is that of `OnLoad`.
    unsafe {
        if AFFECTED_VERSIONS.contains(&api!(RedisModule_GetServerVersion)()) {
            api!(RedisModule_RegisterCommandFilter)(context.raw, Some(record_copy_source), 0);
        }
    }
}

unsafe extern "C" fn record_copy_source(command: *mut raw::RedisModuleCommandFilterCtx) {
    // SAFETY: `command` is live and has a name. Every Valkey has `CommandFilterGetClientId`, and
    // `client` has the layout of its `version`.
    unsafe {
        let name = Arg(api!(RedisModule_CommandFilterArgGet)(command, 0));
        if name.as_ref().eq_ignore_ascii_case(b"COPY") {
            let id = api!(RedisModule_CommandFilterGetClientId)(command);
            let mut client = raw::RedisModuleClientInfoV1 { version: 1, ..std::mem::zeroed() };
            let is_found = api!(RedisModule_GetClientInfoById)((&raw mut client).cast(), id) == OK;
            *COPY_SOURCE.lock() = is_found.then_some((id, client.db.into()));
        }
    }
}

/// Call it last in the callback of `event`. Other servers discard the context's database.
pub(super) fn restore_selected_db(context: &Context, event: &[u8]) {
    match event {
        b"move_from" => MOVE_SOURCE_DB.store(context.get_db(), Relaxed),
        b"move_to" => context.select_db(MOVE_SOURCE_DB.load(Relaxed)),
        // The filter sees a transaction's commands when they are queued, before any `SELECT` in it.
        b"copy_to" => {
            // SAFETY: the context is live.
            let client_id = unsafe { api!(RedisModule_GetClientId)(context.raw) };
            if let Some((_, db)) = COPY_SOURCE.lock().take().filter(|(id, _)| *id == client_id)
                && !context.has_any_flag(raw::REDISMODULE_CTX_FLAGS_MULTI)
            {
                context.select_db(db);
            }
        }
        _ => {}
    }
}
