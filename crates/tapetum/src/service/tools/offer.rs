//! The tools that a request offers, and the grammar that forces a call.

use serde_json::{Value, json};
use tapetum_engine::Constraint;

use super::calls::{CallReader, Expect};
use super::format::ToolFormat;
use crate::service::error::{Error, Kind, Result};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    None,
    Auto,
    Required,
    /// An index into the functions.
    Named(usize),
}

#[derive(Clone, Default)]
pub struct Tools {
    /// Each has a `name`, and may have a `description` and `parameters`.
    pub functions: Vec<Value>,
    pub choice: ToolChoice,
    /// Whether an answer may have several calls.
    pub parallel: bool,
}

impl Tools {
    /// Returns the constraint that forces a call, if one is forced, and the reader of an answer. `has_format` says whether
    /// the request has an output format of its own.
    pub fn plan(
        &self,
        format: Option<ToolFormat>,
        has_format: bool,
    ) -> Result<(Option<Constraint>, CallReader)> {
        let (schema, expect) = match self.choice {
            ToolChoice::None => (None, Expect::Text),
            ToolChoice::Auto if has_format => (None, Expect::Text),
            _ if has_format => {
                return Err(Error::new(
                    Kind::Tool,
                    "a forced `tool_choice` and an output format cannot be used together",
                ));
            }
            ToolChoice::Auto => {
                let advice = "`tool_choice` is auto, but this model has no known way to write a call; use required or a \
                              named function, or start with --tool-call-parser";
                (
                    None,
                    Expect::Marked(format.ok_or_else(|| Error::new(Kind::Tool, advice))?),
                )
            }
            ToolChoice::Named(index) => {
                let function = &self.functions[index];
                let name = function["name"].as_str().unwrap_or_default().to_owned();
                (Some(parameters(function)), Expect::Arguments(name))
            }
            ToolChoice::Required => (Some(self.calls_schema()), Expect::List),
        };
        Ok((
            schema.map(Constraint::JsonSchema),
            CallReader::new(expect, self.parallel),
        ))
    }

    fn calls_schema(&self) -> Value {
        let call = |(index, function): (usize, &Value)| {
            let mut arguments = parameters(function);
            move_references(
                &mut arguments,
                &format!("#/items/anyOf/{index}/properties/arguments"),
            );
            let properties = json!({"name": {"const": function["name"]}, "arguments": arguments});
            json!({"type": "object", "properties": properties, "required": ["name", "arguments"]})
        };
        let mut schema = json!({"type": "array", "items": {"anyOf": self.functions.iter().enumerate().map(call).collect::<Value>()}, "minItems": 1});
        if !self.parallel {
            schema["maxItems"] = 1.into();
        }
        schema
    }
}

/// Arguments are always an object.
fn parameters(function: &Value) -> Value {
    let mut schema = function["parameters"]
        .as_object()
        .filter(|schema| !schema.is_empty())
        .cloned()
        .map_or(json!({"properties": {}}), Value::from);
    schema["type"] = "object".into();
    schema
}

/// Local references count from the root, which is another once a schema is nested.
fn move_references(schema: &mut Value, root: &str) {
    match schema {
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| move_references(item, root)),
        Value::Object(entries) => entries.iter_mut().for_each(|(key, value)| match value {
            Value::String(path) if key == "$ref" && (path == "#" || path.starts_with("#/")) => {
                path.replace_range(..1, root)
            }
            _ => move_references(value, root),
        }),
        _ => {}
    }
}
