//! Learns what an answer writes between the letters that it copies from a prediction.
//!
//! Such a *gap* may be a space where the page has a line break, `<fcel>` or ` | ` between two cells,
//! or the tags that end one paragraph and begin the next.

use super::suffix::continuation;

/// A longer gap is no markup: the answer is saying something of its own.
const LONGEST_GAP: usize = 256;
/// A gap up to this length may be the answer's way to write white space.
const LONGEST_SPELLING: usize = 16;
/// This many bytes of markup are remembered, which bounds the time taken for each token.
const MARKUP_BYTES: usize = 1024;
const SHORTEST_MATCH: usize = 3;
const LONGEST_MATCH: usize = 64;

// No UTF-8 text has these bytes.
/// It stands for any number, since coordinates differ each time and the tags around them do not.
const NUMBER: u8 = 0xfd;
const GAP_START: u8 = 0xfe;
const GAP_END: u8 = 0xff;

#[derive(Clone, Default)]
pub struct Gaps {
    /// What the answer has written since the last letter that it copied.
    open: Vec<u8>,
    /// The latest gaps that held more than white space, each between its two marks.
    markup: Vec<u8>,
    /// How the answer last wrote white space within a line, if not as the prediction has it.
    space: Option<Vec<u8>>,
    /// The same for white space with a line break.
    line_break: Option<Vec<u8>>,
}

/// A guess at the rest of the open gap.
pub struct Rest {
    pub bytes: Vec<u8>,
    /// Whether the prediction's next letter follows. If not, something unknown does.
    pub is_whole: bool,
}

impl Gaps {
    pub fn push(&mut self, byte: u8) {
        let byte = if byte.is_ascii_digit() { NUMBER } else { byte };
        let continues_number = byte == NUMBER && self.open.last() == Some(&NUMBER);
        if !continues_number && self.open.len() <= LONGEST_GAP {
            self.open.push(byte);
        }
    }

    /// Ends the open gap, in whose place the prediction has `white_space`.
    pub fn close(&mut self, white_space: &[u8]) {
        let gap = std::mem::take(&mut self.open);
        if !gap.trim_ascii().is_empty() && gap.len() <= LONGEST_GAP {
            self.markup.push(GAP_START);
            self.markup.extend(&gap);
            self.markup.push(GAP_END);
            let excess = self.markup.len().saturating_sub(MARKUP_BYTES);
            self.markup.drain(..excess);
        }
        if !white_space.is_empty() && gap.len() <= LONGEST_SPELLING && !gap.contains(&NUMBER) {
            let spelling = (gap != white_space).then_some(gap);
            if white_space.contains(&b'\n') {
                self.line_break = spelling;
            } else {
                self.space = spelling;
            }
        }
    }

    /// Ends the open gap and learns nothing from it.
    pub fn discard(&mut self) {
        self.open.clear();
    }

    /// Guesses what the answer will write for the prediction's `white_space`.
    pub fn spelling<'a>(&'a self, white_space: &'a [u8]) -> &'a [u8] {
        let learned = if white_space.contains(&b'\n') {
            &self.line_break
        } else {
            &self.space
        };
        match learned {
            Some(spelling) if !white_space.is_empty() => spelling,
            _ => white_space,
        }
    }

    /// Guesses how the open gap goes on, in whose place the prediction has `white_space`.
    pub fn rest(&self, white_space: &[u8]) -> Rest {
        if let Some(rest) = self.spelling(white_space).strip_prefix(&self.open[..]) {
            return Rest {
                bytes: rest[..rest.len().min(LONGEST_GAP)].to_vec(),
                is_whole: true,
            };
        }
        let history = [&self.markup[..], &[GAP_START], &self.open].concat();
        let following = if self.open.len() <= LONGEST_GAP {
            // A match may include the gap's start, but nothing before that.
            let longest = (self.open.len() + 1).min(LONGEST_MATCH);
            continuation(&history, SHORTEST_MATCH..=longest)
        } else {
            &[]
        };
        let known = following.iter().take_while(|&&byte| byte < NUMBER).count();
        Rest {
            bytes: following[..known].to_vec(),
            is_whole: following.get(known) == Some(&GAP_END),
        }
    }
}
