//! Context windows: selection, message formats, signed reasoning and token estimates.

mod conversation;
mod formats;
mod history;
mod parsing;
mod properties;
mod reasoning;
mod recordings;
mod selection;
mod tokens;
