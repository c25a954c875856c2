//! Server-sent events.

use std::convert::Infallible;

use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{Stream, StreamExt};
use serde_json::Value;

/// A stream that no proxy should hold back.
pub fn event_stream(
    headers: HeaderMap,
    events: impl Stream<Item = sse::Event> + Send + 'static,
) -> Response {
    let unbuffered = [("x-accel-buffering", HeaderValue::from_static("no"))];
    (
        headers,
        unbuffered,
        Sse::new(events.map(Ok::<_, Infallible>)),
    )
        .into_response()
}

pub fn data(json: &Value) -> sse::Event {
    sse::Event::default().data(json.to_string())
}
