//! The queue through which the updates of many requests reach one Python thread or event loop.
//!
//! Senders never take the GIL, so the interpreter may exit while they run. An event loop learns of
//! updates from a socket that becomes readable.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;

use crate::update::Update;
use crate::wait::wait;

struct Shared {
    updates: Mutex<Vec<Update>>,
    has_updates: Condvar,
    /// One byte is written here when `updates` stops being empty, and read when they are taken.
    wakeup_writer: UnixStream,
    wakeup_reader: UnixStream,
}

#[derive(Clone)]
#[pyclass(frozen, skip_from_py_object, module = "tapetum._native")]
pub struct Queue(Arc<Shared>);

impl Queue {
    fn lock(&self) -> MutexGuard<'_, Vec<Update>> {
        let updates = self.0.updates.lock();
        updates.unwrap_or_else(PoisonError::into_inner)
    }

    pub fn send(&self, update: Update) {
        let mut updates = self.lock();
        if updates.is_empty() {
            // The socket is empty and its reader is open, so the write succeeds.
            let _ = (&self.0.wakeup_writer).write_all(&[0]);
            self.0.has_updates.notify_one();
        }
        updates.push(update);
    }

    /// Gives `None` if no update has come in that time.
    fn take_within(&self, timeout: Duration) -> Option<Vec<Update>> {
        let has_updates = &self.0.has_updates;
        let waited = has_updates.wait_timeout_while(self.lock(), timeout, |all| all.is_empty());
        let (mut updates, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if updates.is_empty() {
            return None;
        }
        let _ = (&self.0.wakeup_reader).read_exact(&mut [0]);
        Some(std::mem::take(&mut *updates))
    }
}

#[pymethods]
impl Queue {
    #[new]
    fn new() -> PyResult<Self> {
        let (wakeup_writer, wakeup_reader) = UnixStream::pair()?;
        wakeup_reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Shared {
            updates: Mutex::default(),
            has_updates: Condvar::new(),
            wakeup_writer,
            wakeup_reader,
        })))
    }

    fn take(&self) -> Vec<Update> {
        self.take_within(Duration::ZERO).unwrap_or_default()
    }

    fn wait(&self, py: Python<'_>) -> PyResult<Vec<Update>> {
        wait(py, |timeout| self.take_within(timeout))
    }

    fn fileno(&self) -> RawFd {
        self.0.wakeup_reader.as_raw_fd()
    }
}
