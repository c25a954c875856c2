//! The gated delta rule.
//!
//! Prefill steps through its tokens with the arithmetic of decode, so a state has the same bits
//! however its tokens were cut into chunks. The columns of a head's state do not depend on each
//! other. They are kept in strips, and one strip stays in the first-level cache while all of a
//! segment's tokens pass over it.

use std::ops::Range;

use super::memory::{Disjoint, values, values_mut};
use super::pool::Pool;
use crate::simd::Simd;
use crate::{Columns, DeltaHeads, DeltaRule, Matrix, StateSegment, States};

/// A strip is up to this many vectors wide, which gives a pass over it eight sums to interleave.
const STRIP_VECTORS: usize = 4;
/// With fewer heads than this for each thread, each strip is a task of its own.
const HEADS_PER_THREAD: usize = 4;

/// The columns in a strip. They are fewer where one sequence would not have a strip for each thread.
/// This is the same for every call on one pool, since it decides how a state is stored.
fn strip_width<S: Simd>(heads: DeltaHeads, threads: usize) -> usize {
    let mut width = STRIP_VECTORS * S::LANES;
    while width > S::LANES && heads.value * heads.value_size.div_ceil(width) < threads {
        width /= 2;
    }
    width
}

/// The numbers that one token has for one head, beside its vectors.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Factors {
    decay: f32,
    /// How far the state moves towards the token's value.
    strength: f32,
    /// These two scale the key and the query to their lengths.
    key_scale: f32,
    query_scale: f32,
    /// The dot product of the key and the query, before they are scaled.
    overlap: f32,
}

/// One value head's inputs for a batch, and the strips of its state that a task takes.
struct Head<'a, S> {
    simd: S,
    fused: &'a Matrix,
    gates: Columns<'a>,
    rule: &'a DeltaRule,
    index: usize,
    /// The columns of those strips.
    columns: Range<usize>,
    strip_width: usize,
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    for (a, b) in a.chunks(S::LANES).zip(b.chunks(S::LANES)) {
        sum = simd.mul_add(simd.read(a, 0.0), simd.read(b, 0.0), sum);
    }
    simd.sum(sum)
}

/// As in PyTorch, it is the identity above 20.
fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

impl<S: Simd> Head<'_, S> {
    /// The head's query, key and value in a row.
    #[inline(always)]
    fn vectors(&self, row: usize) -> [&[f32]; 3] {
        let heads = self.rule.heads;
        let row = &values(self.fused)[row * self.fused.width()..];
        let query = heads.query_column(self.index);
        let value = 2 * heads.key_width() + self.index * heads.value_size;
        [
            &row[query..][..heads.key_size],
            &row[query + heads.key_width()..][..heads.key_size],
            &row[value..][..heads.value_size],
        ]
    }

    #[inline(always)]
    fn factors(&self, row: usize) -> Factors {
        let heads = self.rule.heads;
        let gates = self.gates.matrix;
        let gates = &values(gates)[row * gates.width() + self.gates.first..];
        let parameters = values(&self.rule.decay);
        let rate = parameters[self.index];
        let bias = parameters[heads.value + self.index];

        let [query, key, _] = self.vectors(row);
        let key_squares = dot(self.simd, key, key) + DeltaHeads::NORM_EPSILON;
        let query_squares = dot(self.simd, query, query) + DeltaHeads::NORM_EPSILON;
        Factors {
            decay: (-rate * softplus(gates[heads.value + self.index] + bias)).exp(),
            strength: 1.0 / (1.0 + (-gates[self.index]).exp()),
            key_scale: key_squares.sqrt().recip(),
            query_scale: (query_squares * heads.key_size as f32).sqrt().recip(),
            overlap: dot(self.simd, key, query),
        }
    }

    /// Takes one token through the strip of `[key_size, out.len()]` that starts at column `first`.
    ///
    /// The output is the new state's product with the query. It is found from the old state's, so
    /// that one pass gives both products and a second only updates.
    ///
    /// A strip has `VECTORS` vectors, of which only the last may be short. With that number known,
    /// the loops over them are unrolled, and their sums stay in registers.
    #[inline(always)]
    fn step<const VECTORS: usize>(
        &self,
        row: usize,
        factors: Factors,
        first: usize,
        strip: &mut [f32],
        out: &mut [f32],
    ) {
        let simd = self.simd;
        let width = out.len();
        assert!(width > (VECTORS - 1) * S::LANES && width <= VECTORS * S::LANES);
        let [query, key, value] = self.vectors(row);

        let mut recalled = [simd.splat(0.0); VECTORS];
        let mut answered = [simd.splat(0.0); VECTORS];
        for ((state, &key), &query) in strip.chunks_exact(width).zip(key).zip(query) {
            for vector in 0..VECTORS {
                let state = simd.read(&state[vector * S::LANES..], 0.0);
                recalled[vector] = simd.mul_add(state, simd.splat(key), recalled[vector]);
                answered[vector] = simd.mul_add(state, simd.splat(query), answered[vector]);
            }
        }

        let decay = simd.splat(factors.decay);
        let recall_scale = simd.splat(-factors.decay * factors.key_scale);
        let change_scale = simd.splat(factors.strength * factors.key_scale);
        let mut changes = [simd.splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            let value = simd.read(&value[first + vector * S::LANES..], 0.0);
            let error = simd.mul_add(recalled[vector], recall_scale, value);
            changes[vector] = simd.mul(error, change_scale);
            let from_change = simd.mul(changes[vector], simd.splat(factors.overlap));
            let answer = simd.mul_add(answered[vector], decay, from_change);
            simd.write(
                &mut out[vector * S::LANES..],
                simd.mul(answer, simd.splat(factors.query_scale)),
            );
        }

        for (state, &key) in strip.chunks_exact_mut(width).zip(key) {
            for (vector, &change) in changes.iter().enumerate() {
                let state = &mut state[vector * S::LANES..];
                let updated = simd.mul_add(
                    simd.read(state, 0.0),
                    decay,
                    simd.mul(change, simd.splat(key)),
                );
                simd.write(state, updated);
            }
        }
    }

    /// Takes a segment's tokens through the task's strips, in place.
    #[inline(always)]
    fn advance(
        &self,
        segment: &StateSegment,
        state: &mut [f32],
        scratch: &mut [f32],
        out: &Disjoint<'_, f32>,
    ) {
        let heads = self.rule.heads;
        let scratch_values = segment.rows.len() * size_of::<Factors>() / size_of::<f32>();
        let all_factors: &mut [Factors] = bytemuck::cast_slice_mut(&mut scratch[..scratch_values]);
        for (row, factors) in segment.rows.clone().zip(&mut *all_factors) {
            *factors = self.factors(row);
        }
        let full_width = self.strip_width;
        for (index, strip) in state.chunks_mut(heads.key_size * full_width).enumerate() {
            let first = self.columns.start + index * full_width;
            let width = strip.len() / heads.key_size;
            for (row, &factors) in segment.rows.clone().zip(&*all_factors) {
                let column = self.index * heads.value_size + first;
                // SAFETY: this strip's columns of the row belong to this task.
                let out = unsafe { out.part(row * heads.value_width() + column, width) };
                match width.div_ceil(S::LANES) {
                    1 => self.step::<1>(row, factors, first, strip, out),
                    2 => self.step::<2>(row, factors, first, strip, out),
                    3 => self.step::<3>(row, factors, first, strip, out),
                    _ => self.step::<STRIP_VECTORS>(row, factors, first, strip, out),
                }
            }
        }
    }
}

/// One task takes one value head of one sequence, or one strip of it.
pub fn run<S: Simd>(
    simd: S,
    pool: &Pool,
    fused: &Matrix,
    gates: Columns<'_>,
    rule: &DeltaRule,
    states: States<'_>,
    out: &mut Matrix,
) {
    let heads = rule.heads;
    let head_values = heads.key_size * heads.value_size;
    let slot_width = states.slots.width();
    let slots = Disjoint::new(values_mut(states.slots));
    let out = Disjoint::new(values_mut(out));
    let sequences: Vec<_> = states.segments.chunk_by(|a, b| b.follows(a)).collect();

    let strip_width = strip_width::<S>(heads, pool.threads());
    let num_heads = sequences.len() * heads.value;
    let task_width = if num_heads < HEADS_PER_THREAD * pool.threads() {
        strip_width
    } else {
        heads.value_size
    };
    let tasks_per_head = heads.value_size.div_ceil(task_width);
    let sequence_of = |task: usize| sequences[task / tasks_per_head / heads.value];
    let columns_of = |task: usize| {
        let first = task % tasks_per_head * task_width;
        first..heads.value_size.min(first + task_width)
    };
    let cost = |task: usize| {
        let rows: usize = sequence_of(task)
            .iter()
            .map(|segment| segment.rows.len())
            .sum();
        // A value of the state goes into two products, and takes two steps to update.
        4 * rows * heads.key_size * columns_of(task).len()
    };

    pool.run_costed(
        "delta rule",
        num_heads * tasks_per_head,
        cost,
        |task, scratch| {
            let head = Head {
                simd,
                fused,
                gates,
                rule,
                index: task / tasks_per_head % heads.value,
                columns: columns_of(task),
                strip_width,
            };
            let offset = head.index * head_values + head.columns.start * heads.key_size;
            let start = |slot: u32| slot as usize * slot_width + states.first + offset;
            let length = head.columns.len() * heads.key_size;
            for segment in sequence_of(task) {
                // SAFETY: no other task touches these strips of the slot.
                let state = unsafe { slots.part(start(segment.to), length) };
                match segment.from {
                    None => state.fill(0.0),
                    Some(slot) if slot == segment.to => {}
                    // SAFETY: it is another slot, and no other task writes these strips of it.
                    Some(slot) => state.copy_from_slice(unsafe { slots.read(start(slot), length) }),
                }
                simd.enter(
                    #[inline(always)]
                    || head.advance(segment, state, scratch, &out),
                );
            }
        },
    );
}
