//! Tells which model a request has to wait for, before its route reads it.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::options::is_zero_duration;

type Fields<'a> = HashMap<String, &'a RawValue>;

/// Such a request has no input, and must not cause the model to be loaded.
pub fn only_unloads(fields: &Fields<'_>) -> bool {
    let text_of = |key: &str| fields.get(key).map_or("null", |value| value.get());
    let is_empty = |key| matches!(text_of(key), "null" | "[]" | "\"\"");
    let has_no_input = ["messages", "prompt", "input"].into_iter().all(is_empty);
    let keep_alive = || serde_json::from_str(text_of("keep_alive")).unwrap_or_default();
    has_no_input && is_zero_duration(&keep_alive())
}

/// `/api/pull` also takes the model under an older name.
pub fn model_key(fields: &Fields<'_>) -> &'static str {
    match fields.get("model").map(|value| value.get()) {
        None | Some("null" | "\"\"") => "name",
        Some(_) => "model",
    }
}
