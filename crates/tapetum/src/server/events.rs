//! Server-sent events.

use std::convert::Infallible;

use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{Stream, StreamExt};
use serde::Serialize;

/// A stream that no proxy should hold back.
pub fn event_stream(
    mut headers: HeaderMap,
    events: impl Stream<Item = sse::Event> + Send + 'static,
) -> Response {
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    let body = Sse::new(events.map(Ok::<_, Infallible>));
    (headers, body).into_response()
}

pub fn data(reply: &impl Serialize) -> sse::Event {
    let event = sse::Event::default().json_data(reply);
    event.expect("a reply's keys are all strings or numbers")
}
