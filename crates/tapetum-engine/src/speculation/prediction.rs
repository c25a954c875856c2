//! Follows an answer through the request's predictions, and guesses that it goes on copying.
//!
//! It works on bytes, since an answer puts markup between a page's words, joins its lines, and so
//! cuts it into other tokens. A cursor waits at the next letter while the answer writes anything
//! else, and jumps if that turns out to be another passage of the prediction.

use std::sync::Arc;

use tapetum_models::ModelSpec;
use tapetum_models::tokenizer::Tokenizer;

use super::gaps::Gaps;
use super::predicted_text::PredictedText;

/// After a misread or skipped word, this many matching letters move the cursor a short way.
const NEAR_MATCH: usize = 6;
const NEAR_LETTERS: usize = 200;
/// This many move it anywhere, such as to another column of the page.
const FAR_MATCH: usize = 12;
/// This many bytes are tokenized for a proposal, which is more than its tokens usually have.
const GUESSED_BYTES: usize = 80;

pub struct Proposal {
    pub tokens: Vec<u32>,
    /// It is false if the tokens are all markup.
    pub copies_text: bool,
}

/// Where an answer stands in a predicted text.
#[derive(Clone)]
struct Cursor {
    text: Arc<PredictedText>,
    /// The place of the letter that the answer is expected to copy next.
    place: usize,
    /// The answer's last letters, copied or not.
    recent: Vec<u8>,
    gaps: Gaps,
}

impl Cursor {
    /// Takes the bytes of the answer's next token.
    fn follow(&mut self, token: &[u8]) {
        let mut letters = token.to_vec();
        letters.retain(|byte| !byte.is_ascii_whitespace());
        self.recent.extend(&letters);
        let excess = self.recent.len().saturating_sub(FAR_MATCH);
        self.recent.drain(..excess);

        let is_copied = self.text.letters()[self.place..].starts_with(&letters);
        for &byte in token {
            if is_copied && !byte.is_ascii_whitespace() {
                self.gaps.close(self.text.space_before(self.place));
                self.place += 1;
            } else {
                self.gaps.push(byte);
            }
        }
        if !is_copied && let Some(place) = self.find_recent_letters() {
            self.place = place;
            self.gaps.discard();
            let letters_end = token.trim_ascii_end().len();
            for &byte in &token[letters_end..] {
                self.gaps.push(byte);
            }
        }
    }

    /// Words recur, so the nearest passage ahead of the cursor is taken before any behind it.
    fn find_recent_letters(&self) -> Option<usize> {
        let from = self.place.saturating_sub(NEAR_MATCH);
        let last_few = self.recent.last_chunk::<NEAR_MATCH>()?;
        let near = self.text.find_end(last_few, from..from + NEAR_LETTERS);
        if near.is_some() || self.recent.len() < FAR_MATCH {
            return near;
        }
        let ahead = self.text.find_end(&self.recent, from..usize::MAX);
        ahead.or_else(|| self.text.find_end(&self.recent, 0..from + FAR_MATCH))
    }

    /// Returns the bytes that are expected next, and whether any of them is a predicted letter.
    fn expected(&self) -> (Vec<u8>, bool) {
        let rest = self.gaps.rest(self.text.space_before(self.place));
        let mut bytes = rest.bytes;
        let letters = self.text.letters();
        let copies_text = rest.is_whole && self.place < letters.len();
        if copies_text {
            for (place, &letter) in letters.iter().enumerate().skip(self.place) {
                if bytes.len() >= GUESSED_BYTES {
                    break;
                }
                bytes.push(letter);
                let spelling = self.gaps.spelling(self.text.space_before(place + 1));
                bytes.extend(spelling.iter().take(GUESSED_BYTES));
            }
        }
        (bytes, copies_text)
    }
}

#[derive(Clone)]
pub struct Prediction {
    cursor: Cursor,
    /// How many of the answer's tokens the cursor has followed.
    followed: usize,
    /// How many tokens to propose. A row is not free, so it shrinks while proposals begin wrongly.
    length: usize,
    longest: usize,
    /// The first token that would be proposed, which is judged even when `length` is zero.
    first_guess: Option<u32>,
}

impl Prediction {
    /// Returns `None` if the predictions are blank. Proposals have at most `longest` tokens.
    pub fn new(text: Arc<PredictedText>, longest: usize) -> Option<Self> {
        if text.letters().is_empty() {
            return None;
        }
        let cursor = Cursor {
            text,
            place: 0,
            recent: Vec::new(),
            gaps: Gaps::default(),
        };
        Some(Self {
            cursor,
            followed: 0,
            length: longest,
            longest,
            first_guess: None,
        })
    }

    /// `answer` is all of the answer so far.
    pub fn propose(&mut self, spec: &ModelSpec, answer: &[u32]) -> Proposal {
        let new_tokens = &answer[self.followed..];
        self.followed = answer.len();
        if let Some(guess) = self.first_guess {
            self.length = if new_tokens.first() == Some(&guess) {
                (2 * self.length + 1).min(self.longest)
            } else {
                self.length / 2
            };
        }
        for &token in new_tokens {
            self.cursor.follow(spec.tokenizer.bytes(token));
        }

        let (bytes, copies_text) = self.cursor.expected();
        let guessed = tokenize_continuation(&spec.tokenizer, &bytes).unwrap_or_default();
        // A tokenizer may have added tokens for which the model has no embedding.
        let is_embedded = |token: &u32| (*token as usize) < spec.decoder().vocabulary;
        let mut tokens: Vec<u32> = guessed.into_iter().take_while(is_embedded).collect();
        self.first_guess = tokens.first().copied();
        tokens.truncate(self.length);
        Proposal {
            tokens,
            copies_text,
        }
    }
}

/// Tokenizes the whole characters at the start of `bytes`, as they would be in the middle of a text.
fn tokenize_continuation(tokenizer: &Tokenizer, bytes: &[u8]) -> Option<Vec<u32>> {
    let text = bytes.utf8_chunks().next()?.valid();
    let tokens = tokenizer.encode(text, None).ok()?;
    let spelled = tokens.iter().flat_map(|&token| tokenizer.bytes(token));
    if spelled.eq(text.as_bytes()) {
        return Some(tokens);
    }
    // SentencePiece puts a space before a text. A line break takes that space, and is cut off.
    let mut tokens = tokenizer.encode(&format!("\n{text}"), None).ok()?;
    let is_line_break = |&token: &u32| tokenizer.bytes(token).contains(&b'\n');
    let line_break = tokens.iter().position(is_line_break)?;
    Some(tokens.split_off(line_break + 1))
}
