//! Passes the client's warnings to the logger `agemem`, on the next thread that finishes a call.

use std::io::Write;
use std::sync::mpsc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing_subscriber::filter::LevelFilter;

const MAX_QUEUED_WARNINGS: usize = 256;

static WARNINGS: Mutex<Option<mpsc::Receiver<Vec<u8>>>> = Mutex::new(None);

struct QueueWriter(mpsc::SyncSender<Vec<u8>>);

impl Write for QueueWriter {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let _ = self.0.try_send(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub(crate) fn capture_warnings() {
    let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_WARNINGS);
    *WARNINGS.lock() = Some(receiver);
    let subscriber = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN).without_time();
    let _ = subscriber
        .with_level(false)
        .with_target(false)
        .with_writer(move || QueueWriter(sender.clone()))
        .try_init();
}

pub(crate) fn log_warnings(py: Python) -> PyResult<()> {
    let lines: Vec<_> = WARNINGS.lock().iter().flat_map(|queue| queue.try_iter()).collect();
    for line in lines {
        let logger = py.import("logging")?.call_method1("getLogger", ("agemem",))?;
        logger.call_method1("warning", ("%s", String::from_utf8_lossy(&line).trim()))?;
    }
    Ok(())
}
