//! The tools that a request offers, and the grammar that forces a call.

use serde_json::{Map, Value, json};
use tapetum_engine::Constraint;

use super::calls::{CallReader, Expect};
use super::format::ToolFormat;
use crate::service::error::{Error, Kind, Result};

#[derive(Clone)]
pub struct Function {
    pub name: String,
    /// The JSON Schema of its arguments. It is empty if there are none.
    pub parameters: Map<String, Value>,
    /// The whole object that the request has for it, which is what the model is shown.
    pub definition: Value,
}

impl Function {
    pub fn new(name: String, description: Option<String>, parameters: Map<String, Value>) -> Self {
        let mut definition = json!({"name": name});
        if let Some(description) = description {
            definition["description"] = description.into();
        }
        if !parameters.is_empty() {
            definition["parameters"] = parameters.clone().into();
        }
        Self {
            name,
            parameters,
            definition,
        }
    }

    /// Arguments are always an object.
    fn arguments_schema(&self) -> Value {
        let mut schema = if self.parameters.is_empty() {
            json!({"properties": {}})
        } else {
            self.parameters.clone().into()
        };
        schema["type"] = "object".into();
        schema
    }
}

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
    pub functions: Vec<Function>,
    pub choice: ToolChoice,
    /// Whether an answer may have several calls.
    pub parallel: bool,
}

impl Tools {
    /// Returns the constraint that forces a call, if one is forced, and the reader of an answer. `has_format` says
    /// whether the request has an output format of its own.
    pub(in crate::service) fn plan(
        &self,
        format: Option<ToolFormat>,
        has_format: bool,
    ) -> Result<(Option<Constraint>, CallReader)> {
        let (schema, expect) = match self.choice {
            ToolChoice::None => (None, Expect::Text),
            ToolChoice::Auto if has_format => (None, Expect::Text),
            _ if has_format => {
                let problem = "a forced `tool_choice` and an output format cannot be used together";
                return Err(Error::new(Kind::Tool, problem));
            }
            ToolChoice::Auto => {
                let advice = "`tool_choice` is auto, but this model has no known way to write a call; use required or a \
                              named function, or start with --tool-call-parser";
                let format = format.ok_or_else(|| Error::new(Kind::Tool, advice))?;
                (None, Expect::Marked(format))
            }
            ToolChoice::Named(index) => {
                let function = &self.functions[index];
                let expect = Expect::Arguments(function.name.clone());
                (Some(function.arguments_schema()), expect)
            }
            ToolChoice::Required => (Some(self.calls_schema()), Expect::List),
        };
        let reader = CallReader::new(expect, self.parallel);
        Ok((schema.map(Constraint::JsonSchema), reader))
    }

    /// The schema of a list of one or more calls.
    fn calls_schema(&self) -> Value {
        let mut calls = Vec::new();
        for (index, function) in self.functions.iter().enumerate() {
            let mut arguments = function.arguments_schema();
            let place = format!("#/items/anyOf/{index}/properties/arguments");
            move_references(&mut arguments, &place);
            calls.push(json!({
                "type": "object",
                "properties": {"name": {"const": function.name}, "arguments": arguments},
                "required": ["name", "arguments"],
            }));
        }
        let mut schema = json!({"type": "array", "items": {"anyOf": calls}, "minItems": 1});
        if !self.parallel {
            schema["maxItems"] = 1.into();
        }
        schema
    }
}

/// Local references count from the root, which is another once a schema is nested.
fn move_references(schema: &mut Value, root: &str) {
    match schema {
        Value::Array(items) => {
            for item in items {
                move_references(item, root);
            }
        }
        Value::Object(entries) => {
            for (key, value) in entries {
                match value {
                    Value::String(path) if key == "$ref" && is_local(path) => {
                        path.replace_range(..1, root);
                    }
                    _ => move_references(value, root),
                }
            }
        }
        _ => {}
    }
}

fn is_local(reference: &str) -> bool {
    reference == "#" || reference.starts_with("#/")
}
