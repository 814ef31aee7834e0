//! The rules of agemem. Nothing here does I/O, reads a clock or draws a random number: time and
//! draws are arguments, so the module, the client and the simulator all run the same code.

pub mod adaptive;
pub mod checkpoint;
mod codec;
mod credentials;
pub mod cursor;
pub mod entry;
pub mod fence;
mod formats;
pub mod health;
pub mod memory;
pub mod packed;
pub mod pressure;
pub mod session;
pub mod simulate;
mod tokens;
pub mod ttl;
pub mod window;

/// Milliseconds: a duration, or an instant counted from the Unix epoch.
pub type Millis = u64;

/// Input that breaks a rule. The message names the cause.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidInput(pub String);

impl InvalidInput {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

/// The first 64 bytes of an input value, escaped and quoted for an error message.
pub fn quote_value(value: &[u8]) -> String {
    let ellipsis = if value.len() > 64 { "..." } else { "" };
    format!("'{}{ellipsis}'", value[..value.len().min(64)].escape_ascii())
}
