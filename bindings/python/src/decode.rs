//! Decoding entries. The local cache keeps each entry's decoded form, and every read gets its own
//! dicts and lists around the shared strings, so a turn decodes only what is new.

use std::sync::LazyLock;

use agemem_client::{BINARY_MARKER, EntryBody, binding};
use jiter::{PythonParse, StringCacheMode};
use memchr::memmem::Finder;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};

use crate::errors::PyValue;

/// How to make an independent copy of a decoded value.
enum Template {
    /// A string, a number, a constant or bytes.
    Immutable(Py<PyAny>),
    /// A dict, with the keys and templates of its values that are dicts or lists.
    Dict(Py<PyDict>, Vec<(Py<PyAny>, Template)>),
    List(Vec<Template>),
}

impl Template {
    /// Adds the approximate memory of the value and its template to `size_bytes`. Each character of
    /// a string counts as `character_bytes`. The depth is bounded by the parser.
    fn new(value: Bound<PyAny>, character_bytes: usize, size_bytes: &mut usize) -> Self {
        *size_bytes += size_of::<Self>();
        if let Ok(dict) = value.cast_exact::<PyDict>() {
            // A key may be shared with other entries, but is not when the parser's cache misses.
            *size_bytes += 200 + 40 * dict.len();
            let nested = dict
                .iter()
                .map(|(key, value)| (key.unbind(), Self::new(value, character_bytes, size_bytes)));
            let mut nested: Vec<_> =
                nested.filter(|(_, template)| !matches!(template, Self::Immutable(_))).collect();
            nested.shrink_to_fit();
            Self::Dict(dict.clone().unbind(), nested)
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            *size_bytes += 64 + 8 * list.len();
            Self::List(
                list.iter()
                    .map(|element| Self::new(element, character_bytes, size_bytes))
                    .collect(),
            )
        } else {
            let has_length =
                value.is_exact_instance_of::<PyString>() || value.is_exact_instance_of::<PyBytes>();
            *size_bytes +=
                if has_length { 48 + character_bytes * value.len().unwrap_or(0) } else { 16 };
            Self::Immutable(value.unbind())
        }
    }

    fn create_copy<'py>(&self, py: Python<'py>) -> PyValue<'py> {
        match self {
            Self::Immutable(value) => Ok(value.bind(py).clone()),
            Self::Dict(dict, nested) => {
                let copy = dict.bind(py).copy()?;
                nested.iter().try_for_each(|(key, template)| {
                    copy.set_item(key, template.create_copy(py)?)
                })?;
                Ok(copy.into_any())
            }
            Self::List(elements) => {
                let copy = PyList::empty(py);
                elements.iter().try_for_each(|template| copy.append(template.create_copy(py)?))?;
                Ok(copy.into_any())
            }
        }
    }
}

/// The most bytes that Python can use for a character of a string in `json`.
fn get_character_bytes(json: &[u8]) -> usize {
    let escapes =
        memchr::memmem::find_iter(json, br"\u").map(|index| match json.get(index + 2..index + 4) {
            Some(b"00") => 1,
            Some([b'd' | b'D', _]) => 4,
            _ => 2,
        });
    let unescaped = match json.iter().fold(0, |highest, byte| highest.max(*byte)) {
        0xF0.. => 4,
        0xC4.. => 2,
        _ => 1,
    };
    escapes.fold(unescaped, usize::max)
}

/// `None` for what the parser does not accept: lone surrogates, and the very long integers and very
/// deep values that release 0.1 stored.
fn parse_json<'py>(py: Python<'py>, json: &[u8]) -> Option<Bound<'py, PyAny>> {
    // A part of `_BYTES_OBJECT` of `agemem._json`.
    static BYTES_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new("_agemem_bytes__"));
    let value = PythonParse { cache_mode: StringCacheMode::Keys, ..PythonParse::default() }
        .python_parse(py, json)
        .ok()?;
    if BYTES_FINDER.find(json).is_some() { decode_in_python(py, json).ok() } else { Some(value) }
}

fn decode_in_python<'py>(py: Python<'py>, json: &[u8]) -> PyValue<'py> {
    py.import("agemem._json")?.call_method1("decode_without_limits", (PyBytes::new(py, json),))
}

pub(crate) fn decode_json<'py>(py: Python<'py>, json: &[u8]) -> PyValue<'py> {
    parse_json(py, json).map_or_else(|| decode_in_python(py, json), Ok)
}

/// An entry's decoded JSON, or the data of a binary entry.
#[pyfunction]
pub(crate) fn decode_entry<'py>(py: Python<'py>, body: &[u8]) -> PyValue<'py> {
    match body.strip_prefix(&[BINARY_MARKER]) {
        Some(data) => Ok(PyBytes::new(py, data).into_any()),
        None => decode_json(py, body),
    }
}

fn decode_and_cache<'py>(py: Python<'py>, entry: &EntryBody) -> PyValue<'py> {
    let (value, character_bytes) = match entry.as_binary() {
        Some(data) => (Some(PyBytes::new(py, data).into_any()), 1),
        None => (parse_json(py, entry), get_character_bytes(entry)),
    };
    let Some(value) = value else { return decode_json(py, entry) };
    let mut size_bytes = 0;
    let template = Template::new(value, character_bytes, &mut size_bytes);
    let copy = template.create_copy(py);
    entry.set_decoded(template, size_bytes);
    copy
}

/// Entries with copies of their decoded forms that no caller has received yet.
#[derive(Default)]
pub(crate) struct PreparedItems {
    entries: Vec<EntryBody>,
    items: Vec<Py<PyAny>>,
}

impl PreparedItems {
    pub(crate) fn new(py: Python, list: binding::EntryList) -> PyResult<Self> {
        Ok(Self { items: Self::default().collect_items(py, &list)?, entries: list.entries })
    }

    /// The decoded entries of `list`, of which the leading ones come from `self` where they match.
    pub(crate) fn into_list<'py>(self, py: Python<'py>, list: &binding::EntryList) -> PyValue<'py> {
        Ok(PyList::new(py, self.collect_items(py, list)?)?.into_any())
    }

    fn collect_items(self, py: Python, list: &binding::EntryList) -> PyResult<Vec<Py<PyAny>>> {
        let Self { entries, mut items } = self;
        let is_first =
            |entry: &EntryBody| list.entries.first().is_some_and(|first| first.is_clone_of(entry));
        let start = entries.iter().position(is_first).unwrap_or(entries.len());
        let pairs = entries[start..].iter().zip(&list.entries);
        items.drain(..start);
        items.truncate(pairs.take_while(|(prepared, entry)| prepared.is_clone_of(entry)).count());
        items.reserve_exact(list.entries.len() - items.len());

        let mut has_attached = false;
        let decoded = list.entries[items.len()..].iter().try_for_each(|entry| {
            let item = match entry.get_decoded::<Template>() {
                Some(template) => template.create_copy(py),
                None if list.is_cached() => {
                    has_attached = true;
                    decode_and_cache(py, entry)
                }
                None => decode_entry(py, entry),
            };
            item.map(|item| items.push(item.unbind()))
        });
        if has_attached {
            list.record_decoded();
        }
        decoded.map(|()| items)
    }
}

pub(crate) fn decode_items<'py>(py: Python<'py>, list: &binding::EntryList) -> PyValue<'py> {
    PreparedItems::default().into_list(py, list)
}

/// The entries of a result, which are converted on demand.
#[pyclass(frozen, module = "agemem._native")]
pub(crate) struct EntryList(pub(crate) binding::EntryList);

#[pymethods]
impl EntryList {
    fn copy_bodies<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyBytes>> {
        self.0.entries.iter().map(|entry| PyBytes::new(py, entry)).collect()
    }

    fn decode_items<'py>(&self, py: Python<'py>) -> PyValue<'py> {
        decode_items(py, &self.0)
    }
}
