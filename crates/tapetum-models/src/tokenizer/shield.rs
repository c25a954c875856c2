//! Keeps special tokens that a user typed as plain text, while the text goes through a chat template.
//!
//! A private-use character goes after the first character of each one. The tokenizer matches special tokens, then
//! drops that character, so the text is still tokenized as one piece with its neighbours.

use std::collections::HashSet;

pub struct Shield {
    breaker: char,
    /// The names that must not match, sorted.
    guarded: Vec<String>,
    first_characters: HashSet<char>,
}

impl Shield {
    /// Returns `None` if `texts` leave no private-use character free to be the breaker.
    pub fn new<'a>(
        guarded: impl Iterator<Item = &'a str>,
        texts: impl Iterator<Item = &'a str>,
    ) -> Option<Self> {
        let candidates = '\u{f0000}'..='\u{10fffd}';
        let taken: HashSet<char> = texts
            .flat_map(str::chars)
            .filter(|c| candidates.contains(c))
            .collect();
        let breaker = candidates.into_iter().find(|c| !taken.contains(c))?;
        let mut guarded: Vec<String> = guarded
            .filter(|name| name.chars().count() > 1)
            .map(str::to_owned)
            .collect();
        guarded.sort_unstable();
        let first_characters = guarded
            .iter()
            .filter_map(|name| name.chars().next())
            .collect();
        Some(Self {
            breaker,
            guarded,
            first_characters,
        })
    }

    pub(super) fn breaker(&self) -> char {
        self.breaker
    }

    /// Puts the breaker into every guarded name in `text`, and into an unfinished one at its end.
    pub fn cover(&self, text: &str) -> String {
        // A template may trim the text, and the next part may complete what this one began.
        let end = text.trim_end().len();
        let mut covered = String::with_capacity(text.len());
        for (index, character) in text.char_indices() {
            covered.push(character);
            if index < end
                && self.first_characters.contains(&character)
                && self.begins_guarded(&text[index..end])
            {
                covered.push(self.breaker);
            }
        }
        covered
    }

    pub fn uncover(&self, text: &str) -> String {
        text.replace(self.breaker, "")
    }

    /// Whether `rest` starts with a guarded name, or is the start of one.
    fn begins_guarded(&self, rest: &str) -> bool {
        for (index, character) in rest.char_indices() {
            let prefix = &rest[..index + character.len_utf8()];
            let first_candidate = self.guarded.partition_point(|name| name.as_str() < prefix);
            match self.guarded.get(first_candidate) {
                Some(name) if name == prefix => return true,
                Some(name) if name.starts_with(prefix) => {}
                _ => return false,
            }
        }
        true
    }
}
