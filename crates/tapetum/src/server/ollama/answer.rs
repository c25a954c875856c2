//! Runs a request of chat or generate, and sends its reply whole or as lines.

use std::slice;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};

use super::options::AnswerFields;
use super::reply::{DoneReason, Shape, Writer};
use crate::server::call::{Call, ModelField};
use crate::server::error::ErrorBody;
use crate::server::events::{line, line_stream};
use crate::server::settings::Dialect;
use crate::server::shrinking::Shrinking;
use crate::server::whole::whole_reply;
use crate::service::{Delta, Generation, Input, MediaOptions, Output, Request, Result};

pub struct Prepared {
    writer: Writer,
    work: Work,
}

enum Work {
    /// The request has nothing to answer.
    None(DoneReason),
    Whole(Generation),
    Streamed(Generation),
}

/// With no `input`, the model is only loaded, unless the request is to unload it.
pub fn prepare_answer(
    call: &Call,
    field: ModelField,
    input: Option<Input>,
    media: MediaOptions,
    fields: AnswerFields,
    shape: Shape,
) -> Result<Prepared> {
    let asked = field.model.as_deref();
    let own_name = call.app.model_name(asked, Dialect::Ollama)?;
    let writer = Writer {
        model: asked.unwrap_or(own_name).to_owned(),
        shape,
    };
    if input.is_none() && fields.asks_to_unload() {
        let work = Work::None(DoneReason::Unload);
        return Ok(Prepared { writer, work });
    }
    let model = call.model(&field, Dialect::Ollama)?;
    let work = match input {
        None => Work::None(DoneReason::Load),
        Some(input) => {
            let is_streamed = fields.is_streamed();
            let generation = call.admission.submit(Request {
                options: fields.into_options(&model, call.limits())?,
                model,
                input,
                media,
            })?;
            if is_streamed {
                Work::Streamed(generation)
            } else {
                Work::Whole(generation)
            }
        }
    };
    Ok(Prepared { writer, work })
}

/// Calls come together once the answer has ended. The last line has no content, since some clients read none there.
fn lines(writer: Writer, mut generation: Generation) -> impl Stream<Item = Result<Vec<u8>>> {
    async_stream::try_stream! {
        let mut text = String::new();
        let mut held = Output::default();
        let mut finish = None;
        while let Some(token) = generation.next().await? {
            let tokens = slice::from_ref(&token);
            let mut output = Output::default();
            for delta in generation.read_deltas(0, tokens) {
                match delta {
                    Delta::Reasoning(_) | Delta::Text(_) => output.push(delta),
                    Delta::Call { .. } | Delta::Arguments { .. } => held.push(delta),
                }
            }
            text += &output.text;
            let says_something = !output.text.is_empty() || !output.reasoning.is_empty();
            if says_something || token.score.is_some() {
                let encoded = line(&writer.part(output).scored(&generation, tokens));
                yield encoded;
            }
            finish = token.finish;
        }
        if !held.calls.is_empty() {
            let encoded = line(&writer.part(held));
            yield encoded;
        }
        let empty = writer.part(Output::default());
        let encoded = line(&writer.finish(empty, &generation, finish.as_ref(), &text));
        yield encoded;
    }
}

async fn respond_in_lines(writer: Writer, mut generation: Generation) -> Result<Response> {
    generation.begin().await?;
    let headers = Shrinking::of(&generation.prompt).headers();
    let lines = lines(writer, generation).map(|encoded| {
        encoded.unwrap_or_else(|error| line(&ErrorBody::new(&error, Dialect::Ollama)))
    });
    Ok(line_stream(headers, lines))
}

async fn respond_whole(writer: Writer, mut generation: Generation) -> Result<Response> {
    generation.begin().await?;
    let headers = Shrinking::of(&generation.prompt).headers();
    let choices = generation.collect().await?;
    whole_reply(headers, generation.memory.clone(), move |body| {
        let choice = &choices[0];
        let output = generation.read_output(0, &choice.tokens);
        let text = output.text.clone();
        let reply = writer.part(output).scored(&generation, &choice.tokens);
        body.write(&writer.finish(reply, &generation, choice.finish(), &text))
    })
    .await
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    let Prepared { writer, work } = prepared;
    match work {
        Work::None(reason) => Ok(Json(writer.empty(reason)).into_response()),
        Work::Whole(generation) => respond_whole(writer, generation).await,
        Work::Streamed(generation) => respond_in_lines(writer, generation).await,
    }
}
