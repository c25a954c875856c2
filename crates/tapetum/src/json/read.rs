//! Turns serde's errors into ones that say what a field is and what it must be.

use serde::Deserialize;
use serde::de::{self, Unexpected};
use serde_json::{Map, Value};
use serde_path_to_error::{Path, Segment};

use super::error::{FieldError, FieldResult};

/// Errors lose their path inside `#[serde(flatten)]` and `#[serde(untagged)]`. So groups of fields that share an object
/// are each read from it with a call of their own, and unions use `serde_untagged`.
pub fn read<'a, T: Deserialize<'a>>(value: &'a Value) -> FieldResult<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let message = error.inner().to_string();
        wrong_at(value, error.path(), allowed(&message))
    })
}

pub fn object(value: &Value) -> FieldResult<&Map<String, Value>> {
    let entries = value.as_object();
    entries.ok_or_else(|| FieldError::wrong("", value, "an object"))
}

/// The error of a `Deserialize` that has been given something other than what is `allowed`.
pub fn expected<E: de::Error>(allowed: &str) -> E {
    E::invalid_value(Unexpected::Other("value"), &allowed)
}

/// What serde's message says that it expected, in the words of JSON.
fn allowed(message: &str) -> &str {
    let (_, expected) = message.rsplit_once(", expected ").unwrap_or(("", message));
    match expected {
        "a boolean" => "true or false",
        "a sequence" => "a list",
        "a map" => "an object",
        other if other.starts_with("struct ") => "an object",
        other => other,
    }
}

fn wrong_at(root: &Value, path: &Path, allowed: &str) -> FieldError {
    let mut value = root;
    for segment in path {
        match segment {
            Segment::Seq { index } => value = &value[index],
            Segment::Map { key } => value = &value[key],
            Segment::Enum { .. } | Segment::Unknown => {}
        }
    }
    let is_root = path.iter().next().is_none();
    let name = if is_root {
        String::new()
    } else {
        path.to_string()
    };
    FieldError::wrong(&name, value, allowed)
}

/// Whether a value is null, false or empty, and so asks for nothing.
pub fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        Value::Bool(true) | Value::Number(_) => false,
    }
}

/// How many lists and objects enclose the innermost value.
pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(entries) => 1 + entries.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
