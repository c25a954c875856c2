//! What all of a server's routes share.

use std::sync::Arc;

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
            service: Service::new(settings.service.clone(), models),
            settings,
            is_on_loopback,
            metrics: Metrics::install()?,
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

    /// The model that a request's `model` field means. Blocks while it loads.
    pub fn model(&self, name: Option<&str>, dialect: Dialect) -> Result<Arc<Served>> {
        let models = &self.service.models;
        // TGI takes any name, and its clients send one of these two.
        let is_placeholder = dialect == Dialect::Tgi || matches!(name, Some("tgi" | "dummy"));
        let means_first = name == Some("") || is_placeholder && models.configs().len() == 1;
        let wanted = if means_first { None } else { name };
        models.get(wanted).map_err(|error| {
            if error.kind != Kind::NotFound {
                return error;
            }
            let allowed = format!("a model that is served: {}", models.names());
            let unknown = FieldError::wrong("model", &name.into(), allowed);
            unknown.with_kind(Kind::NotFound).into()
        })
    }
}
