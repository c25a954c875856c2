//! Reads the YAML file of flags that `--config` names, in vLLM's format.

use std::path::Path;

use anyhow::Result;
use clap::Command;
use serde_json::{Map, Value};
use tapetum_models::checkpoint::read_text;

use super::entry::Entry;
use super::names;

pub fn read(command: &Command, path: &str) -> Result<Vec<Entry>> {
    let text = read_text(Path::new(path))?;
    let mapping: Option<Map<String, Value>> = serde_yaml_ng::from_str(&text)?;
    let mut entries = Vec::new();
    for (key, value) in mapping.unwrap_or_default() {
        let values = match value {
            Value::Null => continue,
            Value::Array(items) => items.into_iter().map(word).collect(),
            value => vec![word(value)],
        };
        let origin = format!("{key} in {path}");
        entries.push(Entry {
            name: names::spell_out(command, &key.replace('_', "-"), &origin)?,
            origin,
            values,
        });
    }
    Ok(entries)
}

/// A value as it would be typed after its flag. A mapping is typed as JSON.
fn word(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => other.to_string(),
    }
}
