//! Reads `mm_processor_kwargs` into [`LayoutOptions`], checking it against the options that the families declare.
//!
//! A key that some family knows is accepted for every family, so that one server's flag can serve several models.

use serde_json::{Map, Value};

use crate::families::processor_options;
use crate::options::{FPS, LayoutOptions, NUM_FRAMES, OptionKind, OptionValue, ProcessorOption};

/// A longer key or string may be a picture or a secret, so an error does not repeat it whole.
const MAX_SHOWN_LENGTH: usize = 60;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key} {complaint}")]
pub struct OptionError {
    /// The dotted path inside `mm_processor_kwargs`.
    pub key: String,
    /// The rest of a sentence that begins with the key.
    pub complaint: String,
}

impl OptionError {
    fn unknown(prefix: &str, key: &str, known: &[&str]) -> Self {
        let key: String = key.chars().take(MAX_SHOWN_LENGTH).collect();
        let known = known.join(", ");
        Self {
            key: format!("{prefix}{key}"),
            complaint: format!("is not implemented for any family here; there are: {known}"),
        }
    }

    fn wrong_value(key: &str, value: &Value, allowed: &str) -> Self {
        let shown = match value {
            Value::String(text) if text.len() > MAX_SHOWN_LENGTH => {
                format!("a string of {} bytes", text.len())
            }
            Value::Array(items) => format!("a list of {}", items.len()),
            Value::Object(_) => "an object".to_owned(),
            short => short.to_string(),
        };
        Self {
            key: key.to_owned(),
            complaint: format!("is {shown}, but must be {allowed}"),
        }
    }
}

impl LayoutOptions {
    /// Sets every option in `kwargs`, and keeps the others as they are. A null counts as absent.
    pub fn with_kwargs(mut self, kwargs: &Map<String, Value>) -> Result<Self, OptionError> {
        let options = processor_options();
        check_keys(kwargs, "", &options)?;
        let is_set = |option: ProcessorOption| {
            kwargs
                .get(option.name)
                .is_some_and(|value| !value.is_null())
        };
        if is_set(FPS) || is_set(NUM_FRAMES) {
            self.forget_amount_of_frames();
        }
        for option in options {
            if let Some(value) = find(kwargs, option.name) {
                self.set_checked(option, value)?;
            }
        }
        Ok(self)
    }

    /// Sets one option by its dotted name. A null changes nothing.
    pub fn set(&mut self, name: &str, value: &Value) -> Result<(), OptionError> {
        let options = processor_options();
        let Some(&option) = options.iter().find(|option| option.name == name) else {
            let names: Vec<&str> = options.iter().map(|option| option.name).collect();
            return Err(OptionError::unknown("", name, &names));
        };
        self.set_checked(option, value)
    }

    fn set_checked(&mut self, option: ProcessorOption, value: &Value) -> Result<(), OptionError> {
        if !value.is_null() {
            self.insert(option, check_value(option, value)?);
        }
        Ok(())
    }
}

fn find<'a>(object: &'a Map<String, Value>, dotted_name: &str) -> Option<&'a Value> {
    match dotted_name.split_once('.') {
        Some((key, rest)) => find(object.get(key)?.as_object()?, rest),
        None => object.get(dotted_name),
    }
}

/// Refuses a key that leads to no option. `prefix` is the object's own path with a final dot, or empty at the top.
fn check_keys(
    object: &Map<String, Value>,
    prefix: &str,
    options: &[ProcessorOption],
) -> Result<(), OptionError> {
    let known = keys_under(prefix, options);
    for (key, value) in object {
        if value.is_null() {
            continue;
        }
        if !known.contains(&key.as_str()) {
            return Err(OptionError::unknown(prefix, key, &known));
        }
        let path = format!("{prefix}{key}");
        if options.iter().any(|option| option.name == path) {
            continue;
        }
        let Some(inner) = value.as_object() else {
            return Err(OptionError::wrong_value(&path, value, "an object"));
        };
        check_keys(inner, &format!("{path}."), options)?;
    }
    Ok(())
}

/// The keys that the object at `prefix` may have, each once.
fn keys_under(prefix: &str, options: &[ProcessorOption]) -> Vec<&'static str> {
    let mut keys = Vec::new();
    for option in options {
        let Some(rest) = option.name.strip_prefix(prefix) else {
            continue;
        };
        let key = rest.split_once('.').map_or(rest, |(key, _)| key);
        if !keys.contains(&key) {
            keys.push(key);
        }
    }
    keys
}

fn check_value(option: ProcessorOption, value: &Value) -> Result<OptionValue, OptionError> {
    let wrong = |allowed: &str| OptionError::wrong_value(option.name, value, allowed);
    match option.kind {
        OptionKind::Flag => match value.as_bool() {
            Some(flag) => Ok(OptionValue::Flag(flag)),
            None => Err(wrong("true or false")),
        },
        // Some clients write a whole number as `100.0`.
        OptionKind::Count { max } => match value.as_f64() {
            Some(number) if number.fract() == 0.0 && (1.0..=max as f64).contains(&number) => {
                Ok(OptionValue::Count(number as usize))
            }
            _ => Err(wrong(&format!("a whole number from 1 to {max}"))),
        },
        OptionKind::Rate { max } => match shared_number(value) {
            Some(rate) if rate > 0.0 && rate <= max as f64 => Ok(OptionValue::Rate(rate)),
            _ => Err(wrong(&format!("a number above 0 and up to {max}"))),
        },
    }
}

/// `qwen-vl-utils` gives a list with a number for each clip. One setting serves them all here, so they must be equal.
fn shared_number(value: &Value) -> Option<f64> {
    let Value::Array(items) = value else {
        return value.as_f64();
    };
    let first = items.first()?.as_f64();
    items
        .iter()
        .all(|item| item.as_f64() == first)
        .then_some(first?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(base: LayoutOptions, kwargs: Value) -> Result<LayoutOptions, OptionError> {
        let kwargs = kwargs.as_object().cloned().unwrap_or_default();
        base.with_kwargs(&kwargs)
    }

    fn listed(options: &LayoutOptions) -> Vec<String> {
        options
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect()
    }

    #[test]
    fn later_kwargs_replace_only_what_they_set() -> Result<(), OptionError> {
        let flag = json!({"size": {"longest_edge": 512}, "num_crops": 4, "max_pixels": 900});
        let request =
            json!({"size": null, "num_crops": 16.0, "do_image_splitting": false, "other": null});
        let mut options = read(read(LayoutOptions::default(), flag)?, request)?;
        options.set("size.shortest_edge", &json!(64))?;
        options.set("max_pixels", &Value::Null)?;
        let expected = [
            "do_image_splitting=false",
            "max_pixels=900",
            "num_crops=16",
            "size.longest_edge=512",
            "size.shortest_edge=64",
        ];
        assert_eq!(listed(&options), expected);
        Ok(())
    }

    #[test]
    fn a_later_amount_of_frames_replaces_an_earlier_one_of_either_kind() -> Result<(), OptionError>
    {
        let flag = read(
            LayoutOptions::default(),
            json!({"fps": [0.5], "max_frames": 9}),
        )?;
        assert_eq!(listed(&flag), ["fps=0.5", "max_frames=9"]);
        let request = read(flag, json!({"num_frames": 4}))?;
        assert_eq!(listed(&request), ["max_frames=9", "num_frames=4"]);
        Ok(())
    }

    #[test]
    fn an_error_names_the_key_and_what_is_allowed() {
        let cases = [
            (
                json!({"num_crops": 257}),
                "num_crops is 257, but must be a whole number from 1 to 256",
            ),
            (
                json!({"size": {"longest_edge": 1.5}}),
                "size.longest_edge is 1.5, but must be a whole number from 1 to 1073741824",
            ),
            (
                json!({"do_image_splitting": [1, 2]}),
                "do_image_splitting is a list of 2, but must be true or false",
            ),
            (
                json!({"fps": 0}),
                "fps is 0, but must be a number above 0 and up to 1000",
            ),
            (json!({"size": 3}), "size is 3, but must be an object"),
            (
                json!({"size": {"width": 3}}),
                "size.width is not implemented for any family here; there are: longest_edge, shortest_edge",
            ),
        ];
        for (kwargs, message) in cases {
            let error = read(LayoutOptions::default(), kwargs).err();
            assert_eq!(error.map(|error| error.to_string()), Some(message.into()));
        }
    }

    #[test]
    fn a_dotted_name_is_no_key_of_the_object() {
        let error = read(LayoutOptions::default(), json!({"size.longest_edge": 3})).err();
        assert!(error.is_some_and(|error| error.complaint.contains("there are: size, min_pixels")));
    }

    #[test]
    fn families_that_share_an_option_agree_on_its_kind() {
        let options = processor_options();
        for option in &options {
            let same_name = options.iter().filter(|other| other.name == option.name);
            assert_eq!(same_name.count(), 1, "{}", option.name);
        }
    }
}
