//! Turns a JSON schema into a Lark grammar, all of whose answers are valid under the schema.
//!
//! [`read`] makes logical rules of the keywords. [`solve`] finds the shapes of the values that meet
//! some rules, [`form`] says how each shape is spelled, and [`lark`] writes the grammar. Every step
//! may leave valid values out, but none lets an invalid one in. A schema is refused only if no value
//! is left.
//!
//! llguidance's own compiler of schemas has no negation, no key names and no unique items, and does
//! not say where a schema fails.

mod constants;
mod fault;
mod form;
mod formats;
mod language;
mod lark;
mod numbers;
mod pattern;
mod raw;
mod read;
mod rules;
mod shape;
mod solve;
mod viable;

use serde_json::Value;

use self::fault::Fault;
pub use self::lark::{Arguments, PREAMBLE};
use self::read::Document;
use self::rules::Rules;
use self::viable::Values;
use super::spelling::Spelling;

/// An error says why the schema cannot be enforced, and names the place in it.
pub fn to_lark(schema: &Value) -> Result<String, String> {
    translate(schema, lark::write)
}

/// Like [`to_lark`], for a part of a grammar of calls. The names of its definitions have `prefix`.
pub fn arguments(schema: &Value, spelling: &Spelling, prefix: &str) -> Result<Arguments, String> {
    translate(schema, |rules, values| {
        lark::write_arguments(rules, values, spelling, prefix)
    })
}

fn translate<T>(
    schema: &Value,
    write: impl FnOnce(&Rules, &Values) -> Result<T, Fault>,
) -> Result<T, String> {
    let document = Document::new(schema)?;
    let explain = |fault| document.explain(&fault);
    let rules = document.read().map_err(explain)?;
    let values = Values::find(&rules).map_err(explain)?;
    let grammar = write(&rules, &values).map_err(explain)?;
    if let Some(fault) = rules.first_omission() {
        let reason = explain(fault);
        tracing::warn!(
            ?reason,
            "answers cannot take every form that a schema allows"
        );
    }
    Ok(grammar)
}
