//! Each arithmetic operation written plainly, with sums in f64: the oracle for every backend.

use std::ops::Range;

use crate::{Activation, DeltaHeads, Heads, Indexer, NormKind, Pointwise, Router};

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

pub fn map(function: Pointwise, x: f32) -> f32 {
    match function {
        Pointwise::Scale(factor) => x * factor,
        Pointwise::Clamp { min, max } => x.clamp(min, max),
        Pointwise::SoftCap(cap) => cap * (x / cap).tanh(),
    }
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
        Activation::Sigmoid => sigmoid(x),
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

/// A causal convolution of one sequence's `[tokens, channels]`, with weights of `[taps, channels]`.
pub fn convolve(
    input: &[f32],
    weights: &[f32],
    channels: usize,
    activation: Option<Activation>,
) -> Vec<f32> {
    let output = |index: usize| {
        let inputs = input[..=index].iter().rev().step_by(channels);
        let weights = weights[index % channels..].iter().step_by(channels).rev();
        let terms = inputs
            .zip(weights)
            .map(|(&x, &w)| f64::from(x) * f64::from(w));
        let sum = terms.sum::<f64>() as f32;
        activation.map_or(sum, |activation| activate(activation, sum))
    };
    (0..input.len()).map(output).collect()
}

fn unit_length(vector: &[f32]) -> Vec<f64> {
    let length = (dot(vector, vector) + f64::from(DeltaHeads::NORM_EPSILON)).sqrt();
    vector.iter().map(|&x| f64::from(x) / length).collect()
}

/// The [`DeltaRule`](crate::DeltaRule) over one sequence. A row of `gates` has every head's `b`,
/// and then every head's `a`.
pub fn delta_rule(fused: &[f32], gates: &[f32], decay: &[f32], heads: DeltaHeads) -> Vec<f32> {
    // The state is kept by columns: one vector of a key's size for each column of the values.
    let mut state = vec![vec![0.0; heads.key_size]; heads.value_width()];
    let product = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut out = Vec::new();
    for (row, gates) in fused
        .chunks(heads.fused_width())
        .zip(gates.chunks(2 * heads.value))
    {
        for (column, state) in state.iter_mut().enumerate() {
            let head = column / heads.value_size;
            let first = heads.query_column(head);
            let query = unit_length(&row[first..][..heads.key_size]);
            let key = unit_length(&row[first + heads.key_width()..][..heads.key_size]);
            let value = f64::from(row[2 * heads.key_width() + column]);
            let strength = 1.0 / (1.0 + f64::from(-gates[head]).exp());
            let step = f64::from(gates[heads.value + head]) + f64::from(decay[heads.value + head]);
            let kept = (-f64::from(decay[head]) * step.exp().ln_1p()).exp();

            for entry in state.iter_mut() {
                *entry *= kept;
            }
            let change = (value - product(state, &key)) * strength;
            for (entry, key) in state.iter_mut().zip(&key) {
                *entry += key * change;
            }
            out.push((product(state, &query) / (heads.key_size as f64).sqrt()) as f32);
        }
    }
    out
}

/// The indices of the `count` highest values, the highest first. A tie goes to the lower index.
fn highest(values: &[f64], count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    indices.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    indices.truncate(count);
    indices
}

/// One row's experts, each with its weight.
pub fn route(logits: &[f32], router: Router, scales: &[f32]) -> Vec<(usize, f64)> {
    let exponential = |&logit: &f32| f64::from(logit).exp();
    let odds: Vec<f64> = logits[..router.count].iter().map(exponential).collect();
    let chosen = highest(&odds, router.chosen);
    let total: f64 = if router.normalizes_chosen {
        chosen.iter().map(|&expert| odds[expert]).sum()
    } else {
        odds.iter().sum()
    };
    let weighted = |expert: usize| (expert, odds[expert] / total * f64::from(scales[expert]));
    let mut routes: Vec<_> = chosen.into_iter().map(weighted).collect();
    if router.has_shared {
        let gate = activate(Activation::Sigmoid, logits[router.count]);
        routes.push((router.count, gate.into()));
    }
    routes
}

/// The weighted sum of some experts' outputs for one row. Each expert has its gate, its up
/// projection and its down projection.
pub fn mix(
    row: &[f32],
    routes: &[(usize, f64)],
    experts: &[[Vec<f32>; 3]],
    activation: Activation,
) -> Vec<f32> {
    let mut sums = vec![0.0; row.len()];
    for &(expert, weight) in routes {
        let [gate, up, down] = &experts[expert];
        let mut hidden = linear(row, up, None, row.len());
        for (value, gate) in hidden.iter_mut().zip(linear(row, gate, None, row.len())) {
            *value *= activate(activation, gate);
        }
        for (sum, output) in sums
            .iter_mut()
            .zip(linear(&hidden, down, None, hidden.len()))
        {
            *sum += weight * f64::from(output);
        }
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}

/// The groups that one row chooses, in rising order. `keys` has one for each token that it sees,
/// and a group's key is that of its last token.
pub fn choose_groups(queries: &[f32], keys: &[f32], indexer: &Indexer) -> Vec<usize> {
    let size = indexer.size;
    let score = |group: &[f32]| {
        let key = &group[group.len() - size..];
        let products = queries.chunks(size).map(|query| dot(query, key));
        products.fold(0.0, |score, product| score + product.max(0.0))
    };
    let scores: Vec<f64> = keys.chunks_exact(indexer.group * size).map(score).collect();
    let mut groups = highest(&scores, indexer.budget);
    groups.sort_unstable();
    groups
}
