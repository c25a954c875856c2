//! The routes with which an app finds out what it may ask for.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use chrono::DateTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::messages::non_empty;
use super::reply::timestamp;
use crate::json;
use crate::server::app::App;
use crate::server::call::{Call, ModelField};
use crate::server::settings::Dialect;
use crate::service::{ModelConfig, Profile, Result};

/// The release against whose source the routes were checked. Apps refuse a server that seems too old.
const OLLAMA_VERSION: &str = "0.33.0";
/// A model stays loaded until another needs its room.
const NEVER: &str = "2200-01-01T00:00:00Z";

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OllamaVersion")]
pub struct Version {
    version: &'static str,
    /// The server's own version.
    tapetum: &'static str,
}

pub async fn version() -> Json<Version> {
    Json(Version {
        version: OLLAMA_VERSION,
        tapetum: env!("CARGO_PKG_VERSION"),
    })
}

/// They are empty for a model that has not been loaded or shown yet.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OllamaDetails")]
struct Details {
    parent_model: &'static str,
    format: &'static str,
    /// The checkpoint's `model_type`.
    family: String,
    families: Vec<String>,
    /// It is always empty.
    parameter_size: &'static str,
    quantization_level: String,
}

impl Details {
    fn of(profile: Option<&Profile>) -> Self {
        let family = profile.map(|profile| profile.model_type.clone());
        let storage = profile.map(|profile| profile.storage.to_uppercase());
        Self {
            parent_model: "",
            format: "safetensors",
            families: family.iter().cloned().collect(),
            family: family.unwrap_or_default(),
            parameter_size: "",
            quantization_level: storage.unwrap_or_default(),
        }
    }
}

fn capabilities(profile: &Profile) -> Vec<&'static str> {
    let generates = !profile.pools;
    let all = [
        ("completion", generates),
        ("embedding", profile.embeds),
        ("vision", profile.sees),
        ("tools", generates && profile.chats),
        ("thinking", generates && profile.reasons),
    ];
    let present = all.into_iter().filter(|&(_, is_present)| is_present);
    present.map(|(name, _)| name).collect()
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OllamaModel")]
struct Entry {
    name: String,
    model: String,
    /// When the server started.
    modified_at: String,
    /// The bytes of the host's memory that it may take, or 0 if it is not loaded.
    size: usize,
    /// A hash of its name and its source.
    digest: String,
    details: Details,
    #[serde(skip_serializing_if = "Option::is_none")]
    capabilities: Option<Vec<&'static str>>,
    #[serde(flatten)]
    residence: Option<Residence>,
}

/// `/api/ps` has these too.
#[derive(Clone, Copy, Serialize, JsonSchema)]
struct Residence {
    expires_at: &'static str,
    /// It is `size` on a GPU, and else 0.
    size_vram: usize,
    context_length: usize,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OllamaModels")]
pub struct Listing {
    /// A model is listed once for each of its names and adapters.
    models: Vec<Entry>,
}

fn start_time(app: &App) -> String {
    timestamp(DateTime::from_timestamp(app.started as i64, 0).unwrap_or_default())
}

/// It loads and downloads nothing.
async fn entries(app: &App, config: &Arc<ModelConfig>) -> Vec<Entry> {
    let models = &app.service.models;
    let mut loaded = models.loaded().into_iter();
    let served = loaded.find(|served| Arc::ptr_eq(&served.config, config));
    let profile = match served {
        Some(_) => models.profile(Some(&config.names[0])).await.ok(),
        None => config.profile.get(),
    };
    let size = served
        .as_ref()
        .map_or(0, |served| served.engine.planned_bytes());
    let residence = served.map(|served| Residence {
        expires_at: NEVER,
        size_vram: if models.is_on_gpu() { size } else { 0 },
        context_length: served.engine.prompts().context(),
    });
    let entry = |name: &str| Entry {
        name: name.to_owned(),
        model: name.to_owned(),
        modified_at: start_time(app),
        size,
        digest: blake3::hash(format!("{name} {}", config.source).as_bytes()).to_string(),
        details: Details::of(profile),
        capabilities: profile.map(capabilities),
        residence,
    };
    config.all_names().map(entry).collect()
}

async fn list(app: &App) -> Vec<Entry> {
    let mut models = Vec::new();
    for config in app.service.models.configs() {
        models.extend(entries(app, config).await);
    }
    models
}

pub async fn tags(State(app): State<Arc<App>>) -> Json<Listing> {
    let mut models = list(&app).await;
    for entry in &mut models {
        entry.residence = None;
    }
    Json(Listing { models })
}

pub async fn running(State(app): State<Arc<App>>) -> Json<Listing> {
    let mut models = list(&app).await;
    models.retain(|entry| entry.residence.is_some());
    Json(Listing { models })
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "OllamaModelName")]
pub struct NameFields {
    model: Option<String>,
    /// An older name for `model`.
    name: Option<String>,
}

impl NameFields {
    fn read(body: &Value) -> Result<Option<String>> {
        let fields: Self = json::read(body)?;
        Ok(non_empty(fields.model).or(fields.name))
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OllamaShown")]
pub struct Shown {
    /// It is empty.
    modelfile: &'static str,
    /// It has `num_ctx`.
    parameters: String,
    details: Details,
    /// It has `general.architecture`, and under that name `context_length` and `embedding_length`.
    model_info: Map<String, Value>,
    capabilities: Vec<&'static str>,
    modified_at: String,
}

pub fn prepare_show(call: &Call, body: Value) -> Result<(Arc<App>, Option<String>)> {
    Ok((Arc::clone(&call.app), NameFields::read(&body)?))
}

pub async fn show((app, name): (Arc<App>, Option<String>)) -> Result<Response> {
    let profile = app.profile(name.as_deref(), Dialect::Ollama).await?;
    let family = &profile.model_type;
    let mut model_info = Map::new();
    model_info.insert("general.architecture".to_owned(), family.as_str().into());
    model_info.insert("general.basename".to_owned(), name.into());
    model_info.insert(format!("{family}.context_length"), profile.context.into());
    model_info.insert(format!("{family}.embedding_length"), profile.width.into());
    let shown = Shown {
        modelfile: "",
        parameters: format!("num_ctx {}", profile.context),
        details: Details::of(Some(profile)),
        model_info,
        capabilities: capabilities(profile),
        modified_at: start_time(&app),
    };
    Ok(Json(shown).into_response())
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OllamaPulled")]
pub struct Pulled {
    status: &'static str,
}

/// Apps pull a model to be sure that it is there. No request can add one to those that are served.
pub fn pull(call: &Call, body: Value) -> Result<Response> {
    let model = NameFields::read(&body)?;
    call.model(&ModelField { model }, Dialect::Ollama)?;
    Ok(Json(Pulled { status: "success" }).into_response())
}
