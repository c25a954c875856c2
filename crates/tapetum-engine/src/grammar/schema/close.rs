//! Makes a schema say what its author means for generation: an object gets no keys but those listed
//! for it.

use std::collections::{BTreeSet, HashSet};

use serde_json::{Value, json};

use super::keywords::{COMBINERS, Keywords, all_of, branches, list, members, target};

/// These bound the references that are followed while merging: their bytes in all, and their depth.
const MAX_INLINED_BYTES: usize = 1 << 20;
const MAX_INLINED_DEPTH: usize = 4;
/// Keeping branches apart takes a step for each pair of a branch and a key. llguidance stops well
/// before this.
const MAX_SEPARATION_STEPS: usize = 200_000;

/// `exact` is the canonical schema, of which `schema` is a copy.
pub fn close_objects(schema: &mut Value, exact: &Value) -> Result<(), String> {
    let mut closer = Closer {
        exact,
        inlined_bytes: 0,
        inlined_depth: 0,
        separation_steps: 0,
    };
    schema
        .as_object_mut()
        .map_or(Ok(()), |schema| closer.close(schema))
}

struct Closer<'a> {
    exact: &'a Value,
    inlined_bytes: usize,
    inlined_depth: usize,
    separation_steps: usize,
}

/// What the schemas that describe one object say about its keys.
#[derive(Default)]
struct Keys {
    names: Vec<String>,
    /// Whether any of them has `properties`.
    listed: bool,
    /// Whether any of them has `additionalProperties`.
    allows_more: bool,
}

impl Closer<'_> {
    fn close(&mut self, schema: &mut Keywords) -> Result<(), String> {
        let parts = list(schema, "allOf").len();
        let others = ["properties", "$ref", "anyOf", "oneOf"]
            .iter()
            .filter(|key| schema.contains_key(**key))
            .count();
        if parts + others <= 1 && !schema.contains_key("properties") {
            branches(schema).try_for_each(|branch| self.close(branch))?;
            return members(schema).try_for_each(|member| self.close(member));
        }
        // Closing each part on its own would forbid the other parts' keys, so the whole is closed
        // over all of them.
        let mut keys = Keys::default();
        self.gather(schema, &mut keys)?;
        self.separate(schema, &HashSet::new())?;
        // Strictly, `properties` alone would allow a number too, which nobody who lists them means.
        if schema.contains_key("properties") {
            schema.entry("type").or_insert("object".into());
        }
        if keys.listed && !keys.allows_more {
            add_properties(schema, keys.names, &json!({}));
            schema.insert("additionalProperties".to_owned(), false.into());
        }
        Ok(())
    }

    /// Collects the keys of a schema and of its branches. A reference that is followed becomes the
    /// first part of `allOf`.
    fn gather(&mut self, schema: &mut Keywords, keys: &mut Keys) -> Result<(), String> {
        let depth = self.inlined_depth;
        let may_inline = self.inlined_bytes < MAX_INLINED_BYTES && depth < MAX_INLINED_DEPTH;
        if may_inline && let Some(target) = target(schema, self.exact) {
            self.inlined_bytes += target.to_string().len();
            self.inlined_depth += 1;
            schema.shift_remove("$ref");
            if let Some(parts) = all_of(schema) {
                parts.insert(0, target.clone());
            }
        }
        keys.listed |= schema.contains_key("properties");
        keys.allows_more |= schema.contains_key("additionalProperties");
        keys.names.extend(names(schema, &[]));
        members(schema).try_for_each(|member| self.close(member))?;
        branches(schema).try_for_each(|branch| self.gather(branch, keys))?;
        self.inlined_depth = depth;
        Ok(())
    }

    /// Forbids in each branch of a choice the keys that only its siblings name. The whole allows
    /// those keys, and this branch says nothing of their values, so they could otherwise take any.
    fn separate(
        &mut self,
        schema: &mut Keywords,
        outer_names: &HashSet<String>,
    ) -> Result<(), String> {
        if branches(schema).next().is_none() {
            return Ok(());
        }
        let mut common = outer_names.clone();
        common.extend(names(schema, &["allOf"]));
        for keyword in COMBINERS {
            let Some(Value::Array(list)) = schema.get_mut(keyword) else {
                continue;
            };
            let all = list
                .iter()
                .filter_map(Value::as_object)
                .flat_map(|branch| names(branch, &COMBINERS));
            let particular: BTreeSet<String> = all.filter(|name| !common.contains(name)).collect();
            self.separation_steps += list.len() * particular.len() + common.len();
            if self.separation_steps > MAX_SEPARATION_STEPS {
                return Err(format!("`{keyword}` has too many branches and keys"));
            }
            for branch in list.iter_mut().filter_map(Value::as_object_mut) {
                self.separate(branch, &common)?;
                let may_describe_more = ["additionalProperties", "patternProperties", "$ref"]
                    .iter()
                    .any(|key| branch.contains_key(*key));
                if keyword != "allOf" && !may_describe_more {
                    let own: HashSet<String> = names(branch, &COMBINERS).into_iter().collect();
                    let foreign = particular
                        .iter()
                        .filter(|name| !own.contains(*name))
                        .cloned()
                        .collect();
                    add_properties(branch, foreign, &false.into());
                }
            }
        }
        Ok(())
    }
}

/// The keys that a schema lists or requires, with those of its branches under the given keywords.
fn names(schema: &Keywords, combiners: &[&str]) -> Vec<String> {
    let mut found = Vec::new();
    if let Some(Value::Object(properties)) = schema.get("properties") {
        found.extend(properties.keys().cloned());
    }
    let required = list(schema, "required").iter().filter_map(Value::as_str);
    found.extend(required.map(str::to_owned));
    for keyword in combiners {
        for branch in list(schema, keyword).iter().filter_map(Value::as_object) {
            found.extend(names(branch, combiners));
        }
    }
    found
}

/// Lists `names` with the schema `value`. Keys that are listed already keep their schemas.
fn add_properties(schema: &mut Keywords, names: Vec<String>, value: &Value) {
    for name in names {
        let properties = schema.entry("properties").or_insert(json!({}));
        if let Some(properties) = properties.as_object_mut() {
            properties.entry(name).or_insert_with(|| value.clone());
        }
    }
}
