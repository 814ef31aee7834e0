//! The context of one call from the server, and its borrowed arguments.

use std::ptr;

use agemem_core::Millis;
use redis_module::raw;

/// A string that the server owns for the length of the call.
#[repr(transparent)]
pub(crate) struct Arg(pub(super) *mut raw::RedisModuleString);

impl AsRef<[u8]> for Arg {
    fn as_ref(&self) -> &[u8] {
        let mut len = 0;
        // SAFETY: the string outlives `self`, and the server does not change it in that time.
        unsafe {
            let bytes = api!(RedisModule_StringPtrLen)(self.0, &mut len);
            std::slice::from_raw_parts(bytes.cast(), len)
        }
    }
}

/// A string that the module owns, to open a key outside a command.
pub(crate) struct OwnedString(Arg);

impl OwnedString {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        // SAFETY: the server copies the bytes. With no context, the string is ours to free.
        Self(Arg(unsafe {
            api!(RedisModule_CreateString)(ptr::null_mut(), bytes.as_ptr().cast(), bytes.len())
        }))
    }

    /// Transfers ownership to the server.
    pub(super) fn into_raw(self) -> *mut raw::RedisModuleString {
        std::mem::ManuallyDrop::new(self).0.0
    }
}

impl std::ops::Deref for OwnedString {
    type Target = Arg;

    fn deref(&self) -> &Arg {
        &self.0
    }
}

impl Drop for OwnedString {
    fn drop(&mut self) {
        // SAFETY: this drops our reference; the server holds its own if it kept the string.
        unsafe { api!(RedisModule_FreeString)(ptr::null_mut(), self.0.0) }
    }
}

pub(crate) fn get_time() -> Millis {
    // SAFETY: reads the clock.
    unsafe { api!(RedisModule_Milliseconds)() as Millis }
}

/// The fraction of `maxmemory` in use; 0 if there is no limit.
pub(crate) fn get_memory_usage_ratio() -> f32 {
    // SAFETY: reads server state.
    unsafe { api!(RedisModule_GetUsedMemoryRatio)() }
}

/// Created only by a callback from its context pointer, and borrowed for the duration of the call.
pub(crate) struct Context {
    pub(super) raw: *mut raw::RedisModuleCtx,
    pub(super) is_command: bool,
}

impl Context {
    /// For any callback other than a command handler.
    pub(super) fn from_callback(raw: *mut raw::RedisModuleCtx) -> Self {
        Self { raw, is_command: false }
    }

    /// The time at which the command started. Unlike [`get_time`], it usually reads no clock.
    pub(crate) fn get_command_time(&self) -> Millis {
        // SAFETY: reads server state. Redis 7.0 lacks the function.
        let cached_micros = unsafe { raw::RedisModule_CachedMicroseconds.map(|get| get()) };
        cached_micros.map_or_else(get_time, |micros| micros as Millis / 1000)
    }

    pub(crate) fn get_db(&self) -> i32 {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_GetSelectedDb)(self.raw) }
    }

    /// In a context that belongs to a client, it changes that client's database.
    pub(crate) fn select_db(&self, db: i32) {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_SelectDb)(self.raw, db) };
    }

    pub(super) fn has_any_flag(&self, flags: u32) -> bool {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_GetContextFlags)(self.raw) as u32 & flags != 0 }
    }

    pub(super) fn can_block(&self) -> bool {
        !self.has_any_flag(
            raw::REDISMODULE_CTX_FLAGS_DENY_BLOCKING
                | raw::REDISMODULE_CTX_FLAGS_MULTI
                | raw::REDISMODULE_CTX_FLAGS_LUA,
        )
    }

    /// Whether a timer may write. Replicating during `CLIENT PAUSE` aborts the server.
    pub(crate) fn can_write(&self) -> bool {
        // SAFETY: reads server state.
        let is_paused = unsafe { api!(RedisModule_AvoidReplicaTraffic)() != 0 };
        !is_paused
            && !self
                .has_any_flag(raw::REDISMODULE_CTX_FLAGS_SLAVE | raw::REDISMODULE_CTX_FLAGS_LOADING)
    }

    pub(super) fn is_resp3(&self) -> bool {
        self.has_any_flag(raw::REDISMODULE_CTX_FLAGS_RESP3)
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.has_any_flag(raw::REDISMODULE_CTX_FLAGS_CLUSTER)
    }

    /// Whether `maxmemory-policy` evicts keys.
    pub(crate) fn is_eviction_enabled(&self) -> bool {
        self.has_any_flag(raw::REDISMODULE_CTX_FLAGS_EVICT)
    }

    /// Whether memory is full and nothing can be evicted.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.has_any_flag(raw::REDISMODULE_CTX_FLAGS_OOM) && !self.is_eviction_enabled()
    }
}
