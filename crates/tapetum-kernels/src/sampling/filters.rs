//! Top-k, top-p, min-p and typical-p. Each sets the weights that it rules out to zero; tokens that
//! tie stay together.

use super::scores::top;
use super::weights::sum;
use crate::Filters;

/// `weights` are the exponentials of the logits after the temperature, scaled so that the largest
/// is 1.
pub fn apply(logits: &[f32], filters: &Filters, weights: &mut [f32]) {
    if (1..logits.len()).contains(&filters.top_k) {
        let floor = top(logits, filters.top_k)
            .last()
            .map_or(f32::MIN, |&(_, logit)| logit);
        for (weight, &logit) in weights.iter_mut().zip(logits) {
            *weight = if logit < floor { 0.0 } else { *weight };
        }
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
    for weight in weights {
        *weight = if *weight < floor { 0.0 } else { *weight };
    }
}

/// The weight of the last token that is needed to reach `share` of the total. The weights are taken
/// in bands of falling size, and only the band that holds that token is sorted.
fn nucleus_floor(weights: &[f32], share: f32) -> f32 {
    let mut missing = f64::from(share) * sum(weights);
    let mut ceiling = f32::INFINITY;
    for floor in [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, f32::MIN_POSITIVE] {
        let mut band: Vec<f32> = weights
            .iter()
            .copied()
            .filter(|&weight| weight >= floor && weight < ceiling)
            .collect();
        let band_weight = sum(&band);
        if band_weight < missing {
            missing -= band_weight;
            ceiling = floor;
            continue;
        }
        band.sort_unstable_by(|a, b| b.total_cmp(a));
        for weight in band {
            missing -= f64::from(weight);
            if missing <= 0.0 {
                return weight;
            }
        }
        return floor;
    }
    0.0
}

/// Keeps the tokens whose surprise is nearest to the entropy, until they hold `share` of the total.
fn keep_typical(weights: &mut [f32], share: f32) {
    let total = sum(weights);
    let chance = |token: usize| f64::from(weights[token]) / total;
    // Each token is paired with its log-probability, which then becomes its distance from the
    // entropy.
    let mut tokens: Vec<(f64, usize)> = (0..weights.len())
        .filter(|&token| weights[token] > 0.0)
        .map(|token| (chance(token).ln(), token))
        .collect();
    let entropy: f64 = tokens
        .iter()
        .map(|&(log, token)| -chance(token) * log)
        .sum();
    for (key, _) in &mut tokens {
        *key = (*key + entropy).abs();
    }

    // Halving at the median finds the largest distance to keep in linear time.
    let mut undecided = &mut tokens[..];
    let mut missing = f64::from(share);
    let mut max_distance = f64::MAX;
    while !undecided.is_empty() {
        let (nearer, &mut (median_distance, median_token), further) =
            undecided.select_nth_unstable_by(undecided.len() / 2, |a, b| a.0.total_cmp(&b.0));
        let nearer_chance: f64 = nearer.iter().map(|&(_, token)| chance(token)).sum();
        let held = chance(median_token) + nearer_chance;
        if held >= missing {
            undecided = nearer;
            max_distance = median_distance;
        } else {
            undecided = further;
            missing -= held;
        }
    }
    for (distance, token) in tokens {
        if distance > max_distance {
            weights[token] = 0.0;
        }
    }
}
