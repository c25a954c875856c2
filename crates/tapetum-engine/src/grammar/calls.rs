//! Writes the grammar of an answer's calls of tools.

use serde_json::{Map, Value, json};
use tapetum_models::chat::{ArgumentTypes, CallFormat};
use tapetum_models::tokenizer::Tokenizer;

use super::schema::{self, Arguments, Steps};
use super::spelling::{GAP, Spelling, literal};

/// The name by which the grammar refers to that of an answer without calls.
pub const ANSWER: &str = "answer";

#[derive(Clone, Debug, PartialEq)]
pub struct Callable {
    pub name: String,
    /// The JSON Schema of its arguments, which are an object.
    pub schema: Value,
    /// If not, what cannot be enforced of its schema is ignored.
    pub is_strict: bool,
}

impl Callable {
    /// Its schema with nothing but the arguments' types. Between tags, those tell `12` from `"12"`.
    fn outline(&self) -> Value {
        let arguments = self.schema["properties"].as_object().into_iter().flatten();
        let outline = |(key, argument): (&String, &Value)| match argument.get("type") {
            Some(types) => (key.clone(), json!({"type": types})),
            None => (key.clone(), json!({})),
        };
        let properties: Map<String, Value> = arguments.map(outline).collect();
        json!({"type": "object", "properties": properties})
    }

    /// The names of the definitions have `prefix`.
    fn arguments(
        &self,
        spelling: &Spelling,
        prefix: &str,
        steps: &Steps,
    ) -> Result<Arguments, String> {
        let tool = &self.name;
        if self.is_strict {
            let arguments = schema::arguments(&self.schema, spelling, prefix, steps);
            return arguments.map_err(|reason| format!("in the function {tool:?}, {reason}"));
        }
        let write = |schema, steps| schema::lenient_arguments(schema, spelling, prefix, steps);
        let reason = match write(&self.schema, steps) {
            Ok(arguments) => return Ok(arguments),
            Err(reason) => reason,
        };
        tracing::warn!(?tool, ?reason, "a tool's schema cannot be enforced");
        // The work on these two grows only with their size, so they need no share of the budget.
        let outline = self.outline();
        let any_object = any_object();
        let own_steps = Steps::default();
        write(&outline, &own_steps)
            .or_else(|_| schema::arguments(&any_object, spelling, prefix, &Steps::default()))
    }
}

/// One or more calls, from their marker to the end of the answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Calls {
    pub format: &'static CallFormat,
    pub functions: Vec<Callable>,
    pub parallel: bool,
}

impl Calls {
    /// The same calls, with only the types of the arguments of each function that is not strict.
    pub fn loosened(&self) -> Self {
        let mut calls = self.clone();
        for function in &mut calls.functions {
            if !function.is_strict {
                function.schema = function.outline();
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
        let steps = Steps::default();
        for (index, function) in self.functions.iter().enumerate() {
            let arguments = function.arguments(spelling, &format!("f{index}_"), &steps)?;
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
