//! A string that must be one of a few words.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::read::expected;

/// `T` is an enum without data. Its variants must have no doc comments, which would change the form of its schema.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Keyword<T>(pub T);

impl<T: JsonSchema> Keyword<T> {
    /// The words, as an error lists them.
    pub fn allowed() -> String {
        let schema = schemars::schema_for!(T);
        let words = schema.get("enum").and_then(Value::as_array);
        let words: Vec<&str> = words
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect();
        format!("one of: {}", words.join(", "))
    }
}

impl<T: JsonSchema> JsonSchema for Keyword<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

impl<'de, T: DeserializeOwned + JsonSchema> Deserialize<'de> for Keyword<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        match T::deserialize(&value) {
            Ok(word) if value.is_string() => Ok(Self(word)),
            _ => Err(expected(&Self::allowed())),
        }
    }
}
