//! `tapetum._native`. `_native.pyi` documents it.

use std::ffi::OsString;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use tapetum::internal::{self, Embedded, Part};
use tapetum_media::Picture;

/// How long a wait goes without looking for Ctrl-C.
const PATIENCE: Duration = Duration::from_millis(50);
/// Templates are compiled by recursion.
const STACK_BYTES: usize = 64 << 20;

fn wait<T: Send>(py: Python<'_>, mut poll: impl FnMut() -> Option<T> + Send) -> PyResult<T> {
    loop {
        py.check_signals()?;
        if let Some(result) = py.detach(&mut poll) {
            return Ok(result);
        }
    }
}

/// Runs work that cannot be interrupted on a thread of its own, which Ctrl-C leaves behind.
fn in_background<T: Send + 'static, E: std::fmt::Display>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(move || {
        drop(sender.send(work().map_err(|error| PyValueError::new_err(format!("{error:#}")))))
    })?;
    wait(py, move || match receiver.recv_timeout(PATIENCE) {
        Err(RecvTimeoutError::Timeout) => None,
        received => {
            Some(received.unwrap_or_else(|_| Err(PyRuntimeError::new_err("tapetum has panicked"))))
        }
    })?
}

#[pyfunction(name = "main")]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| internal::run_command(arguments))
}

#[pyfunction]
fn fetch_pixels(py: Python<'_>, source: String) -> PyResult<((usize, usize), Bound<'_, PyBytes>)> {
    let bytes = in_background(py, move || internal::fetch(&source))?;
    let decode = || Picture::new(bytes, Picture::DEFAULT_MAX_PIXELS)?.decode();
    let pixels = in_background(py, || {
        decode().map_err(|error| format!("the picture {error}"))
    })?;
    Ok((
        (pixels.size().width, pixels.size().height),
        PyBytes::new(py, pixels.values()),
    ))
}

#[pyclass(frozen, module = "tapetum._native")]
struct Engine(Embedded);

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, flags: Vec<String>, trusted: bool) -> PyResult<Self> {
        in_background(py, move || internal::embed(flags, trusted, true)).map(Self)
    }

    #[pyo3(signature = (method, path, body, headers = Vec::new(), pictures = Vec::new()))]
    fn request(
        &self,
        method: &str,
        path: &str,
        body: &[u8],
        headers: Vec<(String, String)>,
        pictures: Vec<PyBackedBytes>,
    ) -> PyResult<Reply> {
        drop(pictures);
        let reply = self.0.request(method, path, &headers, body.to_vec());
        reply
            .map(Reply)
            .map_err(|error| PyValueError::new_err(error.to_string()))
    }
}

#[pyclass(frozen, module = "tapetum._native")]
struct Reply(internal::Reply);

#[pymethods]
impl Reply {
    fn head(&self, py: Python<'_>) -> PyResult<(u16, Vec<(String, String)>)> {
        match wait(py, || self.0.next_within(PATIENCE))? {
            Part::Head(status, headers) => Ok((status, headers)),
            _ => Err(PyRuntimeError::new_err("the request was cancelled")),
        }
    }

    fn read(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        match wait(py, || self.0.next_within(PATIENCE))? {
            Part::Head(..) => self.read(py),
            Part::Body(bytes) => Ok(Some(bytes.into())),
            Part::End => Ok(None),
        }
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Engine, Reply, fetch_pixels, run_command};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
