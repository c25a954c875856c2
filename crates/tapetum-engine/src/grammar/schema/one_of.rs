//! Proves that an answer to one branch of a `oneOf` fails all the others, so that it can be
//! generated as an `anyOf`.
//!
//! The answer follows the narrowed branch, but a validator holds it against the others as they were
//! given. llguidance's own proof would see only narrowed branches, which may exclude one another
//! where the given ones do not.

use serde_json::Value;

use super::keywords::{COMBINERS, Keywords, NAMED, NESTED, list, target};

/// This is enough for a choice among a thousand constants. A proof that needs more fails.
const MAX_STEPS: usize = 10_000_000;
const MAX_DEPTH: usize = 32;

/// A set of JSON's types, with a bit for each of these. Integers are numbers.
type Types = u8;
const TYPE_NAMES: [&str; 6] = ["object", "array", "string", "number", "boolean", "null"];
const OBJECT: Types = 1;
const ALL_TYPES: Types = 0b11_1111;

pub fn check(exact: &Value, narrowed: &Value) -> Result<(), String> {
    let mut prover = Prover {
        exact,
        narrowed,
        steps: 0,
    };
    prover.check(exact, narrowed, &Conjunction::ANY)
}

/// What is known to hold of a value. Leaving something out can fail a proof, but cannot make a
/// wrong one.
#[derive(Clone)]
struct Conjunction<'a> {
    types: Types,
    /// The value follows all of these.
    parts: Vec<&'a Keywords>,
    /// It follows a branch of each of these.
    choices: Vec<&'a [Value]>,
}

impl<'a> Conjunction<'a> {
    const ANY: Self = Self {
        types: ALL_TYPES,
        parts: Vec::new(),
        choices: Vec::new(),
    };

    /// Adds a schema, with its `allOf` and its `$ref`, which is resolved in `root`.
    fn and(mut self, schema: &'a Value, root: &'a Value, steps: &mut usize) -> Self {
        *steps += self.parts.len();
        let mut pending = vec![schema];
        while *steps < MAX_STEPS
            && let Some(schema) = pending.pop()
        {
            *steps += 1;
            if schema == false {
                self.types = 0;
            }
            let Some(part) = schema.as_object() else {
                continue;
            };
            *steps += self.parts.len() + constants(part).map_or(0, <[_]>::len);
            // References may form a circle.
            if self.parts.iter().any(|known| std::ptr::eq(*known, part)) {
                continue;
            }
            self.types &= types(part);
            self.parts.push(part);
            for branches in [list(part, "anyOf"), list(part, "oneOf")] {
                if !branches.is_empty() {
                    self.choices.push(branches);
                }
            }
            pending.extend(list(part, "allOf"));
            pending.extend(target(part, root));
        }
        self
    }

    /// What holds of the value under `key`, if this is an object that has it.
    fn property(&self, key: &str, root: &'a Value, steps: &mut usize) -> Self {
        *steps += self.parts.len();
        let mut known = Self::ANY;
        for part in &self.parts {
            if let Some(schema) = property_schema(part, key) {
                known = known.and(schema, root, steps);
            }
        }
        known
    }

    fn required(&self) -> impl Iterator<Item = &'a str> {
        self.parts
            .iter()
            .flat_map(|part| list(part, "required"))
            .filter_map(Value::as_str)
    }

    /// The shortest list that the value is known to be in.
    fn constants(&self) -> Option<&'a [Value]> {
        self.parts
            .iter()
            .filter_map(|part| constants(part))
            .min_by_key(|constants| constants.len())
    }
}

/// Finds a schema that the value under `key` is sure to follow.
fn property_schema<'a>(object: &'a Keywords, key: &str) -> Option<&'a Value> {
    if let Some(properties) = object.get("properties")
        && let Some(listed) = properties.get(key)
    {
        return Some(listed);
    }
    // The key may match a pattern, and `additionalProperties` then does not apply to it.
    if object.contains_key("patternProperties") {
        return None;
    }
    object.get("additionalProperties")
}

fn constants(schema: &Keywords) -> Option<&[Value]> {
    match schema.get("const") {
        Some(constant) => Some(std::slice::from_ref(constant)),
        None => schema.get("enum")?.as_array().map(Vec::as_slice),
    }
}

fn type_named(name: &str) -> Types {
    let name = if name == "integer" { "number" } else { name };
    TYPE_NAMES
        .iter()
        .position(|known| *known == name)
        .map_or(ALL_TYPES, |bit| 1 << bit)
}

fn type_of(value: &Value) -> Types {
    type_named(match value {
        Value::Object(_) => "object",
        Value::Array(_) => "array",
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
    })
}

fn types(schema: &Keywords) -> Types {
    let declared = match schema.get("type") {
        Some(Value::String(name)) => type_named(name),
        Some(Value::Array(names)) => names
            .iter()
            .filter_map(Value::as_str)
            .fold(0, |all, name| all | type_named(name)),
        _ => ALL_TYPES,
    };
    let of_constants = match constants(schema) {
        Some(values) => values.iter().fold(0, |all, value| all | type_of(value)),
        None => ALL_TYPES,
    };
    declared & of_constants
}

/// JSON Schema compares numbers by value, so that 1 equals 1.0.
fn equal(first: &Value, second: &Value) -> bool {
    match (first, second) {
        (Value::Number(first), Value::Number(second)) => first.as_f64() == second.as_f64(),
        (Value::Array(first), Value::Array(second)) => {
            first.len() == second.len()
                && first
                    .iter()
                    .zip(second)
                    .all(|(first, second)| equal(first, second))
        }
        (Value::Object(first), Value::Object(second)) => {
            first.len() == second.len()
                && first
                    .iter()
                    .all(|(key, value)| second.get(key).is_some_and(|other| equal(value, other)))
        }
        _ => first == second,
    }
}

struct Prover<'a> {
    exact: &'a Value,
    narrowed: &'a Value,
    steps: usize,
}

impl<'a> Prover<'a> {
    /// Walks a schema and its narrowed form together. `outer` is what the enclosing schemas say of
    /// the same value.
    fn check(
        &mut self,
        exact: &'a Value,
        narrowed: &'a Value,
        outer: &Conjunction<'a>,
    ) -> Result<(), String> {
        let Some(keywords) = exact.as_object() else {
            return Ok(());
        };
        self.check_members(keywords, narrowed)?;

        // Where narrowing has inlined a reference, its target has become the first part of `allOf`.
        let inlined = match narrowed.get("$ref") {
            Some(_) => None,
            None => target(keywords, self.exact),
        };
        let has_combiner = COMBINERS.iter().any(|&name| keywords.contains_key(name));
        if inlined.is_none() && !has_combiner {
            return Ok(());
        }
        let mut known = outer.clone().and(narrowed, self.narrowed, &mut self.steps);
        known.choices.clear();
        for keyword in COMBINERS {
            let mut branches = Vec::new();
            if keyword == "allOf" {
                branches.extend(inlined);
            }
            branches.extend(list(keywords, keyword));
            for (index, branch) in branches.into_iter().enumerate() {
                self.check(branch, &narrowed[keyword][index], &known)?;
            }
        }
        self.check_branches(list(keywords, "oneOf"), &narrowed["oneOf"], &known)
    }

    /// Walks the schemas that describe other values: items, properties and definitions.
    fn check_members(&mut self, exact: &'a Keywords, narrowed: &'a Value) -> Result<(), String> {
        for (keyword, value) in exact {
            let counterpart = &narrowed[keyword];
            match value {
                _ if NESTED.contains(&keyword.as_str()) => {
                    self.check(value, counterpart, &Conjunction::ANY)?;
                }
                Value::Object(named) if NAMED.contains(&keyword.as_str()) => {
                    for (name, member) in named {
                        self.check(member, &counterpart[name], &Conjunction::ANY)?;
                    }
                }
                Value::Array(items) if keyword == "prefixItems" => {
                    for (index, item) in items.iter().enumerate() {
                        self.check(item, &counterpart[index], &Conjunction::ANY)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn check_branches(
        &mut self,
        exact: &'a [Value],
        narrowed: &'a Value,
        known: &Conjunction<'a>,
    ) -> Result<(), String> {
        let others: Vec<_> = exact
            .iter()
            .map(|other| Conjunction::ANY.and(other, self.exact, &mut self.steps))
            .collect();
        for index in 0..exact.len() {
            let answer = known
                .clone()
                .and(&narrowed[index], self.narrowed, &mut self.steps);
            for (other_index, other) in others.iter().enumerate() {
                if other_index != index && !self.excludes(&answer, other, 0) {
                    return Err(self.explain_failure(index, other_index));
                }
            }
        }
        Ok(())
    }

    fn explain_failure(&self, index: usize, other_index: usize) -> String {
        if self.steps > MAX_STEPS {
            return "a `oneOf` is too large to show that its branches differ; use `anyOf`"
                .to_owned();
        }
        format!(
            "an answer to branch {index} of a `oneOf` may match branch {other_index} too; use \
             `anyOf`, or require a key with another `const` in each branch"
        )
    }

    /// Whether no value can satisfy both. `answer` is of the narrowed schema, and `other` of the
    /// exact one.
    fn excludes(
        &mut self,
        answer: &Conjunction<'a>,
        other: &Conjunction<'a>,
        depth: usize,
    ) -> bool {
        self.steps += 1 + answer.parts.len() + other.parts.len();
        if self.steps > MAX_STEPS || depth > MAX_DEPTH {
            return false;
        }
        let common_types = answer.types & other.types;
        common_types == 0
            || self.constants_differ(answer, other)
            || (common_types == OBJECT && self.a_required_property_differs(answer, other, depth))
            || self.every_branch_differs(answer, other, depth)
    }

    fn constants_differ(&mut self, answer: &Conjunction<'a>, other: &Conjunction<'a>) -> bool {
        let (Some(answers), Some(others)) = (answer.constants(), other.constants()) else {
            return false;
        };
        self.steps += answers.len() * others.len();
        self.steps <= MAX_STEPS
            && !answers
                .iter()
                .any(|answer| others.iter().any(|other| equal(answer, other)))
    }

    fn a_required_property_differs(
        &mut self,
        answer: &Conjunction<'a>,
        other: &Conjunction<'a>,
        depth: usize,
    ) -> bool {
        let mut deeper = Vec::new();
        // A tag is looked for among all keys first, since another key may lead into a recursive
        // schema.
        for key in answer.required().chain(other.required()) {
            if self.steps > MAX_STEPS {
                return false;
            }
            let answer = answer.property(key, self.narrowed, &mut self.steps);
            let other = other.property(key, self.exact, &mut self.steps);
            if answer.types & other.types == 0 || self.constants_differ(&answer, &other) {
                return true;
            }
            deeper.push((answer, other));
        }
        deeper
            .iter()
            .any(|(answer, other)| self.excludes(answer, other, depth + 1))
    }

    fn every_branch_differs(
        &mut self,
        answer: &Conjunction<'a>,
        other: &Conjunction<'a>,
        depth: usize,
    ) -> bool {
        let mut answer = answer.clone();
        let mut other = other.clone();
        if let Some(branches) = answer.choices.pop() {
            return branches.iter().all(|branch| {
                let answer = answer.clone().and(branch, self.narrowed, &mut self.steps);
                self.excludes(&answer, &other, depth + 1)
            });
        }
        let Some(branches) = other.choices.pop() else {
            return false;
        };
        branches.iter().all(|branch| {
            let other = other.clone().and(branch, self.exact, &mut self.steps);
            self.excludes(&answer, &other, depth + 1)
        })
    }
}
