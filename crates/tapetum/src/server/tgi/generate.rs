//! TGI's replies, whole and streamed.

use std::time::Duration;

use axum::Json;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tapetum_engine::{Choice, Finish, Token};

use crate::server::Dialect;
use crate::server::error::ApiResult;
use crate::server::events::{data, event_stream};
use crate::server::job::Job;

pub struct Prepared {
    pub job: Job,
    pub stream: bool,
    pub details: bool,
    /// Goes before the answer: the prompt, if `return_full_text` is set.
    pub prefix: String,
    pub characters: usize,
    pub seed: Option<u64>,
    /// Whether the inputs have been made a user's turn.
    pub is_templated: bool,
    pub is_on_gpu: bool,
}

fn finish_reason(finish: Option<&Finish>) -> &'static str {
    match finish {
        Some(Finish::End) => "eos_token",
        Some(Finish::StopText(_) | Finish::StopToken(_)) => "stop_sequence",
        Some(Finish::Length) | None => "length",
    }
}

impl Prepared {
    /// `text` is what the token added to the answer, if it is a generated one. Clients leave special tokens out.
    fn token(&self, id: u32, logprob: Option<f32>, text: Option<&str>) -> Value {
        let spec = self.job.model.spec();
        let special = spec.hides(id);
        let text =
            text.filter(|_| !special).map_or_else(|| String::from_utf8_lossy(spec.tokenizer.bytes(id)), Into::into);
        json!({"id": id, "text": text, "logprob": logprob, "special": special})
    }

    fn generated(&self, token: &Token) -> Value {
        self.token(token.id, token.score.as_ref().map(|score| score.logprob), Some(&token.text))
    }

    fn top_tokens(&self, token: &Token) -> Vec<Value> {
        token
            .score
            .iter()
            .flat_map(|score| &score.top)
            .map(|&(id, logprob)| self.token(id, Some(logprob), None))
            .collect()
    }

    fn describe(&self, choice: &Choice) -> Value {
        let scores = &self.job.start.prompt_scores;
        let logprobs =
            [None].into_iter().chain(scores.iter().map(|score| Some(score.logprob))).filter(|_| !scores.is_empty());
        let mut details = json!({
            "finish_reason": finish_reason(choice.finish()),
            "generated_tokens": choice.tokens.len(),
            "seed": self.seed,
            "prefill": self.job.prompt.tokens().iter().zip(logprobs).map(|(&id, logprob)| self.token(id, logprob, None)).collect::<Value>(),
            "tokens": choice.tokens.iter().map(|token| self.generated(token)).collect::<Value>(),
        });
        let top_tokens: Vec<Vec<Value>> = choice.tokens.iter().map(|token| self.top_tokens(token)).collect();
        if top_tokens.iter().any(|top| !top.is_empty()) {
            details["top_tokens"] = top_tokens.into();
        }
        details
    }

    fn headers(&self, finished: bool) -> HeaderMap {
        let job = &self.job;
        // TGI's router says this when its launcher has not named the cards.
        let compute_type = if self.is_on_gpu { "gpu+optimized" } else { "cpu" };
        let mut headers =
            vec![("x-compute-type", compute_type.to_owned()), ("x-compute-characters", self.characters.to_string())];
        if self.is_templated {
            headers.push(("x-chat-template", "applied".to_owned()));
        }
        if finished {
            let (total, validation) = (job.arrived.elapsed(), job.submitted - job.arrived);
            let inference = total.saturating_sub(validation + job.start.queued);
            let milliseconds = |time: Duration| time.as_millis().to_string();
            headers.extend([
                ("x-compute-time", total.as_secs_f64().to_string()),
                ("x-total-time", milliseconds(total)),
                ("x-validation-time", milliseconds(validation)),
                ("x-queue-time", milliseconds(job.start.queued)),
                ("x-inference-time", milliseconds(inference)),
                ("x-time-per-token", milliseconds(inference.div_f64(job.generated as f64))),
                ("x-prompt-tokens", job.prompt.tokens().len().to_string()),
                ("x-generated-tokens", job.generated.to_string()),
            ]);
        }
        let mut all = job.headers();
        all.extend(
            headers
                .into_iter()
                .filter_map(|(name, value)| Some((HeaderName::from_static(name), HeaderValue::try_from(value).ok()?))),
        );
        all
    }

    async fn whole(mut self) -> ApiResult<(HeaderMap, Value)> {
        self.job.begin().await?;
        let mut choices = self.job.collect().await?;
        let mean_logprob = |choice: &Choice| choice.logprob() / choice.tokens.len() as f32;
        choices.sort_by(|a, b| mean_logprob(b).total_cmp(&mean_logprob(a)));
        let text = |choice: &Choice| Value::from(self.prefix.clone() + &choice.text());

        let mut reply = json!({"generated_text": text(&choices[0])});
        if self.details {
            reply["details"] = self.describe(&choices[0]);
            let other = |choice: &Choice| {
                let mut other = self.describe(choice);
                other["generated_text"] = text(choice);
                other
            };
            if choices.len() > 1 {
                reply["details"]["best_of_sequences"] = choices[1..].iter().map(other).collect();
            }
        }
        self.job.note_shrinking(&mut reply);
        Ok((self.headers(true), reply))
    }

    fn stream(mut self) -> Response {
        let headers = self.headers(false);
        let events = async_stream::try_stream! {
            self.job.begin().await?;
            let mut text = std::mem::take(&mut self.prefix);
            while let Some(token) = self.job.next().await? {
                text += &token.text;
                let mut event = json!({"index": self.job.generated, "token": self.generated(&token), "generated_text": null, "details": null});
                let top_tokens = self.top_tokens(&token);
                if !top_tokens.is_empty() {
                    event["top_tokens"] = top_tokens.into();
                }
                if token.finish.is_some() {
                    event["generated_text"] = text.as_str().into();
                    event["details"] = json!(self.details.then(|| json!({
                        "finish_reason": finish_reason(token.finish.as_ref()), "generated_tokens": self.job.generated,
                        "seed": self.seed, "input_length": self.job.prompt.tokens().len(),
                    })));
                    self.job.note_shrinking(&mut event);
                }
                yield event;
            }
        };
        event_stream(
            headers,
            events.map(|event: ApiResult<Value>| data(&event.unwrap_or_else(|error| error.body(Dialect::Tgi)))),
        )
    }
}

pub async fn respond(prepared: Prepared) -> ApiResult<Response> {
    if prepared.stream {
        Ok(prepared.stream())
    } else {
        prepared.whole().await.map(|(headers, reply)| (headers, Json(reply)).into_response())
    }
}

/// `/` gives a list of one reply.
pub async fn respond_at_root(prepared: Prepared) -> ApiResult<Response> {
    if prepared.stream {
        Ok(prepared.stream())
    } else {
        prepared.whole().await.map(|(headers, reply)| (headers, Json([reply])).into_response())
    }
}
