//! Tokens that are matched whole, before the text between them is split.

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::Result;

pub struct WholeTokens {
    names: AhoCorasick,
    ids: Vec<u32>,
}

impl WholeTokens {
    pub fn new<'a>(tokens: impl Iterator<Item = (&'a str, u32)>) -> Result<Self> {
        let (names, ids): (Vec<&str>, Vec<u32>) =
            tokens.filter(|(name, _)| !name.is_empty()).unzip();
        let names = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(names)?;
        Ok(Self { names, ids })
    }

    /// Returns each stretch of other text, which may be empty, with the token that follows it.
    pub fn cut<'a>(&self, text: &'a str) -> Vec<(&'a str, Option<u32>)> {
        let mut pieces = Vec::new();
        let mut done = 0;
        for found in self.names.find_iter(text) {
            pieces.push((&text[done..found.start()], Some(self.ids[found.pattern()])));
            done = found.end();
        }
        pieces.push((&text[done..], None));
        pieces
    }
}
