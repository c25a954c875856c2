//! A call's arguments, for the dialects that send them as an object.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// It keeps the model's own text, since parsing would round a long number.
#[derive(Serialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Arguments(#[schemars(with = "Map<String, Value>")] Box<RawValue>);

impl Arguments {
    /// Returns `None` unless the text is a whole object.
    pub fn parse(text: &str) -> Option<Self> {
        // A stream has one reply on each line, and JSON breaks lines only between its tokens.
        let value = RawValue::from_string(text.replace(['\n', '\r'], " ")).ok()?;
        value.get().starts_with('{').then_some(Self(value))
    }
}

impl Default for Arguments {
    fn default() -> Self {
        Self::parse("{}").expect("it is an object")
    }
}
