//! The keywords of a canonical schema that hold other schemas, and ways to walk them.

use serde_json::{Map, Value};

/// Keywords that hold a list of schemas for the same value.
pub const COMBINERS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// Keywords of a canonical schema that hold one schema for the parts of a value.
pub const NESTED: [&str; 2] = ["items", "additionalProperties"];
/// Keywords that hold an object of schemas.
pub const NAMED: [&str; 3] = ["properties", "patternProperties", "$defs"];

/// A schema that is an object, and not just `true` or `false`.
pub type Keywords = Map<String, Value>;

/// Returns the list under a keyword, or an empty one if the keyword is absent.
pub fn list<'a>(schema: &'a Keywords, keyword: &str) -> &'a [Value] {
    schema
        .get(keyword)
        .and_then(Value::as_array)
        .map_or(&[], Vec::as_slice)
}

/// Finds what the `$ref` of a canonical schema points to.
pub fn target<'a>(schema: &Keywords, root: &'a Value) -> Option<&'a Value> {
    let reference = schema.get("$ref")?.as_str()?;
    root.pointer(reference.strip_prefix('#')?)
}

/// The schemas that describe the same value as this one.
pub fn branches(schema: &mut Keywords) -> impl Iterator<Item = &mut Keywords> {
    let lists = schema
        .iter_mut()
        .filter(|(keyword, _)| COMBINERS.contains(&keyword.as_str()));
    lists
        .filter_map(|(_, list)| list.as_array_mut())
        .flatten()
        .filter_map(Value::as_object_mut)
}

/// The schemas that describe other values: this one's items and properties, and the definitions.
pub fn members(schema: &mut Keywords) -> impl Iterator<Item = &mut Keywords> {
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

/// Returns the list of `allOf`, which is added if it is absent.
pub fn all_of(schema: &mut Keywords) -> Option<&mut Vec<Value>> {
    let parts = schema.entry("allOf").or_insert(Value::Array(Vec::new()));
    parts.as_array_mut()
}
