//! What every request goes through before its dialect sees it: the reading of its body, the wait for its model, and
//! admission.

use std::sync::Arc;

use axum::extract::Request;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tapetum_media::Claim;
use tokio::runtime::Handle;

use super::app::App;
use super::body;
use super::error::Refusal;
use super::settings::Dialect;
use crate::fields::{PictureFields, TextRule};
use crate::json::FieldResult;
use crate::service::{Admission, Limits, MediaOptions, Result, Served, prepare_on};

/// A body of this size is scanned in less time than another thread takes to start.
const SHORT_BODY_BYTES: usize = 16 << 10;

#[derive(Deserialize, JsonSchema)]
pub struct ModelField {
    /// It may be left out where one model is served.
    pub model: Option<String>,
}

/// Marks a request that only describes a model, and so does not wait until it is loaded.
#[derive(Clone, Copy)]
pub struct NeedsNoWeights;

/// A request that has been admitted.
pub struct Call {
    pub app: Arc<App>,
    pub admission: Admission,
}

/// What a request holds until it has been prepared.
struct Held {
    call: Call,
    bytes: Vec<u8>,
    _claim: Claim,
    _model: Option<Arc<Served>>,
}

impl Held {
    fn attempt<T, E: Into<Refusal>>(
        &self,
        prepare: fn(&Call, Value) -> Result<T, E>,
    ) -> Result<T, Refusal> {
        let body = body::parse(&self.bytes, self.call.limits().json_depth)?;
        prepare(&self.call, body).map_err(Into::into)
    }
}

/// Gives a body back once its model is loaded. Holding the model keeps it so.
async fn with_model(
    app: &App,
    bytes: Vec<u8>,
    dialect: Dialect,
) -> Result<(Vec<u8>, Option<Arc<Served>>)> {
    let models = &app.service.models;
    // A server's only model is never unloaded.
    if models.configs().len() == 1 && !models.loaded().is_empty() {
        return Ok((bytes, None));
    }
    let is_short = bytes.len() <= SHORT_BODY_BYTES;
    let read = move || (body::model_field(&bytes, dialect), bytes);
    let (field, bytes) = if is_short {
        read()
    } else {
        prepare_on(&Handle::current(), read).await?
    };
    let model = match field {
        Some(name) => app.wait_for_model(name.as_deref(), dialect).await?,
        None => None,
    };
    Ok((bytes, model))
}

impl Call {
    /// Reads the body, and runs `prepare` on a thread where it may block. If the request has pictures to download,
    /// that runs a second time once they are here.
    pub async fn prepare<T: Send + 'static, E: Into<Refusal> + 'static>(
        app: Arc<App>,
        mut request: Request,
        prepare: fn(&Call, Value) -> Result<T, E>,
    ) -> Result<T, Refusal> {
        let limits = &app.settings.limits;
        // A request takes its place only once it can run. If there is none now, its body need not be kept.
        if let Err(error) = Admission::new(&app.service) {
            body::discard(request.into_body(), limits);
            return Err(error.into());
        }
        let key = request.extensions_mut().remove().unwrap_or_default();
        let dialect = app.dialect_of(request.uri().path());
        let needs_weights = request.extensions().get::<NeedsNoWeights>().is_none();
        let claim = app.service.waiting_bytes.claim();
        let (bytes, model) = {
            let stay = app.lobby.enter();
            let bytes = stay
                .wait(body::receive(request, limits, &claim, &stay))
                .await?;
            if needs_weights {
                stay.wait(with_model(&app, bytes, dialect)).await?
            } else {
                (bytes, None)
            }
        };
        let (mut admission, _waiting) = Admission::new(&app.service)?;
        admission.key = key;

        admission.defer_downloads();

        let mut held = Held {
            call: Call { app, admission },
            bytes,
            _claim: claim,
            _model: model,
        };
        loop {
            let attempt = move || {
                let outcome = held.attempt(prepare);
                // The body is freed here, unless it is needed again.
                (
                    outcome,
                    held.call.admission.awaits_downloads().then_some(held),
                )
            };
            held = match prepare_on(&Handle::current(), attempt).await? {
                (outcome, None) => return outcome,
                (_, Some(held)) => held,
            };
            held.call.admission.download().await;
        }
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
            Dialect::Tgi => TextRule::MarkdownPictures,
            _ => TextRule::Verbatim,
        }
    }

    pub fn model(&self, field: &ModelField, dialect: Dialect) -> Result<Arc<Served>> {
        self.app.model(field.model.as_deref(), dialect)
    }

    pub fn media_options(&self, fields: &PictureFields) -> FieldResult<MediaOptions> {
        fields.options(&self.app.service.settings.media)
    }
}
