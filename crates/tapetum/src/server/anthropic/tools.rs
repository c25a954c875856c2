//! The tools that a request offers.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::fields::unsupported::OtherFields;
use crate::json::{FieldError, FieldResult, Keyword, Within, convert_each, required};
use crate::service::{Function, Kind, ToolChoice, Tools};

#[derive(Deserialize, JsonSchema)]
pub struct ToolFields {
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ChoiceFields>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "AnthropicTool")]
struct Tool {
    /// Only `custom` is accepted. The schemas of Anthropic's own tools are known only to its models.
    #[serde(rename = "type")]
    kind: Option<String>,
    #[schemars(required)]
    name: Option<String>,
    description: Option<String>,
    #[schemars(required)]
    input_schema: Option<Map<String, Value>>,
    /// They are shown after the description.
    input_examples: Option<Vec<Value>>,
    /// The request is refused if the schema cannot be enforced.
    strict: Option<bool>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "AnthropicToolChoice")]
struct ChoiceFields {
    #[serde(rename = "type")]
    #[schemars(required)]
    kind: Option<Keyword<ChoiceType>>,
    /// The tool that the type `tool` forces.
    name: Option<String>,
    /// An answer has at most one call.
    disable_parallel_tool_use: Option<bool>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ChoiceType {
    Auto,
    Any,
    Tool,
    None,
}

impl Tool {
    fn into_function(self) -> FieldResult<Function> {
        if let Some(kind) = self.kind.filter(|kind| kind != "custom") {
            let allowed =
                "custom, with an `input_schema`; Anthropic's own tools are not implemented";
            return Err(FieldError::wrong("type", &kind.into(), allowed));
        }
        let mut description = self.description;
        for example in self.input_examples.unwrap_or_default() {
            *description.get_or_insert_default() += &format!("\nExample: {example}");
        }
        let function = Function::new(
            required(self.name, "name", "a string")?,
            description,
            required(self.input_schema, "input_schema", "a JSON schema")?,
        );
        Ok(Function {
            is_strict: self.strict == Some(true),
            ..function
        })
    }
}

impl ChoiceFields {
    fn into_choice(self, functions: &[Function]) -> FieldResult<ToolChoice> {
        let Keyword(kind) = required(self.kind, "type", &Keyword::<ChoiceType>::allowed())?;
        let error = match kind {
            ChoiceType::None => return Ok(ToolChoice::None),
            ChoiceType::Auto => return Ok(ToolChoice::Auto),
            ChoiceType::Any if !functions.is_empty() => return Ok(ToolChoice::Required),
            ChoiceType::Any => FieldError::new("type", "is any, but there are no `tools`"),
            ChoiceType::Tool => {
                let is_named = |function: &Function| Some(&function.name) == self.name.as_ref();
                if let Some(index) = functions.iter().position(is_named) {
                    return Ok(ToolChoice::Named(index));
                }
                FieldError::wrong("name", &self.name.into(), "the name of one of the `tools`")
            }
        };
        Err(error.with_kind(Kind::Tool))
    }
}

impl ToolFields {
    pub fn into_tools(self) -> FieldResult<Tools> {
        let sent = self.tools.unwrap_or_default();
        let functions = convert_each(sent, Tool::into_function).within("tools")?;
        let mut parallel = true;
        let mut choice = ToolChoice::Auto;
        if let Some(fields) = self.tool_choice {
            parallel = fields.disable_parallel_tool_use != Some(true);
            choice = fields.into_choice(&functions).within("tool_choice")?;
        }
        if functions.is_empty() {
            return Ok(Tools::default());
        }
        Ok(Tools {
            functions,
            choice,
            parallel,
        })
    }
}
