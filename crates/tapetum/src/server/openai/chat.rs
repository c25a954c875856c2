//! `/v1/chat/completions`

use std::slice;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tapetum_engine::Token;

use super::reply::{Reply, usage};
use super::{generation, messages, tools};
use crate::server::call::Call;
use crate::server::shrinking;
use crate::service::{CallReader, Generation, Plan, Result, Said};

pub struct Prepared {
    generation: Generation,
    reply: Reply,
    plan: Plan,
    is_streamed: bool,
    /// One for each choice.
    readers: Vec<CallReader>,
    /// Goes before each answer.
    echo: String,
    returns_prompt_text: bool,
}

pub fn prepare(call: &Call) -> Result<Prepared> {
    let body = call.body();
    let model = call.model()?;
    let turns = messages::read_turns(call)?;
    let tools = tools::read(&body)?;
    let reply = Reply::read(call, &model, "chatcmpl-")?;
    let mut options = generation::read(call, model.defaults.max_new_tokens, 1)?;
    let wants_logprobs = body.get("logprobs").flag()?;
    let top = body
        .get("top_logprobs")
        .count(0..=call.app.settings.limits.top_logprobs)?
        .unwrap_or(0);
    if top > 0 && !wants_logprobs {
        return Err(body
            .get("top_logprobs")
            .error("needs `logprobs` to be true"));
    }
    options.scoring.answer = wants_logprobs.then_some(top);
    if body
        .get("modalities")
        .texts(8)?
        .iter()
        .any(|modality| modality != "text")
    {
        return Err(body.get("modalities").error("may hold only text"));
    }
    let plan = call.admission.plan(&model, options, &tools)?;

    // As in vLLM, `echo` repeats the last message if the answer goes on in its role.
    let echo = match turns.last() {
        Some(last) if body.get("echo").flag()? && last.role == "assistant" => last.joined_text(),
        _ => String::new(),
    };
    let prompt = messages::build_prompt(call, &model, turns, tools)?;
    Ok(Prepared {
        reply,
        is_streamed: body.get("stream").flag()?,
        readers: vec![plan.call_reader.clone(); plan.options.choices],
        echo,
        returns_prompt_text: body.get("return_prompt_text").flag()?,
        generation: plan.submit(&call.admission, prompt)?,
        plan,
    })
}

impl Prepared {
    /// A choice whose `key` is `message` or `delta`.
    fn choice(&mut self, key: &str, index: usize, tokens: &[Token]) -> Value {
        let Said { text, calls } =
            self.readers[index].read(tokens, &self.generation.spec.tokenizer);
        let logprobs =
            self.plan.options.scoring.answer.map(
                |_| json!({"content": self.reply.logprobs(&self.generation.spec).chat(tokens)}),
            );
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
        let mut choice =
            self.reply
                .choice(json!({key: message, "logprobs": logprobs}), index, tokens);
        if !calls.is_empty()
            && self.readers[index].model_chose()
            && choice["finish_reason"] == "stop"
        {
            choice["finish_reason"] = "tool_calls".into();
        }
        self.reply
            .add_details(&mut choice, &self.generation, tokens);
        choice
    }

    /// What is said once: in the whole reply, or in the first chunk.
    fn describe_prompt(&self, reply: &mut Value) {
        if self.reply.token_ids {
            reply["prompt_token_ids"] = self.generation.prompt.tokens().into();
        }
        if self.returns_prompt_text {
            reply["prompt_text"] = self.generation.prompt.text().into();
        }
        if self.plan.options.scoring.prompt.is_some() {
            reply["prompt_logprobs"] = self.reply.logprobs(&self.generation.spec).prompt(
                self.generation.prompt.tokens(),
                &self.generation.start.prompt_scores,
            );
        }
        shrinking::note(&self.generation.prompt, reply);
    }

    fn chunk(&self, choices: Vec<Value>) -> Value {
        let with_usage = choices.is_empty() || self.reply.usage_in_each;
        let mut chunk = self.reply.envelope("chat.completion.chunk", choices);
        if with_usage {
            chunk["usage"] = usage([&self.generation]);
        }
        chunk
    }
}

pub async fn respond(mut chat: Prepared) -> Result<Response> {
    chat.generation.begin().await?;
    let headers = shrinking::headers(&chat.generation.prompt);
    if !chat.is_streamed {
        let choices = chat.generation.collect().await?;
        let choices = choices
            .iter()
            .enumerate()
            .map(|(index, choice)| chat.choice("message", index, &choice.tokens))
            .collect();
        let mut reply = chat.reply.envelope("chat.completion", choices);
        reply["usage"] = usage([&chat.generation]);
        chat.describe_prompt(&mut reply);
        return Ok((headers, Json(reply)).into_response());
    }
    Ok(chat.reply.clone().stream(
        headers,
        async_stream::try_stream! {
            for index in 0..chat.plan.options.choices {
                let opening = json!({"delta": {"role": "assistant", "content": chat.echo}, "logprobs": null});
                let mut chunk = chat.chunk(vec![chat.reply.choice(opening, index, &[])]);
                chat.describe_prompt(&mut chunk);
                yield chunk;
            }
            while let Some(token) = chat.generation.next().await? {
                let choice = chat.choice("delta", token.choice, slice::from_ref(&token));
                yield chat.chunk(vec![choice]);
            }
            if chat.reply.usage_at_end {
                yield chat.chunk(Vec::new());
            }
        },
    ))
}
