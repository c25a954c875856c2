//! Writes earlier calls as their model would have, for a template that does not show them.

use serde_json::Value;

use super::calls::{CallFormat, GEMMA_QUOTE, Notation, Tags};
use super::values::is_bare_key;
use crate::template::dumps;

impl CallFormat {
    /// Each call is a function's name and its arguments.
    pub fn write<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a Value)>) -> String {
        let write_call = |(name, arguments)| {
            [
                self.before_name.concat().as_str(),
                if self.has_name { name } else { "" },
                &self.after_name.concat(),
                &write_arguments(self.notation, arguments),
                &self.after_arguments.concat(),
            ]
            .concat()
        };
        let calls: Vec<String> = calls.into_iter().map(write_call).collect();
        [
            self.marker,
            &self.opening.concat(),
            &calls.join(&self.separator.concat()),
            &self.closing.concat(),
        ]
        .concat()
    }
}

fn write_arguments(notation: Notation, arguments: &Value) -> String {
    match (notation, arguments) {
        (Notation::Gemma, _) => write_gemma(arguments),
        (Notation::Tagged(tags), Value::Object(members)) => {
            let write = |(key, value): (&String, _)| write_tagged(tags, key, value);
            members.iter().map(write).collect()
        }
        (Notation::Python, Value::Object(members)) => {
            let write =
                |(key, value): (&String, _)| format!("{}={}", write_key(key, dumps), dumps(value));
            let members: Vec<String> = members.iter().map(write).collect();
            format!("({})", members.join(", "))
        }
        _ => dumps(arguments),
    }
}

fn write_key(key: &str, write_string: fn(&Value) -> String) -> String {
    if is_bare_key(key) {
        key.to_owned()
    } else {
        write_string(&key.into())
    }
}

fn write_tagged(tags: &Tags, key: &str, value: &Value) -> String {
    [
        tags.before_key,
        key,
        tags.after_key,
        &tags.before_value.concat(),
        &value.as_str().map_or_else(|| dumps(value), str::to_owned),
        tags.after_value,
        "\n",
    ]
    .concat()
}

fn write_gemma(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        Value::Array(items) => {
            let items: Vec<String> = items.iter().map(write_gemma).collect();
            format!("[{}]", items.join(","))
        }
        Value::Object(members) => {
            let write = |(key, value): (&String, _)| {
                format!("{}:{}", write_key(key, write_gemma), write_gemma(value))
            };
            let members: Vec<String> = members.iter().map(write).collect();
            format!("{{{}}}", members.join(","))
        }
        _ => value.to_string(),
    }
}
