//! The server's routes without a socket, for Ray Serve, which receives the HTTP requests itself.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tapetum::internal::{self, Embedded, Part};

use crate::wait::{in_background, wait};

type Headers = Vec<(String, String)>;

#[pyclass(frozen, module = "tapetum._native")]
pub struct Routes(Embedded);

#[pymethods]
impl Routes {
    #[new]
    fn new(py: Python<'_>, flags: Vec<String>) -> PyResult<Self> {
        let trusted = false;
        let logs = true;
        in_background(py, move || internal::embed(flags, trusted, logs)).map(Self)
    }

    fn request(&self, method: &str, path: &str, headers: Headers, body: &[u8]) -> PyResult<Reply> {
        match self.0.request(method, path, &headers, body.to_vec()) {
            Ok(reply) => Ok(Reply(reply)),
            Err(error) => Err(PyValueError::new_err(error.to_string())),
        }
    }
}

#[pyclass(frozen, module = "tapetum._native")]
pub struct Reply(internal::Reply);

#[pymethods]
impl Reply {
    fn head(&self, py: Python<'_>) -> PyResult<(u16, Headers)> {
        match wait(py, |timeout| self.0.next_within(timeout))? {
            Part::Head(status, headers) => Ok((status, headers)),
            Part::Body(_) | Part::End => Err(PyRuntimeError::new_err("the request was cancelled")),
        }
    }

    fn read(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        match wait(py, |timeout| self.0.next_within(timeout))? {
            Part::Head(..) => self.read(py),
            Part::Body(bytes) => Ok(Some(bytes.into())),
            Part::End => Ok(None),
        }
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}
