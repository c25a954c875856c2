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
    /// The number of words that have been uploaded.
    sent: usize,
    /// The label and the range of words of each list that may be used again.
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

    /// The number of words that the buffer holds.
    pub fn capacity(&self) -> usize {
        self.buffer.bytes / 4
    }

    pub fn is_half_full(&self) -> bool {
        self.words.len() > self.capacity() / 2
    }

    /// Starts again from the buffer's start. Commands that have been queued still find their lists,
    /// since uploads wait their turn.
    pub fn clear(&mut self) {
        self.words.clear();
        self.sent = 0;
        self.shared.clear();
    }

    /// Appends a list, and returns its address on the card, which is a multiple of 16 bytes.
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

    /// Like [`Lists::add`], but reuses a recent list that has this label and these words.
    pub fn share(&mut self, label: usize, words: &[u32]) -> Address {
        for (known_label, range) in self.shared.iter().rev().take(SEARCHED) {
            if *known_label == label && self.words[range.clone()] == *words {
                return self.address(range.start);
            }
        }
        let address = self.add(words);
        let end = self.words.len();
        self.shared.push((label, end - words.len()..end));
        address
    }

    /// Returns the words that have been added since the last call, if there are any.
    pub fn take_upload(&mut self) -> Option<Upload> {
        let first = std::mem::replace(&mut self.sent, self.words.len());
        let bytes = bytemuck::cast_slice(&self.words[first..]).to_vec();
        (!bytes.is_empty()).then(|| Upload {
            to: self.address(first),
            bytes,
        })
    }

    pub fn address(&self, word: usize) -> Address {
        self.buffer.address + 4 * word as u64
    }
}
