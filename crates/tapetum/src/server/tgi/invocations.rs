//! `/invocations`, the one route that SageMaker calls. Its body tells which other route it stands for.

use axum::response::Response;
use schemars::JsonSchema;
use serde_json::Value;

use super::generate;
use super::reply::{GenerateReply, StreamEvent};
use super::request::RootRequest;
use crate::server::call::Call;
use crate::server::error::Refusal;
use crate::server::openai::{chat, completions};
use crate::server::route::{Route, staged};
use crate::server::settings::Dialect;
use crate::service::{Error, Result};

/// A value for `/`, for chat or for completions.
#[derive(JsonSchema)]
#[schemars(untagged, inline)]
enum ForRoute<Generate, Chat, Completion> {
    Generate(Generate),
    Chat(Chat),
    Completion(Completion),
}

type Prepared = ForRoute<generate::Prepared, chat::Prepared, completions::Prepared>;

/// TGI's own requests get TGI's errors under any `--dialect`.
fn in_tgis_dialect(refusal: Refusal) -> Refusal {
    Refusal {
        dialect: Some(Dialect::Tgi),
        ..refusal
    }
}

fn prepare(call: &Call, body: Value) -> Result<Prepared, Refusal> {
    if !body["inputs"].is_null() {
        let prepared = generate::prepare_at_root(call, body);
        prepared.map(ForRoute::Generate).map_err(in_tgis_dialect)
    } else if !body["messages"].is_null() {
        Ok(ForRoute::Chat(chat::prepare(call, body)?))
    } else if !body["prompt"].is_null() {
        Ok(ForRoute::Completion(completions::prepare(call, body)?))
    } else {
        Err(Error::invalid("the body must have `inputs`, `messages` or `prompt`").into())
    }
}

async fn respond(prepared: Prepared) -> Result<Response> {
    match prepared {
        ForRoute::Generate(prepared) => {
            let reply = generate::respond(prepared).await;
            Ok(reply.unwrap_or_else(|error| Refusal::from(error).respond(Dialect::Tgi)))
        }
        ForRoute::Chat(prepared) => chat::respond(prepared).await,
        ForRoute::Completion(prepared) => completions::respond(prepared).await,
    }
}

pub fn route() -> Route {
    Route::post::<ForRoute<RootRequest, chat::ChatRequest, completions::CompletionRequest>>(
        "/invocations",
        "TGI: the same as /, chat or completions, as the body has `inputs`, `messages` or `prompt`",
        staged(prepare, respond),
    )
    .replying::<ForRoute<[GenerateReply; 1], chat::ChatCompletion, completions::Completion>>()
    .streaming::<ForRoute<StreamEvent, chat::ChatChunk, completions::Completion>>()
}
