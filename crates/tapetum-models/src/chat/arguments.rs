//! Translates a call's arguments into JSON as they arrive.

use std::collections::HashMap;

use serde_json::Value;

use super::calls::{Notation, Tags};
use super::scan::{Miss, skip, skip_pieces};
use super::values::{ValueReader, read_raw_string, scalar};

/// The types other than string that an argument may have. Between tags a string has no quotes, so only these tell the
/// string `12` from the number. A text that spells a value of one of these types is read as that value.
#[derive(Clone, Copy, Debug, Default)]
pub struct ValueTypes {
    pub null: bool,
    pub boolean: bool,
    pub number: bool,
    pub array: bool,
    pub object: bool,
}

impl ValueTypes {
    fn takes_scalar(self, json: &str) -> bool {
        match json {
            "null" => self.null,
            "true" | "false" => self.boolean,
            _ => self.number,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ArgumentTypes {
    pub listed: HashMap<String, ValueTypes>,
    pub others: ValueTypes,
}

impl ArgumentTypes {
    pub fn of(&self, key: &str) -> ValueTypes {
        self.listed.get(key).copied().unwrap_or(self.others)
    }
}

/// A place among tagged arguments.
#[derive(Clone, Default)]
enum Place {
    #[default]
    BeforeKey,
    BeforeValue(ValueTypes),
    InString,
    InBrackets,
    AfterBrackets,
}

#[derive(Clone, Default)]
pub struct ArgumentsReader {
    value: ValueReader,
    place: Place,
    has_keys: bool,
}

impl ArgumentsReader {
    /// Takes what is certain from `text`, and adds its JSON. Returns whether the arguments are over.
    pub fn read(
        &mut self,
        notation: Notation,
        types: &ArgumentTypes,
        text: &mut &str,
        json: &mut String,
    ) -> bool {
        let Notation::Tagged(tags) = notation else {
            return self.value.read(text, json);
        };
        loop {
            match self.next_place(tags, types, text, json) {
                Ok(place) => self.place = place,
                Err(Miss::Unfinished) => return false,
                Err(Miss::Different) => {
                    *json += if self.has_keys { "}" } else { "{}" };
                    return true;
                }
            }
        }
    }

    fn next_place(
        &mut self,
        tags: &Tags,
        types: &ArgumentTypes,
        text: &mut &str,
        json: &mut String,
    ) -> Result<Place, Miss> {
        match self.place {
            Place::BeforeKey => {
                let rest = skip_pieces(text, &[tags.before_key])?;
                let (key, rest) = rest.split_once(tags.after_key).ok_or(Miss::Unfinished)?;
                *text = skip_pieces(rest, tags.before_value)?;
                *json += if self.has_keys { ", " } else { "{" };
                *json += &format!("{}: ", Value::from(key));
                self.has_keys = true;
                Ok(Place::BeforeValue(types.of(key)))
            }
            Place::BeforeValue(types) => begin_value(tags, types, text, json),
            Place::InString if read_raw_string(text, tags.after_value, json) => {
                Ok(Place::BeforeKey)
            }
            Place::InBrackets if self.value.read(text, json) => Ok(Place::AfterBrackets),
            Place::InString | Place::InBrackets => Err(Miss::Unfinished),
            Place::AfterBrackets => {
                *text = skip_pieces(text, &[tags.after_value])?;
                Ok(Place::BeforeKey)
            }
        }
    }
}

/// Finds out a value's type, and takes the whole value if it is a number, a boolean or null.
fn begin_value(
    tags: &Tags,
    types: ValueTypes,
    text: &mut &str,
    json: &mut String,
) -> Result<Place, Miss> {
    if (types.object && text.starts_with('{')) || (types.array && text.starts_with('[')) {
        return Ok(Place::InBrackets);
    }
    if text.is_empty() {
        return Err(Miss::Unfinished);
    }
    if types.null || types.boolean || types.number {
        let is_in_scalar = |next: char| next.is_ascii_alphanumeric() || "+-.".contains(next);
        let length = text.find(|next| !is_in_scalar(next));
        let (word, rest) = text.split_at(length.ok_or(Miss::Unfinished)?);
        if let Some(value) = scalar(word).filter(|value| types.takes_scalar(value)) {
            match skip(rest, tags.after_value) {
                Ok(rest) => {
                    *json += value;
                    *text = rest;
                    return Ok(Place::BeforeKey);
                }
                Err(Miss::Unfinished) => return Err(Miss::Unfinished),
                Err(Miss::Different) => {}
            }
        }
    }
    json.push('"');
    Ok(Place::InString)
}
