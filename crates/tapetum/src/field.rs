//! Reads the JSON of a request or of a file. Every error names the field, its value and what is allowed.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::service::{Error, Result};

/// A longer value may be a picture or a secret, and is not repeated.
const SHOWN_BYTES: usize = 60;

/// A field that is absent reads like one that is null: clients send both for "not set".
#[derive(Clone)]
pub struct Field<'a> {
    path: String,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self {
            path: String::new(),
            value,
        }
    }

    pub fn get(&self, key: &str) -> Self {
        let path = if self.path.is_empty() {
            key.to_owned()
        } else {
            format!("{}.{key}", self.path)
        };
        Self {
            path,
            value: self.value.get(key).unwrap_or(&Value::Null),
        }
    }

    /// The first of several spellings that is set.
    pub fn first(&self, keys: &[&str]) -> Self {
        keys.iter()
            .map(|key| self.get(key))
            .find(Field::is_set)
            .unwrap_or_else(|| self.get(keys[0]))
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    /// `problem` continues a sentence that begins with the field's name.
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        if self.path.is_empty() {
            Error::invalid(format!("the body {problem}"))
        } else {
            Error::in_field(&self.path, problem)
        }
    }

    pub fn wrong(&self, allowed: impl std::fmt::Display) -> Error {
        let shown = match self.value {
            Value::Null => "missing".to_owned(),
            Value::String(text) if text.len() > SHOWN_BYTES => {
                format!("a string of {} bytes", text.len())
            }
            Value::Array(items) => format!("a list of {}", items.len()),
            Value::Object(_) => "an object".to_owned(),
            short => short.to_string(),
        };
        self.error(format!("is {shown}, but must be {allowed}"))
    }

    fn read<T>(
        &self,
        allowed: impl Fn() -> String,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.is_set()
            .then(|| read(self.value).ok_or_else(|| self.wrong(allowed())))
            .transpose()
    }

    pub fn boolean(&self) -> Result<Option<bool>> {
        self.read(|| "true or false".to_owned(), Value::as_bool)
    }

    /// False unless set.
    pub fn flag(&self) -> Result<bool> {
        Ok(self.boolean()?.unwrap_or(false))
    }

    pub fn text(&self) -> Result<Option<&'a str>> {
        self.read(|| "a string".to_owned(), Value::as_str)
    }

    pub fn required_text(&self) -> Result<&'a str> {
        self.text()?.ok_or_else(|| self.wrong("a string"))
    }

    pub fn one_of(&self, allowed: &[&'static str]) -> Result<Option<&'static str>> {
        self.read(
            || format!("one of: {}", allowed.join(", ")),
            |value| allowed.iter().copied().find(|name| value == name),
        )
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Result<Option<f32>> {
        let allowed = || format!("a number from {} to {}", range.start(), range.end());
        self.read(allowed, |value| {
            value
                .as_f64()
                .filter(|number| range.contains(number))
                .map(|number| number as f32)
        })
    }

    pub fn positive(&self, most: f64) -> Result<Option<f32>> {
        let fits = |number: &f64| *number > 0.0 && *number <= most;
        self.read(
            || format!("a number above 0 and at most {most}"),
            |value| Some((value.as_f64().filter(fits)? as f32).max(f32::MIN_POSITIVE)),
        )
    }

    /// Some clients write a whole number as `100.0`.
    pub fn integer(&self, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let allowed = || match *range.end() {
            i64::MAX => format!("a whole number from {} up", range.start()),
            end => format!("a whole number from {} to {end}", range.start()),
        };
        let whole = |value: &Value| {
            value.as_i64().or(value
                .as_f64()
                .filter(|number| number.fract() == 0.0)
                .map(|number| number as i64))
        };
        self.read(allowed, |value| {
            whole(value).filter(|number| range.contains(number))
        })
    }

    pub fn count(&self, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let [first, last] =
            [*range.start(), *range.end()].map(|end| end.try_into().unwrap_or(i64::MAX));
        Ok(self.integer(first..=last)?.map(|count| count as usize))
    }

    /// Signed, as in OpenAI's API, or unsigned, as in TGI's.
    pub fn seed(&self) -> Result<Option<u64>> {
        self.value.as_u64().map_or_else(
            || Ok(self.integer(i64::MIN..=i64::MAX)?.map(i64::cast_unsigned)),
            |seed| Ok(Some(seed)),
        )
    }

    pub fn object(&self) -> Result<Option<&'a Map<String, Value>>> {
        self.read(|| "an object".to_owned(), Value::as_object)
    }

    /// Itself, once it is known to be an object or not set.
    pub fn section(self) -> Result<Self> {
        self.object().map(|_| self)
    }

    /// None unless set.
    pub fn items(&self) -> Result<Vec<Self>> {
        let items = self
            .read(|| "a list".to_owned(), Value::as_array)?
            .into_iter()
            .flatten();
        Ok(items
            .enumerate()
            .map(|(index, value)| Self {
                path: format!("{}[{index}]", self.path),
                value,
            })
            .collect())
    }

    /// A string, or a list of at most `most`.
    pub fn texts(&self, most: usize) -> Result<Vec<String>> {
        match self.value {
            Value::String(text) if most > 0 => Ok(vec![text.clone()]),
            Value::Array(items) if items.len() <= most => self
                .items()?
                .iter()
                .map(|item| item.required_text().map(str::to_owned))
                .collect(),
            Value::Null => Ok(Vec::new()),
            _ => Err(self.wrong(format!("a string or a list of at most {most}"))),
        }
    }

    pub fn tokens(&self) -> Result<Option<Vec<u32>>> {
        let token = |item: &Self| {
            item.count(0..=u32::MAX as usize)?
                .map(|token| token as u32)
                .ok_or_else(|| item.wrong("a token id"))
        };
        self.is_set()
            .then(|| self.items()?.iter().map(token).collect())
            .transpose()
    }

    /// Whether it is null, false or empty, and so asks for nothing.
    pub fn is_off(&self) -> bool {
        match self.value {
            Value::Null | Value::Bool(false) => true,
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.is_empty(),
            Value::Object(entries) => entries.is_empty(),
            Value::Bool(true) | Value::Number(_) => false,
        }
    }

    pub fn unimplemented(&self) -> Error {
        self.error("is not implemented; leave it out")
    }

    /// For fields that would change the answer and are not implemented.
    pub fn refuse(&self, keys: &[&str]) -> Result<()> {
        keys.iter()
            .map(|key| self.get(key))
            .find(|field| !field.is_off())
            .map_or(Ok(()), |field| Err(field.unimplemented()))
    }
}
