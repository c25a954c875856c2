//! What every request goes through before its dialect sees it: admission, the body and its limits.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use futures_util::StreamExt;
use serde_json::Value;
use tapetum_media::Claim;
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::access::KeyNumber;
use super::app::App;
use super::error::{ApiError, ApiResult, Kind};
use super::{Field, Limits};

/// Each takes some tens of bytes once parsed, so this bounds the memory of a body that is all punctuation.
const MAX_JSON_VALUES: usize = 2_000_000;

/// Pictures that a caller in this process hands over beside the body.
#[derive(Clone, Default)]
pub struct Attachments(pub Arc<[Vec<u8>]>);

/// What a request holds until the engine is done with it.
pub struct Lease {
    /// Among the concurrent requests.
    _place: OwnedSemaphorePermit,
    /// The bytes of its pictures.
    pub fetched: Claim,
}

/// An admitted request.
pub struct Call {
    pub app: Arc<App>,
    body: Value,
    pub attachments: Attachments,
    pub key: KeyNumber,
    pub lease: Arc<Lease>,
    pub arrived: Instant,
    /// Open for as long as the client waits.
    client: watch::Sender<()>,
}

impl Call {
    /// Reads the body, and runs `prepare` on a thread where it may block: to tokenize, fetch pictures or load a model.
    pub async fn prepare<T: Send + 'static>(
        app: Arc<App>,
        mut request: Request,
        prepare: fn(&Call) -> ApiResult<T>,
    ) -> ApiResult<T> {
        let (limits, arrived) = (&app.settings.limits, Instant::now());
        let admitted = app.check_health().and_then(|()| {
            let message = || {
                format!("the server is overloaded: it has {} requests already; try again", limits.concurrent_requests)
            };
            Arc::clone(&app.places).try_acquire_owned().map_err(|_| ApiError::new(Kind::Overloaded, message()))
        });
        let declared =
            request.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        let admitted = admitted
            .and_then(|place| if declared > Some(limits.body_bytes) { Err(too_large(limits)) } else { Ok(place) });
        let (attachments, held) = (request.extensions_mut().remove().unwrap_or_default(), app.waiting_bytes.claim());
        let key = request.extensions().get().copied().unwrap_or_default();
        let lease = match admitted {
            Ok(place) => Arc::new(Lease { _place: place, fetched: app.waiting_bytes.claim() }),
            Err(error) => return Err(discard(request.into_body(), limits, error)),
        };
        let bytes = tokio::time::timeout(limits.body_timeout, read_body(request.into_body(), limits, &held))
            .await
            .map_err(|_| {
            ApiError::new(
                Kind::TooSlow,
                format!("the body took more than {:?} to arrive (--body-timeout)", limits.body_timeout),
            )
        })??;
        let (client, _waiting) = watch::channel(());
        let prepared = tokio::task::spawn_blocking(move || {
            let (_held, body) = (held, parse(bytes, &app.settings.limits)?);
            prepare(&Call { app, body, attachments, key, lease, arrived, client })
        });
        prepared.await.map_err(|_| ApiError::new(Kind::Internal, "preparing the request failed"))?
    }

    /// Blocks on `work`, which is dropped, or never begun, if the client leaves.
    pub fn while_awaited<T>(&self, work: impl Future<Output = ApiResult<T>>) -> ApiResult<T> {
        tokio::runtime::Handle::current().block_on(async {
            tokio::select! {
                biased;
                () = self.client.closed() => Err(ApiError::invalid("the client has left")),
                result = work => result,
            }
        })
    }

    pub fn body(&self) -> Field<'_> {
        Field::root(&self.body)
    }
}

fn too_large(limits: &Limits) -> ApiError {
    ApiError::new(
        Kind::TooLarge,
        format!("the body is over the limit of {} bytes (--max-body-bytes)", limits.body_bytes),
    )
}

/// Many clients read no reply until they have sent their whole body, so it is read and dropped meanwhile.
pub fn discard(body: Body, limits: &Limits, error: ApiError) -> ApiError {
    let mut chunks = body.into_data_stream();
    tokio::spawn(tokio::time::timeout(
        limits.body_timeout,
        async move { while let Some(Ok(_)) = chunks.next().await {} },
    ));
    error
}

async fn read_body(body: Body, limits: &Limits, held: &Claim) -> ApiResult<Vec<u8>> {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|_| ApiError::invalid("the body was cut short"))?;
        if bytes.len() + chunk.len() > limits.body_bytes {
            return Err(discard(Body::from_stream(chunks), limits, too_large(limits)));
        }
        // While it is parsed, a body is held twice.
        if held.grow(2 * chunk.len()).is_none() {
            let error = ApiError::new(Kind::Overloaded, format!("the body {}", tapetum_media::Error::NoRoom));
            return Err(discard(Body::from_stream(chunks), limits, error));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn parse(bytes: Vec<u8>, limits: &Limits) -> ApiResult<Value> {
    if bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() > MAX_JSON_VALUES {
        return Err(ApiError::new(
            Kind::TooLarge,
            format!("the body has more than {MAX_JSON_VALUES} commas and brackets"),
        ));
    }
    let text = str::from_utf8(&bytes).map_err(|error| ApiError::invalid(format!("the body is not UTF-8: {error}")))?;
    let too_deep =
        || ApiError::invalid(format!("the body nests more than {} levels deep (--max-json-depth)", limits.json_depth));
    let body: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| match error.to_string() {
            // The parser has a limit of its own, just above the highest that the flag takes.
            reason if reason.starts_with("recursion limit") => too_deep(),
            reason => ApiError::invalid(format!("the body is not valid JSON in UTF-8: {reason}")),
        })?;
    if depth(&body) > limits.json_depth {
        return Err(too_deep());
    }
    if body.is_object() { Ok(body) } else { Err(Field::root(&body).wrong("an object")) }
}

pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(entries) => 1 + entries.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
