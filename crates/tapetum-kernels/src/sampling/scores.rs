//! Log-probabilities and the likeliest tokens of a row of logits.

use super::weights::{softmax_weights, sum};
use crate::Score;

/// The largest value, ignoring any NaN.
pub fn largest(values: &[f32]) -> f32 {
    let larger = |best: f32, value: f32| if value > best { value } else { best };
    let (chunks, tail) = values.as_chunks::<16>();
    let lanes = chunks.iter().fold([f32::NEG_INFINITY; 16], |best, chunk| {
        std::array::from_fn(|i| larger(best[i], chunk[i]))
    });
    lanes
        .iter()
        .chain(tail)
        .copied()
        .fold(f32::NEG_INFINITY, larger)
}

/// The `count` largest finite values with their indices, largest first, and the lower index first
/// among equals.
pub fn top(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut kept = Vec::new();
    // Whenever twice `count` candidates have gathered, the smaller half is dropped and this rises.
    let mut floor = if count == 0 {
        f32::INFINITY
    } else {
        f32::NEG_INFINITY
    };
    for (index, &value) in values.iter().enumerate() {
        if value > floor {
            kept.push((index as u32, value));
            if kept.len() / 2 >= count {
                let (_, &mut (_, smallest_kept), _) = kept.select_nth_unstable_by(count - 1, order);
                floor = smallest_kept;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

/// Returns the largest logit, and `ln(sum(exp(logit - largest)))`. They are kept apart because
/// their sum would lose precision.
fn normalizer(logits: &[f32]) -> (f32, f32) {
    let largest = largest(logits);
    let mut weights = Vec::new();
    softmax_weights(logits, largest, 1.0, &mut weights);
    (largest, sum(&weights).ln() as f32)
}

pub fn log_softmax(logits: &mut [f32]) {
    let (largest, log_total) = normalizer(logits);
    for logit in logits {
        *logit = *logit - largest - log_total;
    }
}

/// Scores `token`, and lists the `count` likeliest tokens.
pub fn score(logits: &[f32], token: u32, count: usize) -> Score {
    let (largest, log_total) = normalizer(logits);
    let own = logits[token as usize];
    let logprob = |logit: f32| logit - largest - log_total;
    Score {
        logprob: logprob(own),
        rank: 1 + logits.iter().filter(|&&logit| logit > own).count(),
        top: top(logits, count)
            .into_iter()
            .map(|(token, logit)| (token, logprob(logit)))
            .collect(),
    }
}
