//! Rewrites a JSON schema for llguidance, so that every answer is valid under the schema as it was
//! given.
//!
//! [`canonical`] restates the schema without changing what it allows. [`close`] and [`values`] then
//! narrow it. That is safe under every keyword but `oneOf`, where an answer must also fail the
//! other branches, which [`one_of`] proves.

mod canonical;
mod close;
mod keywords;
mod one_of;
mod values;

use serde_json::{Value, json};

/// Returns the schema to give to llguidance. An error says why the schema cannot be enforced, and
/// names the keyword.
pub fn prepare(given: &Value) -> Result<Value, String> {
    let exact = canonical::restate(given)?;
    let mut narrowed = exact.clone();
    close::close_objects(&mut narrowed, &exact)?;
    values::narrow(&mut narrowed)?;
    one_of::check(&exact, &narrowed)?;
    narrowed["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        // With `\u`, an additional key could spell a listed one, and replace its value with any
        // other.
        "json_allowed_escapes": "nrbtf\\\"",
        // The branches have been shown to exclude one another.
        "coerce_one_of": true,
    });
    Ok(narrowed)
}
