//! What all of a server's routes share.

use std::sync::Arc;

use super::lobby::Lobby;
use super::metrics::Metrics;
use super::settings::{Dialect, Settings};
use crate::json::FieldError;
use crate::service::{Kind, Models, Result, Served, Service};

const TGI_ROUTES: [&str; 5] = [
    "/",
    "/generate",
    "/generate_stream",
    "/chat_tokenize",
    "/info",
];

pub struct App {
    pub service: Arc<Service>,
    pub settings: Settings,
    pub is_on_loopback: bool,
    pub lobby: Lobby,
    pub metrics: Metrics,
    pub started: u64,
}

/// In seconds since 1970.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

impl App {
    pub fn new(settings: Settings, models: Models, is_on_loopback: bool) -> anyhow::Result<Self> {
        Ok(Self {
            metrics: Metrics::install(&models)?,
            lobby: Lobby::new(settings.service.concurrent_requests),
            service: Service::new(settings.service.clone(), models),
            settings,
            is_on_loopback,
            started: now(),
        })
    }

    pub fn dialect_of(&self, path: &str) -> Dialect {
        if TGI_ROUTES.contains(&path) {
            Dialect::Tgi
        } else {
            self.settings.dialect
        }
    }

    /// The name that a request's `model` field means, or `None` for the first model.
    fn meant_name<'a>(&self, name: Option<&'a str>, dialect: Dialect) -> Option<&'a str> {
        let models = &self.service.models;
        let name = name?;
        // TGI takes any name, and its clients send one of these two.
        // A misspelt adapter must not be answered by the base, though.
        let is_placeholder = dialect == Dialect::Tgi && models.has_no_choice()
            || matches!(name, "tgi" | "dummy") && !models.has_adapter(name);
        let means_first = name.is_empty()
            || is_placeholder && models.configs().len() == 1 && !models.refuses(name);
        (!means_first).then_some(name)
    }

    /// Waits, without a thread, until the model that a request's `model` field means is loaded. An unknown name gives
    /// `None`, and is left for the request's route to refuse.
    pub async fn wait_for_model(
        &self,
        name: Option<&str>,
        dialect: Dialect,
    ) -> Result<Option<Arc<Served>>> {
        match self
            .service
            .models
            .wait_for(self.meant_name(name, dialect))
            .await
        {
            Ok(model) => Ok(Some(model)),
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The model that a request's `model` field means. Blocks while it loads.
    pub fn model(&self, name: Option<&str>, dialect: Dialect) -> Result<Arc<Served>> {
        let models = &self.service.models;
        models.get(self.meant_name(name, dialect)).map_err(|error| {
            if error.kind != Kind::NotFound {
                return error;
            }
            let allowed = format!("a model that is served: {}", models.names());
            let unknown = FieldError::wrong("model", &name.into(), allowed);
            unknown.with_kind(Kind::NotFound).into()
        })
    }
}
