//! The arguments of a function that is not strict.
//!
//! Its caller checks them anyway. So a keyword that cannot be enforced exactly is better ignored
//! than allowed to keep the model from writing valid arguments.

use serde_json::Value;

use super::lark::{Arguments, write_arguments};
use super::read::Document;
use super::rules::Steps;
use super::translate;
use crate::grammar::spelling::Spelling;

/// Each keyword that is ignored costs one more pass over the schema.
const MAX_IGNORED_KEYWORDS: usize = 16;

/// Like [`super::arguments`], but it ignores the keywords that stand in the way.
pub fn lenient_arguments(
    schema: &Value,
    spelling: &Spelling,
    prefix: &str,
    steps: &Steps,
) -> Result<Arguments, String> {
    let mut document = Document::new(schema)?;
    for _ in 0..=MAX_IGNORED_KEYWORDS {
        let translated = translate(&document, steps, |rules, values| {
            write_arguments(rules, values, spelling, prefix)
        });
        let (partial, fault) = match translated {
            Ok((arguments, None)) => return Ok(arguments),
            Ok((arguments, Some(omission))) => (Some(arguments), omission),
            Err(fault) => (None, fault),
        };
        let reason = document.explain(&fault);
        let Some(simpler) = document.without(&fault) else {
            return partial.ok_or(reason);
        };
        tracing::warn!(?reason, "a keyword of a tool's schema is not enforced");
        document = simpler;
    }
    Err(format!(
        "more than {MAX_IGNORED_KEYWORDS} keywords cannot be enforced"
    ))
}
