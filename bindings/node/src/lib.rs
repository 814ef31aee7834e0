//! The native part of the npm package: converts JavaScript values for the client's table of calls,
//! and tells the event loop when a call has ended.

mod arguments;
pub mod bridge;
pub mod handle;
mod hooks;
mod results;
mod runtime;
mod templates;
mod ttl;
