//! What is wrong with one field of a request.

use std::fmt::Display;

use serde_json::Value;

use crate::service::{Error, Kind};

/// A longer value may be a picture or a secret, and is not repeated.
const SHOWN_BYTES: usize = 60;

pub struct FieldError {
    /// Such as `content[0].text`. It starts at the value that was being read, and is empty for that value itself.
    path: String,
    /// It continues a sentence that begins with the path.
    problem: String,
    kind: Kind,
}

pub type FieldResult<T> = Result<T, FieldError>;

fn describe(value: &Value) -> String {
    match value {
        Value::Null => "missing".to_owned(),
        Value::String(text) if text.len() > SHOWN_BYTES => {
            format!("a string of {} bytes", text.len())
        }
        Value::Array(items) => format!("a list of {}", items.len()),
        Value::Object(_) => "an object".to_owned(),
        short => short.to_string(),
    }
}

impl FieldError {
    pub fn new(path: &str, problem: impl Display) -> Self {
        Self {
            path: path.to_owned(),
            problem: problem.to_string(),
            kind: Kind::Invalid,
        }
    }

    /// The path is a key that the client has made up, so only its start is repeated.
    pub fn at_unknown_key(key: &str, problem: impl Display) -> Self {
        let start: String = key.chars().take(SHOWN_BYTES).collect();
        Self::new(&start, problem)
    }

    pub fn wrong(path: &str, value: &Value, allowed: impl Display) -> Self {
        let shown = describe(value);
        Self::new(path, format!("is {shown}, but must be {allowed}"))
    }

    pub fn missing(path: &str, allowed: impl Display) -> Self {
        Self::wrong(path, &Value::Null, allowed)
    }

    pub fn wrong_length(path: &str, length: usize, allowed: impl Display) -> Self {
        Self::new(
            path,
            format!("is a list of {length}, but must be {allowed}"),
        )
    }

    pub fn unimplemented(key: &str) -> Self {
        Self::at_unknown_key(key, "is not implemented; leave it out")
    }

    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// Puts the name or the `[index]` of the enclosing value before the path.
    pub fn within(self, parent: impl Display) -> Self {
        let needs_dot = !self.path.is_empty() && !self.path.starts_with('[');
        let separator = if needs_dot { "." } else { "" };
        Self {
            path: format!("{parent}{separator}{}", self.path),
            ..self
        }
    }
}

impl From<FieldError> for Error {
    fn from(error: FieldError) -> Self {
        let named = if error.path.is_empty() {
            Self::invalid(format!("the body {}", error.problem))
        } else {
            Self::in_field(&error.path, error.problem)
        };
        Self {
            kind: error.kind,
            ..named
        }
    }
}

/// [`FieldError::within`] for a result.
pub trait Within {
    fn within(self, parent: &str) -> Self;
}

impl<T> Within for FieldResult<T> {
    fn within(self, parent: &str) -> Self {
        self.map_err(|error| error.within(parent))
    }
}

pub fn required<T>(field: Option<T>, path: &str, allowed: &str) -> FieldResult<T> {
    field.ok_or_else(|| FieldError::missing(path, allowed))
}

/// Converts the items of a list. An error's path starts with its item's index.
pub fn convert_each<T, U>(
    items: Vec<T>,
    mut convert: impl FnMut(T) -> FieldResult<U>,
) -> FieldResult<Vec<U>> {
    let mut converted = Vec::with_capacity(items.len());
    for (index, item) in items.into_iter().enumerate() {
        converted.push(convert(item).map_err(|error| error.within(format!("[{index}]")))?);
    }
    Ok(converted)
}
