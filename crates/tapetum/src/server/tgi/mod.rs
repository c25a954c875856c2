//! The API of Text Generation Inference.

mod generate;
mod parameters;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tapetum_engine::Prompt;

pub use self::generate::{respond, respond_at_root};
pub use self::parameters::{prepare, prepare_stream, prepare_whole};
use super::app::App;
use super::call::Call;
use super::settings::Dialect;
use super::{error, openai, pictures, unsupported};
use crate::service::{Error, Kind, Result, Served, split_markdown};

/// Each takes some hundred bytes in a reply.
const MAX_DESCRIBED_TOKENS: usize = 1 << 18;

pub async fn info(State(app): State<Arc<App>>) -> Response {
    let service = Arc::clone(&app.service);
    let loading = tokio::task::spawn_blocking(move || {
        service
            .check_health()
            .and_then(|()| service.models.get(None))
    });
    let loaded = loading.await.unwrap_or_else(|_| {
        Err(Error::new(
            Kind::Unavailable,
            "the model could not be loaded",
        ))
    });
    let model = match loaded {
        Ok(model) => model,
        Err(problem) => return error::response(&problem, Dialect::Tgi),
    };
    let (prompts, limits) = (model.engine.prompts(), &app.settings.limits);
    Json(json!({
        "model_id": model.name(),
        "model_sha": model.spec().checkpoint.commit(),
        "model_pipeline_tag": if model.spec().vision().is_some() { "image-text-to-text" } else { "text-generation" },
        "max_concurrent_requests": app.service.settings.concurrent_requests,
        "max_best_of": limits.choices,
        "max_stop_sequences": limits.stop_texts,
        "max_input_tokens": prompts.longest_prompt(),
        "max_total_tokens": prompts.context(),
        "validation_workers": 1,
        "max_client_batch_size": limits.prompts,
        "router": "tapetum",
        "version": env!("CARGO_PKG_VERSION"),
        "sha": null,
        "docker_label": null,
    }))
    .into_response()
}

/// Offsets count bytes of the prompt's text. A token that is not in that text, such as a BOS or a picture's, has an
/// empty range.
fn describe_tokens(model: &Served, prompt: &Prompt) -> Result<Value> {
    if prompt.tokens().len() > MAX_DESCRIBED_TOKENS {
        let count = prompt.tokens().len();
        return Err(Error::invalid(format!(
            "the prompt has {count} tokens, and at most {MAX_DESCRIBED_TOKENS} are described"
        )));
    }
    let (tokenizer, text) = (&model.spec().tokenizer, prompt.text().as_bytes());
    let markers = model.spec().vision().map(|vision| vision.markers());
    let rest = |at: usize| prompt.text().get(at..).unwrap_or_default();
    let after_picture = |at: usize| {
        at + markers
            .and_then(|markers| markers.read(rest(at)))
            .map_or(0, |(length, _)| length)
    };
    // Some special tokens swallow the white space after them.
    let after_space = |at: usize| {
        at + rest(at)
            .chars()
            .take(256)
            .take_while(|c| c.is_whitespace())
            .map(char::len_utf8)
            .sum::<usize>()
    };
    let mut position = 0;
    let describe = |(index, &token): (usize, &u32)| {
        if prompt.is_first_slot(index) {
            position = after_space(position);
        }
        let (start, bytes) = (position, tokenizer.bytes(token));
        // SentencePiece adds a space that the text does not have.
        let spellings = [bytes, bytes.strip_prefix(b" ").unwrap_or(bytes)];
        let found = [
            after_picture(start),
            start,
            after_picture(after_space(start)),
            after_space(start),
        ]
        .into_iter()
        .find_map(|at| {
            Some(
                at..at
                    + spellings
                        .iter()
                        .find(|bytes| text[at..].starts_with(bytes))?
                        .len(),
            )
        });
        let range = found.unwrap_or(start..start);
        position = range.end;
        let shown = if range.is_empty() {
            bytes
        } else {
            &text[range.clone()]
        };
        json!({"id": token, "text": String::from_utf8_lossy(shown), "start": range.start, "stop": range.end})
    };
    Ok(prompt.tokens().iter().enumerate().map(describe).collect())
}

pub fn tokenize(call: &Call) -> Result<Value> {
    let body = call.body();
    let model = call.model_in(Dialect::Tgi)?;
    unsupported::check_media(&body, &[])?;
    let pieces = split_markdown(body.get("inputs").required_text()?);
    let options = pictures::read_options(call, &body.get("parameters"))?;
    let add_special_tokens = body.get("add_special_tokens").boolean()?.unwrap_or(true);
    let prompt = call
        .admission
        .raw_prompt(&model, &pieces, add_special_tokens, &options)?;
    describe_tokens(&model, &prompt)
}

pub fn chat_tokenize(call: &Call) -> Result<Value> {
    let model = call.model_in(Dialect::Tgi)?;
    let prompt = openai::chat_prompt(call, &model)?;
    Ok(
        json!({"tokenize_response": describe_tokens(&model, &prompt)?, "templated_text": prompt.text()}),
    )
}
