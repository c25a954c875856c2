//! Draws on the host, which are also the oracle for a device's. Nothing here sorts the vocabulary.

mod edits;
mod filters;
mod scores;

use self::scores::{largest, score};
pub use self::scores::{log_softmax, top};
use crate::cpu::softmax_weights;
use crate::{Draw, DrawFailure, DrawResult, Drawn};

/// Weights are summed in f32 within a block and in f64 across blocks.
const BLOCK: usize = 64;

fn block_sum(block: &[f32]) -> f64 {
    let (chunks, tail) = block.as_chunks::<8>();
    let lanes = chunks.iter().fold([0.0; 8], |sums, chunk| {
        std::array::from_fn(|lane| sums[lane] + chunk[lane])
    });
    f64::from(lanes.iter().chain(tail).sum::<f32>())
}

fn sum(weights: &[f32]) -> f64 {
    weights.chunks(BLOCK).map(block_sum).sum()
}

/// The token at which the running weight passes `uniform` of the total. `None` if all the weights are zero.
fn pick(weights: &[f32], uniform: f64) -> Option<usize> {
    let mut left = uniform * sum(weights);
    for (index, block) in weights.chunks(BLOCK).enumerate() {
        let weight = block_sum(block);
        if left < weight {
            let mut kept = block
                .iter()
                .enumerate()
                .filter(|(_, weight)| **weight > 0.0);
            let last = kept.clone().next_back();
            let drawn = kept.find(|(_, weight)| {
                left -= f64::from(**weight);
                left < 0.0
            });
            return drawn.or(last).map(|(token, _)| index * BLOCK + token);
        }
        left -= weight;
    }
    weights.iter().rposition(|&weight| weight > 0.0)
}

/// Keeps its buffers from one token to the next.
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
        if !best.is_finite()
            || raw
                .iter()
                .fold(false, |found, logit| found | logit.is_nan())
        {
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
        } else {
            draw.given
                .map(|token| token as usize)
                .or_else(|| logits.iter().position(|&logit| logit == best))
        };
        let token = token.ok_or(DrawFailure::AllRuledOut)? as u32;
        let score = draw
            .top
            .map(|top| match (draw.scores_processed, is_sampled) {
                (false, _) => score(raw, token, top),
                (true, false) => score(logits, token, top),
                (true, true) => score(
                    &self
                        .weights
                        .iter()
                        .map(|weight| weight.ln())
                        .collect::<Vec<_>>(),
                    token,
                    top,
                ),
            });
        Ok(Drawn { token, score })
    }
}

#[cfg(test)]
mod tests;
