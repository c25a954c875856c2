//! TGI's replies, whole and streamed.

use std::time::Duration;

use axum::Json;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tapetum_engine::{Choice, Finish, Token};

use crate::server::events::{data, event_stream};
use crate::server::{Dialect, error, shrinking};
use crate::service::{Generation, Result};

pub struct Prepared {
    pub generation: Generation,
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
        let spec = &self.generation.spec;
        let special = spec.hides(id);
        let text = text.filter(|_| !special).map_or_else(
            || String::from_utf8_lossy(spec.tokenizer.bytes(id)),
            Into::into,
        );
        json!({"id": id, "text": text, "logprob": logprob, "special": special})
    }

    fn generated(&self, token: &Token) -> Value {
        self.token(
            token.id,
            token.score.as_ref().map(|score| score.logprob),
            Some(&token.text),
        )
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
        let scores = &self.generation.start.prompt_scores;
        let logprobs = [None]
            .into_iter()
            .chain(scores.iter().map(|score| Some(score.logprob)))
            .filter(|_| !scores.is_empty());
        let mut details = json!({
            "finish_reason": finish_reason(choice.finish()),
            "generated_tokens": choice.tokens.len(),
            "seed": self.seed,
            "prefill": self.generation.prompt.tokens().iter().zip(logprobs).map(|(&id, logprob)| self.token(id, logprob, None)).collect::<Value>(),
            "tokens": choice.tokens.iter().map(|token| self.generated(token)).collect::<Value>(),
        });
        let top_tokens: Vec<Vec<Value>> = choice
            .tokens
            .iter()
            .map(|token| self.top_tokens(token))
            .collect();
        if top_tokens.iter().any(|top| !top.is_empty()) {
            details["top_tokens"] = top_tokens.into();
        }
        details
    }

    fn headers(&self, finished: bool) -> HeaderMap {
        let generation = &self.generation;
        // TGI's router says this when its launcher has not named the cards.
        let compute_type = if self.is_on_gpu {
            "gpu+optimized"
        } else {
            "cpu"
        };
        let mut headers = vec![
            ("x-compute-type", compute_type.to_owned()),
            ("x-compute-characters", self.characters.to_string()),
        ];
        if self.is_templated {
            headers.push(("x-chat-template", "applied".to_owned()));
        }
        if finished {
            let (total, validation) = (
                generation.arrived.elapsed(),
                generation.submitted - generation.arrived,
            );
            let inference = total.saturating_sub(validation + generation.start.queued);
            let milliseconds = |time: Duration| time.as_millis().to_string();
            headers.extend([
                ("x-compute-time", total.as_secs_f64().to_string()),
                ("x-total-time", milliseconds(total)),
                ("x-validation-time", milliseconds(validation)),
                ("x-queue-time", milliseconds(generation.start.queued)),
                ("x-inference-time", milliseconds(inference)),
                (
                    "x-time-per-token",
                    milliseconds(inference.div_f64(generation.generated as f64)),
                ),
                (
                    "x-prompt-tokens",
                    generation.prompt.tokens().len().to_string(),
                ),
                ("x-generated-tokens", generation.generated.to_string()),
            ]);
        }
        let mut all = shrinking::headers(&generation.prompt);
        all.extend(headers.into_iter().filter_map(|(name, value)| {
            Some((
                HeaderName::from_static(name),
                HeaderValue::try_from(value).ok()?,
            ))
        }));
        all
    }

    async fn whole(mut self) -> Result<(HeaderMap, Value)> {
        self.generation.begin().await?;
        let mut choices = self.generation.collect().await?;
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
        shrinking::note(&self.generation.prompt, &mut reply);
        Ok((self.headers(true), reply))
    }

    fn stream(mut self) -> Response {
        let headers = self.headers(false);
        let events = async_stream::try_stream! {
            self.generation.begin().await?;
            let mut text = std::mem::take(&mut self.prefix);
            while let Some(token) = self.generation.next().await? {
                text += &token.text;
                let mut event = json!({"index": self.generation.generated, "token": self.generated(&token), "generated_text": null, "details": null});
                let top_tokens = self.top_tokens(&token);
                if !top_tokens.is_empty() {
                    event["top_tokens"] = top_tokens.into();
                }
                if token.finish.is_some() {
                    event["generated_text"] = text.as_str().into();
                    event["details"] = json!(self.details.then(|| json!({
                        "finish_reason": finish_reason(token.finish.as_ref()), "generated_tokens": self.generation.generated,
                        "seed": self.seed, "input_length": self.generation.prompt.tokens().len(),
                    })));
                    shrinking::note(&self.generation.prompt, &mut event);
                }
                yield event;
            }
        };
        event_stream(
            headers,
            events.map(|event: Result<Value>| {
                data(&event.unwrap_or_else(|problem| error::body(&problem, Dialect::Tgi)))
            }),
        )
    }
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    if prepared.stream {
        Ok(prepared.stream())
    } else {
        prepared
            .whole()
            .await
            .map(|(headers, reply)| (headers, Json(reply)).into_response())
    }
}

/// `/` gives a list of one reply.
pub async fn respond_at_root(prepared: Prepared) -> Result<Response> {
    if prepared.stream {
        Ok(prepared.stream())
    } else {
        prepared
            .whole()
            .await
            .map(|(headers, reply)| (headers, Json([reply])).into_response())
    }
}
