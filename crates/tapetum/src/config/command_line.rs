//! Splits a command line into entries.
//!
//! clap's parser does not do this, because it has no way to take what users of the other servers type: `_` for `-`,
//! `-tp`, dotted keys, and a `true` or `false` after a switch.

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
}

impl CommandLine {
    /// `words` are those after the command's name.
    pub fn read(command: &Command, words: Vec<String>) -> Result<Self> {
        let mut line = Self::default();
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next() {
            if word == "-h" || word == "--help" {
                return Err(usage::help(command, &word).into());
            }
            if is_flag(&word) {
                let entry = line.read_flag(command, &word, &mut words)?;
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
        let long = aliases::long_name(typed).unwrap_or(&typed[2..]);
        let (name, dotted_keys) = split(long, '.');
        let name = name.replace('_', "-");

        let most_values = names::look_up(command, &name, typed)?.most_values();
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
    word.starts_with("--") || word == "-h" || aliases::long_name(typed).is_some()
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
        && let Some(value) = words.next_if(|word| !is_flag(word))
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

/// Sets `a.b` in a JSON object, as vLLM's dotted flags do. A text that is not JSON becomes a string.
fn set_nested(object: &mut Value, dotted_keys: &str, text: &str) {
    let mut target = object;
    for key in dotted_keys.split('.') {
        if !target.is_object() {
            *target = json!({});
        }
        target = &mut target[key];
    }
    *target = serde_json::from_str(text).unwrap_or_else(|_| text.into());
}
