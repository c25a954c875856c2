//! Checks products whose rows have different adapters.

use std::sync::Arc;

use super::kit::Kit;
use super::linear::{SCHEMES, drift, random_codes};
use super::trial::{Outcome, Trial};
use crate::{
    Activation, AdapterRows, DType, Finish, LayerTerms, LowRank, PackedAdapter, Tensor, reference,
};

/// Each case gives the rows, the inputs, the outputs of each half of the layer, and whether its
/// weights are quantized.
const CASES: [(usize, usize, usize, bool); 6] = [
    (3, 21, 9, false),
    (19, 32, 37, true),
    (1, 1, 2, false),
    (16, 300, 64, false),
    (230, 40, 530, false),
    (120, 64, 100, true),
];

/// The terms of two adapters, for a layer of two halves. They differ in number and in rank, and
/// one starts in the middle of a vector.
fn two_adapters(trial: &Trial<'_>, inputs: usize, half: usize) -> [Vec<LowRank>; 2] {
    let term = |seed: u64, rank: usize, first_output: usize, outputs: usize| {
        // Dividing by a power of two is exact, and keeps a term as small as the layer's own sums.
        let up = trial.noise(seed + 1, outputs * rank);
        let up: Vec<f32> = up.iter().map(|weight| weight / 4.0).collect();
        LowRank {
            down: Tensor::from_f32(DType::F32, &trial.noise(seed, rank * inputs), inputs),
            up: Tensor::from_f32(DType::F32, &up, rank),
            first_output,
        }
    };
    [
        vec![term(10, 3, 0, half), term(20, 16, half, half)],
        vec![term(30, 20, half + half / 2, half - half / 2)],
    ]
}

/// Adds a row's terms to its sums.
fn add_terms(terms: &[LowRank], input: &[f32], sums: &mut [f32]) {
    for term in terms {
        let reduced = reference::linear(input, &term.down.to_f32(), None, input.len());
        let added = reference::linear(&reduced, &term.up.to_f32(), None, term.rank());
        for (sum, added) in sums[term.first_output..].iter_mut().zip(added) {
            *sum += added;
        }
    }
}

/// The adapter leaves site 0 alone, and changes a plain layer at site 1 and a gated one at site 2.
fn pack(trial: &Trial<'_>, terms: &[LowRank], half: usize) -> Result<Arc<PackedAdapter>, String> {
    let layer = |gates| LayerTerms {
        terms: terms.to_vec(),
        gates,
    };
    let layers = [LayerTerms::default(), layer(None), layer(Some(half))];
    let packed = trial.backend.pack_adapter(&layers);
    Ok(Arc::new(packed.map_err(|error| error.to_string())?))
}

pub fn mixed_rows(trial: &Trial<'_>) -> Outcome {
    for &case @ (rows, inputs, half, is_quantized) in trial.cases(2, &CASES) {
        let [gate, up] = [4, 5].map(|seed| {
            if is_quantized {
                random_codes(seed, half, inputs, SCHEMES[1], false)
            } else {
                Tensor::from_f32(DType::F32, &trial.noise(seed, half * inputs), inputs)
            }
        });
        let adapters = two_adapters(trial, inputs, half);
        let packed = [
            pack(trial, &adapters[0], half)?,
            pack(trial, &adapters[1], half)?,
        ];
        // Every third row has no adapter.
        let choices = (0..rows).map(|row| packed.get(row % 3));
        let backend = trial.backend.with_adapters(AdapterRows::each(choices));

        let x = trial.noise(1, rows * inputs);
        let bias = trial.noise(3, 2 * half);
        let both_halves = [gate.to_f32(), up.to_f32()].concat();
        let mut sums = reference::linear(&x, &both_halves, Some(&bias), inputs);
        let largest_of = |sums: &[f32]| sums.iter().fold(1.0, |most, sum| sum.abs().max(most));
        let largest_before = largest_of(&sums);
        for (row, sums) in sums.chunks_mut(2 * half).enumerate() {
            if let Some(terms) = adapters.get(row % 3) {
                add_terms(terms, &x[row * inputs..][..inputs], sums);
            }
        }
        let largest = largest_of(&sums).max(largest_before);
        // Sums of 16 bits are rounded before they gain their terms, and codes as they are unpacked.
        let mut tolerance = 4.0 * drift(inputs + 20) + 3.0 * trial.storage_error() * largest;
        if is_quantized {
            tolerance += 2.0 * trial.rounding_error() * (inputs as f32).sqrt();
        } else {
            tolerance += trial.integer_error(inputs);
        }

        let input = trial.matrix(&x, inputs);
        let mut out = trial.output(sums.len());
        let plain = trial.pack(&[&gate, &up], Some(&bias))?.at_site(1);
        backend.linear(&input, &plain, Finish::Store, &mut out);
        trial.compare(&out, &sums, tolerance, case)?;
        backend.linear(&input, &plain, Finish::Add, &mut out);
        let doubled: Vec<f32> = sums.iter().map(|sum| 2.0 * sum).collect();
        trial.compare(&out, &doubled, 2.0 * tolerance, ("added", case))?;

        let relu = Finish::Activate(Activation::Relu);
        backend.linear(&input, &plain, relu, &mut out);
        let activated: Vec<f32> = sums.iter().map(|sum| sum.max(0.0)).collect();
        trial.compare(&out, &activated, tolerance, ("activated", case))?;

        let gated = backend.pack_gated(&gate, &up, Some(&bias));
        let gated = gated.map_err(|error| error.to_string())?.at_site(2);
        backend.linear(&input, &gated, relu, &mut out);
        let mut expected = Vec::new();
        for row in sums.chunks(2 * half) {
            let (gates, ups) = row.split_at(half);
            expected.extend(gates.iter().zip(ups).map(|(gate, up)| gate.max(0.0) * up));
        }
        trial.compare(&out, &expected, 2.0 * tolerance * largest, ("gated", case))?;
    }
    Ok(())
}
