//! Converting arguments.

use agemem_client::binding::{Arguments, MAX_ARGUMENT_DEPTH, Value};
use agemem_client::{Bytes, Error};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::blob::Blob;
use crate::encode::EncodedEntries;
use crate::errors::convert_error;

/// An argument that is `...` counts as omitted.
pub(crate) fn convert_arguments(arguments: &Bound<PyDict>) -> PyResult<Arguments> {
    convert_fields(arguments, 0).map(Arguments)
}

fn convert_fields(fields: &Bound<PyDict>, depth: usize) -> PyResult<Vec<(String, Value)>> {
    let omitted = fields.py().Ellipsis();
    // A copy, since converting a number can run code that changes the dict.
    let given: Vec<_> = fields.iter().filter(|(_, value)| !value.is(&omitted)).collect();
    given
        .iter()
        .map(|(name, value)| Ok((name.extract()?, convert_argument(value, depth)?)))
        .collect()
}

fn convert_argument(value: &Bound<PyAny>, depth: usize) -> PyResult<Value> {
    Ok(if value.is_none() {
        Value::Null
    } else if let Ok(blob) = value.cast_exact::<Blob>() {
        Value::Blob(blob.get().0.clone())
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
    } else if depth > MAX_ARGUMENT_DEPTH {
        return Err(PyTypeError::new_err(format!(
            "an argument has more than {MAX_ARGUMENT_DEPTH} levels"
        )));
    } else if value.is_instance_of::<PyList>() || value.is_exact_instance_of::<PyTuple>() {
        Value::List(
            value
                .try_iter()?
                .map(|element| convert_argument(&element?, depth + 1))
                .collect::<PyResult<_>>()?,
        )
    } else if let Ok(fields) = value.cast::<PyDict>() {
        Value::Fields(convert_fields(fields, depth + 1)?)
    } else if let Ok(number) =
        value.extract::<i64>().map(Value::Integer).or_else(|_| value.extract().map(Value::Float))
    {
        // NumPy scalars and other types with `__index__` or `__float__`.
        number
    } else {
        Value::Unsupported(value.get_type().name()?.to_string())
    })
}
