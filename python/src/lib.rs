//! The native module `tapetum._native`, whose calls `_native.pyi` documents.

mod engine;
mod pooling;
mod queue;
mod request;
mod routes;
mod sources;
mod update;
mod values;
mod wait;

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tapetum::internal;
use tapetum_media::Picture;

use self::wait::in_background;

#[pyfunction(name = "main")]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| internal::run_command(arguments))
}

#[pyfunction]
fn fetch_pixels(py: Python<'_>, url: String) -> PyResult<(usize, usize, Bound<'_, PyBytes>)> {
    let bytes = in_background(py, move || internal::fetch(&url))?;
    let pixels = in_background(py, || {
        Picture::new(bytes, Picture::DEFAULT_MAX_PIXELS)
            .and_then(|picture| picture.decode())
            .map_err(|error| format!("the picture {error}"))
    })?;
    let size = pixels.size();
    Ok((size.width, size.height, PyBytes::new(py, pixels.values())))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::engine::{Engine, Submission};
    #[pymodule_export]
    use super::pooling::Pooled;
    #[pymodule_export]
    use super::queue::Queue;
    #[pymodule_export]
    use super::routes::{Reply, Routes};
    #[pymodule_export]
    use super::update::{AnswerPart, Prefill, Prompt, Update};
    #[pymodule_export]
    use super::{fetch_pixels, run_command};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
