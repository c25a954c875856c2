//! The keys under which sequences share pages of the KV cache.

use std::ops::Range;

use blake3::Hash;
use tapetum_kernels::PAGE_TOKENS;

use super::key::key;
use crate::request::Request;

pub struct PictureKey {
    /// The tokens whose keys and values depend directly on the picture.
    tokens: Range<usize>,
    /// The key of its bytes and its layout.
    pub key: Hash,
}

/// What the keys of all of a request's sequences are made from.
pub struct RequestKeys {
    /// The keys of pages and of recurrent states start from this. It covers the adapter.
    salt: Hash,
    /// It covers the adapter only if that changes how pictures are encoded.
    pub picture_salt: Hash,
    pub pictures: Vec<PictureKey>,
}

impl RequestKeys {
    pub fn new(request: &Request) -> Self {
        let base_salt = blake3::hash(request.cache_salt.as_bytes());
        let salt = match &request.adapter {
            Some(adapter) => key(base_salt, adapter.id),
            None => base_salt,
        };
        let picture_salt = match &request.adapter {
            Some(adapter) if adapter.changes_pictures => salt,
            _ => base_salt,
        };
        let pictures = request.prompt.pictures.iter().map(|placed| PictureKey {
            tokens: placed.dependent_tokens(),
            key: key(picture_salt, (placed.source.identity(), &placed.layout)),
        });
        Self {
            salt,
            picture_salt,
            pictures: pictures.collect(),
        }
    }
}

/// The keys of a sequence's full pages, in order.
#[derive(Clone, Default)]
pub struct PageKeys(Vec<Hash>);

impl PageKeys {
    pub fn get(&self, page: usize) -> Option<Hash> {
        self.0.get(page).copied()
    }

    /// Adds the keys of pages that have become full.
    ///
    /// A key covers the key before it, the page's tokens, their set of rotary frequencies, and each
    /// picture that reaches into the page, with its place.
    pub fn extend(&mut self, request: &RequestKeys, tokens: &[u32], frequency_set: usize) {
        for page in self.0.len()..tokens.len() / PAGE_TOKENS {
            let start = page * PAGE_TOKENS;
            let end = start + PAGE_TOKENS;
            let mut pictures = Vec::new();
            for picture in &request.pictures {
                if picture.tokens.start < end && start < picture.tokens.end {
                    let tokens_so_far = picture.tokens.start..picture.tokens.end.min(end);
                    pictures.push((tokens_so_far, picture.key));
                }
            }
            let previous = self.0.last().copied().unwrap_or(request.salt);
            let contents = (&tokens[start..end], pictures, frequency_set);
            self.0.push(key(previous, contents));
        }
    }
}
