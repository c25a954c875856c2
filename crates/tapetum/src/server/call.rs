//! What every request goes through before its dialect sees it: admission, and the reading of its body.

use std::sync::Arc;

use axum::extract::Request;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::runtime::Handle;

use super::app::App;
use super::body;
use super::error::Refusal;
use super::settings::Dialect;
use crate::fields::{PictureFields, TextRule};
use crate::json::FieldResult;
use crate::service::{Admission, Limits, MediaOptions, Result, Served, prepare_on};

#[derive(Deserialize, JsonSchema)]
pub struct ModelField {
    /// It may be left out where one model is served.
    pub model: Option<String>,
}

/// A request that has been admitted.
pub struct Call {
    pub app: Arc<App>,
    pub admission: Admission,
}

impl Call {
    /// Reads the body, and runs `prepare` on a thread where it may block.
    pub async fn prepare<T: Send + 'static, E: Into<Refusal> + 'static>(
        app: Arc<App>,
        mut request: Request,
        prepare: fn(&Call, Value) -> Result<T, E>,
    ) -> Result<T, Refusal> {
        let limits = &app.settings.limits;
        let (mut admission, _waiting) = match Admission::new(&app.service) {
            Ok(admitted) => admitted,
            Err(error) => {
                body::discard(request.into_body(), limits);
                return Err(error.into());
            }
        };
        admission.key = request.extensions_mut().remove().unwrap_or_default();
        let claim = app.service.waiting_bytes.claim();
        let bytes = body::receive(request, limits, &claim).await?;

        let call = Call { app, admission };
        let work = move || {
            let _claim = claim;
            let body = body::parse(bytes, call.limits().json_depth)?;
            prepare(&call, body).map_err(Into::into)
        };
        prepare_on(&Handle::current(), work).await?
    }

    pub fn limits(&self) -> &Limits {
        &self.app.service.settings.limits
    }

    /// That of the routes which the dialects share.
    pub fn dialect(&self) -> Dialect {
        self.app.settings.dialect
    }

    pub fn text_rule(&self) -> TextRule {
        match self.dialect() {
            Dialect::Vllm => TextRule::Verbatim,
            Dialect::Tgi => TextRule::MarkdownPictures,
        }
    }

    /// Blocks while the model loads.
    pub fn model(&self, field: &ModelField, dialect: Dialect) -> Result<Arc<Served>> {
        self.app.model(field.model.as_deref(), dialect)
    }

    pub fn media_options(&self, fields: &PictureFields) -> FieldResult<MediaOptions> {
        fields.options(&self.app.service.settings.media)
    }
}
