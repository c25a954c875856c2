//! Top-k, top-p, min-p and typical-p. Each sets the weights that it rules out to zero; tokens that tie stay together.

use super::scores::top;
use super::sum;
use crate::Sampling;

/// `weights` are the logits' after the temperature, and the largest is 1.
pub fn apply(logits: &[f32], sampling: &Sampling, weights: &mut [f32]) {
    if (1..logits.len()).contains(&sampling.top_k) {
        let floor = top(logits, sampling.top_k).last().map_or(f32::MIN, |&(_, logit)| logit);
        weights.iter_mut().zip(logits).for_each(|(weight, &logit)| *weight = if logit < floor { 0.0 } else { *weight });
    }
    if sampling.top_p < 1.0 {
        drop_below(weights, nucleus_floor(weights, sampling.top_p));
    }
    if sampling.min_p > 0.0 {
        drop_below(weights, sampling.min_p);
    }
    if sampling.typical_p < 1.0 {
        keep_typical(weights, sampling.typical_p);
    }
}

fn drop_below(weights: &mut [f32], floor: f32) {
    weights.iter_mut().for_each(|weight| *weight = if *weight < floor { 0.0 } else { *weight });
}

/// The weight of the last token that is needed to reach `share` of the total. Only one band of weights is sorted.
fn nucleus_floor(weights: &[f32], share: f32) -> f32 {
    let (mut missing, mut ceiling) = (f64::from(share) * sum(weights), f32::INFINITY);
    for floor in [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, f32::MIN_POSITIVE] {
        let mut band: Vec<f32> =
            weights.iter().copied().filter(|&weight| weight >= floor && weight < ceiling).collect();
        if sum(&band) < missing {
            (missing, ceiling) = (missing - sum(&band), floor);
            continue;
        }
        band.sort_unstable_by(|a, b| b.total_cmp(a));
        let reaches = |weight: &f32| {
            missing -= f64::from(*weight);
            missing <= 0.0
        };
        return band.into_iter().find(reaches).unwrap_or(floor);
    }
    0.0
}

/// Keeps the tokens whose surprise is nearest to the entropy, until they hold `share` of the total.
fn keep_typical(weights: &mut [f32], share: f32) {
    let total = sum(weights);
    let chances = weights.iter().map(|&weight| f64::from(weight) / total).filter(|&chance| chance > 0.0);
    let entropy: f64 = chances.clone().map(|chance| -chance * chance.ln()).sum();
    let distance = |chance: f64| (chance.ln() + entropy).abs();
    let mut ranked: Vec<(f64, f64)> = chances.map(|chance| (distance(chance), chance)).collect();
    ranked.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let mut missing = f64::from(share);
    let reaches = |(_, chance): &(f64, f64)| {
        missing -= chance;
        missing <= 0.0
    };
    let limit = ranked.into_iter().find(reaches).map_or(f64::MAX, |(distance, _)| distance);
    weights.iter_mut().filter(|weight| distance(f64::from(**weight) / total) > limit).for_each(|weight| *weight = 0.0);
}
