//! The module's entry point.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use libc::c_int;
use redis_module::raw;

use super::context::Context;
use super::ffi::{ERR, OK, catch_panic, log_warning};
use super::selected_db::register_copy_filter;

/// Valkey refuses atomic slot migration unless every module sets this. Redis does not define it.
const VALKEY_HANDLES_SLOT_MIGRATION: u32 = 1 << 5;

static DETACHED: AtomicPtr<raw::RedisModuleCtx> = AtomicPtr::new(ptr::null_mut());

/// A context for callbacks that are given none.
pub(super) fn get_detached_context() -> *mut raw::RedisModuleCtx {
    DETACHED.load(Ordering::Relaxed)
}

/// The context of `OnLoad`, in which commands, types and settings are registered.
pub(crate) struct Loader(pub(super) Context);

/// 1.2.3 is 10203, as is usual for modules.
const fn get_module_version() -> c_int {
    const fn parse_component(text: &str) -> c_int {
        match c_int::from_str_radix(text, 10) {
            Ok(number) => number,
            Err(_) => panic!("a version component is not a number"),
        }
    }
    parse_component(env!("CARGO_PKG_VERSION_MAJOR")) * 10_000
        + parse_component(env!("CARGO_PKG_VERSION_MINOR")) * 100
        + parse_component(env!("CARGO_PKG_VERSION_PATCH"))
}

/// Defines the module's entry point, which calls `$register` with a [`Loader`].
macro_rules! export_module {
    ($register:path) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn RedisModule_OnLoad(
            context: *mut redis_module::raw::RedisModuleCtx,
            _: *mut *mut redis_module::raw::RedisModuleString,
            argc: libc::c_int,
        ) -> libc::c_int {
            // SAFETY: this is `RedisModule_OnLoad`.
            unsafe { $crate::host::load_module(context, argc, $register) }
        }
    };
}
pub(crate) use export_module;

/// # Safety
/// `context` is the argument of a running `RedisModule_OnLoad`.
pub(crate) unsafe fn load_module(
    context: *mut raw::RedisModuleCtx,
    argc: c_int,
    register: fn(&Loader) -> Result<(), String>,
) -> c_int {
    // SAFETY: the context is live. `Init` fills in the API, before anything allocates; an older
    // server leaves some of it null, which is checked before any of that is called.
    unsafe {
        if raw::Export_RedisModule_Init(
            context,
            c"agemem".as_ptr(),
            const { get_module_version() },
            raw::REDISMODULE_APIVER_1 as c_int,
        ) != OK
        {
            return ERR;
        }
        let load_configs = raw::RedisModule_LoadConfigs;
        if load_configs.is_none() {
            log_warning("needs Redis 7.0 or later, or Valkey");
            return ERR;
        }
        let mut options = raw::REDISMODULE_OPTIONS_HANDLE_IO_ERRORS
            | raw::REDISMODULE_OPTION_NO_IMPLICIT_SIGNAL_MODIFIED
            | raw::REDISMODULE_OPTIONS_HANDLE_REPL_ASYNC_LOAD;
        let info = api!(RedisModule_GetServerInfo)(context, c"server".as_ptr());
        if !api!(RedisModule_ServerInfoGetFieldC)(info, c"valkey_version".as_ptr()).is_null() {
            options |= VALKEY_HANDLES_SLOT_MIGRATION;
            register_copy_filter(&Context::from_callback(context));
        }
        api!(RedisModule_FreeServerInfo)(context, info);
        api!(RedisModule_SetModuleOptions)(context, options as c_int);
        DETACHED.store(api!(RedisModule_GetDetachedThreadSafeContext)(context), Ordering::Relaxed);
    }
    if argc > 0 {
        log_warning(
            "takes no arguments: give settings as `agemem.<name> <value>` in the configuration",
        );
        return ERR;
    }
    std::panic::set_hook(Box::new(|panic| log_warning(&panic.to_string())));
    match catch_panic(|| {
        register(&Loader(Context::from_callback(context))).inspect_err(|cause| log_warning(cause))
    }) {
        Some(Ok(())) => OK,
        _ => ERR,
    }
}
