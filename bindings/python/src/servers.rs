//! The private servers of the pytest plugin.

use std::io;

use parking_lot::RwLock;
use pyo3::prelude::*;

/// A private Postgres and Redis. Failures raise `OSError`.
#[pyclass(frozen, module = "agemem._native")]
pub(crate) struct DevelopmentServers(RwLock<Option<agemem_servers::DevelopmentServers>>);

impl DevelopmentServers {
    fn use_servers<T: Send>(
        &self,
        py: Python<'_>,
        operation: impl FnOnce(&agemem_servers::DevelopmentServers) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let create_error = || io::Error::other("the servers have been stopped");
        py.detach(|| operation(self.0.read().as_ref().ok_or_else(create_error)?))
    }
}

#[pymethods]
impl DevelopmentServers {
    #[new]
    fn new(py: Python<'_>) -> io::Result<Self> {
        let servers = py.detach(|| agemem_servers::DevelopmentServers::start(None))?;
        Ok(Self(RwLock::new(Some(servers))))
    }

    fn get_database_url(&self, py: Python<'_>, database: &str) -> io::Result<String> {
        self.use_servers(py, |servers| Ok(servers.get_database_url(database)))
    }

    fn get_redis_url(&self, py: Python<'_>) -> io::Result<String> {
        self.use_servers(py, |servers| Ok(servers.get_redis_url()))
    }

    fn has_module(&self, py: Python<'_>) -> io::Result<bool> {
        self.use_servers(py, |servers| Ok(servers.get_module_path().is_some()))
    }

    fn create_database(&self, py: Python<'_>) -> io::Result<String> {
        self.use_servers(py, |servers| servers.create_database())
    }

    fn drop_database(&self, py: Python<'_>, name: &str) -> io::Result<()> {
        self.use_servers(py, |servers| servers.drop_database(name))
    }

    fn stop_servers(&self, py: Python<'_>) {
        py.detach(|| *self.0.write() = None);
    }
}
