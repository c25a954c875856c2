//! The `tojson` filter of `transformers`, which is Python's `json.dumps`: its spaces reach the model as tokens.

use minijinja::value::{Kwargs, Value};
use minijinja::{Error, ErrorKind};
use serde_json::Value as Json;

/// A template chooses the indent, and must not be able to make a huge text with it.
const MAX_INDENT: usize = 64;

struct Style {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
}

/// Writes JSON with Python's default separators.
pub fn dumps(json: &Json) -> String {
    Style::new(None).write(json, 0)
}

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = serde_json::to_value(value)
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let mut style = Style::new(options.get("indent")?);
    let separators: Option<Vec<String>> = options.get("separators")?;
    if let Some([item, key]) = separators.as_deref() {
        style.item_separator.clone_from(item);
        style.key_separator.clone_from(key);
    }
    let text = style.write(&json, 0);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Ok(escape_non_ascii(&text));
    }
    Ok(text)
}

fn escape_non_ascii(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for unit in text.encode_utf16() {
        if unit < 0x7f {
            escaped.push(char::from(unit as u8));
        } else {
            escaped += &format!("\\u{unit:04x}");
        }
    }
    escaped
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}

impl Style {
    fn new(indent: Option<usize>) -> Self {
        let item_separator = if indent.is_some() { "," } else { ", " };
        Self {
            indent: indent.map(|spaces| spaces.min(MAX_INDENT)),
            item_separator: item_separator.to_owned(),
            key_separator: ": ".to_owned(),
        }
    }

    fn write(&self, json: &Json, depth: usize) -> String {
        match json {
            Json::Array(items) if !items.is_empty() => {
                let items = items.iter().map(|item| self.write(item, depth + 1));
                format!("[{}]", self.join(items.collect(), depth))
            }
            Json::Object(entries) if !entries.is_empty() => {
                let entries = entries.iter().map(|(key, value)| {
                    let key = Json::from(key.as_str());
                    let value = self.write(value, depth + 1);
                    format!("{key}{}{value}", self.key_separator)
                });
                format!("{{{}}}", self.join(entries.collect(), depth))
            }
            Json::Number(number) if number.is_f64() => {
                python_float(number.as_f64().unwrap_or_default())
            }
            other => other.to_string(),
        }
    }

    /// Returns what stands between the brackets of a list or an object at `depth`.
    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let before_item = self.line_break(depth + 1);
        let separator = format!("{}{before_item}", self.item_separator);
        format!(
            "{before_item}{}{}",
            items.join(&separator),
            self.line_break(depth)
        )
    }

    fn line_break(&self, depth: usize) -> String {
        match self.indent {
            Some(spaces) => format!("\n{}", " ".repeat(spaces * depth)),
            None => String::new(),
        }
    }
}
