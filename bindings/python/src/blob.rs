//! A serialized value of a checkpoint, which crosses to Python without a copy.

use agemem_client::checkpoint;
use pyo3::prelude::*;

#[pyclass(frozen, eq, hash, module = "agemem._native")]
#[derive(PartialEq, Hash)]
pub(crate) struct Blob(pub(crate) checkpoint::Blob);

#[pymethods]
impl Blob {
    #[new]
    fn new(type_name: &str, data: &[u8]) -> Self {
        Self(checkpoint::Blob::new(type_name, data.to_vec()))
    }

    fn copy_parts(&self) -> (&str, &[u8]) {
        (self.0.get_type(), self.0.get_data())
    }

    fn __len__(&self) -> usize {
        self.0.get_data().len()
    }

    fn __bool__(&self) -> bool {
        true
    }
}
