//! Decides a table's columns from the schema and the answers, and deals an answer's values out to them.

use std::borrow::Cow;
use std::collections::HashSet;

use indexmap::IndexMap;
use serde_json::Value;
use serde_json::value::RawValue;

use super::cell;

/// Objects that are nested deeper stay JSON, in one cell. This also ends a schema that refers to itself.
const DEEPEST_COLUMN: usize = 3;
/// The column of an answer that is no object.
const WHOLE_ANSWER: &str = "answer";

type Object<'a> = IndexMap<String, &'a RawValue>;

fn as_object(value: &RawValue) -> Option<Object<'_>> {
    serde_json::from_str(value.get()).ok()
}

/// A whole answer or one of its fields. It has a column of its own, or columns for its fields, or both.
#[derive(Default)]
pub struct Columns {
    /// Whether some answer has a value here that is not spread over `fields`.
    has_value: bool,
    /// Whether a schema names it. If that lists no fields, the keys are data, and get no columns.
    is_declared: bool,
    fields: IndexMap<String, Columns>,
}

/// Lists a schema and all those that it includes or offers as alternatives, each once.
fn with_branches<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    let mut found = Vec::new();
    let mut references = HashSet::new();
    let mut pending = vec![schema];
    while let Some(schema) = pending.pop() {
        found.push(schema);
        for keyword in ["oneOf", "anyOf", "allOf"] {
            pending.extend(schema[keyword].as_array().into_iter().flatten().rev());
        }
        if let Some(reference) = schema["$ref"].as_str()
            && let Some(pointer) = reference.strip_prefix('#')
            && references.insert(reference)
        {
            pending.extend(root.pointer(pointer));
        }
    }
    found
}

impl Columns {
    /// Every field of the schema has a column, whether or not an answer fills it.
    pub fn of_schema(schema: &Value) -> Self {
        let mut columns = Self::default();
        columns.declare(schema, schema, 0);
        // If the schema names no field at all, only the answers can.
        columns.is_declared = false;
        columns
    }

    fn declare(&mut self, root: &Value, schema: &Value, depth: usize) {
        self.is_declared = true;
        if depth == DEEPEST_COLUMN {
            return;
        }
        for branch in with_branches(root, schema) {
            for (name, property) in branch["properties"].as_object().into_iter().flatten() {
                let field = self.fields.entry(name.clone()).or_default();
                field.declare(root, property, depth + 1);
            }
        }
    }

    /// Returns the value's fields, if they go to columns of their own.
    fn spread<'a>(&self, value: &'a RawValue, depth: usize) -> Option<Object<'a>> {
        let is_opaque = self.is_declared && self.fields.is_empty();
        if is_opaque || depth == DEEPEST_COLUMN {
            return None;
        }
        as_object(value)
    }

    /// Makes room for an answer.
    pub fn add(&mut self, answer: &RawValue) {
        self.add_at(answer, 0);
    }

    fn add_at(&mut self, value: &RawValue, depth: usize) {
        let Some(object) = self.spread(value, depth) else {
            self.has_value |= value.get() != "null";
            return;
        };
        for (name, value) in object {
            self.fields
                .entry(name)
                .or_default()
                .add_at(value, depth + 1);
        }
    }

    fn has_own_column(&self) -> bool {
        self.has_value || self.fields.is_empty()
    }

    /// A nested field is named by its path, such as `vendor.name`.
    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::new();
        self.add_names(None, &mut names);
        names
    }

    fn add_names(&self, path: Option<&str>, names: &mut Vec<String>) {
        if self.has_own_column() {
            names.push(path.unwrap_or(WHOLE_ANSWER).to_owned());
        }
        for (name, field) in &self.fields {
            let path = match path {
                Some(parent) => format!("{parent}.{name}"),
                None => name.clone(),
            };
            field.add_names(Some(&path), names);
        }
    }

    /// Gives one cell for each name. The answer must have been added, and without one all cells are empty.
    pub fn cells<'a>(&self, answer: Option<&'a RawValue>) -> Vec<Cow<'a, str>> {
        let mut cells = Vec::new();
        self.add_cells(answer, 0, &mut cells);
        cells
    }

    fn add_cells<'a>(
        &self,
        value: Option<&'a RawValue>,
        depth: usize,
        cells: &mut Vec<Cow<'a, str>>,
    ) {
        let object = value.and_then(|value| self.spread(value, depth));
        if self.has_own_column() {
            cells.push(match (value, &object) {
                (Some(value), None) => cell::of_json(value),
                _ => Cow::default(),
            });
        }
        for (name, field) in &self.fields {
            let value = object.as_ref().and_then(|object| object.get(name));
            field.add_cells(value.copied(), depth + 1, cells);
        }
    }
}
