//! `/generate`, `/generate_stream` and `/`.

use std::sync::Arc;

use axum::http::HeaderMap;
use axum::response::{Response, sse};
use futures_util::StreamExt;
use serde_json::Value;

use super::headers;
use super::reply::ReplyWriter;
use super::request::{GenerateRequest, Parameters, StreamField};
use crate::json::{self, FieldError, Within};
use crate::server::call::{Call, ModelField};
use crate::server::error::{ErrorBody, Refusal};
use crate::server::events::{data, event_stream};
use crate::server::settings::Dialect;
use crate::server::whole::whole_reply;
use crate::service::{Error, Formatting, Input, Kind, RawPrompt, Request, Result, Served};

/// TGI's own `adapter_id` for the model without an adapter.
const BASE_MODEL_ID: &str = "__base_model__";

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReplyForm {
    Object,
    ListOfOne,
    Stream,
}

pub struct Prepared {
    writer: ReplyWriter,
    headers: HeaderMap,
    form: ReplyForm,
}

pub fn prepare_whole(call: &Call, body: Value) -> Result<Prepared> {
    prepare(call, body, ReplyForm::Object)
}

pub fn prepare_stream(call: &Call, body: Value) -> Result<Prepared, Refusal> {
    prepare(call, body, ReplyForm::Stream).map_err(|error| Refusal {
        as_event: true,
        ..error.into()
    })
}

pub fn prepare_at_root(call: &Call, body: Value) -> Result<Prepared, Refusal> {
    let StreamField { stream } = json::read(&body).map_err(Error::from)?;
    if stream == Some(true) {
        prepare_stream(call, body)
    } else {
        Ok(prepare(call, body, ReplyForm::ListOfOne)?)
    }
}

/// TGI's clients look for its own words in an error about the prompt's length.
fn in_tgis_words(error: Error, model: &Served) -> Error {
    let Kind::PromptLength { fills_context } = error.kind else {
        return error;
    };
    let prompts = model.engine.prompts();
    let rule = if fills_context {
        let context = prompts.context();
        format!("`inputs` tokens + `max_new_tokens` must be <= {context}")
    } else {
        let longest = prompts.longest_prompt();
        format!("`inputs` must have from 1 to {longest} tokens")
    };
    Error::invalid(format!("{rule}. Given: {}", error.message))
}

fn choose_model(call: &Call, field: &ModelField, adapter: Option<&str>) -> Result<Arc<Served>> {
    let models = &call.app.service.models;
    match adapter {
        None | Some("" | BASE_MODEL_ID) => call.model(field, Dialect::Tgi),
        Some(name) if models.has_adapter(name) => models.get(Some(name)),
        Some(name) => {
            let allowed = "an adapter that the server was started with (--lora-adapters)";
            Err(FieldError::wrong("parameters.adapter_id", &name.into(), allowed).into())
        }
    }
}

fn prepare(call: &Call, body: Value, form: ReplyForm) -> Result<Prepared> {
    let request = GenerateRequest::read(body)?;
    let Parameters {
        generation: mut parameters,
        pictures,
    } = request.parameters.unwrap_or_else(Parameters::when_absent);
    let model = choose_model(call, &request.model, parameters.adapter_id.as_deref())?;

    let options = parameters.options(call, &model, form == ReplyForm::Stream);
    let mut options = options.within("parameters")?;
    if let Some(grammar) = parameters.take_grammar() {
        options.format = Some(grammar.into_format("parameters.grammar", call.limits())?);
    }
    let is_greedy = options.sampling.temperature == Some(0.0);
    let seed = if is_greedy {
        None
    } else {
        options.sampling.seed
    };

    let characters = request.inputs.chars().count();
    let prefix = match parameters.return_full_text {
        Some(true) => request.inputs.clone(),
        _ => String::new(),
    };
    let formatting = match parameters.raw {
        Some(true) => Formatting::AsWritten,
        _ => Formatting::TurnIfUnmarked,
    };
    let submitted = call.admission.submit(Request {
        model: model.clone(),
        input: Input::Raw(RawPrompt {
            text: request.inputs,
            pictures: Vec::new(),
            videos: Vec::new(),
            add_special_tokens: true,
            formatting,
        }),
        media: call.media_options(&pictures).within("parameters")?,
        options,
    });
    let generation = submitted.map_err(|error| in_tgis_words(error, &model))?;

    let is_on_gpu = call.app.service.models.is_on_gpu();
    Ok(Prepared {
        headers: headers::opening(&generation, characters, is_on_gpu),
        writer: ReplyWriter {
            generation,
            has_details: parameters.wants_details(),
            prefix,
            seed,
        },
        form,
    })
}

/// The status is sent at once, and any error becomes an event.
fn stream(mut writer: ReplyWriter, headers: HeaderMap) -> Response {
    let events = async_stream::try_stream! {
        writer.generation.begin().await?;
        let mut text = std::mem::take(&mut writer.prefix);
        while let Some(token) = writer.generation.next().await? {
            text += &token.text;
            yield data(&writer.event(&token, &text));
        }
    };
    let or_error = |event: Result<sse::Event>| {
        event.unwrap_or_else(|error| data(&ErrorBody::new(&error, Dialect::Tgi)))
    };
    event_stream(headers, events.map(or_error))
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    let Prepared {
        mut writer,
        mut headers,
        form,
    } = prepared;
    if form == ReplyForm::Stream {
        return Ok(stream(writer, headers));
    }
    writer.generation.begin().await?;
    let mut answers = writer.generation.collect().await?;
    headers::add_timings(&mut headers, &writer.generation);
    whole_reply(headers, writer.generation.memory.clone(), move |body| {
        let reply = writer.whole(&mut answers);
        if form == ReplyForm::ListOfOne {
            body.write(&[reply])
        } else {
            body.write(&reply)
        }
    })
    .await
}
