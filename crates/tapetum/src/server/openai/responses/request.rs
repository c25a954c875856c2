//! The body of a responses request.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::items::{self, ResponseInput};
use crate::fields::{GenerationFields, PictureFields, TemplateFields, TextRule, unsupported};
use crate::json::{self, Count, FieldResult, Keyword, Within};
use crate::server::call::ModelField;
use crate::service::{Conversation, Limits, Role, Turn};

/// The first four need stored state. A response has one answer, so it has no use for the last two.
const UNSUPPORTED: [&str; 6] = [
    "previous_response_id",
    "conversation",
    "background",
    "prompt",
    "n",
    "best_of",
];

#[derive(JsonSchema)]
pub struct ResponseRequest {
    #[schemars(flatten)]
    pub model: ModelField,
    #[schemars(flatten)]
    pub input: InputFields,
    #[schemars(flatten)]
    pub template: TemplateFields,
    #[schemars(flatten)]
    pub pictures: PictureFields,
    #[schemars(flatten)]
    pub generation: GenerationFields,
    #[schemars(flatten)]
    pub logprobs: LogprobFields,
    #[schemars(skip)]
    pub repeated: RepeatedFields,
}

impl ResponseRequest {
    /// It takes the body, so that a picture in it is not kept twice.
    pub fn read(body: Value) -> FieldResult<Self> {
        let fields = json::object(&body)?;
        unsupported::refuse(fields, &UNSUPPORTED)?;
        unsupported::check_unread_input(fields, &["input", "instructions"])?;
        Ok(Self {
            model: json::read(&body)?,
            input: json::read(&body)?,
            template: TemplateFields::read(&body)?,
            pictures: json::read(&body)?,
            generation: GenerationFields::read(&body)?,
            logprobs: json::read(&body)?,
            repeated: json::read(&body)?,
        })
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct InputFields {
    /// A system message that goes before the input.
    instructions: Option<String>,
    #[schemars(required)]
    input: Option<ResponseInput>,
}

impl InputFields {
    pub fn into_conversation(
        self,
        template: TemplateFields,
        rule: TextRule,
    ) -> FieldResult<Conversation> {
        let input = json::required(self.input, "input", items::ALLOWED_INPUT)?;
        let is_unfinished = input.is_unfinished();
        let mut turns = Vec::new();
        if let Some(text) = self.instructions {
            turns.push(Turn::text(Role::System, text));
        }
        input.add_turns(&mut turns, rule).within("input")?;
        Ok(Conversation {
            continues_assistant: is_unfinished,
            ..template.with_turns(turns)?
        })
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LogprobFields {
    /// Only `message.output_text.logprobs` has an effect. The others ask for more about items that no response here
    /// has.
    include: Option<Vec<Keyword<Include>>>,
    /// How many of the likeliest tokens to report at each position.
    top_logprobs: Count,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
enum Include {
    #[serde(rename = "message.output_text.logprobs")]
    Logprobs,
    #[serde(rename = "reasoning.encrypted_content")]
    EncryptedReasoning,
    #[serde(rename = "message.input_image.image_url")]
    InputImages,
    #[serde(rename = "code_interpreter_call.outputs")]
    CodeOutputs,
    #[serde(rename = "computer_call_output.output.image_url")]
    Screenshots,
    #[serde(rename = "file_search_call.results")]
    FileSearchResults,
    #[serde(rename = "web_search_call.results")]
    WebSearchResults,
    #[serde(rename = "web_search_call.action.sources")]
    WebSearchSources,
}

impl LogprobFields {
    /// How many of the likeliest tokens to report, if log-probabilities are asked for.
    pub fn scoring(&self, limits: &Limits) -> FieldResult<Option<usize>> {
        let included = self.include.as_deref().unwrap_or_default();
        let is_included = included.contains(&Keyword(Include::Logprobs));
        let top = self
            .top_logprobs
            .check("top_logprobs", 0..=limits.top_logprobs)?;
        let top = top.unwrap_or(0);
        Ok((is_included || top > 0).then_some(top))
    }
}

/// The fields that a response repeats as its request has them.
#[derive(Deserialize, Serialize, JsonSchema)]
pub struct RepeatedFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    instructions: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_output_tokens: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metadata: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    temperature: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_p: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    truncation: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<Value>,
    tools: Option<Value>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<Value>,
    text: Option<Value>,
}

impl RepeatedFields {
    /// OpenAI's clients need these four in any case.
    pub fn with_defaults(mut self) -> Self {
        self.tools.get_or_insert(Value::Array(Vec::new()));
        self.tool_choice.get_or_insert("auto".into());
        self.parallel_tool_calls.get_or_insert(true.into());
        self.text
            .get_or_insert(serde_json::json!({"format": {"type": "text"}}));
        self
    }
}
