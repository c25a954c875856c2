//! Top-k, top-p, min-p and typical-p. Each sets the weights that it rules out to zero; tokens that tie stay together.

use super::scores::top;
use super::sum;
use crate::Filters;

/// `weights` are the logits' after the temperature, and the largest is 1.
pub fn apply(logits: &[f32], filters: &Filters, weights: &mut [f32]) {
    if (1..logits.len()).contains(&filters.top_k) {
        let floor = top(logits, filters.top_k)
            .last()
            .map_or(f32::MIN, |&(_, logit)| logit);
        weights
            .iter_mut()
            .zip(logits)
            .for_each(|(weight, &logit)| *weight = if logit < floor { 0.0 } else { *weight });
    }
    if filters.top_p < 1.0 {
        drop_below(weights, nucleus_floor(weights, filters.top_p));
    }
    if filters.min_p > 0.0 {
        drop_below(weights, filters.min_p);
    }
    if filters.typical_p < 1.0 {
        keep_typical(weights, filters.typical_p);
    }
}

fn drop_below(weights: &mut [f32], floor: f32) {
    weights
        .iter_mut()
        .for_each(|weight| *weight = if *weight < floor { 0.0 } else { *weight });
}

/// The weight of the last token that is needed to reach `share` of the total. Only one band of weights is sorted.
fn nucleus_floor(weights: &[f32], share: f32) -> f32 {
    let (mut missing, mut ceiling) = (f64::from(share) * sum(weights), f32::INFINITY);
    for floor in [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, f32::MIN_POSITIVE] {
        let mut band: Vec<f32> = weights
            .iter()
            .copied()
            .filter(|&weight| weight >= floor && weight < ceiling)
            .collect();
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
    let chance = |token: usize| f64::from(weights[token]) / total;
    // Each token's log-probability, and then its distance from the entropy.
    let mut tokens: Vec<(f64, usize)> = (0..weights.len())
        .filter(|&token| weights[token] > 0.0)
        .map(|token| (chance(token).ln(), token))
        .collect();
    let entropy: f64 = tokens
        .iter()
        .map(|&(log, token)| -chance(token) * log)
        .sum();
    tokens
        .iter_mut()
        .for_each(|(log, _)| *log = (*log + entropy).abs());

    // Halving at the median finds the limit in linear time.
    let (mut open, mut missing, mut limit) = (&mut tokens[..], f64::from(share), f64::MAX);
    while !open.is_empty() {
        let (nearer, median, further) =
            open.select_nth_unstable_by(open.len() / 2, |a, b| a.0.total_cmp(&b.0));
        let held = chance(median.1) + nearer.iter().map(|&(_, token)| chance(token)).sum::<f64>();
        if held >= missing {
            (open, limit) = (nearer, median.0);
        } else {
            (open, missing) = (further, missing - held);
        }
    }
    tokens
        .into_iter()
        .filter(|&(distance, _)| distance > limit)
        .for_each(|(_, token)| weights[token] = 0.0);
}
