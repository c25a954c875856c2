//! Anthropic's Messages API.

mod blocks;
mod events;
mod messages;
mod reply;
mod request;
mod tools;

use axum::Json;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use self::events::Event;
use self::reply::{Answer, Message};
use self::request::{MessagesPrompt, MessagesRequest};
use super::call::Call;
use super::events::event_stream;
use super::route::{Route, immediate, staged};
use super::settings::Dialect;
use super::shrinking::Shrinking;
use super::whole::whole_reply;
use crate::service::{Input, Request, Result};

struct Prepared {
    answer: Answer,
    is_streamed: bool,
}

fn prepare(call: &Call, body: Value) -> Result<Prepared> {
    let MessagesRequest { prompt, answer } = MessagesRequest::read(body)?;
    let model = call.model(&prompt.model, Dialect::Anthropic)?;
    let model_name = model.name_for(prompt.model.model.as_deref()).to_owned();
    let is_streamed = answer.is_streamed();
    let generation = call.admission.submit(Request {
        model,
        media: call.media_options(&prompt.pictures)?,
        input: Input::Chat(prompt.into_conversation()?),
        options: answer.into_options(call.limits())?,
    })?;
    Ok(Prepared {
        answer: Answer::new(generation, model_name),
        is_streamed,
    })
}

async fn respond(prepared: Prepared) -> Result<Response> {
    let mut answer = prepared.answer;
    answer.generation.begin().await?;
    let headers = Shrinking::of(&answer.generation.prompt).headers();
    if prepared.is_streamed {
        return Ok(event_stream(headers, events::stream(answer)));
    }
    let choices = answer.generation.collect().await?;
    whole_reply(headers, answer.generation.memory.clone(), move |body| {
        body.write(&answer.whole(&choices[0]))
    })
    .await
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "AnthropicTokenCount")]
struct TokenCount {
    input_tokens: usize,
}

fn count_tokens(call: &Call, body: Value) -> Result<Response> {
    let request = MessagesPrompt::read(&body)?;
    drop(body);
    let model = call.model(&request.model, Dialect::Anthropic)?;
    let media = call.media_options(&request.pictures)?;
    let input = Input::Chat(request.into_conversation()?);
    let prompt = call.admission.prompt(&model, input, &media)?;
    let count = TokenCount {
        input_tokens: prompt.tokens().len(),
    };
    Ok((Shrinking::of(&prompt).headers(), Json(count)).into_response())
}

pub fn routes() -> Vec<Route> {
    vec![
        Route::post::<MessagesRequest>(
            "/v1/messages",
            "Answer a conversation, as Anthropic does",
            staged(prepare, respond),
        )
        .replying::<Message>()
        .streaming::<Event>(),
        Route::post::<MessagesPrompt>(
            "/v1/messages/count_tokens",
            "Count the tokens of such a conversation",
            immediate(count_tokens),
        )
        .replying::<TokenCount>(),
    ]
}
