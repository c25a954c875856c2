//! Rewrites a JSON schema for llguidance, so that every answer is valid under the schema as it was given.
//!
//! [`canonical`] restates the schema without changing what it allows. [`close`] and [`values`] then narrow it. That is
//! safe under every keyword but `oneOf`, where an answer must also fail the other branches, which [`one_of`] proves.

mod canonical;
mod close;
mod one_of;
mod values;

use serde_json::{Map, Value, json};

const COMBINERS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// Keywords of a canonical schema that hold one schema for the parts of a value.
const NESTED: [&str; 2] = ["items", "additionalProperties"];
/// Keywords that hold an object of schemas.
const NAMED: [&str; 3] = ["properties", "patternProperties", "$defs"];

type Keywords = Map<String, Value>;

/// An error says why the schema cannot be enforced, and names the keyword.
pub fn prepare(given: &Value) -> Result<Value, String> {
    let exact = canonical::restate(given)?;
    let mut narrowed = exact.clone();
    close::close_objects(&mut narrowed, &exact)?;
    values::narrow(&mut narrowed)?;
    one_of::check(&exact, &narrowed)?;
    narrowed["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        // With `\u`, an additional key could spell a listed one, and replace its value with any other.
        "json_allowed_escapes": "nrbtf\\\"",
        // The branches have been shown to exclude one another.
        "coerce_one_of": true,
    });
    Ok(narrowed)
}

fn list<'a>(schema: &'a Keywords, keyword: &str) -> &'a [Value] {
    schema
        .get(keyword)
        .and_then(Value::as_array)
        .map_or(&[], Vec::as_slice)
}

/// What the `$ref` of a canonical schema points to.
fn target<'a>(schema: &Keywords, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema.get("$ref")?.as_str()?.strip_prefix('#')?)
}

/// The schemas that describe the same value as this one.
fn branches(schema: &mut Keywords) -> impl Iterator<Item = &mut Keywords> {
    let lists = schema
        .iter_mut()
        .filter(|(keyword, _)| COMBINERS.contains(&keyword.as_str()));
    lists
        .filter_map(|(_, list)| list.as_array_mut())
        .flatten()
        .filter_map(Value::as_object_mut)
}

/// The schemas that describe other values: this one's items and properties, and the definitions.
fn members(schema: &mut Keywords) -> impl Iterator<Item = &mut Keywords> {
    let mut members = Vec::new();
    for (keyword, value) in schema {
        match value {
            member if NESTED.contains(&keyword.as_str()) => members.push(member),
            Value::Object(named) if NAMED.contains(&keyword.as_str()) => {
                members.extend(named.values_mut())
            }
            Value::Array(items) if keyword == "prefixItems" => members.extend(items),
            _ => {}
        }
    }
    members.into_iter().filter_map(Value::as_object_mut)
}
