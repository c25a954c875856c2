//! Unnormalised probabilities, or *weights*: computing them, adding them up, and drawing a token by
//! them.

use std::f32::consts::LOG2_E;

use crate::simd::math::exp2;
use crate::simd::{Portable, Simd};

/// Weights are summed in f32 within a block of this many, and in f64 across blocks.
const BLOCK: usize = 64;

/// Appends `exp((logit - largest) / temperature)` for each logit.
pub fn softmax_weights(logits: &[f32], largest: f32, temperature: f32, out: &mut Vec<f32>) {
    let simd = Portable::<8, false>;
    let first = out.len();
    out.resize(first + logits.len(), 0.0);
    for (out, logits) in out[first..].chunks_mut(8).zip(logits.chunks(8)) {
        let shifted = simd.sub(simd.read(logits, 0.0), simd.splat(largest));
        let exponent = simd.mul(shifted, simd.splat(LOG2_E / temperature));
        simd.write(out, exp2(simd, exponent));
    }
}

fn block_sum(block: &[f32]) -> f64 {
    let (chunks, tail) = block.as_chunks::<8>();
    let lanes = chunks.iter().fold([0.0; 8], |sums, chunk| {
        std::array::from_fn(|lane| sums[lane] + chunk[lane])
    });
    f64::from(lanes.iter().chain(tail).sum::<f32>())
}

pub fn sum(weights: &[f32]) -> f64 {
    weights.chunks(BLOCK).map(block_sum).sum()
}

/// The token at which the cumulative weight passes `uniform` of the total. Returns `None` if all
/// the weights are zero.
pub fn pick(weights: &[f32], uniform: f64) -> Option<usize> {
    let mut remaining = uniform * sum(weights);
    for (index, block) in weights.chunks(BLOCK).enumerate() {
        let block_weight = block_sum(block);
        if remaining < block_weight {
            return pick_in_block(block, remaining).map(|token| index * BLOCK + token);
        }
        remaining -= block_weight;
    }
    weights.iter().rposition(|&weight| weight > 0.0)
}

/// If rounding leaves the block's weights short of `remaining`, its last possible token is taken.
fn pick_in_block(block: &[f32], mut remaining: f64) -> Option<usize> {
    let mut picked = None;
    for (token, &weight) in block.iter().enumerate() {
        if weight > 0.0 {
            picked = Some(token);
            remaining -= f64::from(weight);
            if remaining < 0.0 {
                break;
            }
        }
    }
    picked
}
