//! Converting errors to exceptions.

use agemem_client::binding::ArgumentError;
use agemem_client::{Cursor, Error};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub(crate) type PyValue<'py> = PyResult<Bound<'py, PyAny>>;

pub(crate) fn convert_cursor<'py>(py: Python<'py>, cursor: &Cursor) -> PyValue<'py> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    CLASS.import(py, "agemem._results", "Cursor")?.call1((cursor.as_str(),))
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
