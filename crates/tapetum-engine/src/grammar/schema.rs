//! Makes a JSON schema say what its author means for generation: no invented keys, and no running whitespace.

use serde_json::{Map, Value, json};

const COMBINERS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// Keywords that hold one schema, a list of them, or an object of them.
const NESTED: [&str; 4] = ["items", "prefixItems", "additionalItems", "additionalProperties"];
const NAMED: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// Bounds on the references that are followed while merging: their bytes in all, and how many deep.
const MAX_INLINED_BYTES: usize = 1 << 20;
const MAX_INLINED_DEPTH: usize = 4;

pub fn prepare(original: &Value) -> Value {
    let mut schema = if original == &Value::Bool(true) { json!({}) } else { original.clone() };
    Closer { root: original, inlined_bytes: 0, inlined_depth: 0 }.close(&mut schema);
    if let Some(schema) = schema.as_object_mut() {
        let layout = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
        schema.insert("x-guidance".to_owned(), layout);
    }
    schema
}

fn branches(schema: &mut Map<String, Value>) -> impl Iterator<Item = &mut Value> {
    schema
        .iter_mut()
        .filter(|(key, _)| COMBINERS.contains(&key.as_str()))
        .filter_map(|(_, list)| list.as_array_mut())
        .flatten()
}

struct Closer<'a> {
    root: &'a Value,
    inlined_bytes: usize,
    inlined_depth: usize,
}

/// What the schemas that describe one object say about its keys.
#[derive(Default)]
struct Keys {
    names: Vec<String>,
    listed: bool,
    allows_more: bool,
}

impl Closer<'_> {
    fn close(&mut self, schema: &mut Value) {
        let Some(schema) = schema.as_object_mut() else { return };
        let parts = schema.get("allOf").and_then(Value::as_array).map_or(0, Vec::len);
        let others = ["properties", "$ref", "anyOf", "oneOf"].iter().filter(|key| schema.contains_key(**key)).count();
        if parts + others <= 1 && !schema.contains_key("properties") {
            branches(schema).for_each(|branch| self.close(branch));
            return self.close_members(schema);
        }
        // Closing each part on its own would forbid the other parts' keys, so the whole is closed over all of them.
        let mut keys = Keys::default();
        self.gather(schema, &mut keys);
        // Strictly, `properties` alone would allow a number too, which nobody who lists them means.
        if schema.contains_key("properties") {
            schema.entry("type").or_insert("object".into());
        }
        if keys.listed && !keys.allows_more {
            if let Some(properties) = schema.entry("properties").or_insert(json!({})).as_object_mut() {
                keys.names.into_iter().for_each(|name| _ = properties.entry(name).or_insert(json!({})));
            }
            schema.insert("additionalProperties".to_owned(), false.into());
        }
    }

    fn gather(&mut self, schema: &mut Map<String, Value>, keys: &mut Keys) {
        let target =
            schema.get("$ref").and_then(Value::as_str).and_then(|path| self.root.pointer(path.strip_prefix('#')?));
        let depth = self.inlined_depth;
        let may_inline = self.inlined_bytes < MAX_INLINED_BYTES && depth < MAX_INLINED_DEPTH;
        if let Some(target) = target.filter(|_| may_inline) {
            (self.inlined_bytes, self.inlined_depth) = (self.inlined_bytes + target.to_string().len(), depth + 1);
            schema.shift_remove("$ref");
            if let Some(parts) = schema.entry("allOf").or_insert(json!([])).as_array_mut() {
                parts.insert(0, target.clone());
            }
        }
        let properties = schema.get("properties").and_then(Value::as_object);
        keys.listed |= properties.is_some();
        keys.allows_more |= schema.contains_key("additionalProperties");
        keys.names.extend(properties.into_iter().flat_map(Map::keys).cloned());
        let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
        keys.names.extend(required.filter_map(Value::as_str).map(str::to_owned));
        self.close_members(schema);
        branches(schema).filter_map(Value::as_object_mut).for_each(|branch| self.gather(branch, keys));
        self.inlined_depth = depth;
    }

    fn close_members(&mut self, schema: &mut Map<String, Value>) {
        for (key, value) in schema {
            match value {
                Value::Object(members) if NAMED.contains(&key.as_str()) => {
                    members.values_mut().for_each(|member| self.close(member))
                }
                Value::Array(members) if NESTED.contains(&key.as_str()) => {
                    members.iter_mut().for_each(|member| self.close(member))
                }
                member if NESTED.contains(&key.as_str()) => self.close(member),
                _ => {}
            }
        }
    }
}
