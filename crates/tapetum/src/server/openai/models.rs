//! `/v1/models`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;

use crate::server::app::App;

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    object: &'static str,
    /// A model is listed once for each of its names.
    data: Vec<ModelCard>,
}

#[derive(Serialize, JsonSchema)]
struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// Its hub name or its folder.
    root: String,
    parent: Option<String>,
    /// It may be unknown until the model is loaded.
    max_model_len: Option<usize>,
    permission: [(); 0],
}

pub async fn list(State(app): State<Arc<App>>) -> Json<ModelList> {
    let models = &app.service.models;
    let loaded = models.loaded();
    let mut data = Vec::new();
    for config in models.configs() {
        let served = loaded
            .iter()
            .find(|served| Arc::ptr_eq(&served.config, config));
        let context = served.map(|served| served.engine.prompts().context());
        data.extend(config.names.iter().map(|name| ModelCard {
            id: name.clone(),
            object: "model",
            created: app.started,
            owned_by: "tapetum",
            root: config.source.clone(),
            parent: None,
            max_model_len: context.or(config.context),
            permission: [],
        }));
    }
    Json(ModelList {
        object: "list",
        data,
    })
}
