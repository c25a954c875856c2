//! What all of a server's routes share.

use std::sync::Arc;

use super::lobby::Lobby;
use super::metrics::Metrics;
use super::settings::{Dialect, Settings};
use crate::json::FieldError;
use crate::service::{Error, Kind, Models, Profile, Result, Served, Service};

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
        } else if path.starts_with("/v1/messages") {
            Dialect::Anthropic
        } else if path.starts_with("/api/") {
            Dialect::Ollama
        } else {
            self.settings.dialect
        }
    }

    /// The name that a request's `model` field means, or `None` for the first model.
    fn meant_name<'a>(&self, name: Option<&'a str>, dialect: Dialect) -> Option<&'a str> {
        let models = &self.service.models;
        let mut name = name?;
        // Ollama's clients add its default tag to a name that has none.
        if dialect == Dialect::Ollama && !models.has(name) {
            name = name.strip_suffix(":latest").unwrap_or(name);
        }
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
        let model = self.service.models.get(self.meant_name(name, dialect));
        model.map_err(|error| self.blame_field(error, name, dialect))
    }

    /// The first name of that model. It is not loaded for this.
    pub fn model_name(&self, name: Option<&str>, dialect: Dialect) -> Result<&str> {
        let config = self.service.models.config(self.meant_name(name, dialect));
        let config = config.map_err(|error| self.blame_field(error, name, dialect))?;
        Ok(&config.names[0])
    }

    /// What that model is. It is not loaded for this.
    pub async fn profile(&self, name: Option<&str>, dialect: Dialect) -> Result<&Profile> {
        let profile = self.service.models.profile(self.meant_name(name, dialect));
        let profile = profile.await;
        profile.map_err(|error| self.blame_field(error, name, dialect))
    }

    fn blame_field(&self, error: Error, name: Option<&str>, dialect: Dialect) -> Error {
        if error.kind != Kind::NotFound {
            return error;
        }
        let allowed = format!("a model that is served: {}", self.service.models.names());
        let unknown = FieldError::wrong("model", &name.into(), allowed);
        let mut error = Error::from(unknown.with_kind(Kind::NotFound));
        // Ollama's clients look for these words.
        if dialect == Dialect::Ollama {
            error.message.insert_str(0, "model not found: ");
        }
        error
    }
}
