//! Turns tokens' bytes into text that is safe to stream: whole characters, and nothing that may
//! begin a stop text.

#[derive(Clone, Default)]
pub struct TextStream {
    /// The first bytes of a character whose rest has not come yet.
    partial: Vec<u8>,
    /// The end of the text so far, from the first place at which a stop text may begin.
    held: String,
    /// How many bytes of `held` have been returned already.
    shown: usize,
}

impl TextStream {
    /// Returns the text that is now certain and, if one has ended the answer, the stop text. Stop
    /// texts count only where they end in these bytes, and only if `may_stop`.
    pub fn push<'a>(
        &mut self,
        bytes: &[u8],
        stops: &'a [String],
        may_stop: bool,
        keep_stop: bool,
    ) -> (String, Option<&'a String>) {
        let old_length = self.held.len();
        self.append_whole_characters(bytes);

        if may_stop && let Some((start, stop)) = self.find_stop(stops, old_length) {
            let end = if keep_stop { start + stop.len() } else { start };
            self.held.truncate(end);
            self.partial.clear();
            return (self.flush(), Some(stop));
        }

        let certain = self.first_possible_stop(stops);
        // A stop text that stays in the answer need not be held back, only remembered.
        let shown_end = if keep_stop { self.held.len() } else { certain };
        let text = self.held[self.shown..shown_end].to_owned();
        self.held.drain(..certain);
        self.shown = shown_end - certain;
        (text, None)
    }

    /// Returns what was held back, once no more is coming.
    pub fn flush(&mut self) -> String {
        let rest = std::mem::take(self);
        rest.held[rest.shown..].to_owned() + &String::from_utf8_lossy(&rest.partial)
    }

    /// Invalid bytes become U+FFFD, and an unfinished character waits for its rest.
    fn append_whole_characters(&mut self, bytes: &[u8]) {
        self.partial.extend(bytes);
        let whole = self.partial.len() - unfinished_bytes(&self.partial);
        self.held += &String::from_utf8_lossy(&self.partial[..whole]);
        self.partial.drain(..whole);
    }

    /// Finds the stop text that ends first after the first `old_length` bytes, and where it starts.
    fn find_stop<'a>(&self, stops: &'a [String], old_length: usize) -> Option<(usize, &'a String)> {
        let find = |stop: &'a String| {
            let earliest_start = (old_length + 1).saturating_sub(stop.len());
            let from = self.held.ceil_char_boundary(earliest_start);
            let start = from + self.held[from..].find(stop)?;
            Some((start, stop))
        };
        let found = stops.iter().filter_map(find);
        found.min_by_key(|&(start, stop)| (start + stop.len(), start))
    }

    /// Finds the first place from which the text could still grow into a stop text, or else its
    /// end.
    fn first_possible_stop(&self, stops: &[String]) -> usize {
        for (start, _) in self.held.char_indices() {
            let tail = &self.held[start..];
            if stops.iter().any(|stop| stop.starts_with(tail)) {
                return start;
            }
        }
        self.held.len()
    }
}

/// Counts the bytes at the end that begin a UTF-8 character, but do not complete it.
fn unfinished_bytes(bytes: &[u8]) -> usize {
    let Some(last_chunk) = bytes.utf8_chunks().last() else {
        return 0;
    };
    let tail = last_chunk.invalid();
    match str::from_utf8(tail) {
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::TextStream;

    fn stream(bytes: &[u8], cuts: &[usize], stops: &[String], keep_stop: bool) -> String {
        let mut stream = TextStream::default();
        let mut shown = String::new();
        let mut rest = bytes;
        for &length in cuts.iter().cycle() {
            if rest.is_empty() {
                break;
            }
            let token = rest.split_off(..length.min(rest.len())).unwrap();
            let (text, stop) = stream.push(token, stops, true, keep_stop);
            shown += &text;
            if stop.is_some() {
                break;
            }
        }
        shown + &stream.flush()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_in_any_tokens_read_as_the_whole_does(
            bytes in prop::collection::vec(prop::sample::select(&b"a\xc3\xa9\xf0\x9f\xa6\x89\xff"[..]), 0..30),
            cuts in prop::collection::vec(1..5_usize, 1..9),
        ) {
            prop_assert_eq!(stream(&bytes, &cuts, &[], false), String::from_utf8_lossy(&bytes));
        }

        #[test]
        fn the_text_ends_at_the_first_stop_to_be_completed(
            text in "[abé🦉]{0,24}",
            stops in prop::collection::vec("[abé🦉]{1,4}", 1..4),
            cuts in prop::collection::vec(1..7_usize, 1..9),
            keep_stop: bool,
        ) {
            let first = stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start))).min();
            let expected = &text[..first.map_or(text.len(), |(end, start)| if keep_stop { end } else { start })];
            prop_assert_eq!(stream(text.as_bytes(), &cuts, &stops, keep_stop), expected);
        }
    }
}
