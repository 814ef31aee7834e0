//! One call of the client. Its first poll, which sends its request, runs on the caller's thread. The
//! rest runs on the runtime's thread, which wakes the caller once, with the result, unless a
//! [`LoopPoller`] receives the response.

use std::sync::Arc;
use std::time::Duration;

use agemem_client::binding::{CallFuture, ItemPrediction, Value};
use async_task::Task;
use parking_lot::{Condvar, Mutex};
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio::runtime::Handle;

use crate::arguments::convert_arguments;
use crate::decode::PreparedItems;
use crate::errors::{PyValue, convert_argument_error, convert_error};
use crate::event_loop::{CompletionQueue, LoopPoller, schedule_poll};
use crate::handle::{Handle as ReceiverHandle, prepare_closing};
use crate::logging::log_warnings;
use crate::results::convert_result;
use crate::runtime::get_runtime;

/// How often a blocked thread checks for Ctrl-C.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
struct ResultSlot {
    result: Mutex<Option<agemem_client::Result<Value>>>,
    is_filled: Condvar,
}

enum CallState {
    Prepared(CallFuture),
    /// Dropping the task cancels the call.
    Running(#[expect(dead_code, reason = "it is held to be dropped")] Task<()>),
    Finished,
}

#[pyclass(frozen, module = "agemem._native")]
pub(crate) struct Call {
    runtime: Handle,
    state: Mutex<CallState>,
    slot: Arc<ResultSlot>,
    prediction: Option<ItemPrediction>,
    prepared_items: Mutex<PreparedItems>,
}

impl Call {
    fn from_future(
        runtime: Handle,
        future: CallFuture,
        prediction: Option<ItemPrediction>,
    ) -> Self {
        let state = Mutex::new(CallState::Prepared(future));
        Self { runtime, state, slot: Arc::default(), prediction, prepared_items: Mutex::default() }
    }

    /// Uses the wait for Postgres to copy the items that the call will probably return.
    fn prepare_items(&self, py: Python) -> PyResult<()> {
        let Some(list) = self.prediction.as_ref().and_then(ItemPrediction::get_entries) else {
            return Ok(());
        };
        match PreparedItems::new(py, list) {
            Ok(prepared_items) => *self.prepared_items.lock() = prepared_items,
            // An entry that cannot be decoded may be outdated, or belong to another owner.
            Err(error) if error.is_instance_of::<PyException>(py) => {}
            Err(error) => {
                self.cancel_call();
                return Err(error);
            }
        }
        Ok(())
    }

    fn start_task(&self, on_completion: impl FnOnce(&ResultSlot) + Send + 'static) {
        let CallState::Prepared(future) =
            std::mem::replace(&mut *self.state.lock(), CallState::Finished)
        else {
            return;
        };
        let (slot, runtime) = (self.slot.clone(), self.runtime.clone());
        let run_call = async move {
            let result = future.await;
            *slot.result.lock() = Some(result);
            on_completion(&slot);
        };
        let (runnable, task) =
            async_task::spawn(run_call, move |runnable| schedule_poll(&runtime, runnable));
        *self.state.lock() = CallState::Running(task);
        let _runtime_context = self.runtime.enter();
        runnable.run();
    }

    /// Returns whether the result has arrived.
    fn wait_for_slot(&self) -> bool {
        let mut result = self.slot.result.lock();
        self.slot.is_filled.wait_while_for(
            &mut result,
            |result| result.is_none(),
            SIGNAL_CHECK_INTERVAL,
        );
        result.is_some()
    }
}

#[pymethods]
impl Call {
    /// The call `name` of the client's table, unstarted.
    #[new]
    fn new(
        py: Python,
        handle: &ReceiverHandle,
        name: &str,
        arguments: &Bound<PyDict>,
    ) -> PyResult<Self> {
        let arguments = convert_arguments(arguments)?;
        let (receiver, runtime) = handle.get_receiver(py)?;
        let prediction = receiver.predict_items(name, &arguments);
        let future = receiver
            .prepare_call(name, arguments)
            .map_err(|error| convert_argument_error(py, error))?;
        Ok(Self::from_future(runtime, future, prediction))
    }

    /// Runs the call, and blocks without the GIL until it ends. Ctrl-C cancels it.
    fn run_blocking<'py>(&self, py: Python<'py>) -> PyValue<'py> {
        let mut is_done = py.detach(|| {
            self.start_task(|slot| _ = slot.is_filled.notify_one());
            // A prediction is prepared under the GIL, before the first wait.
            self.prediction.is_none() && self.wait_for_slot()
        });
        self.prepare_items(py)?;
        while !is_done {
            py.check_signals().inspect_err(|_| self.cancel_call())?;
            is_done = py.detach(|| self.wait_for_slot());
        }
        self.take_result(py)
    }

    /// Starts the call, and adds `token` to the queue when it ends. With `poller`, the caller's event
    /// loop waits for the response of Postgres.
    #[pyo3(signature = (queue, token, poller = None))]
    fn start_call(
        &self,
        py: Python,
        queue: &CompletionQueue,
        token: u64,
        poller: Option<&LoopPoller>,
    ) -> PyResult<()> {
        let sender = queue.sender.clone();
        let start_task = || self.start_task(move |_| sender.push_token(token));
        let Some(poller) = poller else {
            start_task();
            return Ok(());
        };
        poller.sockets.run_scoped(start_task);
        self.prepare_items(py)
    }

    /// The result of a call that has ended.
    fn take_result<'py>(&self, py: Python<'py>) -> PyValue<'py> {
        let result = self
            .slot
            .result
            .lock()
            .take()
            .ok_or_else(|| PyRuntimeError::new_err("the call has not ended"))?;
        log_warnings(py)?;
        let prepared_items = std::mem::take(&mut *self.prepared_items.lock());
        match result.map_err(|error| convert_error(py, error))? {
            Value::Items(list) => prepared_items.into_list(py, &list),
            value => convert_result(py, value),
        }
    }

    fn cancel_call(&self) {
        let _runtime_context = self.runtime.enter();
        let _state = std::mem::replace(&mut *self.state.lock(), CallState::Finished);
    }
}

/// Finishes the pending work of every client of this process.
#[pyfunction]
pub(crate) fn close_all_clients(py: Python) -> PyResult<()> {
    let Some(future) = prepare_closing() else { return Ok(()) };
    Call::from_future(get_runtime()?, future, None).run_blocking(py).map(drop)
}
