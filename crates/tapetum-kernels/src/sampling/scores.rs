//! Log-probabilities and the likeliest tokens of a row of logits.

use crate::Score;
use crate::cpu::softmax_weights;

/// NaN is passed over.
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

/// The `count` largest finite values with their indices, largest first, and the lower index first among equals.
pub fn top(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let (mut kept, mut floor) = (
        Vec::new(),
        if count == 0 {
            f32::INFINITY
        } else {
            f32::NEG_INFINITY
        },
    );
    for (index, &value) in values.iter().enumerate() {
        if value > floor {
            kept.push((index as u32, value));
            if kept.len() / 2 >= count {
                floor = kept.select_nth_unstable_by(count - 1, order).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

/// The largest logit, and the log of the sum of the exponentials less that. Apart, they lose no precision.
fn normalizer(logits: &[f32]) -> (f32, f32) {
    let (largest, mut weights) = (largest(logits), Vec::new());
    softmax_weights(logits, largest, 1.0, &mut weights);
    (largest, super::sum(&weights).ln() as f32)
}

pub fn log_softmax(logits: &mut [f32]) {
    let (largest, log_total) = normalizer(logits);
    logits
        .iter_mut()
        .for_each(|logit| *logit = *logit - largest - log_total);
}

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
