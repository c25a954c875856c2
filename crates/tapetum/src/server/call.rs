//! What every request goes through before its dialect sees it: admission, the body and its limits.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use futures_util::StreamExt;
use serde_json::Value;
use tapetum_media::Claim;

use super::app::App;
use super::error::Refusal;
use super::settings::{Dialect, Limits};
use crate::field::Field;
use crate::service::{Admission, Error, Kind, Result, Served};

/// Each takes some tens of bytes once parsed, so this bounds the memory of a body that is all punctuation.
const MAX_JSON_VALUES: usize = 2_000_000;

/// An admitted request, with its body.
pub struct Call {
    pub app: Arc<App>,
    pub admission: Admission,
    body: Value,
}

impl Call {
    /// Reads the body, and runs `prepare` on a thread where it may block: to tokenize, fetch pictures or load a model.
    pub async fn prepare<T: Send + 'static, E: Into<Refusal> + 'static>(
        app: Arc<App>,
        mut request: Request,
        prepare: fn(&Call) -> Result<T, E>,
    ) -> Result<T, Refusal> {
        let limits = &app.settings.limits;
        let (mut admission, _waiting) = match Admission::new(&app.service) {
            Ok(admitted) => admitted,
            Err(error) => return Err(discard(request.into_body(), limits, error).into()),
        };
        let declared = request
            .headers()
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse().ok());
        if declared > Some(limits.body_bytes) {
            return Err(discard(request.into_body(), limits, too_large(limits)).into());
        }
        admission.attachments = request.extensions_mut().remove().unwrap_or_default();
        admission.key = request.extensions_mut().remove().unwrap_or_default();

        let held = app.service.waiting_bytes.claim();
        let reading = tokio::time::timeout(
            limits.body_timeout,
            read_body(request.into_body(), limits, &held),
        );
        let bytes = reading.await.map_err(|_| too_slow(limits))??;
        let prepared = tokio::task::spawn_blocking(move || {
            let _held = held;
            let body = parse(bytes, &app.settings.limits)?;
            prepare(&Call {
                app,
                admission,
                body,
            })
            .map_err(Into::into)
        });
        prepared
            .await
            .map_err(|_| Error::new(Kind::Internal, "preparing the request failed"))?
    }

    /// The model that the body names. Blocks while it loads.
    pub fn model(&self) -> Result<Arc<Served>> {
        self.model_in(self.app.settings.dialect)
    }

    pub fn model_in(&self, dialect: Dialect) -> Result<Arc<Served>> {
        self.app.model(&self.body().get("model"), dialect)
    }

    pub fn body(&self) -> Field<'_> {
        Field::root(&self.body)
    }
}

fn too_slow(limits: &Limits) -> Error {
    Error::new(
        Kind::TooSlow,
        format!(
            "the body took more than {:?} to arrive (--body-timeout)",
            limits.body_timeout
        ),
    )
}

fn too_large(limits: &Limits) -> Error {
    Error::new(
        Kind::TooLarge,
        format!(
            "the body is over the limit of {} bytes (--max-body-bytes)",
            limits.body_bytes
        ),
    )
}

/// Many clients read no reply until they have sent their whole body, so it is read and dropped meanwhile.
pub fn discard(body: Body, limits: &Limits, error: Error) -> Error {
    let mut chunks = body.into_data_stream();
    tokio::spawn(tokio::time::timeout(limits.body_timeout, async move {
        while let Some(Ok(_)) = chunks.next().await {}
    }));
    error
}

async fn read_body(body: Body, limits: &Limits, held: &Claim) -> Result<Vec<u8>> {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|_| Error::invalid("the body was cut short"))?;
        if bytes.len() + chunk.len() > limits.body_bytes {
            return Err(discard(
                Body::from_stream(chunks),
                limits,
                too_large(limits),
            ));
        }
        // While it is parsed, a body is held twice.
        if held.grow(2 * chunk.len()).is_none() {
            let error = Error::new(
                Kind::Overloaded,
                format!("the body {}", tapetum_media::Error::NoRoom),
            );
            return Err(discard(Body::from_stream(chunks), limits, error));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn parse(bytes: Vec<u8>, limits: &Limits) -> Result<Value> {
    if bytes
        .iter()
        .filter(|byte| matches!(byte, b',' | b'[' | b'{'))
        .count()
        > MAX_JSON_VALUES
    {
        return Err(Error::new(
            Kind::TooLarge,
            format!("the body has more than {MAX_JSON_VALUES} commas and brackets"),
        ));
    }
    let text = str::from_utf8(&bytes)
        .map_err(|error| Error::invalid(format!("the body is not UTF-8: {error}")))?;
    let too_deep = || {
        Error::invalid(format!(
            "the body nests more than {} levels deep (--max-json-depth)",
            limits.json_depth
        ))
    };
    let body: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
            match error.to_string() {
                // The parser has a limit of its own, just above the highest that the flag takes.
                reason if reason.starts_with("recursion limit") => too_deep(),
                reason => Error::invalid(format!("the body is not valid JSON in UTF-8: {reason}")),
            }
        })?;
    if depth(&body) > limits.json_depth {
        return Err(too_deep());
    }
    if body.is_object() {
        Ok(body)
    } else {
        Err(Field::root(&body).wrong("an object"))
    }
}

pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(entries) => 1 + entries.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
