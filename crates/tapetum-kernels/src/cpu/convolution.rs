//! The causal convolution of recurrent layers.

use std::ops::Range;

use super::census::VALUE_COST;
use super::memory::{Disjoint, values, values_mut};
use super::pool::Pool;
use crate::simd::Simd;
use crate::simd::math::activate;
use crate::{Columns, Convolution, Matrix, StateSegment, States};

/// One task takes up to this many channels of one sequence. Their taps and inputs stay in the
/// first-level cache.
const MAX_TASK_CHANNELS: usize = 512;
/// With many threads a task takes fewer, but a multiple of this, which fills two cache lines.
const MIN_TASK_CHANNELS: usize = 32;

struct Task<'a, S> {
    simd: S,
    input: Columns<'a>,
    convolution: &'a Convolution,
    channels: Range<usize>,
}

impl<S: Simd> Task<'_, S> {
    /// The task's channels of a token. Tokens are counted from the oldest one in `history`, after
    /// which come the segment's own.
    #[inline(always)]
    fn token<'h>(&'h self, history: &'h [f32], segment: &StateSegment, index: usize) -> &'h [f32] {
        let width = self.channels.len();
        let Some(own) = index.checked_sub(self.convolution.taps() - 1) else {
            return &history[index * width..][..width];
        };
        let matrix = self.input.matrix;
        let row = (segment.rows.start + own) * matrix.width() + self.input.first;
        &values(matrix)[row..][self.channels.clone()]
    }

    /// Writes the output of the segment's row number `index`.
    #[inline(always)]
    fn convolve(&self, history: &[f32], segment: &StateSegment, index: usize, out: &mut [f32]) {
        let simd = self.simd;
        let weights = values(&self.convolution.weights).chunks(self.convolution.channels());
        out.fill(0.0);
        for (tap, weights) in weights.enumerate() {
            let weights = &weights[self.channels.clone()];
            let input = self.token(history, segment, index + tap);
            for first in (0..out.len()).step_by(S::LANES) {
                let sum = simd.mul_add(
                    simd.read(&input[first..], 0.0),
                    simd.read(&weights[first..], 0.0),
                    simd.read(&out[first..], 0.0),
                );
                simd.write(&mut out[first..], sum);
            }
        }
        if let Some(activation) = self.convolution.activation {
            for chunk in out.chunks_mut(S::LANES) {
                let activated = activate(simd, activation, simd.read(chunk, 0.0));
                simd.write(chunk, activated);
            }
        }
    }
}

/// A slot holds the latest inputs as `[taps - 1, channels]`, the oldest first.
pub fn convolve<S: Simd>(
    simd: S,
    pool: &Pool,
    input: Columns<'_>,
    convolution: &Convolution,
    states: States<'_>,
    out: &mut Matrix,
) {
    let all_channels = convolution.channels();
    let kept_tokens = convolution.taps() - 1;
    let slot_width = states.slots.width();
    let slots = Disjoint::new(values_mut(states.slots));
    let out = Disjoint::new(values_mut(out));
    let sequences: Vec<_> = states.segments.chunk_by(|a, b| b.follows(a)).collect();
    let channels_per_thread = (sequences.len() * all_channels).div_ceil(pool.threads());
    let task_channels = channels_per_thread
        .next_multiple_of(MIN_TASK_CHANNELS)
        .clamp(MIN_TASK_CHANNELS, MAX_TASK_CHANNELS);
    let tasks_per_sequence = all_channels.div_ceil(task_channels);
    let channels_of = |task: usize| {
        let first = task % tasks_per_sequence * task_channels;
        first..all_channels.min(first + task_channels)
    };
    let cost = |task: usize| {
        let segments = sequences[task / tasks_per_sequence].iter();
        let rows: usize = segments.map(|segment| segment.rows.len()).sum();
        rows * channels_of(task).len() * VALUE_COST
    };

    let tasks = sequences.len() * tasks_per_sequence;
    pool.run_costed("convolution", tasks, cost, |task, scratch| {
        let first = channels_of(task).start;
        let width = channels_of(task).len();
        let work = Task {
            simd,
            input,
            convolution,
            channels: first..first + width,
        };
        let kept = |slot: u32, token: usize| {
            slot as usize * slot_width + states.first + token * all_channels + first
        };
        let history = &mut scratch[..kept_tokens * width];
        for segment in sequences[task / tasks_per_sequence] {
            for (token, inputs) in history.chunks_mut(width).enumerate() {
                match segment.from {
                    // SAFETY: no other task writes these channels of the slot.
                    Some(slot) => {
                        inputs.copy_from_slice(unsafe { slots.read(kept(slot, token), width) })
                    }
                    None => inputs.fill(0.0),
                }
            }
            simd.enter(
                #[inline(always)]
                || {
                    for (index, row) in segment.rows.clone().enumerate() {
                        // SAFETY: these channels of the row belong to this task.
                        let out = unsafe { out.part(row * all_channels + first, width) };
                        work.convolve(history, segment, index, out);
                    }
                },
            );
            for token in 0..kept_tokens {
                let inputs = work.token(history, segment, segment.rows.len() + token);
                // SAFETY: no other task touches these channels of the slot.
                unsafe { slots.part(kept(segment.to, token), width) }.copy_from_slice(inputs);
            }
        }
    });
}
