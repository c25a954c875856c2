//! Draws on the host, which are also the oracle for a device's. Nothing here sorts the vocabulary.

mod edits;
mod filters;
mod scores;
mod weights;

use self::scores::{largest, score};
pub use self::scores::{log_softmax, top};
use self::weights::{pick, softmax_weights};
use crate::{Draw, DrawFailure, DrawResult, Drawn};

/// Makes draws, and reuses its buffers from one to the next.
#[derive(Default)]
pub struct Sampler {
    edited: Vec<f32>,
    weights: Vec<f32>,
}

impl Sampler {
    /// `raw` is the draw's row of logits.
    pub fn draw(&mut self, raw: &[f32], draw: &Draw) -> DrawResult {
        let mut logits = raw;
        let mut best = largest(raw);
        // A fold has no early exit, so the compiler vectorises it.
        let has_nan = raw
            .iter()
            .fold(false, |found, logit| found | logit.is_nan());
        if !best.is_finite() || has_nan {
            return Err(DrawFailure::NotFinite);
        }
        if !draw.edits.is_empty() {
            raw.clone_into(&mut self.edited);
            draw.edits.apply(&mut self.edited);
            logits = &self.edited;
            best = largest(logits);
        }
        if !best.is_finite() {
            return Err(DrawFailure::AllRuledOut);
        }

        let is_sampled = draw.given.is_none() && !draw.filters.is_greedy();
        let token = if is_sampled {
            self.weights.clear();
            softmax_weights(logits, best, draw.filters.temperature, &mut self.weights);
            filters::apply(logits, &draw.filters, &mut self.weights);
            pick(&self.weights, draw.uniform)
        } else if let Some(given) = draw.given {
            Some(given as usize)
        } else {
            logits.iter().position(|&logit| logit == best)
        };
        let token = token.ok_or(DrawFailure::AllRuledOut)? as u32;
        let score = draw.top.map(|count| {
            if !draw.scores_processed {
                score(raw, token, count)
            } else if is_sampled {
                let log_weights: Vec<f32> = self.weights.iter().map(|weight| weight.ln()).collect();
                score(&log_weights, token, count)
            } else {
                score(logits, token, count)
            }
        });
        Ok(Drawn { token, score })
    }
}

#[cfg(test)]
mod tests;
