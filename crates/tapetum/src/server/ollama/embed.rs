//! `/api/embed`, and `/api/embeddings`, which is its older form for one text.

use std::time::{Duration, Instant};

use axum::Json;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tapetum_engine::End;

use super::reply::nanoseconds;
use crate::fields::unsupported;
use crate::json::{self, Texts, Whole};
use crate::server::call::Call;
use crate::server::settings::Dialect;
use crate::server::whole::whole_reply;
use crate::service::{Item, Pooling, PoolingOptions, Result, Truncation};

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "OllamaEmbedRequest")]
pub struct EmbedRequest {
    model: Option<String>,
    /// With none, the model is only loaded.
    #[serde(default)]
    input: Texts,
    /// A text that is too long loses its end, unless this is false.
    truncate: Option<bool>,
    /// How many of an embedding's first values are kept. 0 keeps all, and so does a number above their count.
    dimensions: Option<Whole<0>>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "OllamaEmbeddingRequest")]
pub struct EmbeddingRequest {
    model: Option<String>,
    prompt: Option<String>,
}

/// Durations are in nanoseconds.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OllamaEmbeddings")]
pub struct Embeddings {
    model: String,
    /// Each has a length of 1.
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    /// The time taken to build the prompts.
    load_duration: u64,
    prompt_eval_count: usize,
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "OllamaEmbedding")]
pub struct Embedding {
    embedding: Vec<f32>,
}

pub struct Prepared {
    model: String,
    /// `None` if there is no text.
    pooling: Option<Pooling>,
    arrived: Instant,
    preparation: Duration,
}

fn submit(
    call: &Call,
    name: Option<String>,
    texts: Vec<String>,
    mut options: PoolingOptions,
) -> Result<Prepared> {
    let arrived = Instant::now();
    let model = call.app.model(name.as_deref(), Dialect::Ollama)?;
    let width = model.spec().decoder().width();
    options
        .dimensions
        .take_if(|count| !(1..=width).contains(count));
    let mut pooling = None;
    if !texts.is_empty() {
        let items = texts.into_iter().map(Item::text).collect();
        let media = &call.app.service.settings.media;
        pooling = Some(call.admission.embed(&model, items, media, &options)?);
    }
    Ok(Prepared {
        model: name.unwrap_or_else(|| model.name().to_owned()),
        pooling,
        arrived,
        preparation: arrived.elapsed(),
    })
}

pub fn prepare(call: &Call, body: Value) -> Result<Prepared> {
    unsupported::check_unread_input(json::object(&body)?, &["input"])?;
    let request: EmbedRequest = json::read(&body)?;
    let mut texts = request.input.check("input", call.limits().pooled_inputs)?;
    if body["input"] == "" {
        texts.clear();
    }
    let truncation = Truncation {
        tokens: usize::MAX,
        keep: End::First,
    };
    let options = PoolingOptions {
        dimensions: request.dimensions.map(Whole::count),
        truncation: request.truncate.unwrap_or(true).then_some(truncation),
        use_activation: Some(true),
        ..PoolingOptions::default()
    };
    submit(call, request.model, texts, options)
}

pub async fn respond(prepared: Prepared) -> Result<Response> {
    let mut reply = Embeddings {
        model: prepared.model,
        embeddings: Vec::new(),
        total_duration: 0,
        load_duration: nanoseconds(prepared.preparation),
        prompt_eval_count: 0,
    };
    let Some(pooling) = prepared.pooling else {
        return Ok(Json(reply).into_response());
    };
    let pooled = pooling.collect().await?;
    reply.total_duration = nanoseconds(prepared.arrived.elapsed());
    reply.prompt_eval_count = pooled.prompt_tokens();
    reply.embeddings = pooled.outputs;
    whole_reply(HeaderMap::new(), pooled.memory, move |body| {
        body.write(&reply)
    })
    .await
}

pub fn prepare_one(call: &Call, body: Value) -> Result<Prepared> {
    unsupported::check_unread_input(json::object(&body)?, &["prompt"])?;
    let request: EmbeddingRequest = json::read(&body)?;
    let texts = request.prompt.into_iter().filter(|text| !text.is_empty());
    submit(
        call,
        request.model,
        texts.collect(),
        PoolingOptions::default(),
    )
}

pub async fn respond_one(prepared: Prepared) -> Result<Response> {
    let Some(pooling) = prepared.pooling else {
        return Ok(Json(Embedding::default()).into_response());
    };
    let mut pooled = pooling.collect().await?;
    let reply = Embedding {
        embedding: pooled.outputs.remove(0),
    };
    whole_reply(HeaderMap::new(), pooled.memory, move |body| {
        body.write(&reply)
    })
    .await
}
