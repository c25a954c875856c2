//! Finds a checkpoint's formats from its template and its tokenizer.

use super::calls::CallFormat;
use super::reasoning::ReasoningFormat;
use crate::ModelSpec;

/// A text that only one format has. Several have the last one too, so the order matters.
const SIGNS: [(&str, &CallFormat); 6] = [
    ("<function=", &CallFormat::QWEN_XML),
    ("<arg_key>", &CallFormat::GLM),
    ("<|tool_call>", &CallFormat::GEMMA4),
    ("<|tool_call_start|>", &CallFormat::LFM2),
    ("[TOOL_CALLS]", &CallFormat::MISTRAL),
    ("<tool_call>", &CallFormat::HERMES),
];

/// The formats that the operator has named.
#[derive(Clone, Copy, Default)]
pub struct FormatOverrides {
    pub calls: Option<&'static CallFormat>,
    pub reasoning: Option<&'static ReasoningFormat>,
}

#[derive(Clone, Copy)]
pub struct ChatFormat {
    pub calls: &'static CallFormat,
    /// `None` for a model that does not reason.
    pub reasoning: Option<&'static ReasoningFormat>,
}

impl ChatFormat {
    pub fn of(spec: &ModelSpec, overrides: FormatOverrides) -> Self {
        let mut calls = overrides.calls.unwrap_or_else(|| find_calls(spec));
        let has_arguments_marker = has_token(spec, "[ARGS]") || is_in_template(spec, "[ARGS]");
        if *calls == CallFormat::MISTRAL && !has_arguments_marker {
            calls = &CallFormat::MISTRAL_LIST;
        }
        let reasoning = overrides.reasoning.or_else(|| find_reasoning(spec));
        Self {
            calls,
            reasoning: reasoning.filter(|format| **format != ReasoningFormat::OFF),
        }
    }
}

fn is_in_template(spec: &ModelSpec, text: &str) -> bool {
    let template = spec.template.as_ref();
    template.is_some_and(|template| template.mentions(text))
}

fn has_token(spec: &ModelSpec, name: &str) -> bool {
    spec.tokenizer.added_token(name).is_some()
}

/// The template comes first, since a tokenizer may have the tokens of another model's format.
fn find_calls(spec: &ModelSpec) -> &'static CallFormat {
    let in_template = SIGNS.iter().find(|(sign, _)| is_in_template(spec, sign));
    let found = in_template.or_else(|| SIGNS.iter().find(|(sign, _)| has_token(spec, sign)));
    match found {
        Some((_, format)) => format,
        None if spec.calls_in_tags() => &CallFormat::HERMES,
        None => &CallFormat::PLAIN,
    }
}

/// Models that do not reason share tokenizers with those that do, so only a template tells. Mistral's own checkpoints
/// have none.
fn find_reasoning(spec: &ModelSpec) -> Option<&'static ReasoningFormat> {
    let is_tekken = spec.tokenizer.tekken_version.is_some();
    if is_tekken && has_token(spec, ReasoningFormat::MISTRAL.open) {
        return Some(&ReasoningFormat::MISTRAL);
    }
    let formats = [
        &ReasoningFormat::GEMMA4,
        &ReasoningFormat::MISTRAL,
        &ReasoningFormat::THINK,
    ];
    formats
        .into_iter()
        .find(|format| is_in_template(spec, format.open) || is_in_template(spec, format.close))
}
