//! Checks the operations of recurrent layers.
//!
//! How a state is laid out is up to the backend, so each is checked by what later tokens make of it.

use std::ops::Range;

use super::kit::Kit;
use super::trial::{Outcome, Trial};
use crate::{
    Activation, Columns, Convolution, DeltaHeads, DeltaRule, Matrix, StateSegment, States,
    reference,
};

const SLOTS: usize = 5;
/// The operation's part of a slot, and its inputs in a row, start at this column.
const FIRST: usize = 3;
/// The length of the one sequence from which all of a check's tokens come.
const TOKENS: usize = 9;

/// Some tokens of the sequence, and the slots that their state comes from and goes to.
type Step = (Range<usize>, Option<u32>, u32);

/// The first batch keeps the state after two tokens, and starts the sequence a second time. The
/// second goes on in place, and twice from the state that was kept. The third reads those results.
fn batches() -> [Vec<Step>; 3] {
    [
        vec![(0..2, None, 3), (2..7, Some(3), 1), (0..1, None, 0)],
        vec![
            (7..8, Some(1), 1),
            (2..3, Some(3), 2),
            (2..6, Some(3), 4),
            (1..2, Some(0), 0),
        ],
        vec![
            (8..9, Some(1), 1),
            (3..5, Some(2), 2),
            (6..7, Some(4), 3),
            (2..4, Some(0), 0),
        ],
    ]
}

/// The rows of `all`, which has one for each token, that a batch has.
fn rows_of(all: &[f32], batch: &[Step]) -> Vec<f32> {
    let width = all.len() / TOKENS;
    let rows = |(tokens, ..): &Step| &all[tokens.start * width..tokens.end * width];
    batch.iter().flat_map(rows).copied().collect()
}

/// Runs an operation on each of the batches, and compares its outputs with the rows of `expected`.
fn check_batches(
    trial: &Trial<'_>,
    state_values: usize,
    expected: &[f32],
    case: impl std::fmt::Debug,
    operation: impl Fn(&[Step], States<'_>, &mut Matrix),
) -> Outcome {
    // The slots are filled with NaN, so that a state which is not reset shows.
    let width = FIRST + state_values;
    let mut slots = trial.exact(&vec![f32::NAN; SLOTS * width], width);

    for (number, batch) in batches().iter().enumerate() {
        let mut segments = Vec::new();
        let mut row = 0;
        for (tokens, from, to) in batch {
            segments.push(StateSegment {
                rows: row..row + tokens.len(),
                from: *from,
                to: *to,
            });
            row += tokens.len();
        }
        let states = States {
            slots: &mut slots,
            first: FIRST,
            segments: &segments,
        };
        let expected = rows_of(expected, batch);
        let mut out = trial.output(expected.len());
        operation(batch, states, &mut out);
        trial.compare(&out, &expected, 4e-6, (&case, number))?;
    }
    Ok(())
}

/// Leaves out the first `FIRST` values of each token's row.
fn without_margin(rows: &[f32]) -> Vec<f32> {
    let rows = rows.chunks(rows.len() / TOKENS);
    rows.flat_map(|row| &row[FIRST..]).copied().collect()
}

pub fn convolution(trial: &Trial<'_>) -> Outcome {
    let silu = Some(Activation::Silu);
    let cases = [(4, 21, silu), (3, 1100, None), (1, 5, silu), (2, 130, None)];
    for &case @ (taps, channels, activation) in trial.cases(1, &cases) {
        let width = FIRST + channels;
        let inputs = trial.noise(1, TOKENS * width);
        let weights = trial.noise(2, taps * channels);
        let expected =
            reference::convolve(&without_margin(&inputs), &weights, channels, activation);
        let convolution = Convolution {
            weights: trial.matrix(&weights, channels),
            activation,
        };
        let state_values = convolution.state_values();
        check_batches(
            trial,
            state_values,
            &expected,
            case,
            |batch, states, out| {
                let input = Columns {
                    matrix: &trial.matrix(&rows_of(&inputs, batch), width),
                    first: FIRST,
                };
                trial.backend.convolve(input, &convolution, states, out);
            },
        )?;
    }
    Ok(())
}

pub fn delta_rule(trial: &Trial<'_>) -> Outcome {
    let cases = [
        (1, 2, 128, 128),
        (2, 4, 12, 20),
        (3, 3, 1, 1),
        (2, 6, 70, 100),
    ];
    for &(key, value, key_size, value_size) in trial.cases(1, &cases) {
        let heads = DeltaHeads {
            key,
            value,
            key_size,
            value_size,
        };
        let fused = trial.noise(1, TOKENS * heads.fused_width());
        let gate_width = FIRST + 2 * value;
        let mut gates = trial.noise(2, TOKENS * gate_width);
        // This one is far into the linear part of the softplus.
        gates[4 * gate_width - 1] = 96.0;
        let mut decay = trial.noise(3, 2 * value);
        for rate in &mut decay[..value] {
            *rate = rate.abs();
        }
        let expected = reference::delta_rule(&fused, &without_margin(&gates), &decay, heads);
        let rule = DeltaRule {
            heads,
            decay: trial.matrix(&decay, value),
        };
        check_batches(
            trial,
            heads.state_values(),
            &expected,
            heads,
            |batch, states, out| {
                let fused = trial.matrix(&rows_of(&fused, batch), heads.fused_width());
                let gates = Columns {
                    matrix: &trial.matrix(&rows_of(&gates, batch), gate_width),
                    first: FIRST,
                };
                trial.backend.delta_rule(&fused, gates, &rule, states, out);
            },
        )?;
    }
    Ok(())
}
