//! Converting arguments, results and errors.

use std::time::UNIX_EPOCH;

use agemem_client::binding::{ArgumentError, Value};
use agemem_client::{Bytes, Cursor, Error};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::decode::{EntryList, decode_items, decode_json};
use crate::encode::EncodedEntries;
use crate::handle::Handle;

pub(crate) type PyValue<'py> = PyResult<Bound<'py, PyAny>>;

/// A class of `agemem._results`.
pub(crate) fn get_result_class<'py>(py: Python<'py>, name: &str) -> PyValue<'py> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    MODULE
        .get_or_try_init(py, || py.import("agemem._results").map(Bound::unbind))?
        .bind(py)
        .getattr(name)
}

pub(crate) fn convert_argument(value: &Bound<PyAny>) -> PyResult<Value> {
    Ok(if value.is_none() {
        Value::Null
    } else if let Ok(text) = value.cast::<PyString>() {
        let message = "a string argument holds a lone surrogate, which UTF-8 cannot encode";
        Value::Text(
            text.to_str()
                .map_err(|_| convert_error(value.py(), Error::Invalid(message.into())))?
                .into(),
        )
    } else if let Ok(entries) = value.cast::<EncodedEntries>() {
        Value::NewEntries(entries.get().take_entries())
    } else if let Ok(flag) = value.cast::<PyBool>() {
        Value::Bool(flag.is_true())
    } else if value.is_instance_of::<PyInt>() {
        Value::Integer(value.extract()?)
    } else if value.is_instance_of::<PyFloat>() {
        Value::Float(value.extract()?)
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        Value::Bytes(Bytes::copy_from_slice(bytes.as_bytes()))
    } else if let Ok(list) = value.cast::<PyList>() {
        let convert_element = |element: Bound<PyAny>| match element.is_instance_of::<PyList>() {
            true => Ok(Value::List(Vec::new())),
            false => convert_argument(&element),
        };
        Value::List(list.iter().map(convert_element).collect::<PyResult<_>>()?)
    } else if let Ok(number) =
        value.extract::<i64>().map(Value::Integer).or_else(|_| value.extract().map(Value::Float))
    {
        // NumPy scalars and other types with `__index__` or `__float__`.
        number
    } else {
        Value::Unsupported(value.get_type().name()?.to_string())
    })
}

fn convert_cursor<'py>(py: Python<'py>, cursor: &Cursor) -> PyValue<'py> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    CLASS.import(py, "agemem._results", "Cursor")?.call1((cursor.as_str(),))
}

pub(crate) fn convert_result(py: Python<'_>, value: Value) -> PyValue<'_> {
    let convert_values = |values: &mut dyn Iterator<Item = Value>| {
        values.map(|value| convert_result(py, value)).collect::<PyResult<Vec<_>>>()
    };
    match value {
        Value::Null | Value::Unsupported(_) | Value::NewEntries(_) => Ok(py.None().into_bound(py)),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Integer(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Text(text) => text.into_bound_py_any(py),
        Value::Bytes(bytes) => Ok(PyBytes::new(py, &bytes).into_any()),
        Value::List(values) => {
            Ok(PyList::new(py, convert_values(&mut values.into_iter())?)?.into_any())
        }
        Value::Cursor(cursor) => convert_cursor(py, &cursor),
        Value::Time(time) => {
            let seconds = time
                .duration_since(UNIX_EPOCH)
                .map_or_else(|error| -error.duration().as_secs_f64(), |since| since.as_secs_f64());
            seconds.into_bound_py_any(py)
        }
        Value::Json(json) => decode_json(py, json.as_bytes()),
        Value::Record(class_name, fields) => {
            let values = convert_values(&mut fields.into_iter().map(|(_, value)| value))?;
            get_result_class(py, class_name)?.call1(PyTuple::new(py, values)?)
        }
        Value::Entries(list) => EntryList(list).into_bound_py_any(py),
        Value::Items(list) => decode_items(py, &list),
        Value::Receiver(receiver) => Handle::from_receiver(receiver)?.into_bound_py_any(py),
    }
}

pub(crate) fn convert_error(py: Python, error: Error) -> PyErr {
    let create_exception = || {
        let class = py.import("agemem._errors")?.getattr(error.kind().get_class_name())?;
        match &error {
            Error::Conflict { current, .. } => {
                class.call1((error.to_string(), convert_cursor(py, current)?))
            }
            Error::VersionConflict { current } => class.call1((error.to_string(), current)),
            _ => class.call1((error.to_string(),)),
        }
    };
    create_exception().map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn convert_argument_error(py: Python, error: ArgumentError) -> PyErr {
    match error {
        ArgumentError::WrongType(message) => PyTypeError::new_err(message),
        ArgumentError::OutOfRange(message) => PyOverflowError::new_err(message),
        ArgumentError::Invalid(error) => convert_error(py, error),
    }
}
