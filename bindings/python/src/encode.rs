//! Encoding Python values as entries. JSON's own types come out as compact `json.dumps` writes them
//! without `ensure_ascii`, nested bytes in base64, and all others as Pydantic serializes them.

use std::io::Write;

use agemem_client::{Error, NewEntry};
use agemem_core::entry::{MAX_BYTES, MAX_DEPTH};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{
    PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple, PyType,
};

use crate::errors::convert_error;

fn to_invalid_error(py: Python, message: impl Into<String>) -> PyErr {
    convert_error(py, Error::Invalid(message.into()))
}

/// Calls a function of `agemem._json`.
fn call_fallback<'py>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    value.py().import(intern!(value.py(), "agemem._json"))?.call_method1(name, (value,))
}

fn write_value(output: &mut Vec<u8>, value: &Bound<PyAny>, depth: usize) -> PyResult<()> {
    let py = value.py();
    if depth > MAX_DEPTH {
        return Err(to_invalid_error(
            py,
            format!("a value is nested deeper than {MAX_DEPTH} levels, or contains itself"),
        ));
    } else if output.len() > MAX_BYTES {
        return Err(to_invalid_error(py, "a value is larger than the limit of 64 MiB"));
    }
    if let Ok(text) = value.cast::<PyString>() {
        match text.to_str() {
            Ok(text) => serde_json::to_writer(output, text).map_err(std::io::Error::from)?,
            Err(_) => {
                output.extend_from_slice(call_fallback("encode_surrogates", value)?.extract()?)
            }
        }
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        // A copy of the items, since serializing a value can run code that changes the dict.
        write_sequence(output, b"{}", dict.iter().collect::<Vec<_>>(), |output, (key, value)| {
            let key = if key.is_instance_of::<PyString>() {
                key
            } else {
                call_fallback("convert_key", &key)?
            };
            write_value(output, &key, depth)?;
            output.push(b':');
            write_value(output, &value, depth + 1)
        })?;
    } else if let Ok(list) = value.cast::<PyList>() {
        write_sequence(output, b"[]", list.iter(), |output, element| {
            write_value(output, &element, depth + 1)
        })?;
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        write_sequence(output, b"[]", tuple.iter(), |output, element| {
            write_value(output, &element, depth + 1)
        })?;
    } else if value.is_none() {
        output.extend_from_slice(b"null");
    } else if let Ok(flag) = value.cast::<PyBool>() {
        write!(output, "{}", flag.is_true())?;
    } else if value.is_instance_of::<PyInt>() {
        match value.extract::<i64>() {
            Ok(number) => write!(output, "{number}")?,
            Err(_) => {
                output.extend_from_slice(call_fallback("encode_large_integer", value)?.extract()?)
            }
        }
    } else if let Ok(number) = value.cast::<PyFloat>().map(|number| number.value()) {
        if !number.is_finite() {
            return Err(to_invalid_error(
                py,
                format!("a value holds {number}, which JSON cannot represent"),
            ));
        }
        output.extend_from_slice(PyFloat::new(py, number).repr()?.to_str()?.as_bytes());
    } else if value.is_instance_of::<PyBytes>() {
        output.extend_from_slice(call_fallback("encode_bytes", value)?.extract()?);
    } else {
        write_value(output, &call_fallback("convert_object", value)?, depth)?;
    }
    Ok(())
}

fn write_sequence<T>(
    output: &mut Vec<u8>,
    brackets: &[u8; 2],
    elements: impl IntoIterator<Item = T>,
    write_element: impl Fn(&mut Vec<u8>, T) -> PyResult<()>,
) -> PyResult<()> {
    output.push(brackets[0]);
    for (index, element) in elements.into_iter().enumerate() {
        if index > 0 {
            output.push(b',');
        }
        write_element(output, element)?;
    }
    output.push(brackets[1]);
    Ok(())
}

/// `bytes` and `str` are JSON text, and are stored as they are. Anything else is serialized.
fn encode_body(value: &Bound<PyAny>) -> PyResult<Vec<u8>> {
    if let Ok(bytes) = value.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    } else if let Ok(text) = value.cast::<PyString>() {
        // The error handler turns a lone surrogate into its JSON escape.
        let escape_surrogates = |_| {
            text.call_method1("encode", ("utf-8", "backslashreplace"))?
                .extract::<&[u8]>()
                .map(Into::into)
                .map_err(Into::into)
        };
        return text.to_str().map(Into::into).or_else(escape_surrogates);
    }
    let mut output = Vec::with_capacity(256);
    write_value(&mut output, value, 0)?;
    Ok(output)
}

/// Encodes one value as an entry's body is.
#[pyfunction]
pub(crate) fn encode_json<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    Ok(PyBytes::new(value.py(), &encode_body(value)?))
}

fn encode_entry(value: &Bound<PyAny>, entry_class: &Bound<PyType>) -> PyResult<NewEntry> {
    if value.is_exact_instance_of::<PyDict>() || !value.is_instance(entry_class)? {
        return Ok(NewEntry::new(encode_body(value)?));
    }
    let py = value.py();
    let body = value.getattr(intern!(py, "body"))?;
    let mut entry = match value.getattr(intern!(py, "binary"))?.is_truthy()? {
        true => NewEntry::from_binary(
            body.cast::<PyBytes>()
                .map_err(|_| PyTypeError::new_err("the body of a binary Entry must be bytes"))?
                .as_bytes(),
        ),
        false => NewEntry::new(encode_body(&body)?),
    };
    entry.id = value.getattr(intern!(py, "id"))?.extract()?;
    entry.tokens = value.getattr(intern!(py, "tokens"))?.extract()?;
    entry.pinned = value.getattr(intern!(py, "pinned"))?.is_truthy()?;
    Ok(entry)
}

/// The entries of one call.
#[pyclass(frozen, module = "agemem._native")]
pub(crate) struct EncodedEntries(Mutex<Vec<NewEntry>>);

impl EncodedEntries {
    pub(crate) fn take_entries(&self) -> Vec<NewEntry> {
        std::mem::take(&mut self.0.lock())
    }
}

/// Consumes `entries` only up to the limits of one call.
#[pyfunction]
pub(crate) fn encode_entries(entries: &Bound<PyAny>) -> PyResult<EncodedEntries> {
    static ENTRY_CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = entries.py();
    let entry_class = ENTRY_CLASS.import(py, "agemem._arguments", "Entry")?;
    let is_single_entry = || {
        let is_text = entries.is_instance_of::<PyString>() || entries.is_instance_of::<PyBytes>();
        Ok::<_, PyErr>(
            is_text
                || entries.cast::<PyMapping>().is_ok()
                || entries.is_instance(entry_class)?
                || entries.hasattr("model_dump")?,
        )
    };
    if !entries.is_instance_of::<PyList>() && is_single_entry()? {
        return Err(to_invalid_error(py, "entries must be a list of entries, not one entry"));
    }
    let (mut encoded, mut byte_count) = (Vec::new(), 0);
    for entry in entries.try_iter()? {
        byte_count += encoded.push_mut(encode_entry(&entry?, entry_class)?).get_data_length();
        NewEntry::check_call_size(encoded.len(), byte_count)
            .map_err(|error| convert_error(py, error))?;
    }
    Ok(EncodedEntries(Mutex::new(encoded)))
}
