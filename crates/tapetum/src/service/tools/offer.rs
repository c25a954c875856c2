//! The tools that a request offers, and the calls that its answers may make.

use serde_json::{Map, Value, json};
use tapetum_engine::{Callable, Calls};
use tapetum_models::chat::CallFormat;

#[derive(Clone)]
pub struct Function {
    pub name: String,
    /// The JSON Schema of its arguments. It is empty if there are none.
    pub parameters: Map<String, Value>,
    /// The whole object that the request has for it, which is what the model is shown.
    pub definition: Value,
    /// Whether the request is refused if its schema cannot be enforced.
    pub is_strict: bool,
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
            is_strict: false,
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
    /// `format` is the model's. Returns `None` if no call may be made.
    pub(in crate::service) fn calls(&self, format: &'static CallFormat) -> Option<Calls> {
        let is_plain = *format == CallFormat::PLAIN;
        let (functions, format) = match self.choice {
            ToolChoice::None => return None,
            ToolChoice::Required if is_plain => (&self.functions[..], &CallFormat::BARE_LIST),
            ToolChoice::Auto | ToolChoice::Required => (&self.functions[..], format),
            ToolChoice::Named(index) if is_plain => {
                (&self.functions[index..=index], &CallFormat::BARE_ARGUMENTS)
            }
            ToolChoice::Named(index) => (&self.functions[index..=index], format),
        };
        // An agent offers whatever tools it has, and one that the model may never call should not cost it the request.
        let callable = |function: &Function| Callable {
            name: function.name.clone(),
            schema: function.arguments_schema(),
            is_strict: self.choice != ToolChoice::Auto || function.is_strict,
        };
        (!functions.is_empty()).then(|| Calls {
            format,
            functions: functions.iter().map(callable).collect(),
            parallel: self.parallel && !matches!(self.choice, ToolChoice::Named(_)),
        })
    }
}
