//! Splits a command line into entries.
//!
//! clap's parser does not do this, because it has no way to take what users of the other servers type: `_` for `-`,
//! `-tp`, dotted keys, abbreviations, and a `true` or `false` after a switch.

use std::iter::Peekable;
use std::vec;

use anyhow::Result;
use clap::Command;
use serde_json::{Value, json};

use super::entry::Entry;
use super::{aliases, names, usage, values};

type Words = Peekable<vec::IntoIter<String>>;

#[derive(Default)]
pub struct CommandLine {
    /// The one word that belongs to no flag.
    pub model: Option<String>,
    pub entries: Vec<Entry>,
    may_abbreviate: bool,
}

impl CommandLine {
    /// `words` are those after the command's name.
    pub fn read(command: &Command, words: Vec<String>, may_abbreviate: bool) -> Result<Self> {
        let mut line = Self {
            may_abbreviate,
            ..Self::default()
        };
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next() {
            if word == "-h" || word == "--help" {
                return Err(usage::help(command, &word).into());
            }
            if is_flag(&word) {
                let entry = line.read_flag(command, &word, &mut words)?;
                line.entries.push(entry);
            } else if let Some(level) = word.strip_prefix("-O") {
                let entry = Entry::new("optimization-level", &word, level.to_owned());
                line.entries.push(entry);
            } else if let Some(entry) = joined_short_flag(command, &word) {
                line.entries.push(entry);
            } else if line.model.is_none() && (word == "-" || !word.starts_with('-')) {
                line.model = Some(word);
            } else {
                return Err(usage::unexpected_word(command, &word).into());
            }
        }
        Ok(line)
    }

    /// Reads the flag in `word`, and takes its values from `rest`.
    fn read_flag(&self, command: &Command, word: &str, rest: &mut Words) -> Result<Entry> {
        let (typed, attached) = split(word, '=');
        let (flag, dotted_keys) = split(typed, '.');
        let long = aliases::long_name(flag).unwrap_or(&flag[2..]);
        let mut name = long.replace('_', "-");
        if self.may_abbreviate {
            name = names::spell_out(command, &name, typed)?;
        }

        let most_values = names::look_up(command, &name, typed)?
            .definition
            .most_values();
        let mut values = match attached {
            Some(value) => vec![value.to_owned()],
            None => take_values(rest, most_values),
        };
        if let Some(keys) = dotted_keys {
            let mut object = self.earlier_json(&name).unwrap_or_default();
            set_nested(&mut object, keys, &values.concat());
            values = vec![object.to_string()];
        }
        Ok(Entry {
            name,
            origin: typed.to_owned(),
            values,
        })
    }

    /// The JSON that the flag has so far, to which a dotted key adds.
    fn earlier_json(&self, name: &str) -> Option<Value> {
        let earlier = self.entries.iter().rfind(|entry| entry.name == name)?;
        serde_json::from_str(earlier.value()).ok()
    }
}

/// A word such as `-1` is no flag, and so may be a value.
fn is_flag(word: &str) -> bool {
    let (typed, _) = split(word, '=');
    let (flag, _) = split(typed, '.');
    word.starts_with("--") || word == "-h" || aliases::long_name(flag).is_some()
}

/// Reads a short flag of our own that has its value joined to it, such as `-oanswers.jsonl`.
fn joined_short_flag(command: &Command, word: &str) -> Option<Entry> {
    let mut letters = word.strip_prefix('-')?.chars();
    let short = letters.next()?;
    let flag = command
        .get_arguments()
        .find(|flag| flag.get_short() == Some(short) && names::most_values(flag) > 0)?;
    let value = letters.as_str().to_owned();
    Some(Entry::new(flag.get_long()?, &format!("-{short}"), value))
}

fn take_values(words: &mut Words, most: usize) -> Vec<String> {
    if most == 0 {
        let state = words.next_if(|word| values::truth(word).is_some());
        return state.into_iter().collect();
    }
    let mut values = Vec::new();
    while values.len() < most
        && let Some(value) = words.next_if(|word| !is_flag(word) && !word.starts_with("-O"))
    {
        values.push(value);
    }
    values
}

/// Returns what comes before the first `separator`, and what comes after it if there is one.
fn split(word: &str, separator: char) -> (&str, Option<&str>) {
    match word.split_once(separator) {
        Some((before, after)) => (before, Some(after)),
        None => (word, None),
    }
}

/// Sets `a.b` in a JSON object, as vLLM's dotted flags do. With `a.b+`, the text has items to add to a list there.
fn set_nested(object: &mut Value, dotted_keys: &str, text: &str) {
    let mut target = object;
    for key in dotted_keys.trim_end_matches('+').split('.') {
        if !target.is_object() {
            *target = json!({});
        }
        target = &mut target[key];
    }
    if dotted_keys.ends_with('+') {
        let mut items = target.as_array().cloned().unwrap_or_default();
        items.extend(text.split(',').map(Value::from));
        *target = items.into();
    } else {
        *target = dotted_value(text);
    }
}

/// A value is JSON, one of Python's truth values, a count such as `4K`, or else a string.
fn dotted_value(text: &str) -> Value {
    if let Ok(value) = serde_json::from_str(text) {
        return value;
    }
    match text {
        "True" => true.into(),
        "False" => false.into(),
        _ => values::count(text).map_or_else(|_| text.into(), Value::from),
    }
}
