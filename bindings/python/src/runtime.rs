//! What belongs to one process: the Tokio runtime, and what is built on it. Its thread never takes
//! the GIL, so neither a fork nor the interpreter's exit can catch it there.

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Handle, Runtime};

/// A value that is created again after a fork. The parent's is never dropped in the child, where its
/// threads are gone and its connections are still the parent's.
pub(crate) struct PerProcess<T>(Mutex<Option<(u32, T)>>);

impl<T> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Callers hold the GIL, so no fork happens while the lock is held.
    pub(crate) fn get_or_create<R, E>(
        &self,
        create_value: impl FnOnce() -> Result<T, E>,
        read_value: impl FnOnce(&T) -> R,
    ) -> Result<R, E> {
        let (mut slot, pid) = (self.0.lock(), std::process::id());
        std::mem::forget(slot.take_if(|(creator_pid, _)| *creator_pid != pid));
        match &*slot {
            Some((_, value)) => Ok(read_value(value)),
            None => Ok(read_value(&slot.insert((pid, create_value()?)).1)),
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        std::mem::forget(
            self.0.get_mut().take_if(|(creator_pid, _)| *creator_pid != std::process::id()),
        );
    }
}

pub(crate) fn get_runtime() -> PyResult<Handle> {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new();
    let create_runtime =
        || Builder::new_multi_thread().worker_threads(1).thread_name("agemem").enable_all().build();
    Ok(RUNTIME.get_or_create(create_runtime, |runtime| runtime.handle().clone())?)
}
