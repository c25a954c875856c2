//! The tools that a request offers.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::unsupported::OtherFields;
use crate::json::{self, FieldError, FieldResult, Keyword, Within, convert_each, required};
use crate::service::{Function, Kind, ToolChoice, Tools};

/// An error lists the offered names up to this many characters.
const LISTED_CHARACTERS: usize = 300;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ToolFields {
    // The template is shown each function as it was sent, with its keys in their order.
    #[schemars(with = "Option<Vec<Tool>>")]
    tools: Option<Vec<Value>>,
    /// `none`, `auto`, `required`, a function's name, or an object with that name in `name` or `function.name`.
    tool_choice: Value,
    /// If it is false, an answer has at most one call.
    parallel_tool_calls: Option<bool>,
}

/// Chat nests the function's fields in `function`, and responses has them beside `type`.
#[derive(Deserialize, JsonSchema)]
struct Tool {
    #[serde(rename = "type")]
    _kind: Option<Keyword<ToolType>>,
    function: Option<FunctionFields>,
    #[serde(flatten)]
    #[schemars(with = "FunctionFields")]
    _other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ToolType {
    Function,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Function")]
struct FunctionFields {
    name: Option<String>,
    /// The JSON Schema of the arguments.
    parameters: Option<Map<String, Value>>,
    #[serde(flatten)]
    _other: OtherFields,
}

fn read_function(mut sent: Value) -> FieldResult<Function> {
    let tool: Tool = json::read(&sent)?;
    let (fields, name_path, mut definition) = match tool.function {
        Some(fields) => (fields, "function.name", sent["function"].take()),
        None => (json::read(&sent)?, "name", sent),
    };
    if let Some(entries) = definition.as_object_mut() {
        entries.retain(|key, value| key != "type" && !value.is_null());
    }
    Ok(Function {
        name: required(fields.name, name_path, "a string")?,
        parameters: fields.parameters.unwrap_or_default(),
        is_strict: definition["strict"] == true,
        definition,
    })
}

fn named_choice(field: &Value, functions: &[Function]) -> FieldResult<ToolChoice> {
    let spellings = [
        ("tool_choice.function.name", &field["function"]["name"]),
        ("tool_choice.name", &field["name"]),
    ];
    let nested = spellings.into_iter().find(|(_, name)| !name.is_null());
    let (path, name) = nested.unwrap_or(("tool_choice", field));

    let offered: Vec<&str> = functions.iter().map(|function| &*function.name).collect();
    if let Some(index) = offered.iter().position(|offered| name == offered) {
        return Ok(ToolChoice::Named(index));
    }
    let listed: String = offered.join(", ").chars().take(LISTED_CHARACTERS).collect();
    let allowed =
        format!("none, auto or, with `tools`, required or the name of one of them ({listed})");
    Err(FieldError::wrong(path, name, allowed).with_kind(Kind::Tool))
}

fn read_choice(field: &Value, functions: &[Function]) -> FieldResult<ToolChoice> {
    let word = if field.is_null() {
        Some("auto")
    } else {
        field.as_str()
    };
    match word {
        Some("none") => Ok(ToolChoice::None),
        Some("auto") if functions.is_empty() => Ok(ToolChoice::None),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("required") if !functions.is_empty() => Ok(ToolChoice::Required),
        _ => named_choice(field, functions),
    }
}

impl ToolFields {
    pub fn into_tools(self) -> FieldResult<Tools> {
        let sent = self.tools.unwrap_or_default();
        let functions = convert_each(sent, read_function).within("tools")?;
        Ok(Tools {
            choice: read_choice(&self.tool_choice, &functions)?,
            functions,
            parallel: self.parallel_tool_calls.unwrap_or(true),
        })
    }
}
