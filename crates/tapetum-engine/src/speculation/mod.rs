//! Speculation guesses a sequence's next tokens, so that one step can compute several.
//!
//! It only saves steps. Each token is still drawn from its own logits, so it never changes an
//! answer.

mod draft;
mod gaps;
mod lookup;
mod predicted_text;
mod prediction;
mod suffix;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use tapetum_models::ModelSpec;

use self::draft::DraftPace;
use self::lookup::PromptLookup;
pub use self::predicted_text::{MAX_PREDICTION_BYTES, PredictedText};
use self::prediction::Prediction;
use crate::events::PredictionCounts;

const MAX_SPECULATIVE_TOKENS: usize = 7;

/// One sequence's proposers, and the tokens that they have proposed.
#[derive(Clone)]
pub struct Speculation {
    /// The speculative tokens for the next step.
    pub tokens: Vec<u32>,
    /// Whether they copy from the request's predictions.
    is_predicted: bool,
    /// The places in `tokens` of those that the step has computed, and no draw has yet judged.
    unverified: Range<usize>,
    lookup: PromptLookup,
    draft: DraftPace,
    prediction: Option<Prediction>,
}

impl Speculation {
    pub fn new(predictions: Option<Arc<PredictedText>>) -> Self {
        Self {
            tokens: Vec::new(),
            is_predicted: false,
            unverified: 0..0,
            lookup: PromptLookup::default(),
            draft: DraftPace::default(),
            prediction: predictions.and_then(|text| Prediction::new(text, MAX_SPECULATIVE_TOKENS)),
        }
    }

    /// Proposes at most `room` tokens, after a step that added the last `gained` ones to `history`.
    /// `answer` is the end of `history`. A prediction goes first, since it knows where the answer
    /// stands, and a lookup only where it has stood before.
    pub fn propose(
        &mut self,
        spec: &ModelSpec,
        history: &[u32],
        answer: &[u32],
        gained: usize,
        room: usize,
    ) {
        self.tokens = self
            .lookup
            .propose(history, gained, MAX_SPECULATIVE_TOKENS, room);
        self.is_predicted = false;
        self.draft.observe(history[history.len() - gained]);
        if let Some(prediction) = &mut self.prediction {
            let mut proposal = prediction.propose(spec, answer);
            proposal.tokens.truncate(room);
            let is_better = if proposal.copies_text {
                !proposal.tokens.is_empty()
            } else {
                proposal.tokens.len() >= self.tokens.len()
            };
            if is_better {
                self.tokens = proposal.tokens;
                self.is_predicted = proposal.copies_text;
            }
        }
    }

    /// Whether the model's own draft layer should guess. It comes last, since its guess alone costs
    /// a product.
    pub fn wants_draft(&self) -> bool {
        self.tokens.is_empty() && self.draft.is_due()
    }

    pub fn take_draft(&mut self, token: u32) {
        self.tokens = vec![token];
        self.is_predicted = false;
        self.draft.guess(token);
    }

    /// Notes that the step has had room for the first `count` speculative tokens.
    pub fn begin_verifying(&mut self, count: usize) {
        self.unverified = 0..count;
    }

    /// Judges the next speculative token by the one that was drawn. A wrong one, and the end of the
    /// answer, reject all that follow.
    pub fn verify(&mut self, drawn: u32, is_last: bool) -> PredictionCounts {
        let mut counts = PredictionCounts::default();
        if !self.is_predicted || self.unverified.is_empty() {
            return counts;
        }
        let is_accepted = self.tokens[self.unverified.start] == drawn;
        if is_accepted {
            counts.accepted = 1;
            self.unverified.start += 1;
        }
        if !is_accepted || is_last {
            counts.rejected = std::mem::take(&mut self.unverified).len();
        }
        counts
    }
}
