//! `/info`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use crate::server::app::App;
use crate::server::error;
use crate::server::settings::Dialect;
use crate::service::{Result, Service};

/// It describes the first model.
#[derive(Serialize, JsonSchema)]
pub struct Info {
    model_id: String,
    /// Its commit on the hub.
    model_sha: Option<String>,
    model_pipeline_tag: &'static str,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    max_input_tokens: usize,
    max_total_tokens: usize,
    validation_workers: usize,
    max_client_batch_size: usize,
    router: &'static str,
    version: &'static str,
    sha: Option<String>,
    docker_label: Option<String>,
}

async fn describe(service: &Service) -> Result<Info> {
    service.check_health()?;
    let model = service.models.wait_for(None).await?;
    let prompts = model.engine.prompts();
    let limits = &service.settings.limits;
    let model_pipeline_tag = match model.spec().vision() {
        Some(_) => "image-text-to-text",
        None => "text-generation",
    };
    Ok(Info {
        model_id: model.name().to_owned(),
        model_sha: model.spec().checkpoint.commit(),
        model_pipeline_tag,
        max_concurrent_requests: service.settings.concurrent_requests,
        max_best_of: limits.choices,
        max_stop_sequences: limits.stop_texts,
        max_input_tokens: prompts.longest_prompt(),
        max_total_tokens: prompts.context(),
        validation_workers: 1,
        max_client_batch_size: limits.prompts,
        router: "tapetum",
        version: env!("CARGO_PKG_VERSION"),
        sha: None,
        docker_label: None,
    })
}

pub async fn info(State(app): State<Arc<App>>) -> Response {
    match describe(&app.service).await {
        Ok(info) => Json(info).into_response(),
        Err(problem) => error::response(&problem, Dialect::Tgi),
    }
}
