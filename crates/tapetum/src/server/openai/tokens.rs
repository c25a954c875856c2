//! vLLM's `/tokenize` and `/detokenize`.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tapetum_engine::Prompt;

use super::chat::ChatPrompt;
use super::completions::CompletionPrompts;
use crate::json::{self, FieldError, FieldResult, TokenId, token_ids};
use crate::server::call::{Call, ModelField};
use crate::service::{Result, Served};

#[derive(JsonSchema)]
pub struct TokenizeRequest {
    #[schemars(flatten)]
    input: TokenizeInput,
    #[schemars(flatten)]
    reply: TokenizeFields,
}

#[derive(JsonSchema)]
#[schemars(untagged)]
enum TokenizeInput {
    Chat(Box<ChatPrompt>),
    Raw(Box<CompletionPrompts>),
}

#[derive(Deserialize, JsonSchema)]
struct TokenizeFields {
    /// The reply has `token_strs`.
    return_token_strs: Option<bool>,
}

impl TokenizeRequest {
    fn read(body: Value) -> FieldResult<Self> {
        let input = if !body["messages"].is_null() {
            TokenizeInput::Chat(ChatPrompt::read(&body)?.into())
        } else if !body["prompt"].is_null() {
            TokenizeInput::Raw(CompletionPrompts::read(&body)?.into())
        } else {
            let problem = "must have `prompt`, `messages` or `inputs`";
            return Err(FieldError::new("", problem));
        };
        Ok(Self {
            input,
            reply: json::read(&body)?,
        })
    }
}

impl TokenizeInput {
    fn build(self, call: &Call) -> Result<(Arc<Served>, Prompt)> {
        let raw = match self {
            Self::Chat(chat) => return chat.build(call, call.dialect()),
            Self::Raw(raw) => raw,
        };
        let model = call.model(&raw.model, call.dialect())?;
        let media = call.media_options(&raw.pictures)?;
        let input = raw.inputs.into_only_input()?;
        let prompt = call.admission.prompt(&model, input, &media)?;
        Ok((model, prompt))
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Tokenized<'a> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    token_strs: Option<Vec<&'a str>>,
}

pub fn tokenize(call: &Call, body: Value) -> Result<Response> {
    let request = TokenizeRequest::read(body)?;
    let (model, prompt) = request.input.build(call)?;
    let tokens = prompt.tokens();
    let tokenizer = &model.spec().tokenizer;
    let names = || tokens.iter().map(|&token| tokenizer.name(token)).collect();
    let has_names = request.reply.return_token_strs.unwrap_or(false);
    let reply = Tokenized {
        count: tokens.len(),
        max_model_len: model.engine.prompts().context(),
        tokens,
        token_strs: has_names.then(names),
    };
    Ok(Json(reply).into_response())
}

#[derive(Deserialize, JsonSchema)]
pub struct DetokenizeRequest {
    model: Option<String>,
    #[schemars(required)]
    tokens: Option<Vec<TokenId>>,
}

#[derive(Serialize, JsonSchema)]
pub struct Detokenized {
    prompt: String,
}

pub fn detokenize(call: &Call, body: Value) -> Result<Response> {
    let DetokenizeRequest { model, tokens } = json::read(&body)?;
    let model = call.model(&ModelField { model }, call.dialect())?;
    let tokens = token_ids(json::required(tokens, "tokens", "a list of token ids")?);
    let prompt = model.detokenize(&tokens)?;
    Ok(Json(Detokenized { prompt }).into_response())
}
