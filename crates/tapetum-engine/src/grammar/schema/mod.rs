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
mod lenient;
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
pub use self::lenient::lenient_arguments;
use self::read::Document;
use self::rules::Rules;
pub use self::rules::Steps;
use self::viable::Values;
use super::spelling::Spelling;

/// An error says why the schema cannot be enforced, and names the place in it.
pub fn to_lark(schema: &Value) -> Result<String, String> {
    enforce(schema, &Steps::default(), lark::write)
}

/// Like [`to_lark`], for a part of a grammar of calls. The names of its definitions have `prefix`.
pub fn arguments(
    schema: &Value,
    spelling: &Spelling,
    prefix: &str,
    steps: &Steps,
) -> Result<Arguments, String> {
    enforce(schema, steps, |rules, values| {
        lark::write_arguments(rules, values, spelling, prefix)
    })
}

fn enforce<T>(
    schema: &Value,
    steps: &Steps,
    write: impl FnOnce(&Rules, &Values) -> Result<T, Fault>,
) -> Result<T, String> {
    let document = Document::new(schema)?;
    let translated = translate(&document, steps, write);
    let (grammar, omission) = translated.map_err(|fault| document.explain(&fault))?;
    if let Some(fault) = omission {
        let reason = document.explain(&fault);
        tracing::warn!(
            ?reason,
            "answers cannot take every form that a schema allows"
        );
    }
    Ok(grammar)
}

/// Also returns the first reason for which the grammar leaves valid values out.
fn translate<T>(
    document: &Document,
    steps: &Steps,
    write: impl FnOnce(&Rules, &Values) -> Result<T, Fault>,
) -> Result<(T, Option<Fault>), Fault> {
    let rules = document.read(steps)?;
    let values = Values::find(&rules)?;
    let grammar = write(&rules, &values)?;
    Ok((grammar, rules.first_omission()))
}
