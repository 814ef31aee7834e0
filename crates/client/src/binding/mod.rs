//! What every language binding shares: one table of calls, whose arguments and results are named
//! [`Value`]s. A binding converts values, and waits for the call in its own way.

mod arguments;
mod calls;
mod checkpoints;
mod dispatch;
mod handle;
mod parameters;
mod results;
mod value;

pub use agemem_postgres::SocketPoller;
pub use agemem_postgres::environment::set_variable_reader;
pub use arguments::{ArgumentError, Arguments};
pub use calls::CallFuture;
pub use dispatch::{ItemPrediction, list_calls};
pub use handle::{HandlePath, SharedClients};
pub use parameters::convert_memory_attributes;
pub use value::{EntryList, MAX_ARGUMENT_DEPTH, Receiver, Value};
