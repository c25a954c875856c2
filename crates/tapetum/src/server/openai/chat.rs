//! `/v1/chat/completions`

use std::slice;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tapetum_engine::Token;

use super::generation::{Generation, best};
use super::reply::{Reply, usage};
use super::tool_calls::{CallReader, Said};
use super::tools::{self, Tools};
use super::{format, messages};
use crate::server::call::Call;
use crate::server::error::ApiResult;
use crate::server::job::Job;
use crate::server::pictures::Piece;

pub struct Prepared {
    job: Job,
    reply: Reply,
    generation: Generation,
    /// One for each choice.
    readers: Vec<CallReader>,
    /// Goes before each answer.
    echo: String,
    returns_prompt_text: bool,
}

pub fn prepare(call: &Call) -> ApiResult<Prepared> {
    let (body, limits) = (call.body(), &call.app.settings.limits);
    let model = call.app.models.get(&body.get("model"), call.app.settings.dialect)?;
    let (turns, tools, reply) =
        (messages::read_turns(call)?, Tools::read(&body)?, Reply::read(call, &model, "chatcmpl-")?);
    let mut generation = Generation::read(call, &model, model.defaults.max_new_tokens, 1)?;
    let (wanted, top) =
        (body.get("logprobs").flag()?, body.get("top_logprobs").count(0..=limits.top_logprobs)?.unwrap_or(0));
    if top > 0 && !wanted {
        return Err(body.get("top_logprobs").error("needs `logprobs` to be true"));
    }
    generation.scoring.answer = wanted.then_some(top);
    if body.get("modalities").texts(8)?.iter().any(|modality| modality != "text") {
        return Err(body.get("modalities").error("may hold only text"));
    }
    let (constraint, reader) = tools.plan(&body, tools::format_of(call, &model), format::read_constraint(call)?)?;
    generation.grammar = format::compile(call, &model, constraint)?;

    // As in vLLM, `echo` repeats the last message if the answer goes on in its role.
    let echoes = body.get("echo").flag()?;
    let echoed =
        turns.last().filter(|turn| echoes && turn.role == "assistant").into_iter().flat_map(|turn| &turn.pieces);
    let echo = echoed.map(|piece| if let Piece::Text(text) = piece { *text } else { "" }).collect();
    let prompt = messages::build_prompt(call, &model, turns, &tools)?;
    Ok(Prepared {
        job: Job::submit(call, &model, generation.request(prompt)?)?,
        readers: vec![reader; generation.n],
        reply,
        generation,
        echo,
        returns_prompt_text: body.get("return_prompt_text").flag()?,
    })
}

impl Prepared {
    /// A choice whose `key` is `message` or `delta`.
    fn choice(&mut self, key: &str, index: usize, tokens: &[Token]) -> Value {
        let Said { text, calls } = self.readers[index].read(tokens, &self.job.model.spec().tokenizer);
        let logprobs = self
            .generation
            .scoring
            .answer
            .map(|_| json!({"content": self.reply.logprobs(&self.job.model).chat(tokens)}));
        let mut message = match key {
            "delta" => json!({"content": text}),
            _ => {
                json!({"role": "assistant", "content": (calls.is_empty() || !text.trim().is_empty()).then(|| self.echo.clone() + &text), "reasoning": null})
            }
        };
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().map(|call| call.json()).collect();
            (0..calls.len())
                .filter(|_| key == "delta")
                .for_each(|place| message["tool_calls"][place]["index"] = place.into());
        }
        let mut choice = self.reply.choice(json!({key: message, "logprobs": logprobs}), index, tokens);
        if !calls.is_empty() && self.readers[index].model_chose() && choice["finish_reason"] == "stop" {
            choice["finish_reason"] = "tool_calls".into();
        }
        self.reply.add_details(&mut choice, &self.job, tokens);
        choice
    }

    /// What is said once: in the whole reply, or in the first chunk.
    fn describe_prompt(&self, reply: &mut Value) {
        if self.reply.token_ids {
            reply["prompt_token_ids"] = self.job.prompt.tokens().into();
        }
        if self.returns_prompt_text {
            reply["prompt_text"] = self.job.prompt.text().into();
        }
        if self.generation.scoring.prompt.is_some() {
            reply["prompt_logprobs"] =
                self.reply.logprobs(&self.job.model).prompt(self.job.prompt.tokens(), &self.job.start.prompt_scores);
        }
        self.job.note_shrinking(reply);
    }

    fn chunk(&self, choices: Vec<Value>) -> Value {
        let with_usage = choices.is_empty() || self.reply.usage_in_each;
        let mut chunk = self.reply.envelope("chat.completion.chunk", choices);
        if with_usage {
            chunk["usage"] = usage([&self.job]);
        }
        chunk
    }
}

pub async fn respond(mut chat: Prepared) -> ApiResult<Response> {
    chat.job.begin().await?;
    let headers = chat.job.headers();
    if !chat.generation.stream {
        let choices = best(chat.job.collect().await?, chat.generation.n);
        let choices =
            choices.iter().enumerate().map(|(index, choice)| chat.choice("message", index, &choice.tokens)).collect();
        let mut reply = chat.reply.envelope("chat.completion", choices);
        reply["usage"] = usage([&chat.job]);
        chat.describe_prompt(&mut reply);
        return Ok((headers, Json(reply)).into_response());
    }
    Ok(chat.reply.clone().stream(
        headers,
        async_stream::try_stream! {
            for index in 0..chat.generation.n {
                let opening = json!({"delta": {"role": "assistant", "content": chat.echo}, "logprobs": null});
                let mut chunk = chat.chunk(vec![chat.reply.choice(opening, index, &[])]);
                chat.describe_prompt(&mut chunk);
                yield chunk;
            }
            while let Some(token) = chat.job.next().await? {
                let choice = chat.choice("delta", token.choice, slice::from_ref(&token));
                yield chat.chunk(vec![choice]);
            }
            if chat.reply.usage_at_end {
                yield chat.chunk(Vec::new());
            }
        },
    ))
}
