//! `/v1/responses`, without stored state.

use std::slice;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tapetum_engine::{Finish, Token};

use super::logprobs::Logprobs;
use super::messages::{self, call_json, read_content, read_turn};
use super::reply::new_id;
use super::{generation, tools};
use crate::field::Field;
use crate::server::app::now;
use crate::server::call::Call;
use crate::server::events::{data, event_stream};
use crate::server::{Dialect, pictures, shrinking};
use crate::service::{CallReader, Generation, Result, ToolCall, Turn};

pub struct Prepared {
    generation: Generation,
    stream: bool,
    reader: CallReader,
    /// The response object, as it stands before any output.
    opening: Value,
    message_id: String,
    text: String,
    /// One for each token so far, if they are asked for.
    logprobs: Vec<Value>,
    calls: Vec<ToolCall>,
    cut_off: bool,
}

fn read_turns<'a>(body: &Field<'a>, dialect: Dialect) -> Result<Vec<Turn<'a>>> {
    let mut turns: Vec<Turn<'_>> = body
        .get("instructions")
        .text()?
        .map(|text| Turn::text("system", text))
        .into_iter()
        .collect();
    let input = body.get("input");
    pictures::check_markdown(&input, dialect)?;
    if input.value.is_string() {
        turns.push(read_content("user", &input, dialect)?);
        return Ok(turns);
    }
    let items = input
        .items()
        .ok()
        .filter(|items| !items.is_empty())
        .ok_or_else(|| input.wrong("a string or a list of at least one item"))?;
    for item in items {
        match item
            .get("type")
            .one_of(&["message", "function_call", "function_call_output"])?
        {
            Some("function_call") => {
                if turns.last().is_none_or(|turn| turn.role != "assistant") {
                    turns.push(Turn::text("assistant", ""));
                }
                let (last, call) = (
                    turns.len() - 1,
                    call_json(item.get("call_id").text()?, &item)?,
                );
                if let Value::Array(calls) =
                    turns[last].fields.entry("tool_calls").or_insert(json!([]))
                {
                    calls.push(call);
                }
            }
            Some("function_call_output") => {
                let mut turn = read_content("tool", &item.get("output"), dialect)?;
                turn.fields.insert(
                    "tool_call_id".to_owned(),
                    item.get("call_id").required_text()?.into(),
                );
                turns.push(turn);
            }
            _ => turns.push(read_turn(&item, dialect)?),
        }
    }
    Ok(turns)
}

/// How many of the likeliest tokens to report, if `include` asks for log-probabilities.
fn read_logprobs(call: &Call) -> Result<Option<usize>> {
    const LOGPROBS: &str = "message.output_text.logprobs";
    // These ask for more about items that no response here has.
    const OF_ABSENT_ITEMS: [&str; 7] = [
        "reasoning.encrypted_content",
        "message.input_image.image_url",
        "code_interpreter_call.outputs",
        "computer_call_output.output.image_url",
        "file_search_call.results",
        "web_search_call.results",
        "web_search_call.action.sources",
    ];
    let body = call.body();
    let known = [&[LOGPROBS][..], &OF_ABSENT_ITEMS].concat();
    let mut is_included = false;
    for item in body.get("include").items()? {
        is_included |= item.one_of(&known)? == Some(LOGPROBS);
    }
    let top = body
        .get("top_logprobs")
        .count(0..=call.app.settings.limits.top_logprobs)?
        .unwrap_or(0);
    Ok((is_included || top > 0).then_some(top))
}

pub fn prepare(call: &Call) -> Result<Prepared> {
    let body = call.body();
    let model = call.model()?;
    body.refuse(&[
        "previous_response_id",
        "conversation",
        "background",
        "prompt",
        "n",
        "best_of",
    ])?;
    let turns = read_turns(&body, call.app.settings.dialect)?;
    let tools = tools::read(&body)?;
    let mut options = generation::read(call, model.defaults.max_new_tokens, 1)?;
    options.scoring.answer = read_logprobs(call)?;
    let plan = call.admission.plan(&model, options, &tools)?;
    let prompt = messages::build_prompt(call, &model, turns, tools)?;

    let mut opening = json!({
        "id": new_id("resp_"), "object": "response", "created_at": now(), "model": model.name_for(body.value["model"].as_str()), "status": "in_progress",
        "output": [], "error": null, "incomplete_details": null, "usage": null, "store": false, "tools": [],
        "tool_choice": "auto", "parallel_tool_calls": true, "text": {"format": {"type": "text"}},
    });
    for key in [
        "instructions",
        "max_output_tokens",
        "metadata",
        "temperature",
        "top_p",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "text",
        "top_logprobs",
        "truncation",
        "reasoning",
    ] {
        if body.get(key).is_set() {
            opening[key] = body.get(key).value.clone();
        }
    }
    let generation = plan.submit(&call.admission, prompt)?;
    shrinking::note(&generation.prompt, &mut opening);
    Ok(Prepared {
        generation,
        stream: body.get("stream").flag()?,
        reader: plan.call_reader,
        opening,
        message_id: new_id("msg_"),
        text: String::new(),
        logprobs: Vec::new(),
        calls: Vec::new(),
        cut_off: false,
    })
}

fn text_part(text: &str, logprobs: &[Value]) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
}

impl Prepared {
    /// Returns the new text.
    fn absorb(&mut self, tokens: &[Token]) -> String {
        let said = self.reader.read(tokens, &self.generation.spec.tokenizer);
        self.logprobs.extend(
            Logprobs {
                tokenizer: &self.generation.spec.tokenizer,
                as_ids: false,
            }
            .chat(tokens),
        );
        self.cut_off = tokens
            .last()
            .is_some_and(|token| token.finish == Some(Finish::Length));
        self.calls.extend(said.calls);
        self.text += &said.text;
        said.text
    }

    fn message(&self, status: &str, content: &[Value]) -> Value {
        json!({"type": "message", "id": self.message_id, "role": "assistant", "status": status, "content": content})
    }

    fn finished(&self) -> Value {
        let (mut response, status) = (
            self.opening.clone(),
            if self.cut_off {
                "incomplete"
            } else {
                "completed"
            },
        );
        let message = (self.calls.is_empty() || !self.text.is_empty())
            .then(|| self.message(status, &[text_part(&self.text, &self.logprobs)]));
        let call = |ToolCall {
                        id,
                        name,
                        arguments,
                    }: &ToolCall| json!({"type": "function_call", "id": format!("fc_{id}"), "call_id": id, "name": name, "arguments": arguments, "status": status});
        let (input, output) = (
            self.generation.prompt.tokens().len(),
            self.generation.generated,
        );
        response["status"] = status.into();
        response["incomplete_details"] =
            json!(self.cut_off.then(|| json!({"reason": "max_output_tokens"})));
        response["output"] = message
            .into_iter()
            .chain(self.calls.iter().map(call))
            .collect();
        response["usage"] = json!({
            "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
            "input_tokens_details": {"cached_tokens": self.generation.start.cached_tokens, "cache_write_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0},
        });
        response
    }

    /// An event about the message's one text.
    fn text_event(&self, kind: &str, key: &str, value: Value) -> Value {
        json!({"type": kind, "item_id": self.message_id, "output_index": 0, "content_index": 0, "logprobs": [], key: value})
    }

    fn open_message(&self) -> [Value; 2] {
        let item = json!({"type": "response.output_item.added", "output_index": 0, "item": self.message("in_progress", &[])});
        [
            item,
            self.text_event("response.content_part.added", "part", text_part("", &[])),
        ]
    }

    fn closing_events(&self) -> Vec<Value> {
        let (response, mut events) = (self.finished(), Vec::new());
        for (index, item) in response["output"]
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
        {
            if item["type"] == "message" {
                events.extend(
                    self.open_message()
                        .into_iter()
                        .filter(|_| self.text.is_empty()),
                );
                let mut done = self.text_event(
                    "response.output_text.done",
                    "text",
                    self.text.as_str().into(),
                );
                done["logprobs"] = self.logprobs.clone().into();
                events.push(done);
                events.push(self.text_event(
                    "response.content_part.done",
                    "part",
                    text_part(&self.text, &self.logprobs),
                ));
            } else {
                let mut begun = item.clone();
                (begun["arguments"], begun["status"]) = ("".into(), "in_progress".into());
                events.push(json!({"type": "response.output_item.added", "output_index": index, "item": begun}));
                for (kind, key) in [("delta", "delta"), ("done", "arguments")] {
                    let kind = format!("response.function_call_arguments.{kind}");
                    events.push(json!({"type": kind, "output_index": index, "item_id": item["id"], "name": item["name"], key: item["arguments"]}));
                }
            }
            events.push(
                json!({"type": "response.output_item.done", "output_index": index, "item": item}),
            );
        }
        events.push(json!({"type": if self.cut_off { "response.incomplete" } else { "response.completed" }, "response": response}));
        events
    }
}

pub async fn respond(mut response: Prepared) -> Result<Response> {
    response.generation.begin().await?;
    let headers = shrinking::headers(&response.generation.prompt);
    if !response.stream {
        let choices = response.generation.collect().await?;
        response.absorb(&choices[0].tokens);
        return Ok((headers, Json(response.finished())).into_response());
    }
    let events = async_stream::try_stream! {
        for kind in ["response.created", "response.in_progress"] {
            yield json!({"type": kind, "response": response.opening});
        }
        let mut reported = 0;
        while let Some(token) = response.generation.next().await? {
            let text = response.absorb(slice::from_ref(&token));
            if !text.is_empty() {
                for event in response.open_message().into_iter().filter(|_| text.len() == response.text.len()) {
                    yield event;
                }
                let mut delta = response.text_event("response.output_text.delta", "delta", text.into());
                delta["logprobs"] = response.logprobs[reported..].into();
                reported = response.logprobs.len();
                yield delta;
            }
        }
        for event in response.closing_events() {
            yield event;
        }
    };
    let numbered = |(number, event): (usize, Result<Value>)| {
        let mut event = event.unwrap_or_else(
            |error| json!({"type": "error", "code": null, "message": error.message, "param": error.param}),
        );
        event["sequence_number"] = number.into();
        data(&event).event(event["type"].as_str().unwrap_or_default())
    };
    Ok(event_stream(
        headers,
        futures_util::StreamExt::map(futures_util::StreamExt::enumerate(events), numbered),
    ))
}
