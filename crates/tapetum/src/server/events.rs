//! Streamed replies: server-sent events, and lines of JSON.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{Stream, StreamExt};
use serde::Serialize;

pub const EVENTS_TYPE: &str = "text/event-stream";
pub const LINES_TYPE: &str = "application/x-ndjson";

const ALWAYS_JSON: &str = "a reply's keys are all strings or numbers";

/// A stream that no proxy should hold back.
fn unbuffered(mut headers: HeaderMap, body: impl IntoResponse) -> Response {
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    (headers, body).into_response()
}

pub fn event_stream(
    headers: HeaderMap,
    events: impl Stream<Item = sse::Event> + Send + 'static,
) -> Response {
    unbuffered(headers, Sse::new(events.map(Ok::<_, Infallible>)))
}

pub fn data(reply: &impl Serialize) -> sse::Event {
    sse::Event::default().json_data(reply).expect(ALWAYS_JSON)
}

pub fn named(name: &str, reply: &impl Serialize) -> sse::Event {
    let event = sse::Event::default().event(name);
    event.json_data(reply).expect(ALWAYS_JSON)
}

pub fn line_stream(
    mut headers: HeaderMap,
    lines: impl Stream<Item = Vec<u8>> + Send + 'static,
) -> Response {
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(LINES_TYPE));
    unbuffered(headers, Body::from_stream(lines.map(Ok::<_, Infallible>)))
}

pub fn line(reply: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(reply).expect(ALWAYS_JSON);
    line.push(b'\n');
    line
}
