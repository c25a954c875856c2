//! `/v1/models` and `/v1/models/NAME`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use crate::server::app::App;
use crate::server::error;
use crate::service::{Error, Kind};

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    object: &'static str,
    /// A model is listed once for each of its names, and then its adapters are.
    data: Vec<ModelCard>,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// Its hub name or its folder.
    root: String,
    /// For an adapter, the model that it is applied to.
    parent: Option<String>,
    /// It may be unknown until the model is loaded.
    max_model_len: Option<usize>,
    permission: [(); 0],
}

fn cards(app: &App) -> Vec<ModelCard> {
    let models = &app.service.models;
    let loaded = models.loaded();
    let mut data = Vec::new();
    for config in models.configs() {
        let served = loaded
            .iter()
            .find(|served| Arc::ptr_eq(&served.config, config));
        let context = served.map(|served| served.engine.prompts().context());
        let card = |name: &str, root: &str, parent: Option<&String>| ModelCard {
            id: name.to_owned(),
            object: "model",
            created: app.started,
            owned_by: "tapetum",
            root: root.to_owned(),
            parent: parent.cloned(),
            max_model_len: context.or(config.context),
            permission: [],
        };
        for name in &config.names {
            data.push(card(name, &config.source, None));
        }
        for adapter in &config.adapters {
            data.push(card(&adapter.name, &adapter.source, config.names.first()));
        }
    }
    data
}

pub async fn list(State(app): State<Arc<App>>) -> Json<ModelList> {
    Json(ModelList {
        object: "list",
        data: cards(&app),
    })
}

/// It loads no model.
pub async fn find(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Response {
    let name = name.map(|Path(name)| name).unwrap_or_default();
    match cards(&app).into_iter().find(|card| card.id == name) {
        Some(card) => Json(card).into_response(),
        None => {
            let names = app.service.models.names();
            let message = format!("no model has that name; there are: {names}");
            error::response(&Error::new(Kind::NotFound, message), app.settings.dialect)
        }
    }
}
