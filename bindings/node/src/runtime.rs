//! What all JavaScript threads of a process share: the Tokio runtime and the queue of warnings.

use std::io::Write;
use std::sync::LazyLock;

use agemem_client::{Error, Result};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tracing_subscriber::filter::LevelFilter;

const MAX_QUEUED_WARNINGS: usize = 256;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct WarningWriter;

impl Write for WarningWriter {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let mut warnings = WARNINGS.lock();
        if warnings.len() < MAX_QUEUED_WARNINGS {
            warnings.push(String::from_utf8_lossy(line).trim().into());
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The warnings that the client has logged since the last call.
pub(crate) fn take_warnings() -> Vec<String> {
    std::mem::take(&mut WARNINGS.lock())
}

/// Starts the runtime on first use. Its thread does not keep the process alive.
pub(crate) fn get_runtime() -> Result<&'static Runtime> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        let subscriber = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN).without_time();
        let subscriber = subscriber.with_level(false).with_target(false);
        let _ = subscriber.with_writer(|| WarningWriter).try_init();
        Builder::new_multi_thread().worker_threads(1).thread_name("agemem").enable_all().build()
    });
    RUNTIME.as_ref().map_err(|cause| Error::Internal(format!("cannot start the runtime: {cause}")))
}
