//! Translates an object or a list into JSON as it arrives, from JSON, Python or Gemma's notation.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::calls::GEMMA_QUOTE;
use super::scan::{Miss, find_start, skip};

fn is_in_word(character: char) -> bool {
    !character.is_whitespace() && !character.is_control() && !":=,{}[]()<\"'".contains(character)
}

/// Whether a key is read back as it is when it has no quotes.
pub fn is_bare_key(key: &str) -> bool {
    !key.is_empty() && key.chars().all(is_in_word)
}

/// The JSON of a number, a boolean or null. Templates spell the last two as Python does, and so their models do too.
pub fn scalar(word: &str) -> Option<&str> {
    let is_number = word.starts_with(|first: char| first == '-' || first.is_ascii_digit())
        && serde_json::from_str::<IgnoredAny>(word).is_ok();
    match word {
        "true" | "True" => Some("true"),
        "false" | "False" => Some("false"),
        "null" | "None" => Some("null"),
        _ => is_number.then_some(word),
    }
}

/// Adds text to the inside of a JSON string.
fn escape(text: &str, json: &mut String) {
    let quoted = Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - 1];
}

/// Takes what is certain of a string in which nothing is escaped. Returns whether `end` has closed it.
pub fn read_raw_string(text: &mut &str, end: &str, json: &mut String) -> bool {
    let (inside, rest) = text.split_at(find_start(text, end));
    escape(inside, json);
    let after = rest.strip_prefix(end);
    *text = after.unwrap_or(rest);
    if after.is_some() {
        json.push('"');
    }
    after.is_some()
}

#[derive(Clone, Copy)]
enum Quote {
    Character(char),
    Gemma,
}

#[derive(Clone, Default)]
pub struct ValueReader {
    /// The JSON brackets that are open, the innermost last.
    brackets: Vec<char>,
    /// That of the string which is open.
    quote: Option<Quote>,
    expects_key: bool,
}

impl ValueReader {
    /// Takes what is certain from `text`, and adds its JSON. Returns whether the value is over.
    pub fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        if self.brackets.is_empty() {
            *text = text.trim_start();
            if !text.starts_with(['{', '[', '(']) {
                return !text.is_empty();
            }
        }
        while let Some(first) = text.chars().next() {
            let has_moved = match self.quote {
                Some(Quote::Gemma) => {
                    let is_closed = read_raw_string(text, GEMMA_QUOTE, json);
                    if is_closed {
                        self.quote = None;
                    }
                    is_closed
                }
                Some(Quote::Character(quote)) => self.read_quoted(first, quote, text, json),
                None if is_in_word(first) => self.read_word(text, json),
                None => self.read_punctuation(first, text, json),
            };
            if !has_moved {
                return false;
            }
            if self.brackets.is_empty() {
                return true;
            }
        }
        false
    }

    /// This and the next two return false if they need more text.
    fn read_quoted(
        &mut self,
        first: char,
        quote: char,
        text: &mut &str,
        json: &mut String,
    ) -> bool {
        let mut rest = text[first.len_utf8()..].chars();
        match first {
            '\\' => match rest.next() {
                None => return false,
                Some('\'') => json.push('\''),
                Some(letter) if "\"\\/bfnrtu".contains(letter) => json.extend(['\\', letter]),
                // Python keeps a backslash that escapes nothing.
                Some(other) => escape(&format!("\\{other}"), json),
            },
            _ if first == quote => {
                json.push('"');
                self.quote = None;
            }
            '"' | '\0'..' ' => escape(&first.to_string(), json),
            _ => json.push(first),
        }
        *text = rest.as_str();
        true
    }

    fn read_word(&self, text: &mut &str, json: &mut String) -> bool {
        let Some(length) = text.find(|character| !is_in_word(character)) else {
            return false;
        };
        let (word, rest) = text.split_at(length);
        match scalar(word) {
            Some(value) if !self.expects_key => *json += value,
            _ => *json += &Value::from(word).to_string(),
        }
        *text = rest;
        true
    }

    fn read_punctuation(&mut self, first: char, text: &mut &str, json: &mut String) -> bool {
        match skip(text, GEMMA_QUOTE) {
            Ok(rest) => {
                self.quote = Some(Quote::Gemma);
                json.push('"');
                *text = rest;
                return true;
            }
            Err(Miss::Unfinished) => return false,
            Err(Miss::Different) => {}
        }
        match first {
            '{' | '[' | '(' => {
                // The outermost parentheses hold Python's arguments, and any others a tuple.
                let is_object = first == '{' || (first == '(' && self.brackets.is_empty());
                let bracket = if is_object { '{' } else { '[' };
                self.brackets.push(bracket);
                self.expects_key = is_object;
                json.push(bracket);
            }
            '}' | ']' | ')' => {
                let is_object = self.brackets.pop() == Some('{');
                json.push(if is_object { '}' } else { ']' });
            }
            '"' | '\'' => {
                self.quote = Some(Quote::Character(first));
                json.push('"');
            }
            ':' | '=' => {
                self.expects_key = false;
                json.push(':');
            }
            ',' => {
                self.expects_key = self.brackets.last() == Some(&'{');
                json.push(',');
            }
            _ => json.push(first),
        }
        *text = &text[first.len_utf8()..];
        true
    }
}
