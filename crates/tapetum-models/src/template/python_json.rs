//! The `tojson` filter of `transformers`, which is Python's `json.dumps`: its spaces reach the model as tokens.

use minijinja::value::{Kwargs, Value};
use minijinja::{Error, ErrorKind};
use serde_json::Value as Json;

struct Style {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
}

/// With Python's default separators.
pub fn dumps(json: &Json) -> String {
    Style {
        indent: None,
        item_separator: ", ".to_owned(),
        key_separator: ": ".to_owned(),
    }
    .write(json, 0)
}

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = serde_json::to_value(value)
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let indent: Option<usize> = options.get("indent")?;
    let (item_separator, key_separator) =
        match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
            Some([item, key]) => (item.clone(), key.clone()),
            _ => (
                if indent.is_some() { "," } else { ", " }.to_owned(),
                ": ".to_owned(),
            ),
        };
    let text = Style {
        indent: indent.map(|spaces| spaces.min(64)),
        item_separator,
        key_separator,
    }
    .write(&json, 0);
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(text);
    }
    let escape = |unit: u16| {
        if unit < 0x7f {
            char::from(unit as u8).to_string()
        } else {
            format!("\\u{unit:04x}")
        }
    };
    Ok(text.encode_utf16().map(escape).collect())
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

impl Style {
    fn write(&self, json: &Json, depth: usize) -> String {
        let entry = |(key, value): (&String, &Json)| {
            format!(
                "{}{}{}",
                Json::from(key.as_str()),
                self.key_separator,
                self.write(value, depth + 1)
            )
        };
        let (open, items, close): (char, Vec<String>, char) = match json {
            Json::Array(items) if !items.is_empty() => (
                '[',
                items
                    .iter()
                    .map(|item| self.write(item, depth + 1))
                    .collect(),
                ']',
            ),
            Json::Object(entries) if !entries.is_empty() => {
                ('{', entries.iter().map(entry).collect(), '}')
            }
            Json::Number(number) if number.is_f64() => {
                return python_float(number.as_f64().unwrap_or_default());
            }
            other => return other.to_string(),
        };
        let line = |depth: usize| {
            self.indent
                .map(|spaces| format!("\n{}", " ".repeat(spaces * depth)))
                .unwrap_or_default()
        };
        let separator = format!("{}{}", self.item_separator, line(depth + 1));
        format!(
            "{open}{}{}{}{close}",
            line(depth + 1),
            items.join(&separator),
            line(depth)
        )
    }
}
