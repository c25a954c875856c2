//! Proves that an answer to one branch of a `oneOf` fails all the others, so that it can be generated as an `anyOf`.
//!
//! The answer follows the narrowed branch, but a validator holds it against the others as they were given. llguidance's
//! own proof would see only narrowed branches, which may exclude one another where the given ones do not.

use serde_json::Value;

use super::{COMBINERS, Keywords, NAMED, NESTED, list, target};

/// Enough for a choice among a thousand constants. A proof that needs more fails.
const MAX_STEPS: usize = 10_000_000;
const MAX_DEPTH: usize = 32;

/// A set of JSON's types, with a bit for each of these. Integers are numbers.
type Types = u8;
const TYPE_NAMES: [&str; 6] = ["object", "array", "string", "number", "boolean", "null"];
const OBJECT: Types = 1;
const ALL_TYPES: Types = 0b11_1111;

pub fn check(exact: &Value, narrowed: &Value) -> Result<(), String> {
    Prover {
        exact,
        narrowed,
        steps: 0,
    }
    .check(exact, narrowed, &Conjunction::ANY)
}

/// What is known to hold of a value. Leaving something out can fail a proof, but cannot make a wrong one.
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
        while let Some(schema) = pending.pop().filter(|_| *steps < MAX_STEPS) {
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
            self.choices.extend(
                [list(part, "anyOf"), list(part, "oneOf")]
                    .into_iter()
                    .filter(|list| !list.is_empty()),
            );
            pending.extend(list(part, "allOf").iter().chain(target(part, root)));
        }
        self
    }

    /// What holds of the value under `key`, if this is an object that has it.
    fn property(&self, key: &str, root: &'a Value, steps: &mut usize) -> Self {
        *steps += self.parts.len();
        let schemas = self.parts.iter().filter_map(|part| {
            let listed = part
                .get("properties")
                .and_then(|properties| properties.get(key));
            listed.or(part
                .get("additionalProperties")
                .filter(|_| !part.contains_key("patternProperties")))
        });
        schemas.fold(Self::ANY, |known, schema| known.and(schema, root, steps))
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

fn constants(schema: &Keywords) -> Option<&[Value]> {
    schema
        .get("const")
        .map(std::slice::from_ref)
        .or_else(|| Some(schema.get("enum")?.as_array()?))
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
    declared
        & constants(schema).map_or(ALL_TYPES, |values| {
            values.iter().fold(0, |all, value| all | type_of(value))
        })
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
    /// Walks a schema and its narrowed form together. `outer` is what the enclosing schemas say of the same value.
    fn check(
        &mut self,
        exact: &'a Value,
        narrowed: &'a Value,
        outer: &Conjunction<'a>,
    ) -> Result<(), String> {
        let Some(keywords) = exact.as_object() else {
            return Ok(());
        };
        for (keyword, value) in keywords {
            let counterpart = &narrowed[keyword];
            let members = match value {
                _ if NESTED.contains(&keyword.as_str()) => vec![(value, counterpart)],
                Value::Object(named) if NAMED.contains(&keyword.as_str()) => named
                    .iter()
                    .map(|(name, member)| (member, &counterpart[name]))
                    .collect(),
                Value::Array(items) if keyword == "prefixItems" => items
                    .iter()
                    .enumerate()
                    .map(|(index, item)| (item, &counterpart[index]))
                    .collect(),
                _ => Vec::new(),
            };
            for (exact, narrowed) in members {
                self.check(exact, narrowed, &Conjunction::ANY)?;
            }
        }

        let inlined = target(keywords, self.exact).filter(|_| narrowed.get("$ref").is_none());
        if inlined.is_none()
            && COMBINERS
                .iter()
                .all(|keyword| !keywords.contains_key(*keyword))
        {
            return Ok(());
        }
        let mut known = outer.clone().and(narrowed, self.narrowed, &mut self.steps);
        known.choices.clear();
        for keyword in COMBINERS {
            let first = inlined.filter(|_| keyword == "allOf");
            for (index, branch) in first.into_iter().chain(list(keywords, keyword)).enumerate() {
                self.check(branch, &narrowed[keyword][index], &known)?;
            }
        }
        self.check_branches(list(keywords, "oneOf"), &narrowed["oneOf"], &known)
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
                    if self.steps > MAX_STEPS {
                        return Err(
                            "a `oneOf` is too large to show that its branches differ; use `anyOf`"
                                .to_owned(),
                        );
                    }
                    return Err(format!(
                        "an answer to branch {index} of a `oneOf` may match branch {other_index} too; use `anyOf`, or \
                         require a key with another `const` in each branch"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Whether no value can satisfy both. `answer` is of the narrowed schema, and `other` of the exact one.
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
            || common_types == OBJECT && self.a_required_property_differs(answer, other, depth)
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
        // A tag is looked for among all keys first, since another key may lead into a recursive schema.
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
