//! From tokens' bytes to text that is safe to stream: whole characters, and nothing that may begin a stop text.

#[derive(Clone, Default)]
pub struct TextStream {
    /// The start of a character.
    partial: Vec<u8>,
    /// What may begin a stop text, and how many of its bytes have been returned already.
    held: String,
    shown: usize,
}

impl TextStream {
    /// Returns the text that is now certain and, if one has ended the answer, the stop text. Stop texts count only
    /// where they end in these bytes, and only if `may_stop`.
    pub fn push<'a>(
        &mut self,
        bytes: &[u8],
        stops: &'a [String],
        may_stop: bool,
        keep_stop: bool,
    ) -> (String, Option<&'a String>) {
        self.partial.extend(bytes);
        let invalid_tail = self
            .partial
            .utf8_chunks()
            .last()
            .map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished =
            str::from_utf8(invalid_tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if is_unfinished { invalid_tail.len() } else { 0 };
        let known = self.held.len();
        self.held += &String::from_utf8_lossy(self.partial.drain(..whole).as_slice());

        let find = |stop: &'a String| {
            let from = self
                .held
                .ceil_char_boundary((known + 1).saturating_sub(stop.len()));
            let start = from + self.held[from..].find(stop)?;
            Some((start + stop.len(), start, stop))
        };
        if let Some((end, start, stop)) = stops.iter().filter(|_| may_stop).filter_map(find).min() {
            self.held.truncate(if keep_stop { end } else { start });
            self.partial.clear();
            return (self.flush(), Some(stop));
        }
        let may_begin_stop = |&start: &usize| {
            stops
                .iter()
                .any(|stop| stop.starts_with(&self.held[start..]))
        };
        let certain = self
            .held
            .char_indices()
            .map(|(start, _)| start)
            .find(may_begin_stop)
            .unwrap_or(self.held.len());
        // A stop text that stays in the answer need not be held back, only remembered.
        let shown =
            self.held[self.shown..if keep_stop { self.held.len() } else { certain }].to_owned();
        self.held.drain(..certain);
        self.shown = if keep_stop { self.held.len() } else { 0 };
        (shown, None)
    }

    /// What was held back, once no more is coming.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held).split_off(std::mem::take(&mut self.shown))
            + &String::from_utf8_lossy(&std::mem::take(&mut self.partial))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::TextStream;

    fn stream(bytes: &[u8], cuts: &[usize], stops: &[String], keep_stop: bool) -> String {
        let (mut stream, mut shown, mut rest) = (TextStream::default(), String::new(), bytes);
        for &length in cuts.iter().cycle() {
            let Some(token) = rest
                .split_off(..length.min(rest.len()))
                .filter(|token| !token.is_empty())
            else {
                break;
            };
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
