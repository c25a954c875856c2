//! The body of a chat request.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tapetum_engine::Prompt;

use crate::fields::{ConversationFields, GenerationFields, PictureFields, unsupported};
use crate::json::{self, Count, FieldError, FieldResult, Texts};
use crate::server::call::{Call, ModelField};
use crate::server::openai::reply::ReplyFields;
use crate::server::settings::Dialect;
use crate::service::{Conversation, Input, Limits, MediaOptions, Result, Served};

const MAX_MODALITIES: usize = 8;

/// The part of a chat request that decides its prompt.
#[derive(JsonSchema)]
pub struct ChatPrompt {
    #[schemars(flatten)]
    pub model: ModelField,
    #[schemars(flatten)]
    conversation: ConversationFields,
    #[schemars(flatten)]
    pub pictures: PictureFields,
}

impl ChatPrompt {
    pub fn read(body: &Value) -> FieldResult<Self> {
        unsupported::check_unread_input(json::object(body)?, &["messages"])?;
        Ok(Self {
            model: json::read(body)?,
            conversation: ConversationFields::read(body)?,
            pictures: json::read(body)?,
        })
    }

    pub fn into_conversation(self, call: &Call) -> FieldResult<(Conversation, MediaOptions)> {
        let mut conversation = self.conversation.into_conversation(call.text_rule())?;
        // TGI continues any last message of the assistant's.
        conversation.continues_assistant = call.dialect() == Dialect::Tgi;
        Ok((conversation, call.media_options(&self.pictures)?))
    }

    /// For the routes that only show a prompt. `dialect` decides which models' names are accepted.
    pub fn build(self, call: &Call, dialect: Dialect) -> Result<(Arc<Served>, Prompt)> {
        let model = call.model(&self.model, dialect)?;
        let (conversation, media) = self.into_conversation(call)?;
        let input = Input::Chat(conversation);
        let prompt = call.admission.prompt(&model, input, &media)?;
        Ok((model, prompt))
    }
}

#[derive(JsonSchema)]
pub struct ChatRequest {
    #[schemars(flatten)]
    pub prompt: ChatPrompt,
    #[schemars(flatten)]
    pub generation: GenerationFields,
    #[schemars(flatten)]
    pub reply: ReplyFields,
    #[schemars(flatten)]
    pub chat: ChatFields,
}

impl ChatRequest {
    /// It takes the body, so that a picture in it is not kept twice.
    pub fn read(body: Value) -> FieldResult<Self> {
        Ok(Self {
            prompt: ChatPrompt::read(&body)?,
            generation: GenerationFields::read(&body)?,
            reply: json::read(&body)?,
            chat: json::read(&body)?,
        })
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ChatFields {
    logprobs: Option<bool>,
    /// How many of the likeliest tokens to report at each position.
    top_logprobs: Count,
    /// Only `text` is accepted.
    modalities: Texts,
    /// A last message of the assistant's is repeated before each answer.
    pub echo: Option<bool>,
    /// If it is false, the reply leaves out the model's reasoning.
    pub include_reasoning: Option<bool>,
    /// The reply has `prompt_text`.
    pub return_prompt_text: Option<bool>,
}

impl ChatFields {
    /// How many of the likeliest tokens to report, if log-probabilities are asked for.
    pub fn scoring(&self, limits: &Limits) -> FieldResult<Option<usize>> {
        let wants_logprobs = self.logprobs.unwrap_or(false);
        let top = self
            .top_logprobs
            .check("top_logprobs", 0..=limits.top_logprobs)?;
        let top = top.unwrap_or(0);
        if top > 0 && !wants_logprobs {
            let problem = "needs `logprobs` to be true";
            return Err(FieldError::new("top_logprobs", problem));
        }
        Ok(wants_logprobs.then_some(top))
    }

    pub fn check_modalities(&self) -> FieldResult<()> {
        let modalities = self.modalities.check("modalities", MAX_MODALITIES)?;
        if modalities.iter().any(|modality| modality != "text") {
            return Err(FieldError::new("modalities", "may hold only text"));
        }
        Ok(())
    }
}
