//! Copies Python's dicts, lists and scalars into the values that the server's field types read.
//!
//! The `pythonize` crate does not fit. It turns NaN into null, refuses the integer keys of
//! `logit_bias`, knows no arrays, and has no limit on depth, so a list that holds itself would
//! overflow the stack.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyFloat, PyFrozenSet, PyInt, PyList, PyMapping, PySet, PyString, PyTuple,
};
use serde_json::{Map, Number, Value};

/// At most `max_depth` dicts and lists may enclose a value.
pub fn to_value(object: &Bound<'_, PyAny>, max_depth: usize) -> PyResult<Value> {
    let nesting = Nesting {
        depth: 0,
        max_depth,
    };
    convert(object, nesting)
}

#[derive(Clone, Copy)]
struct Nesting {
    depth: usize,
    max_depth: usize,
}

impl Nesting {
    fn deeper(self) -> PyResult<Self> {
        let Self { depth, max_depth } = self;
        if depth == max_depth {
            return Err(PyValueError::new_err(format!(
                "the body nests more than {max_depth} levels deep (--max-json-depth)"
            )));
        }
        Ok(Self {
            depth: depth + 1,
            max_depth,
        })
    }
}

fn convert(object: &Bound<'_, PyAny>, nesting: Nesting) -> PyResult<Value> {
    if let Some(value) = plain_value(object, nesting)? {
        return Ok(value);
    }
    // The numbers and arrays of NumPy and torch have this method.
    if object.hasattr("tolist")?
        && let Some(value) = plain_value(&object.call_method0("tolist")?, nesting)?
    {
        return Ok(value);
    }
    let name = object.get_type().name()?;
    Err(PyTypeError::new_err(format!(
        "a {name} is not JSON. If it is a picture, use `multi_modal_data` or `image_pil`"
    )))
}

/// Gives `None` for an object that is no scalar, list, tuple, set or mapping.
fn plain_value(object: &Bound<'_, PyAny>, nesting: Nesting) -> PyResult<Option<Value>> {
    let value = if object.is_none() {
        Value::Null
    } else if object.is_instance_of::<PyBool>() {
        Value::Bool(object.extract()?)
    } else if object.is_instance_of::<PyString>() {
        Value::String(object.extract()?)
    } else if object.is_instance_of::<PyInt>() || object.is_instance_of::<PyFloat>() {
        Value::Number(number(object)?)
    } else if is_list(object) {
        Value::Array(items(object, nesting.deeper()?)?)
    } else if let Ok(mapping) = object.cast::<PyMapping>() {
        Value::Object(entries(mapping, nesting.deeper()?)?)
    } else {
        return Ok(None);
    };
    Ok(Some(value))
}

fn is_list(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PySet>()
        || object.is_instance_of::<PyFrozenSet>()
}

fn number(object: &Bound<'_, PyAny>) -> PyResult<Number> {
    if object.is_instance_of::<PyInt>()
        && let Ok(integer) = object.extract()
        && let Some(number) = Number::from_i128(integer)
    {
        return Ok(number);
    }
    // An integer of more than 64 bits becomes a float, as it does in a request's body.
    let float = object.extract().unwrap_or(f64::INFINITY);
    Number::from_f64(float)
        .ok_or_else(|| PyValueError::new_err(format!("a number is {float}, but must be finite")))
}

fn items(list: &Bound<'_, PyAny>, nesting: Nesting) -> PyResult<Vec<Value>> {
    let mut items = Vec::new();
    for item in list.try_iter()? {
        items.push(convert(&item?, nesting)?);
    }
    Ok(items)
}

fn entries(mapping: &Bound<'_, PyMapping>, nesting: Nesting) -> PyResult<Map<String, Value>> {
    let mut entries = Map::new();
    for entry in mapping.items()? {
        let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = entry.extract()?;
        let name = match convert(&key, nesting)? {
            Value::String(name) => name,
            Value::Array(_) | Value::Object(_) => {
                let problem = "a key of a dict must be a string or a number";
                return Err(PyTypeError::new_err(problem));
            }
            scalar => scalar.to_string(),
        };
        entries.insert(name, convert(&value, nesting)?);
    }
    Ok(entries)
}
