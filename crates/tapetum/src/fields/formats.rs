//! Structured output, in all its spellings.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tapetum_engine::Constraint;

use super::unsupported::{self, OtherFields};
use crate::json::{self, FieldError, FieldResult, Keyword, Texts, Within, depth, required};
use crate::service::{Format, Limits};

const MAX_CHOICES: usize = 100_000;

/// A request may set one of them.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FormatFields {
    response_format: Option<ResponseFormat>,
    text: Option<TextSettings>,
    structured_outputs: Option<StructuredOutputs>,
    guided_json: Option<SchemaField>,
    guided_regex: Option<String>,
    guided_choice: Texts,
    guided_grammar: Option<String>,
    /// LocalAI's name for `guided_grammar`.
    grammar: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct TextSettings {
    format: Option<ResponseFormat>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct StructuredOutputs {
    /// The answer is any JSON object.
    json_object: Option<bool>,
    json: Option<SchemaField>,
    regex: Option<String>,
    /// The answer is one of these strings.
    choice: Texts,
    /// A grammar in Lark's or GBNF's syntax.
    grammar: Option<String>,
    #[serde(flatten)]
    other: OtherFields,
}

/// A JSON Schema, or a string that holds one.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(rename = "JsonSchema")]
struct SchemaField(Value);

impl SchemaField {
    fn into_constraint(self) -> FieldResult<Constraint> {
        let is_schema = |value: &Value| value.is_object() || *value == true;
        let wrong = |sent: &Value| FieldError::wrong("", sent, "a JSON schema");
        match self.0 {
            Value::String(text) => match serde_json::from_str(&text) {
                Ok(schema) if is_schema(&schema) => Ok(Constraint::JsonSchema(schema)),
                Ok(_) => Err(wrong(&text.into())),
                Err(error) => Err(FieldError::new("", format!("is not valid JSON: {error}"))),
            },
            schema if is_schema(&schema) => Ok(Constraint::JsonSchema(schema)),
            other => Err(wrong(&other)),
        }
    }
}

fn any_object() -> Constraint {
    Constraint::JsonSchema(json!({"type": "object"}))
}

/// OpenAI's `response_format`, the `text.format` of responses, which has its schema one level up, or TGI's `{type,
/// value}`.
#[derive(Deserialize, JsonSchema)]
struct ResponseFormat {
    /// `text`, `json_object` or `json_schema`. With `value`, it is one of TGI's types of grammar.
    #[serde(default, rename = "type")]
    #[schemars(with = "String", !default)]
    kind: Value,
    json_schema: Option<NamedSchema>,
    schema: Option<SchemaField>,
    value: Option<Value>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
struct NamedSchema {
    #[schemars(required)]
    schema: Option<SchemaField>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ResponseType {
    Text,
    JsonObject,
    JsonSchema,
}

impl ResponseFormat {
    fn into_constraint(self) -> FieldResult<Option<Constraint>> {
        if let Some(value) = self.value {
            let Keyword(kind) = json::read(&self.kind).within("type")?;
            return tgi_constraint(kind, value).map(Some);
        }
        let Keyword(kind) = json::read(&self.kind).within("type")?;
        let constraint = match (kind, self.schema) {
            (ResponseType::Text, _) => return Ok(None),
            (_, Some(schema)) => schema.into_constraint().within("schema")?,
            (ResponseType::JsonObject, None) => any_object(),
            (ResponseType::JsonSchema, None) => {
                let schema = self.json_schema.and_then(|named| named.schema);
                let constraint = schema.unwrap_or_default().into_constraint();
                constraint.within("json_schema.schema")?
            }
        };
        Ok(Some(constraint))
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct TgiGrammar {
    #[serde(rename = "type")]
    #[schemars(required)]
    kind: Option<Keyword<TgiGrammarType>>,
    /// A regular expression, or a JSON Schema.
    #[serde(default)]
    value: Value,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TgiGrammarType {
    Json,
    JsonObject,
    JsonSchema,
    Regex,
}

fn tgi_constraint(kind: TgiGrammarType, mut value: Value) -> FieldResult<Constraint> {
    match kind {
        TgiGrammarType::Regex => {
            let pattern = json::read(&value).within("value")?;
            Ok(Constraint::Regex(pattern))
        }
        TgiGrammarType::JsonSchema if !value["schema"].is_null() => {
            let schema = SchemaField(value["schema"].take());
            schema.into_constraint().within("value.schema")
        }
        _ => SchemaField(value).into_constraint().within("value"),
    }
}

impl TgiGrammar {
    /// `path` is where it stands in the body.
    pub fn into_format(self, path: &str, limits: &Limits) -> FieldResult<Format> {
        let allowed = Keyword::<TgiGrammarType>::allowed();
        let Keyword(kind) = required(self.kind, "type", &allowed).within(path)?;
        let constraint = tgi_constraint(kind, self.value).within(path)?;
        check_depth(path, constraint, limits)
    }
}

/// A schema in a string has not been through the body's own check.
fn check_depth(path: &str, constraint: Constraint, limits: &Limits) -> FieldResult<Format> {
    let most = limits.json_depth;
    if let Constraint::JsonSchema(schema) = &constraint
        && depth(schema) > most
    {
        let problem = format!("nests more than {most} levels deep (--max-json-depth)");
        return Err(FieldError::new(path, problem));
    }
    Ok(Format {
        constraint,
        field: path.to_owned(),
    })
}

fn from_response_format(field: Option<ResponseFormat>) -> FieldResult<Option<Constraint>> {
    field.map_or(Ok(None), ResponseFormat::into_constraint)
}

fn from_flag(field: Option<bool>) -> FieldResult<Option<Constraint>> {
    Ok(field.unwrap_or(false).then(any_object))
}

fn from_schema(field: Option<SchemaField>) -> FieldResult<Option<Constraint>> {
    field.map(SchemaField::into_constraint).transpose()
}

fn from_regex(field: Option<String>) -> FieldResult<Option<Constraint>> {
    Ok(field.map(Constraint::Regex))
}

/// LocalAI's clients send an empty grammar for none.
fn from_grammar(field: Option<String>) -> FieldResult<Option<Constraint>> {
    let grammar = field.filter(|grammar| !grammar.is_empty());
    Ok(grammar.map(Constraint::Grammar))
}

fn from_choice(field: &Texts) -> FieldResult<Option<Constraint>> {
    if !field.is_set() {
        return Ok(None);
    }
    let choices = field.check("", MAX_CHOICES)?;
    if choices.is_empty() {
        let allowed = "a list of at least one string";
        return Err(FieldError::wrong_length("", 0, allowed));
    }
    Ok(Some(Constraint::Choice(choices)))
}

impl FormatFields {
    pub fn into_format(self, limits: &Limits) -> FieldResult<Option<Format>> {
        let nested = self.structured_outputs.unwrap_or_default();
        unsupported::refuse(&nested.other, &["whitespace_pattern", "structural_tag"])
            .within("structured_outputs")?;
        let text_format = self.text.and_then(|text| text.format);
        let spellings = [
            (
                "response_format",
                from_response_format(self.response_format),
            ),
            ("text.format", from_response_format(text_format)),
            (
                "structured_outputs.json_object",
                from_flag(nested.json_object),
            ),
            ("structured_outputs.json", from_schema(nested.json)),
            ("structured_outputs.regex", from_regex(nested.regex)),
            ("structured_outputs.choice", from_choice(&nested.choice)),
            ("structured_outputs.grammar", from_grammar(nested.grammar)),
            ("guided_json", from_schema(self.guided_json)),
            ("guided_regex", from_regex(self.guided_regex)),
            ("guided_choice", from_choice(&self.guided_choice)),
            ("guided_grammar", from_grammar(self.guided_grammar)),
            ("grammar", from_grammar(self.grammar)),
        ];
        let mut format = None;
        for (path, constraint) in spellings {
            let Some(constraint) = constraint.within(path)? else {
                continue;
            };
            if format.is_some() {
                let problem = "is a second output format, and a request may have only one";
                return Err(FieldError::new(path, problem));
            }
            format = Some(check_depth(path, constraint, limits)?);
        }
        Ok(format)
    }
}
