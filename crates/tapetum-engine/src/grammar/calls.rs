//! Writes the grammar of an answer's calls of tools.

use serde_json::{Value, json};
use tapetum_models::chat::{ArgumentTypes, CallFormat};
use tapetum_models::tokenizer::Tokenizer;

use super::schema;
use super::spelling::{GAP, Spelling, literal};

/// The name by which the grammar refers to that of an answer without calls.
pub const ANSWER: &str = "answer";

#[derive(Clone, Debug, PartialEq)]
pub struct Callable {
    pub name: String,
    /// The JSON Schema of its arguments, which are an object.
    pub schema: Value,
    /// If not, it takes any object where its schema cannot be enforced.
    pub is_strict: bool,
}

/// One or more calls, from their marker to the end of the answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Calls {
    pub format: &'static CallFormat,
    pub functions: Vec<Callable>,
    pub parallel: bool,
}

impl Calls {
    /// The same calls, with any object for the arguments of each function that is not strict.
    pub fn loosened(&self) -> Self {
        let mut calls = self.clone();
        for function in &mut calls.functions {
            if !function.is_strict {
                function.schema = any_object();
            }
        }
        calls
    }

    pub(super) fn source_bytes(&self) -> usize {
        let bytes = |function: &Callable| function.name.len() + function.schema.to_string().len();
        self.functions.iter().map(bytes).sum()
    }

    pub(super) fn spelling(&self, tokenizer: &Tokenizer) -> Spelling {
        let special = |piece| {
            let token = tokenizer.added_token(piece)?;
            tokenizer.is_special(token).then_some((piece, token))
        };
        Spelling {
            notation: self.format.notation,
            special_tokens: self
                .format
                .pieces()
                .into_iter()
                .filter_map(special)
                .collect(),
            has_free_order: true,
        }
    }

    /// Also returns the types of each function's arguments. With `has_answer`, the grammar [`ANSWER`] may stand in
    /// place of the calls.
    pub(super) fn to_lark(
        &self,
        spelling: &Spelling,
        has_answer: bool,
    ) -> Result<(String, Vec<ArgumentTypes>), String> {
        let format = self.format;
        let mut definitions = format!("{}{GAP}", schema::PREAMBLE);
        let mut alternatives = Vec::new();
        let mut types = Vec::new();
        for (index, function) in self.functions.iter().enumerate() {
            let write = |schema| schema::arguments(schema, spelling, &format!("f{index}_"));
            let any_object = any_object();
            let arguments = match write(&function.schema) {
                Ok(arguments) => arguments,
                Err(reason) if function.is_strict => {
                    return Err(format!("in the function {:?}, {reason}", function.name));
                }
                Err(reason) => {
                    let tool = &function.name;
                    tracing::warn!(?tool, ?reason, "a tool's schema cannot be enforced");
                    write(&any_object)?
                }
            };
            let name = literal(if format.has_name { &function.name } else { "" });
            let after_name = spelling.pieces(format.after_name);
            alternatives.push(format!("{name} {after_name} {}", arguments.symbols));
            definitions += &arguments.definitions;
            types.push(arguments.types);
        }
        let mut more = String::new();
        if self.parallel {
            more = format!("({} call)*", spelling.pieces(format.separator));
            // White space after a call should not oblige the model to make another.
            if format
                .separator
                .first()
                .is_some_and(|piece| piece.trim().is_empty())
            {
                more += " GAP?";
            }
        }
        let mut answer = String::new();
        if has_answer {
            answer = format!("| @{ANSWER}");
        }
        let grammar = format!(
            "start: {marker} {opening} call {more} {closing} {answer}\n\
             call: {before_name} function {after_arguments}\n\
             function: {functions}\n{definitions}",
            marker = spelling.marker(format.marker),
            opening = spelling.pieces(format.opening),
            closing = spelling.pieces(format.closing),
            before_name = spelling.pieces(format.before_name),
            after_arguments = spelling.pieces(format.after_arguments),
            functions = alternatives.join(" | "),
        );
        Ok((grammar, types))
    }
}

fn any_object() -> Value {
    json!({"type": "object"})
}
