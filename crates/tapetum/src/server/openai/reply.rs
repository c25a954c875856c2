//! What the replies of chat and completions share.

use axum::http::HeaderMap;
use axum::response::{Response, sse};
use futures_util::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tapetum_engine::{Finish, Token};

use super::logprobs::{Logprobs, RankedLogprobs};
use crate::fields::unsupported::OtherFields;
use crate::server::app::now;
use crate::server::error::{Class, ErrorBody};
use crate::server::events::{data, event_stream};
use crate::server::settings::Dialect;
use crate::service::{Error, Generation, Result};

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

/// The fields of a request that add to its reply.
#[derive(Default, Deserialize, JsonSchema)]
pub struct ReplyFields {
    stream_options: Option<StreamOptions>,
    /// The reply has `token_ids` and `prompt_token_ids`.
    return_token_ids: Option<bool>,
    /// Tokens in `logprobs` read `token_id:42`.
    return_tokens_as_token_ids: Option<bool>,
    /// Each choice of a whole reply has `details`.
    return_details: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct StreamOptions {
    /// A last chunk has `usage`.
    include_usage: Option<bool>,
    /// Each chunk has `usage`.
    continuous_usage_stats: Option<bool>,
    #[serde(flatten)]
    _other: OtherFields,
}

/// What holds for one request's whole reply, or for all of its chunks.
pub struct ReplySettings {
    id: String,
    created: u64,
    model: String,
    pub is_streamed: bool,
    pub has_token_ids: bool,
    tokens_as_ids: bool,
    has_details: bool,
    pub usage_at_end: bool,
    pub usage_in_each: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    system_fingerprint: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
    Repetition,
}

/// The entry of `stop_token_ids` or of `stop` that has ended an answer.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum StopReason<'a> {
    Token(u32),
    Text(&'a str),
}

/// The fields that every choice has. In a stream they describe its latest token.
#[derive(Serialize, JsonSchema)]
pub struct ChoiceSummary<'a> {
    index: usize,
    pub finish_reason: Option<FinishReason>,
    stop_reason: Option<StopReason<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<ChoiceDetails<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct ChoiceDetails<'a> {
    /// The text that the model was given.
    prompt: &'a str,
    logprobs: Vec<RankedLogprobs<'a>>,
    queued_seconds: f64,
    first_token_seconds: f64,
    total_seconds: f64,
}

impl ReplySettings {
    pub fn new(fields: ReplyFields, id_prefix: &str, model: &str, is_streamed: bool) -> Self {
        let stream_options = fields.stream_options.unwrap_or_default();
        Self {
            id: new_id(id_prefix),
            created: now(),
            model: model.to_owned(),
            is_streamed,
            has_token_ids: fields.return_token_ids.unwrap_or(false),
            tokens_as_ids: fields.return_tokens_as_token_ids.unwrap_or(false),
            has_details: fields.return_details.unwrap_or(false) && !is_streamed,
            usage_at_end: stream_options.include_usage.unwrap_or(false),
            usage_in_each: stream_options.continuous_usage_stats.unwrap_or(false),
        }
    }

    pub fn logprobs<'a>(&self, generation: &'a Generation) -> Logprobs<'a> {
        Logprobs {
            tokenizer: &generation.spec.tokenizer,
            as_ids: self.tokens_as_ids,
        }
    }

    pub fn envelope(&self, object: &'static str) -> Envelope<'_> {
        Envelope {
            id: &self.id,
            object,
            created: self.created,
            model: &self.model,
            system_fingerprint: concat!("tapetum-", env!("CARGO_PKG_VERSION")),
        }
    }

    /// `tokens` are a whole choice, or its latest part.
    pub fn summary<'a>(
        &self,
        generation: &'a Generation,
        index: usize,
        tokens: &'a [Token],
    ) -> ChoiceSummary<'a> {
        let finish = tokens.last().and_then(|token| token.finish.as_ref());
        let finish_reason = finish.map(|finish| match finish {
            Finish::Length => FinishReason::Length,
            Finish::Repetition => FinishReason::Repetition,
            Finish::End | Finish::StopToken(_) | Finish::StopText(_) => FinishReason::Stop,
        });
        let stop_reason = match finish {
            Some(Finish::StopToken(token)) => Some(StopReason::Token(*token)),
            Some(Finish::StopText(text)) => Some(StopReason::Text(text)),
            Some(Finish::Repetition) => Some(StopReason::Text("repetition_detected")),
            Some(Finish::Length | Finish::End) | None => None,
        };
        let ids = || tokens.iter().map(|token| token.id).collect();
        ChoiceSummary {
            index,
            finish_reason,
            stop_reason,
            token_ids: self.has_token_ids.then(ids),
            details: self.has_details.then(|| self.details(generation, tokens)),
        }
    }

    fn details<'a>(&self, generation: &'a Generation, tokens: &[Token]) -> ChoiceDetails<'a> {
        let logprobs = self.logprobs(generation);
        let position = |token: &Token| Some(logprobs.ranked(token.id, token.score.as_ref()?));
        ChoiceDetails {
            prompt: generation.prompt.text(),
            logprobs: tokens.iter().filter_map(position).collect(),
            queued_seconds: generation.start.queued.as_secs_f64(),
            first_token_seconds: generation.first_token.as_secs_f64(),
            total_seconds: generation.arrived.elapsed().as_secs_f64(),
        }
    }
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    completion_tokens_details: CompletionTokensDetails,
}

#[derive(Default, Serialize, JsonSchema)]
struct CompletionTokensDetails {
    reasoning_tokens: usize,
    /// This and the next count the tokens that were drafted from `prediction`, and from the text layers of pages.
    accepted_prediction_tokens: usize,
    /// They are not among the `completion_tokens`.
    rejected_prediction_tokens: usize,
}

#[derive(Default, Serialize, JsonSchema)]
struct PromptTokensDetails {
    cached_tokens: usize,
}

impl Usage {
    pub fn of<'a>(generations: impl IntoIterator<Item = &'a Generation>) -> Self {
        let mut usage = Self::default();
        for generation in generations {
            usage.prompt_tokens += generation.prompt.tokens().len();
            usage.prompt_tokens_details.cached_tokens += generation.start.cached_tokens;
            usage.completion_tokens += generation.generated;
            let details = &mut usage.completion_tokens_details;
            details.reasoning_tokens += generation.reasoning_tokens;
            details.accepted_prediction_tokens += generation.prediction.accepted;
            details.rejected_prediction_tokens += generation.prediction.rejected;
        }
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens;
        usage
    }

    pub fn without_answers(self) -> Self {
        Self {
            completion_tokens: 0,
            total_tokens: self.prompt_tokens,
            ..self
        }
    }
}

/// TGI has a third shape of error for these streams.
#[derive(Serialize)]
struct TgiStreamError<'a> {
    error: TgiStreamErrorFields<'a>,
}

#[derive(Serialize)]
struct TgiStreamErrorFields<'a> {
    message: &'a str,
    http_status_code: u16,
}

fn error_event(error: &Error, dialect: Dialect) -> sse::Event {
    match dialect {
        Dialect::Tgi => data(&TgiStreamError {
            error: TgiStreamErrorFields {
                message: &error.message,
                http_status_code: Class::of(error, dialect).status,
            },
        }),
        _ => data(&ErrorBody::new(error, dialect)),
    }
}

/// An error after the stream has begun becomes an event, and `[DONE]` comes last in any case.
pub fn chunk_stream(
    headers: HeaderMap,
    dialect: Dialect,
    chunks: impl Stream<Item = Result<sse::Event>> + Send + 'static,
) -> Response {
    let events =
        chunks.map(move |chunk| chunk.unwrap_or_else(|error| error_event(&error, dialect)));
    let done = sse::Event::default().data("[DONE]");
    event_stream(headers, events.chain(stream::iter([done])))
}
