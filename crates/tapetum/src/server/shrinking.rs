//! Pictures are never shrunk silently: a reply says so in a field, and in a header.

use axum::http::{HeaderMap, HeaderName};
use serde_json::Value;
use tapetum_engine::Prompt;

pub fn note(prompt: &Prompt, reply: &mut Value) {
    if let Some(budget) = prompt.shrunk_to() {
        reply["images_shrunk_to_tokens"] = budget.into();
    }
}

pub fn headers(prompt: &Prompt) -> HeaderMap {
    let header = prompt.shrunk_to().map(|budget| {
        (
            HeaderName::from_static("x-images-shrunk-to-tokens"),
            budget.into(),
        )
    });
    header.into_iter().collect()
}
