//! Copies the media of a request out of Python's objects. `tapetum._pictures` has brought them into a few forms.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyString;
use tapetum::internal::Source;
use tapetum_media::{Rgb, Size};

/// Takes a URL, a file's bytes, or `Pixels`.
pub fn to_source(object: &Bound<'_, PyAny>) -> PyResult<Source> {
    // A picture may have tens of megabytes, so other threads run while it is copied.
    let copy = |bytes: &[u8]| object.py().detach(|| bytes.to_vec());
    if object.is_instance_of::<PyString>() {
        return object.extract().map(Source::Url);
    }
    if let Ok(file) = object.extract::<PyBackedBytes>() {
        return Ok(Source::Bytes(copy(&file)));
    }
    let (width, height, values): (usize, usize, PyBackedBytes) = object.extract()?;
    let size = Size::new(width, height);
    Ok(Source::Pixels(Rgb::new(size, copy(&values))))
}
