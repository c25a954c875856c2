//! A conversation: its messages, its tools, and how the chat template is applied to them.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::content::TextRule;
use super::messages::{Message, check_markdown_pictures};
use super::tools::ToolFields;
use crate::json::{self, FieldError, FieldResult, Whole, Within, convert_each};
use crate::service::{Conversation, Thinking, Turn};

#[derive(JsonSchema)]
pub struct ConversationFields {
    #[schemars(flatten)]
    list: MessageList,
    #[schemars(flatten)]
    template: TemplateFields,
}

#[derive(Deserialize, JsonSchema)]
struct MessageList {
    #[schemars(required, length(min = 1))]
    messages: Option<Vec<Message>>,
}

impl ConversationFields {
    pub fn read(body: &Value) -> FieldResult<Self> {
        Ok(Self {
            list: json::read(body)?,
            template: TemplateFields::read(body)?,
        })
    }

    pub fn into_conversation(self, rule: TextRule) -> FieldResult<Conversation> {
        let allowed = "a list of at least one message";
        let messages = json::required(self.list.messages, "messages", allowed)?;
        if messages.is_empty() {
            return Err(FieldError::wrong_length("messages", 0, allowed));
        }
        let texts = messages.iter().flat_map(Message::texts);
        check_markdown_pictures(texts, rule).within("messages")?;
        let turns = convert_each(messages, |message| message.into_turn(rule));
        self.template.with_turns(turns.within("messages")?)
    }
}

/// All of a conversation but its messages.
#[derive(JsonSchema)]
pub struct TemplateFields {
    #[schemars(flatten)]
    settings: TemplateSettings,
    #[schemars(flatten)]
    tools: ToolFields,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct TemplateSettings {
    /// The answer opens a new turn. This is the default.
    add_generation_prompt: Option<bool>,
    /// The answer goes on with the last message.
    continue_final_message: Option<bool>,
    add_special_tokens: Option<bool>,
    /// A template in place of the model's. It needs `--trust-request-chat-template`.
    chat_template: Option<String>,
    /// Variables of the template.
    chat_template_kwargs: Option<Map<String, Value>>,
    /// A variable of the template.
    documents: Option<Value>,
    /// Whether the model reasons before it answers. The template's variable of this name comes first.
    enable_thinking: Option<bool>,
    /// The most tokens of reasoning, or -1 for no limit.
    thinking_token_budget: Option<Whole<-1>>,
    /// A variable of the template. `none` turns reasoning off and any other turns it on, unless `enable_thinking` is
    /// given.
    reasoning_effort: Option<String>,
    /// Its `effort` is another name for `reasoning_effort`.
    reasoning: Value,
}

impl TemplateSettings {
    fn take_variables(&mut self) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.take().unwrap_or_default();
        if let Some(documents) = self.documents.take() {
            variables.insert("documents".to_owned(), documents);
        }
        variables
    }

    fn take_thinking(&mut self) -> FieldResult<Thinking> {
        let nested_effort = json::read(&self.reasoning["effort"]).within("reasoning.effort")?;
        Ok(Thinking {
            effort: self.reasoning_effort.take().or(nested_effort),
            enabled: self.enable_thinking,
            budget: self.thinking_token_budget.and_then(Whole::unless_negative),
        })
    }
}

impl TemplateFields {
    pub fn read(body: &Value) -> FieldResult<Self> {
        Ok(Self {
            settings: json::read(body)?,
            tools: json::read(body)?,
        })
    }

    pub fn with_turns(self, turns: Vec<Turn>) -> FieldResult<Conversation> {
        let mut settings = self.settings;
        Ok(Conversation {
            turns,
            tools: self.tools.into_tools()?,
            thinking: settings.take_thinking()?,
            variables: settings.take_variables(),
            continue_final_message: settings.continue_final_message,
            add_generation_prompt: settings.add_generation_prompt,
            continues_assistant: false,
            template: settings.chat_template,
            add_special_tokens: settings.add_special_tokens.unwrap_or(false),
        })
    }
}
