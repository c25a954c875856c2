//! Receives a request's body and parses it, within the limits on its size, its time and its depth.

use std::collections::HashMap;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use futures_util::StreamExt;
use serde_json::Value;
use serde_json::value::RawValue;
use tapetum_media::Claim;

use super::lobby::Stay;
use super::ollama;
use super::settings::{Dialect, Limits};
use crate::json;
use crate::service::{Error, Kind, Result};

/// Each takes some tens of bytes once parsed, so this bounds the memory of a body that is all punctuation.
const MAX_JSON_VALUES: usize = 2_000_000;

/// Many clients read no reply until they have sent their whole body, so it is read and dropped meanwhile.
pub fn discard(body: Body, limits: &Limits) {
    let mut chunks = body.into_data_stream();
    let drain = async move { while let Some(Ok(_)) = chunks.next().await {} };
    tokio::spawn(tokio::time::timeout(limits.body_timeout, drain));
}

fn too_large(limits: &Limits) -> Error {
    let limit = limits.body_bytes;
    let message = format!("the body is over the limit of {limit} bytes (--max-body-bytes)");
    Error::new(Kind::TooLarge, message)
}

/// `claim` grows by the memory that the body will take.
pub async fn receive(
    request: Request,
    limits: &Limits,
    claim: &Claim,
    stay: &Stay<'_>,
) -> Result<Vec<u8>> {
    let header = request.headers().get(header::CONTENT_LENGTH);
    let declared_bytes = header.and_then(|length| length.to_str().ok()?.parse().ok());
    let body = request.into_body();
    if declared_bytes > Some(limits.body_bytes) {
        discard(body, limits);
        return Err(too_large(limits));
    }
    let timeout = limits.body_timeout;
    let received = tokio::time::timeout(timeout, collect(body, limits, claim, stay)).await;
    received.unwrap_or_else(|_| {
        let message = format!("the body took more than {timeout:?} to arrive (--body-timeout)");
        Err(Error::new(Kind::TooSlow, message))
    })
}

async fn collect(body: Body, limits: &Limits, claim: &Claim, stay: &Stay<'_>) -> Result<Vec<u8>> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let error = loop {
        let Some(chunk) = chunks.next().await else {
            return Ok(bytes);
        };
        let chunk = chunk.map_err(|_| Error::invalid("the body was cut short"))?;
        if bytes.len() + chunk.len() > limits.body_bytes {
            break too_large(limits);
        }
        // While it is parsed, a body is held twice.
        if claim.grow(2 * chunk.len()).is_none() {
            let message = format!("the body {}", tapetum_media::Error::NoRoom);
            break Error::new(Kind::Overloaded, message);
        }
        bytes.extend_from_slice(&chunk);
        stay.renew();
    };
    discard(Body::from_stream(chunks), limits);
    Err(error)
}

fn has_too_many_values(bytes: &[u8]) -> bool {
    let begins_value = |byte: &&u8| matches!(byte, b',' | b'[' | b'{');
    bytes.iter().filter(begins_value).count() > MAX_JSON_VALUES
}

/// Reads `model` alone, so that a request which waits for its model holds no more than its bytes. The outer `None` is
/// for a body that [`parse`] or its route will refuse, and for one that needs no model.
pub fn model_field(bytes: &[u8], dialect: Dialect) -> Option<Option<String>> {
    if has_too_many_values(bytes) {
        return None;
    }
    let text = str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}');
    let fields: HashMap<String, &RawValue> = serde_json::from_str(text).ok()?;
    let key = match dialect {
        Dialect::Ollama if ollama::only_unloads(&fields) => return None,
        Dialect::Ollama => ollama::model_key(&fields),
        _ => "model",
    };
    match fields.get(key) {
        Some(name) => serde_json::from_str(name.get()).ok(),
        None => Some(None),
    }
}

/// The result is an object.
pub fn parse(bytes: &[u8], max_depth: usize) -> Result<Value> {
    if has_too_many_values(bytes) {
        let message = format!("the body has more than {MAX_JSON_VALUES} commas and brackets");
        return Err(Error::new(Kind::TooLarge, message));
    }
    let text = str::from_utf8(bytes)
        .map_err(|error| Error::invalid(format!("the body is not UTF-8: {error}")))?;
    let too_deep = || {
        Error::invalid(format!(
            "the body nests more than {max_depth} levels deep (--max-json-depth)"
        ))
    };
    let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}'));
    let body: Value = parsed.map_err(|error| match error.to_string() {
        // The parser has a limit of its own, just above the highest that the flag takes.
        reason if reason.starts_with("recursion limit") => too_deep(),
        reason => Error::invalid(format!("the body is not valid JSON in UTF-8: {reason}")),
    })?;
    if json::depth(&body) > max_depth {
        return Err(too_deep());
    }
    json::object(&body)?;
    Ok(body)
}
