//! The keys under which sequences share pages of the KV cache.

use std::ops::Range;

use blake3::Hash;
use tapetum_kernels::PAGE_TOKENS;

use super::key::key;
use crate::prompt::Prompt;

/// What the keys of all of a request's sequences are made from.
pub struct RequestKeys {
    pub salt: Hash,
    /// For each picture, the tokens that depend on it, and the key of its bytes and its layout.
    pub pictures: Vec<(Range<usize>, Hash)>,
}

impl RequestKeys {
    pub fn new(cache_salt: &str, prompt: &Prompt) -> Self {
        let salt = blake3::hash(cache_salt.as_bytes());
        let pictures = prompt.pictures.iter().map(|placed| {
            (
                placed.reach(),
                key(salt, (placed.picture.hash(), &placed.layout)),
            )
        });
        Self {
            salt,
            pictures: pictures.collect(),
        }
    }
}

/// One for each of a sequence's full pages.
#[derive(Clone, Default)]
pub struct PageKeys(Vec<Hash>);

impl PageKeys {
    pub fn get(&self, page: usize) -> Option<Hash> {
        self.0.get(page).copied()
    }

    /// Adds the keys of pages that have become full.
    ///
    /// A key covers the key before it, the page's tokens, their set of rotary frequencies, and each picture that reaches
    /// into the page, with its place.
    pub fn extend(&mut self, request: &RequestKeys, tokens: &[u32], frequency_set: usize) {
        for page in self.0.len()..tokens.len() / PAGE_TOKENS {
            let start = page * PAGE_TOKENS;
            let end = start + PAGE_TOKENS;
            let pictures: Vec<_> = request
                .pictures
                .iter()
                .filter(|(reach, _)| reach.start < end && start < reach.end)
                .map(|(reach, key)| (reach.start..reach.end.min(end), key))
                .collect();
            let previous = self.0.last().copied().unwrap_or(request.salt);
            self.0.push(key(
                previous,
                (&tokens[start..end], pictures, frequency_set),
            ));
        }
    }
}
