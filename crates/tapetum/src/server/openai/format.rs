//! Structured output, in all its spellings.

use serde_json::{Value, json};
use tapetum_engine::Constraint;

use crate::field::Field;
use crate::server::call::{Call, depth};
use crate::service::{Format, Result};

fn any_object() -> Constraint {
    Constraint::JsonSchema(json!({"type": "object"}))
}

/// An object, or a string that holds one.
fn schema(field: &Field<'_>) -> Result<Constraint> {
    let schema = match field.value {
        Value::String(text) => serde_json::from_str(text)
            .map_err(|error| field.error(format!("is not valid JSON: {error}")))?,
        other => other.clone(),
    };
    if schema.is_object() || schema == true {
        Ok(Constraint::JsonSchema(schema))
    } else {
        Err(field.wrong("a JSON schema"))
    }
}

/// A schema in a string has not been through the body's own check.
fn check_depth(call: &Call, field: &Field<'_>, constraint: Constraint) -> Result<Format> {
    let most = call.app.settings.limits.json_depth;
    if matches!(&constraint, Constraint::JsonSchema(schema) if depth(schema) > most) {
        return Err(field.error(format!(
            "nests more than {most} levels deep (--max-json-depth)"
        )));
    }
    Ok(Format {
        constraint,
        field: field.path().to_owned(),
    })
}

pub fn read_tgi_grammar(call: &Call, field: &Field<'_>) -> Result<Option<Format>> {
    field
        .is_set()
        .then(|| check_depth(call, field, tgi_grammar(field)?))
        .transpose()
}

/// `{type, value}`
fn tgi_grammar(field: &Field<'_>) -> Result<Constraint> {
    const TYPES: [&str; 4] = ["json", "json_object", "json_schema", "regex"];
    let (kind, value) = (field.clone().section()?.get("type"), field.get("value"));
    match kind
        .one_of(&TYPES)?
        .ok_or_else(|| kind.wrong(format!("one of: {}", TYPES.join(", "))))?
    {
        "regex" => Ok(Constraint::Regex(value.required_text()?.to_owned())),
        "json_schema" if value.get("schema").is_set() => schema(&value.get("schema")),
        _ => schema(&value),
    }
}

/// `response_format`, or the `text.format` of responses, which has its schema one level up.
fn response_format(field: &Field<'_>) -> Result<Option<Constraint>> {
    if field.get("value").is_set() {
        return tgi_grammar(field).map(Some);
    }
    let (kind, nested) = (
        field.clone().section()?.get("type"),
        field.get("json_schema").section()?,
    );
    match kind.one_of(&["text", "json_object", "json_schema"])? {
        Some("text") => Ok(None),
        Some("json_object") if !field.get("schema").is_set() => Ok(Some(any_object())),
        Some(_) => schema(&if field.get("schema").is_set() {
            field.get("schema")
        } else {
            nested.get("schema")
        })
        .map(Some),
        None => Err(kind.wrong("one of: text, json_object, json_schema")),
    }
}

pub fn read_constraint(call: &Call) -> Result<Option<Format>> {
    let body = call.body();
    let nested = body.get("structured_outputs").section()?;
    body.refuse(&["guided_whitespace_pattern", "structural_tag"])?;
    nested.refuse(&["whitespace_pattern", "structural_tag"])?;

    type Reader = fn(&Field<'_>) -> Result<Option<Constraint>>;
    let json: Reader = |field| schema(field).map(Some);
    let regex: Reader = |field| {
        Ok(field
            .text()?
            .map(|pattern| Constraint::Regex(pattern.to_owned())))
    };
    let grammar: Reader = |field| {
        Ok(field
            .text()?
            .filter(|text| !text.is_empty())
            .map(|text| Constraint::Grammar(text.to_owned())))
    };
    let choice: Reader = |field| match field.texts(100_000)? {
        choices if choices.is_empty() => Err(field.wrong("a list of at least one string")),
        choices => Ok(Some(Constraint::Choice(choices))),
    };
    let spellings: [(Field<'_>, Reader); 12] = [
        (body.get("response_format"), response_format),
        (body.get("text").get("format"), response_format),
        (nested.get("json_object"), |field| {
            Ok(field.flag()?.then(any_object))
        }),
        (nested.get("json"), json),
        (nested.get("regex"), regex),
        (nested.get("choice"), choice),
        (nested.get("grammar"), grammar),
        (body.get("guided_json"), json),
        (body.get("guided_regex"), regex),
        (body.get("guided_choice"), choice),
        (body.get("guided_grammar"), grammar),
        (body.get("grammar"), grammar),
    ];
    let mut found = None;
    for (field, read) in spellings.iter().filter(|(field, _)| field.is_set()) {
        let constraint = read(field)?;
        if found.is_some() && constraint.is_some() {
            return Err(field.error("is a second output format, and a request may have only one"));
        }
        found = found.or(constraint
            .map(|constraint| check_depth(call, field, constraint))
            .transpose()?);
    }
    Ok(found)
}
