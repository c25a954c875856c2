//! A request's predictions, as one text that can be searched without regard to white space.

use std::ops::Range;

/// No more of a request's predictions is read. It bounds their memory, and the time that a search
/// takes for each token.
pub const MAX_PREDICTION_BYTES: usize = 256 << 10;

/// A *letter* is any byte but ASCII white space, and a *place* is the index of a letter.
pub struct PredictedText {
    bytes: Vec<u8>,
    letters: Vec<u8>,
    /// Where each letter is in `bytes`.
    offsets: Vec<u32>,
}

impl PredictedText {
    /// Each prediction begins on a new line.
    pub fn new(predictions: &[String]) -> Self {
        let lines = predictions
            .iter()
            .flat_map(|text| text.bytes().chain([b'\n']));
        let bytes: Vec<u8> = lines.take(MAX_PREDICTION_BYTES).collect();
        let indexed = bytes.iter().copied().zip(0_u32..);
        let (letters, offsets) = indexed
            .filter(|(byte, _)| !byte.is_ascii_whitespace())
            .unzip();
        Self {
            bytes,
            letters,
            offsets,
        }
    }

    pub fn letters(&self) -> &[u8] {
        &self.letters
    }

    /// The white space before the letter at `place`. After the last letter, there is none.
    pub fn space_before(&self, place: usize) -> &[u8] {
        let Some(&end) = self.offsets.get(place) else {
            return &[];
        };
        let start = match place.checked_sub(1) {
            Some(previous) => self.offsets[previous] + 1,
            None => 0,
        };
        &self.bytes[start as usize..end as usize]
    }

    /// Returns the place after the first occurrence of `letters` within `places`.
    pub fn find_end(&self, letters: &[u8], places: Range<usize>) -> Option<usize> {
        let searched = &self.letters[places.start..places.end.min(self.letters.len())];
        let found = memchr::memmem::find(searched, letters)?;
        Some(places.start + found + letters.len())
    }
}
