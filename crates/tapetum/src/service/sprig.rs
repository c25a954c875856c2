//! The Sprig functions that model templates use, and JSON as Go's templates see it.

use gtmpl_ng::{Func, FuncError, Value as Go};
use serde_json::Value;

pub fn to_go(value: &Value) -> Go {
    match value {
        Value::Null => Go::Nil,
        Value::Bool(flag) => Go::from(*flag),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => Go::from(whole),
            None => Go::from(number.as_f64().unwrap_or_default()),
        },
        Value::String(text) => Go::from(text),
        Value::Array(items) => Go::Array(items.iter().map(to_go).collect()),
        Value::Object(entries) => Go::Map(
            entries
                .iter()
                .map(|(key, value)| (key.clone(), to_go(value)))
                .collect(),
        ),
    }
}

fn to_json(value: &Go) -> Value {
    match value {
        Go::Bool(flag) => (*flag).into(),
        Go::Number(number) => number.to_string().parse().unwrap_or_default(),
        Go::String(text) => text.as_str().into(),
        Go::Array(items) => items.iter().map(to_json).collect(),
        Go::Map(entries) | Go::Object(entries) => {
            let mut object: Value = entries
                .iter()
                .map(|(key, value)| (key.clone(), to_json(value)))
                .collect();
            // Go writes a map's keys in order.
            object.sort_all_objects();
            object
        }
        _ => Value::Null,
    }
}

fn exactly<const N: usize>(arguments: &[Go]) -> Result<&[Go; N], FuncError> {
    arguments.try_into().map_err(|_| {
        FuncError::Generic(format!(
            "the function takes {N} argument(s), not {}",
            arguments.len()
        ))
    })
}

fn texts<const N: usize>(arguments: &[Go]) -> Result<[String; N], FuncError> {
    Ok(exactly(arguments)?.each_ref().map(Go::to_string))
}

/// Sprig counts the zero value of each type as empty.
fn is_empty(value: &Go) -> bool {
    let value = to_json(value);
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(_) => value == 0,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}

fn integers<const N: usize>(arguments: &[Go]) -> Result<[i64; N], FuncError> {
    Ok(exactly(arguments)?
        .each_ref()
        .map(|number| to_json(number).as_i64().unwrap_or(0)))
}

/// The piped value is the last argument.
pub const SPRIG: &[(&str, Func)] = &[
    ("toJson", |arguments| {
        exactly(arguments).map(|[value]| to_json(value).to_string().into())
    }),
    ("toRawJson", |arguments| {
        exactly(arguments).map(|[value]| to_json(value).to_string().into())
    }),
    ("toPrettyJson", |arguments| {
        exactly(arguments).map(|[value]| format!("{:#}", to_json(value)).into())
    }),
    ("toString", |arguments| {
        texts(arguments).map(|[text]| text.into())
    }),
    ("quote", |arguments| {
        texts(arguments).map(|[text]| Value::from(text).to_string().into())
    }),
    ("trim", |arguments| {
        texts(arguments).map(|[text]| text.trim().into())
    }),
    ("upper", |arguments| {
        texts(arguments).map(|[text]| text.to_uppercase().into())
    }),
    ("lower", |arguments| {
        texts(arguments).map(|[text]| text.to_lowercase().into())
    }),
    ("title", |arguments| {
        texts(arguments).map(|[text]| {
            text.split_inclusive(' ')
                .map(capitalize)
                .collect::<String>()
                .into()
        })
    }),
    ("trimPrefix", |arguments| {
        texts(arguments).map(|[prefix, text]| text.strip_prefix(&prefix).unwrap_or(&text).into())
    }),
    ("trimSuffix", |arguments| {
        texts(arguments).map(|[suffix, text]| text.strip_suffix(&suffix).unwrap_or(&text).into())
    }),
    ("hasPrefix", |arguments| {
        texts(arguments).map(|[prefix, text]| text.starts_with(&prefix).into())
    }),
    ("hasSuffix", |arguments| {
        texts(arguments).map(|[suffix, text]| text.ends_with(&suffix).into())
    }),
    ("contains", |arguments| {
        texts(arguments).map(|[part, text]| text.contains(&part).into())
    }),
    ("replace", |arguments| {
        texts(arguments).map(|[old, new, text]| text.replace(&old, &new).into())
    }),
    ("empty", |arguments| {
        exactly(arguments).map(|[value]| is_empty(value).into())
    }),
    ("default", |arguments| {
        exactly(arguments)
            .map(|[default, value]| if is_empty(value) { default } else { value }.clone())
    }),
    ("ternary", |arguments| {
        exactly(arguments).map(|[yes, no, test]| if is_empty(test) { no } else { yes }.clone())
    }),
    ("add", |arguments| {
        integers(arguments).map(|[a, b]| a.wrapping_add(b).into())
    }),
    ("add1", |arguments| {
        integers(arguments).map(|[a]| a.wrapping_add(1).into())
    }),
    ("mul", |arguments| {
        integers(arguments).map(|[a, b]| a.wrapping_mul(b).into())
    }),
    ("max", |arguments| {
        integers(arguments).map(|[a, b]| a.max(b).into())
    }),
    ("min", |arguments| {
        integers(arguments).map(|[a, b]| a.min(b).into())
    }),
    ("list", |arguments| Ok(Go::Array(arguments.to_vec()))),
    ("join", |arguments| {
        exactly(arguments).map(|[separator, items]| join(items, &separator.to_string()).into())
    }),
    ("trimAll", |arguments| {
        texts(arguments)
            .map(|[letters, text]| text.trim_matches(|letter| letters.contains(letter)).into())
    }),
    ("sub", |arguments| {
        integers(arguments).map(|[a, b]| a.wrapping_sub(b).into())
    }),
];

fn join(items: &Go, separator: &str) -> String {
    match items {
        Go::Array(items) => Vec::from_iter(items.iter().map(Go::to_string)).join(separator),
        single => single.to_string(),
    }
}

fn capitalize(word: &str) -> String {
    let mut characters = word.chars();
    characters
        .next()
        .into_iter()
        .flat_map(char::to_uppercase)
        .chain(characters)
        .collect()
}
