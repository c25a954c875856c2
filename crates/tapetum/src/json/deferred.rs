//! Fields whose limits depend on the server's settings or on other fields. They are kept as they were sent until the
//! limits are known, so that even an error about their type can state them.

use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::error::{FieldError, FieldResult, Within};
use super::numbers::{Whole, describe_whole_numbers, whole_number};
use super::read::read;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Count(#[schemars(with = "Option<Whole<0>>")] Value);

impl Count {
    pub fn is_set(&self) -> bool {
        !self.0.is_null()
    }

    pub fn is_false(&self) -> bool {
        self.0 == false
    }

    /// `None` if it is not set.
    pub fn check(&self, path: &str, range: RangeInclusive<usize>) -> FieldResult<Option<usize>> {
        if !self.is_set() {
            return Ok(None);
        }
        let signed = |end: usize| i64::try_from(end).unwrap_or(i64::MAX);
        let min = signed(*range.start());
        let max = signed(*range.end());
        match whole_number(&self.0) {
            Some(number) if (min..=max).contains(&number) => Ok(Some(number as usize)),
            _ => Err(FieldError::wrong(
                path,
                &self.0,
                describe_whole_numbers(min, max),
            )),
        }
    }
}

fn texts_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": ["string", "array", "null"], "items": {"type": "string"}})
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Texts(#[schemars(schema_with = "texts_schema")] Value);

impl Texts {
    pub fn is_set(&self) -> bool {
        !self.0.is_null()
    }

    /// It may be one string, or a list of at most `most`.
    pub fn check(&self, path: &str, most: usize) -> FieldResult<Vec<String>> {
        match &self.0 {
            Value::Null => Ok(Vec::new()),
            Value::String(text) if most > 0 => Ok(vec![text.clone()]),
            Value::Array(items) if items.len() <= most => read(&self.0).within(path),
            other => Err(FieldError::wrong(
                path,
                other,
                format!("a string or a list of at most {most}"),
            )),
        }
    }
}
