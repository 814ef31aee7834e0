//! `agemem._native`: converts Python values for the client's table of calls, and lets a thread or an
//! event loop wait for a call.

mod arguments;
mod blob;
mod call;
mod decode;
mod encode;
mod errors;
mod event_loop;
mod handle;
mod logging;
mod results;
mod runtime;
mod servers;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        blob::Blob,
        call::{Call, close_all_clients},
        decode::{EntryList, decode_entry},
        encode::{encode_entries, encode_json},
        event_loop::{CompletionQueue, LoopPoller},
        handle::{Handle, create_client},
        servers::DevelopmentServers,
    };

    #[pymodule_init]
    fn initialize_module(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::logging::capture_warnings();
        pyo3::types::PyModuleMethods::add(module, "__version__", env!("CARGO_PKG_VERSION"))
    }
}
