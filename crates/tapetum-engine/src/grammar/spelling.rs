//! Writes texts and markers as symbols of a grammar.

use std::collections::HashMap;

use serde_json::Value;
use tapetum_models::chat::Notation;

/// The terminal of the white space that a format's blank piece stands for.
pub const GAP: &str = "GAP: /[ \\n]{1,2}/\n";

/// Lark's strings are JSON's, but cannot hold the character DEL as it is.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// How one grammar spells its values.
pub struct Spelling {
    pub notation: Notation,
    /// The markers that are special tokens. A grammar names those by their ids.
    pub special_tokens: HashMap<&'static str, u32>,
    /// Whether an object's keys may come in any order. A model that has learnt to call tools has its own order, and
    /// would have to leave out an optional key that it had passed.
    pub has_free_order: bool,
}

impl Spelling {
    pub fn json() -> Self {
        Self {
            notation: Notation::Json,
            special_tokens: HashMap::new(),
            has_free_order: false,
        }
    }

    pub fn marker(&self, marker: &str) -> String {
        match self.special_tokens.get(marker) {
            Some(token) => format!("<[{token}]>"),
            None => literal(marker),
        }
    }

    /// The symbols of a part of a format.
    pub fn pieces(&self, pieces: &[&str]) -> String {
        let symbol = |piece: &&str| match piece.trim() {
            "" => "GAP?".to_owned(),
            _ => self.marker(piece),
        };
        pieces.iter().map(symbol).collect::<Vec<_>>().join(" ")
    }
}
