//! The body of a request for a message, or for the count of its tokens.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tapetum_engine::Constraint;

use super::messages::MessageList;
use super::tools::ToolFields;
use crate::fields::unsupported::{self, OtherFields};
use crate::fields::{AnswerLength, GenerationFields, PictureFields};
use crate::json::{self, FieldError, FieldResult, Keyword, Whole, Within, required};
use crate::server::call::ModelField;
use crate::server::prefill::with_prefill;
use crate::service::{Conversation, Format, GenerationOptions, Limits, Thinking};

/// The first five need Anthropic's servers. A message is one answer, so it has no use for the last two.
const UNSUPPORTED: [&str; 7] = [
    "compaction",
    "container",
    "mcp_servers",
    "resumption",
    "thread",
    "n",
    "best_of",
];

#[derive(JsonSchema)]
#[schemars(rename = "AnthropicRequest")]
pub struct MessagesRequest {
    #[schemars(flatten)]
    pub prompt: MessagesPrompt,
    #[schemars(flatten)]
    pub answer: AnswerFields,
}

impl MessagesRequest {
    /// It takes the body, so that a picture in it is not kept twice.
    pub fn read(mut body: Value) -> FieldResult<Self> {
        let prompt = MessagesPrompt::read(&body)?;
        // OpenAI's field of this name is refused among the others, and Anthropic's has been checked.
        body["context_management"].take();
        let answer = AnswerFields {
            generation: GenerationFields::read(&body)?,
            output: json::read(&body)?,
        };
        if body["max_tokens"].is_null() {
            return Err(FieldError::missing(
                "max_tokens",
                "a whole number from 1 up",
            ));
        }
        Ok(Self { prompt, answer })
    }
}

/// The part of a request that decides its prompt.
#[derive(JsonSchema)]
#[schemars(rename = "AnthropicPrompt")]
pub struct MessagesPrompt {
    #[schemars(flatten)]
    pub model: ModelField,
    #[schemars(flatten)]
    messages: MessageList,
    #[schemars(flatten)]
    tools: ToolFields,
    #[schemars(flatten)]
    template: TemplateFields,
    #[schemars(flatten)]
    pub pictures: PictureFields,
}

/// A template decides for itself which earlier reasoning it shows, so an edit that clears some has nothing to do.
fn check_context_edits(management: &Value) -> FieldResult<()> {
    let edits: Option<Vec<Value>> = json::read(&management["edits"])?;
    json::convert_each(edits.unwrap_or_default(), |edit| {
        match edit["type"].as_str() {
            Some(kind) if kind.starts_with("clear_thinking_") => Ok(()),
            _ => Err(FieldError::unimplemented("")),
        }
    })?;
    Ok(())
}

impl MessagesPrompt {
    pub fn read(body: &Value) -> FieldResult<Self> {
        let fields = json::object(body)?;
        unsupported::refuse(fields, &UNSUPPORTED)?;
        unsupported::check_unread_input(fields, &["messages", "system"])?;
        check_context_edits(&body["context_management"]).within("context_management.edits")?;
        Ok(Self {
            model: json::read(body)?,
            messages: json::read(body)?,
            tools: json::read(body)?,
            template: json::read(body)?,
            pictures: json::read(body)?,
        })
    }

    pub fn into_conversation(self) -> FieldResult<Conversation> {
        Ok(Conversation {
            tools: self.tools.into_tools()?,
            thinking: self.template.thinking()?,
            variables: self.template.chat_template_kwargs.unwrap_or_default(),
            ..with_prefill(self.messages.into_turns()?)
        })
    }
}

#[derive(Deserialize, JsonSchema)]
struct TemplateFields {
    /// Unset, `output_config.effort` decides, or else the model's own default.
    thinking: Option<ThinkingFields>,
    output_config: Option<OutputConfig>,
    /// Variables of the template.
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "AnthropicThinking")]
struct ThinkingFields {
    #[serde(rename = "type")]
    #[schemars(required)]
    kind: Option<Keyword<ThinkingType>>,
    /// The most tokens of reasoning.
    budget_tokens: Option<Whole<0>>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ThinkingType {
    Enabled,
    Adaptive,
    Disabled,
    /// It is taken as `disabled`, since our models reason only before they answer.
    BetweenTools,
}

impl TemplateFields {
    fn thinking(&self) -> FieldResult<Thinking> {
        let mut thinking = Thinking::default();
        if let Some(config) = &self.output_config {
            unsupported::refuse(&config.other, &["task_budget"]).within("output_config")?;
            thinking.effort.clone_from(&config.effort);
        }
        if let Some(fields) = &self.thinking {
            let allowed = Keyword::<ThinkingType>::allowed();
            let Keyword(kind) = required(fields.kind, "thinking.type", &allowed)?;
            thinking.enabled = Some(matches!(
                kind,
                ThinkingType::Enabled | ThinkingType::Adaptive
            ));
            thinking.budget = fields.budget_tokens.map(Whole::count);
        }
        Ok(thinking)
    }
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "AnthropicOutputConfig")]
struct OutputConfig {
    /// The template's `reasoning_effort`.
    effort: Option<String>,
    format: Option<OutputFormat>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "AnthropicOutputFormat")]
struct OutputFormat {
    #[serde(rename = "type")]
    _kind: Option<Keyword<FormatType>>,
    #[schemars(required)]
    schema: Option<Map<String, Value>>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    JsonSchema,
}

/// The part of a request that decides its answer. It has the fields of OpenAI's chat too.
#[derive(JsonSchema)]
pub struct AnswerFields {
    #[schemars(flatten)]
    generation: GenerationFields,
    #[schemars(flatten)]
    output: OutputFields,
}

#[derive(Deserialize, JsonSchema)]
struct OutputFields {
    output_config: Option<OutputConfig>,
    /// An older name for `output_config.format`.
    output_format: Option<OutputFormat>,
}

impl AnswerFields {
    pub fn is_streamed(&self) -> bool {
        self.generation.is_streamed()
    }

    pub fn into_options(self, limits: &Limits) -> FieldResult<GenerationOptions> {
        let length = AnswerLength {
            default: None,
            minimum: 1,
        };
        let mut options = self.generation.into_options(length, limits)?;
        let nested = self.output.output_config.and_then(|config| config.format);
        for (path, format) in [
            ("output_config.format", nested),
            ("output_format", self.output.output_format),
        ] {
            let Some(format) = format else {
                continue;
            };
            if options.format.is_some() {
                let problem = "is a second output format, and a request may have only one";
                return Err(FieldError::new(path, problem));
            }
            let schema = required(format.schema, "schema", "a JSON schema").within(path)?;
            options.format = Some(Format {
                constraint: Constraint::JsonSchema(schema.into()),
                field: path.to_owned(),
            });
        }
        Ok(options)
    }
}
