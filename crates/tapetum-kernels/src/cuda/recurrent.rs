//! The operations of recurrent layers.

use super::builder::{Builder, threads_for};
use super::libraries::Address;
use super::memory::values;
use super::program::words;
use super::rows::activation_number;
use crate::{
    Columns, Convolution, DeltaHeads, DeltaRule, MAX_DELTA_HEAD_SIZE, Matrix, StateSegment, States,
};

/// As `kernels/recurrent.cuh` has them.
const NO_SLOT: u32 = u32::MAX;
const THREADS_PER_COLUMN: usize = 4;
const CHANNELS_PER_BLOCK: usize = 128;

/// The address of the operation's part of the first slot.
fn slots_address(states: &States<'_>) -> Address {
    let slots = values(states.slots);
    assert!(!slots.is_bf16);
    slots.skip(states.first).address
}

impl Builder {
    fn segment_list(&mut self, segments: &[StateSegment]) -> Address {
        let words = |segment: &StateSegment| {
            let from = segment.from.unwrap_or(NO_SLOT);
            [
                segment.rows.start as u32,
                segment.rows.end as u32,
                from,
                segment.to,
            ]
        };
        let list: Vec<[u32; 4]> = segments.iter().map(words).collect();
        self.list(&list)
    }

    pub fn convolve(
        &mut self,
        input: Columns<'_>,
        convolution: &Convolution,
        states: &States<'_>,
        out: &Matrix,
    ) {
        let channels = convolution.channels();
        let arguments = words![
            values(input.matrix).skip(input.first),
            input.matrix.width(),
            values(&convolution.weights),
            convolution.taps(),
            channels,
            activation_number(convolution.activation),
            self.segment_list(states.segments),
            slots_address(states),
            states.slots.width(),
            values(out),
        ];
        let grid = [
            states.segments.len(),
            channels.div_ceil(CHANNELS_PER_BLOCK),
            1,
        ];
        self.launch("convolve", grid, CHANNELS_PER_BLOCK, arguments);
    }

    pub fn delta_rule(
        &mut self,
        fused: &Matrix,
        gates: Columns<'_>,
        rule: &DeltaRule,
        states: &States<'_>,
        out: &Matrix,
    ) {
        let heads = rule.heads;
        let arguments = words![
            values(fused),
            values(gates.matrix).skip(gates.first),
            gates.matrix.width(),
            values(&rule.decay),
            heads.key,
            heads.key_size,
            heads.value_size,
            DeltaHeads::NORM_EPSILON,
            self.segment_list(states.segments),
            slots_address(states),
            states.slots.width(),
            values(out),
        ];
        let head_threads = heads.value_size * THREADS_PER_COLUMN;
        let threads = threads_for(head_threads, MAX_DELTA_HEAD_SIZE);
        let blocks_per_head = head_threads.div_ceil(threads);
        let grid = [states.segments.len(), heads.value, blocks_per_head];
        self.launch("delta_rule", grid, threads, arguments);
    }
}
