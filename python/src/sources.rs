//! Copies the media of a request out of Python's objects. `tapetum._pictures` has brought them into a few forms.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyString;
use tapetum::internal::{Error, Source, read_clip_metadata};
use tapetum_media::{Rgb, Size};

use crate::values::to_value;

/// A clip's metadata is a dict of numbers, and of one list.
const METADATA_DEPTH: usize = 2;

pub fn to_sources(list: &Bound<'_, PyAny>) -> PyResult<Vec<Source>> {
    list.try_iter()?.map(|item| to_source(&item?)).collect()
}

fn to_frames(object: &Bound<'_, PyAny>) -> PyResult<Source> {
    let sent = to_value(&object.getattr("metadata")?, METADATA_DEPTH)?;
    let metadata = read_clip_metadata(&sent)
        .map_err(|error| PyValueError::new_err(Error::from(error.within("metadata")).message))?;
    Ok(Source::Frames {
        frames: to_sources(&object.getattr("frames")?)?,
        metadata,
    })
}

/// Takes a URL, a file's bytes, `Pixels` or `Frames`.
fn to_source(object: &Bound<'_, PyAny>) -> PyResult<Source> {
    // A picture may have tens of megabytes, so other threads run while it is copied.
    let copy = |bytes: &[u8]| object.py().detach(|| bytes.to_vec());
    if object.is_instance_of::<PyString>() {
        return object.extract().map(Source::Url);
    }
    if let Ok(file) = object.extract::<PyBackedBytes>() {
        return Ok(Source::Bytes(copy(&file)));
    }
    if object.hasattr("frames")? {
        return to_frames(object);
    }
    let (width, height, values): (usize, usize, PyBackedBytes) = object.extract()?;
    let size = Size::new(width, height);
    Ok(Source::Pixels(Rgb::new(size, copy(&values))))
}
