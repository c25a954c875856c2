//! Waits that release the GIL, and that Ctrl-C interrupts.

use std::fmt::Display;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// How long a wait goes without looking for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// Templates are compiled by recursion, so the thread that loads a model needs a large stack.
const STACK_BYTES: usize = 64 << 20;

/// Calls `poll` until it gives a value. Each call may block for the time that it is given.
pub fn wait<T: Send>(
    py: Python<'_>,
    mut poll: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<T> {
    loop {
        py.check_signals()?;
        if let Some(value) = py.detach(|| poll(SIGNAL_INTERVAL)) {
            return Ok(value);
        }
    }
}

/// Runs work that cannot be interrupted on a thread of its own, which Ctrl-C leaves behind. The
/// work's error becomes a `ValueError`.
pub fn in_background<T: Send + 'static, E: Display>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(move || {
        let result = work().map_err(|error| format!("{error:#}"));
        // After Ctrl-C there is no receiver, and the result is dropped.
        let _ = sender.send(result);
    })?;
    wait(py, move |timeout| match receiver.recv_timeout(timeout) {
        Ok(result) => Some(result.map_err(PyValueError::new_err)),
        Err(RecvTimeoutError::Timeout) => None,
        Err(RecvTimeoutError::Disconnected) => {
            Some(Err(PyRuntimeError::new_err("tapetum has panicked")))
        }
    })?
}
