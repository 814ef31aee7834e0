//! Every `unsafe` block and raw Redis call, behind a safe API. This layer imports nothing from the
//! rest of the module, which plugs into it through traits.
//!
//! The server runs callbacks one at a time under its global lock, except `free`, which may run on a
//! background thread. Opening or deleting a key can call back into the module, so no lock may be
//! held across either. Every callback catches panics, which would otherwise abort the server.

/// A function of the module API, which the server resolves when it loads the module. Use it only for
/// functions that Redis 7.0 has. Reading one needs an `unsafe` block.
macro_rules! api {
    ($name:ident) => {
        (redis_module::raw::$name.unwrap_unchecked())
    };
}

mod alloc;
mod args;
mod blocking;
mod command;
mod config;
mod context;
mod data_type;
mod error;
mod ffi;
mod key;
mod loader;
mod record;
mod replication;
mod reply;
mod selected_db;
mod server;
mod spec;
mod type_callbacks;

pub(crate) use args::Args;
pub(crate) use blocking::{BlockedClient, ReplyFn, TimerTask, start_timer, take_disconnect_flag};
pub(crate) use command::Command;
pub(crate) use config::{Config, ConfigKind};
pub(crate) use context::{Arg, Context, OwnedString, get_memory_usage_ratio, get_time};
pub(crate) use data_type::{DataType, Footprint};
pub(crate) use error::{Error, Result};
pub(crate) use key::Key;
pub(crate) use loader::{Loader, export_module, load_module};
pub(crate) use reply::Field;
pub(crate) use server::EventHandler;
pub(crate) use spec::{Access, Kind, Param, Spec};
