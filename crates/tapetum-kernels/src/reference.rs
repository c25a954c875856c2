//! Each arithmetic operation written plainly, with sums in f64: the oracle for every backend.

use std::ops::Range;

use crate::{Activation, Heads, NormKind};

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&a, &b)| f64::from(a) * f64::from(b))
        .sum()
}

/// `[rows, inputs]` times the transpose of `[outputs, inputs]`.
pub fn linear(input: &[f32], weights: &[f32], bias: Option<&[f32]>, inputs: usize) -> Vec<f32> {
    let mut out = Vec::new();
    for row in input.chunks(inputs) {
        for (output, weights) in weights.chunks(inputs).enumerate() {
            let bias = bias.map_or(0.0, |bias| f64::from(bias[output]));
            out.push((dot(row, weights) + bias) as f32);
        }
    }
    out
}

pub fn activate(activation: Activation, x: f32) -> f32 {
    let x = f64::from(x);
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let y = match activation {
        Activation::Gelu => 0.5 * x * (1.0 + erf(x / std::f64::consts::SQRT_2)),
        Activation::GeluTanh => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh())
        }
        Activation::QuickGelu => x * sigmoid(1.702 * x),
        Activation::Silu => x * sigmoid(x),
        Activation::Relu => x.max(0.0),
    };
    y as f32
}

/// The error function, by a series whose terms are all positive. Past 6 it is 1 to within 1e-16.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let terms = (1..200).scan(x, |term, n| {
        *term *= 2.0 * x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    std::f64::consts::FRAC_2_SQRT_PI * (-x * x).exp() * (x + terms.sum::<f64>())
}

pub fn norm(
    row: &[f32],
    kind: NormKind,
    epsilon: f32,
    scale: &[f32],
    shift: Option<&[f32]>,
) -> Vec<f32> {
    let count = row.len() as f64;
    let mean = if kind == NormKind::Layer {
        row.iter().map(|&x| f64::from(x)).sum::<f64>() / count
    } else {
        0.0
    };
    let variance = row
        .iter()
        .map(|&x| (f64::from(x) - mean).powi(2))
        .sum::<f64>()
        / count;
    let normal = |x: f32| ((f64::from(x) - mean) / (variance + f64::from(epsilon)).sqrt()) as f32;
    row.iter()
        .enumerate()
        .map(|(i, &x)| normal(x) * scale[i] + shift.map_or(0.0, |shift| shift[i]))
        .collect()
}

/// Rotary embedding of one head. `angles` holds the cosines, then the sines.
pub fn rotate(head: &[f32], angles: &[f32]) -> Vec<f32> {
    let half = head.len() / 2;
    let (cos, sin) = angles.split_at(half);
    let low = (0..half).map(|i| head[i] * cos[i] - head[i + half] * sin[i]);
    let high = (0..half).map(|i| head[i + half] * cos[i] + head[i] * sin[i]);
    low.chain(high).collect()
}

/// One row of queries against the `visible` rows of `[tokens, key width]` keys and values.
pub fn attend(
    query: &[f32],
    keys: &[f32],
    values: &[f32],
    heads: Heads,
    visible: Range<usize>,
) -> Vec<f32> {
    let mut out = Vec::new();
    for (head, query) in query.chunks(heads.size).enumerate() {
        let key_head = head / heads.group_size();
        let at = |token: usize| token * heads.key_width() + key_head * heads.size;
        let scores: Vec<f64> = visible
            .clone()
            .map(|token| dot(query, &keys[at(token)..]) * f64::from(heads.scale))
            .collect();
        let largest = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
        let total: f64 = weights.iter().sum();
        for column in 0..heads.size {
            let tokens = visible.clone().zip(&weights);
            let terms =
                tokens.map(|(token, weight)| weight * f64::from(values[at(token) + column]));
            out.push((terms.sum::<f64>() / total) as f32);
        }
    }
    out
}
