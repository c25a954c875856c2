//! What the replies of chat and completions share.

use axum::http::HeaderMap;
use axum::response::{Response, sse};
use futures_util::{Stream, StreamExt};
use serde_json::{Value, json};
use tapetum_engine::{Finish, Token};
use tapetum_models::ModelSpec;

use super::logprobs::Logprobs;
use crate::server::app::now;
use crate::server::call::Call;
use crate::server::events::{data, event_stream};
use crate::server::{Dialect, error};
use crate::service::{Generation, Result, Served};

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

#[derive(Clone)]
pub struct Reply {
    id: String,
    created: u64,
    model: String,
    dialect: Dialect,
    pub token_ids: bool,
    tokens_as_ids: bool,
    details: bool,
    pub usage_at_end: bool,
    pub usage_in_each: bool,
}

impl Reply {
    pub fn read(call: &Call, model: &Served, id_prefix: &str) -> Result<Self> {
        let (body, options) = (call.body(), call.body().get("stream_options").section()?);
        Ok(Self {
            id: new_id(id_prefix),
            created: now(),
            model: model.name_for(body.value["model"].as_str()).to_owned(),
            dialect: call.app.settings.dialect,
            token_ids: body.get("return_token_ids").flag()?,
            tokens_as_ids: body.get("return_tokens_as_token_ids").flag()?,
            details: body.get("return_details").flag()? && !body.get("stream").flag()?,
            usage_at_end: options.get("include_usage").flag()?,
            usage_in_each: options.get("continuous_usage_stats").flag()?,
        })
    }

    pub fn logprobs<'a>(&self, spec: &'a ModelSpec) -> Logprobs<'a> {
        Logprobs {
            tokenizer: &spec.tokenizer,
            as_ids: self.tokens_as_ids,
        }
    }

    pub fn envelope(&self, object: &str, choices: Vec<Value>) -> Value {
        json!({
            "id": self.id, "object": object, "created": self.created, "model": self.model,
            "system_fingerprint": concat!("tapetum-", env!("CARGO_PKG_VERSION")), "choices": choices,
        })
    }

    /// Adds the fields that describe `tokens`, which are a whole choice or its latest part.
    pub fn choice(&self, mut choice: Value, index: usize, tokens: &[Token]) -> Value {
        let (reason, detail) = match tokens.last().and_then(|token| token.finish.as_ref()) {
            None => (None, Value::Null),
            Some(Finish::Length) => (Some("length"), Value::Null),
            Some(Finish::End) => (Some("stop"), Value::Null),
            Some(Finish::StopToken(token)) => (Some("stop"), json!(token)),
            Some(Finish::StopText(text)) => (Some("stop"), json!(text)),
        };
        (
            choice["index"],
            choice["finish_reason"],
            choice["stop_reason"],
        ) = (index.into(), reason.into(), detail);
        if self.token_ids {
            choice["token_ids"] = tokens.iter().map(|token| token.id).collect();
        }
        choice
    }

    /// What the Python package's outputs hold beyond the other fields of a whole choice.
    pub fn add_details(&self, choice: &mut Value, generation: &Generation, tokens: &[Token]) {
        if self.details {
            let logprobs = self.logprobs(&generation.spec);
            let ranked = tokens
                .iter()
                .filter_map(|token| Some(logprobs.ranked(token.id, token.score.as_ref()?)));
            choice["details"] = json!({
                "prompt": generation.prompt.text(),
                "logprobs": ranked.collect::<Value>(),
                "queued_seconds": generation.start.queued.as_secs_f64(),
                "first_token_seconds": generation.first_token.as_secs_f64(),
                "total_seconds": generation.arrived.elapsed().as_secs_f64(),
            });
        }
    }

    /// An error after the stream has begun becomes an event, and `[DONE]` comes last in any case.
    pub fn stream(
        &self,
        headers: HeaderMap,
        chunks: impl Stream<Item = Result<Value>> + Send + 'static,
    ) -> Response {
        let dialect = self.dialect;
        let event = move |chunk: Result<Value>| match (chunk, dialect) {
            (Ok(chunk), _) => data(&chunk),
            (Err(problem), Dialect::Vllm) => data(&error::body(&problem, dialect)),
            (Err(problem), Dialect::Tgi) => data(
                &json!({"error": {"message": problem.message, "http_status_code": error::class(&problem, dialect).0}}),
            ),
        };
        event_stream(
            headers,
            chunks.map(event).chain(futures_util::stream::iter([
                sse::Event::default().data("[DONE]")
            ])),
        )
    }
}

pub fn usage<'a>(generations: impl IntoIterator<Item = &'a Generation>) -> Value {
    let sum = |[prompt, cached, generated]: [usize; 3], generation: &Generation| {
        [
            prompt + generation.prompt.tokens().len(),
            cached + generation.start.cached_tokens,
            generated + generation.generated,
        ]
    };
    let [prompt, cached, generated] = generations.into_iter().fold([0; 3], sum);
    json!({
        "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}
