//! Restates a schema of any draft in a small part of draft 2020-12, without changing what it
//! allows.
//!
//! Annotations are dropped, and every `$ref` points to an entry of the root's `$defs`. So later
//! steps reach every schema that counts, and may move one without changing what a reference means.

use std::collections::{HashMap, VecDeque};

use referencing::{Draft, Registry, Resolver};
use serde_json::{Value, json};

use super::keywords::{COMBINERS, Keywords, NESTED};

/// Keywords that hold no schema, and that llguidance enforces.
const ASSERTIONS: [&str; 17] = [
    "type",
    "const",
    "enum",
    "required",
    "minProperties",
    "maxProperties",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];
/// These are refused under every draft, since an author who writes one means it.
const UNENFORCED: [&str; 15] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
    "extends",
    "disallow",
    "divisibleBy",
];
const ROOT_URI: &str = "json-schema:///";
/// Each target of a reference is copied, and targets may lie inside one another.
const MAX_COPIED_BYTES: usize = 8 << 20;

/// Returns the canonical schema, which is always an object.
pub fn restate(given: &Value) -> Result<Value, String> {
    let draft = Draft::Draft202012
        .detect(given)
        .unwrap_or(Draft::Draft202012);
    let mut contents = given.clone();
    if let Some(keywords) = contents.as_object_mut() {
        // The registry would want to fetch a metaschema that it does not know.
        keywords.shift_remove("$schema");
    }
    let resource = draft.create_resource(contents);
    let uri = resource.id().unwrap_or(ROOT_URI).to_owned();
    let registry = Registry::options()
        .draft(draft)
        .build([(uri.as_str(), resource)])
        .map_err(bad_reference)?;
    let resolver = registry.try_resolver(&uri).map_err(bad_reference)?;

    let mut restater = Restater {
        draft,
        numbers: HashMap::new(),
        pending: VecDeque::new(),
        copied_bytes: 0,
    };
    let mut root = match restater.restate(given, &resolver)? {
        Value::Bool(allows) => json!({"allOf": [allows]}),
        root => root,
    };
    let mut definitions = Keywords::new();
    while let Some((schema, resolver)) = restater.pending.pop_front() {
        let number = definitions.len().to_string();
        definitions.insert(number, restater.restate(schema, &resolver)?);
    }
    root["$defs"] = definitions.into();
    Ok(root)
}

fn bad_reference(error: referencing::Error) -> String {
    format!("a `$ref` or an `$id` cannot be resolved: {error}")
}

struct Restater<'a> {
    draft: Draft,
    /// The number of each target's definition, by the target's address.
    numbers: HashMap<*const Value, usize>,
    /// Targets that are yet to be restated, in the order of their numbers.
    pending: VecDeque<(&'a Value, Resolver<'a>)>,
    copied_bytes: usize,
}

impl<'a> Restater<'a> {
    /// `resolver` is the one that applies inside `schema`.
    fn restate(&mut self, schema: &Value, resolver: &Resolver<'a>) -> Result<Value, String> {
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Bool(_) => return Ok(schema.clone()),
            _ => {
                return Err(format!(
                    "{schema} stands where a schema must, which is an object or a boolean"
                ));
            }
        };
        // Before draft 2020-12, a tuple was a list in `items`, and the rest of it was
        // `additionalItems`.
        let is_old_tuple = keywords.get("items").is_some_and(Value::is_array);
        let mut restated = Keywords::new();
        for (keyword, value) in keywords {
            let keyword = match keyword.as_str() {
                "items" if is_old_tuple => "prefixItems",
                "additionalItems" if is_old_tuple => "items",
                other => other,
            };
            let value = match keyword {
                "$ref" => self.refer(value, resolver)?,
                "uniqueItems" if value == false => continue,
                _ if UNENFORCED.contains(&keyword) => {
                    return Err(format!("the keyword `{keyword}` is not supported"));
                }
                _ if ASSERTIONS.contains(&keyword) => value.clone(),
                _ if NESTED.contains(&keyword) => self.enter(value, resolver)?,
                _ if keyword == "prefixItems" || COMBINERS.contains(&keyword) => {
                    let list = value
                        .as_array()
                        .ok_or_else(|| format!("`{keyword}` must be a list"))?;
                    list.iter()
                        .map(|schema| self.enter(schema, resolver))
                        .collect::<Result<_, _>>()?
                }
                "properties" | "patternProperties" => {
                    let named = value
                        .as_object()
                        .ok_or_else(|| format!("`{keyword}` must be an object"))?;
                    let entries = named
                        .iter()
                        .map(|(name, schema)| Ok((name.clone(), self.enter(schema, resolver)?)));
                    entries.collect::<Result<Value, String>>()?
                }
                _ => continue,
            };
            restated.insert(keyword.to_owned(), value);
        }
        Ok(restated.into())
    }

    /// Restates a schema inside another, whose `$id` may change what its references mean.
    fn enter(&mut self, schema: &Value, outer: &Resolver<'a>) -> Result<Value, String> {
        let resolver = outer
            .in_subresource(self.draft.create_resource_ref(schema))
            .map_err(bad_reference)?;
        self.restate(schema, &resolver)
    }

    /// Restates a `$ref` so that it points into the root's `$defs`, and queues its target.
    fn refer(&mut self, reference: &Value, resolver: &Resolver<'a>) -> Result<Value, String> {
        let reference = reference.as_str().ok_or("`$ref` must be a string")?;
        let (target, resolver, _) = resolver
            .lookup(reference)
            .map_err(bad_reference)?
            .into_inner();
        let count = self.numbers.len();
        let number = *self.numbers.entry(target).or_insert(count);
        let is_new = number == count;
        if is_new {
            self.copied_bytes += target.to_string().len();
            if self.copied_bytes > MAX_COPIED_BYTES {
                return Err(format!(
                    "the targets of `$ref` take more than {MAX_COPIED_BYTES} bytes in all"
                ));
            }
            self.pending.push_back((target, resolver));
        }
        Ok(format!("#/$defs/{number}").into())
    }
}
