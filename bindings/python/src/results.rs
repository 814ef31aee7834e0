//! Converting results.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use agemem_client::binding::Value;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};

use crate::blob::Blob;
use crate::decode::{EntryList, decode_items, decode_json};
use crate::errors::{PyValue, convert_cursor};
use crate::handle::Handle;

/// A class of `agemem._results`, with the parameters of its constructor.
struct ResultClass {
    class: Py<PyAny>,
    parameters: Vec<String>,
}

fn get_result_class(py: Python, name: &'static str) -> PyResult<Arc<ResultClass>> {
    static CLASSES: Mutex<BTreeMap<&str, Arc<ResultClass>>> = Mutex::new(BTreeMap::new());
    if let Some(class) = CLASSES.lock().get(name) {
        return Ok(class.clone());
    }
    let class = py.import("agemem._results")?.getattr(name)?;
    let signature = py.import("inspect")?.call_method1("signature", (&class,))?;
    let parameters = signature.getattr("parameters")?.try_iter()?.map(|name| name?.extract());
    let class =
        ResultClass { parameters: parameters.collect::<PyResult<_>>()?, class: class.unbind() };
    Ok(CLASSES.lock().entry(name).or_insert(class.into()).clone())
}

/// Matches the fields to the constructor's parameters by name, without the cost of keywords.
fn convert_record<'py>(
    py: Python<'py>,
    name: &'static str,
    mut fields: Vec<(&str, Value)>,
) -> PyValue<'py> {
    let ResultClass { class, parameters } = &*get_result_class(py, name)?;
    let get_position = |field: &str| parameters.iter().position(|parameter| parameter == field);
    let is_in_order = |fields: &[(&str, _)]| fields.iter().map(|(field, _)| *field).eq(parameters);
    if !is_in_order(&fields) {
        fields.sort_by_key(|(field, _)| get_position(field));
        if !is_in_order(&fields) {
            return Err(PyTypeError::new_err(format!(
                "{name} has other fields than the client returns"
            )));
        }
    }
    let values = fields.into_iter().map(|(_, value)| convert_result(py, value));
    class.bind(py).call1(PyTuple::new(py, values.collect::<PyResult<Vec<_>>>()?)?)
}

pub(crate) fn convert_result(py: Python<'_>, value: Value) -> PyValue<'_> {
    match value {
        Value::Null | Value::Unsupported(_) | Value::NewEntries(_) | Value::Fields(_) => {
            Ok(py.None().into_bound(py))
        }
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Integer(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Text(text) => text.into_bound_py_any(py),
        Value::Bytes(bytes) => Ok(PyBytes::new(py, &bytes).into_any()),
        Value::Blob(blob) => Blob(blob).into_bound_py_any(py),
        Value::List(values) => {
            let values = values.into_iter().map(|value| convert_result(py, value));
            Ok(PyList::new(py, values.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        Value::Cursor(cursor) => convert_cursor(py, &cursor),
        Value::Time(time) => {
            let seconds = time
                .duration_since(UNIX_EPOCH)
                .map_or_else(|error| -error.duration().as_secs_f64(), |since| since.as_secs_f64());
            seconds.into_bound_py_any(py)
        }
        Value::Json(json) => decode_json(py, json.as_bytes()),
        Value::Record(class_name, fields) => convert_record(py, class_name, fields),
        Value::Entries(list) => EntryList(list).into_bound_py_any(py),
        Value::Items(list) => decode_items(py, &list),
        Value::Receiver(receiver) => Handle::from_receiver(receiver)?.into_bound_py_any(py),
    }
}
