//! Small inputs of kernels, such as lists of rows and page tables. They go to the card before the
//! commands run.

use std::ops::Range;

use super::libraries::Address;
use super::memory::Buffer;
use super::program::Upload;

/// How many of the latest lists are searched for an equal one. A layer has a few, which the next
/// layer repeats.
const SEARCHED: usize = 16;

/// The host's copy of a buffer of lists, which is filled from its start.
pub struct Lists {
    buffer: Buffer,
    words: Vec<u32>,
    /// The words that have been uploaded.
    sent: usize,
    /// The label and the place of each list that may be used again.
    shared: Vec<(usize, Range<usize>)>,
}

impl Lists {
    pub fn new(buffer: Buffer) -> Self {
        Self {
            buffer,
            words: Vec::new(),
            sent: 0,
            shared: Vec::new(),
        }
    }

    /// In words.
    pub fn capacity(&self) -> usize {
        self.buffer.bytes / 4
    }

    pub fn is_half_full(&self) -> bool {
        self.words.len() > self.capacity() / 2
    }

    /// Commands that have been queued still find their lists, since uploads wait their turn.
    pub fn clear(&mut self) {
        self.words.clear();
        self.sent = 0;
        self.shared.clear();
    }

    /// Where `words` will be, at a multiple of 16 bytes.
    pub fn add(&mut self, words: &[u32]) -> Address {
        let first = self.words.len().next_multiple_of(4);
        assert!(
            first + words.len() <= self.capacity(),
            "a step's lists do not fit the card's buffer for them"
        );
        self.words.resize(first, 0);
        self.words.extend(words);
        self.address(first)
    }

    /// The same, unless a recent list has this label and these words.
    pub fn share(&mut self, label: usize, words: &[u32]) -> Address {
        let mut recent = self.shared.iter().rev().take(SEARCHED);
        if let Some((_, place)) =
            recent.find(|(known, place)| *known == label && self.words[place.clone()] == *words)
        {
            return self.address(place.start);
        }
        let address = self.add(words);
        self.shared
            .push((label, self.words.len() - words.len()..self.words.len()));
        address
    }

    /// What has been added since the last call.
    pub fn take_upload(&mut self) -> Option<Upload> {
        let first = std::mem::replace(&mut self.sent, self.words.len());
        let bytes = bytemuck::cast_slice(&self.words[first..]).to_vec();
        (!bytes.is_empty()).then(|| Upload {
            to: self.address(first),
            bytes,
        })
    }

    fn address(&self, word: usize) -> Address {
        self.buffer.address + 4 * word as u64
    }
}
