//! A block of query rows against one head's pages, with a running softmax.
//!
//! Keys are walked in blocks at fixed positions in their sequence, and a key that a row does not see weighs exactly
//! zero. So a row's bits do not depend on the rows beside it, and decode equals prefill.

use std::ops::Range;

use super::PageLayout;
use crate::Heads;
use crate::cpu::format::{Format, strip_width};
use crate::cpu::math::exp2;
use crate::cpu::prefetch::{STREAM_AHEAD, Upcoming, request};
use crate::cpu::product::{LEFT_STRIDE, Product};
use crate::cpu::simd::Simd;

/// Keys between two updates of the softmax.
pub const KEY_BLOCK: usize = 256;
/// Query rows that share one pass over the keys.
pub const QUERY_BLOCK: usize = 48;

/// A row's softmax so far. Scores are in units of log 2.
#[derive(Clone, Copy)]
struct Softmax {
    largest: f32,
    total: f32,
}

pub struct Flash<'a, S> {
    simd: S,
    heads: Heads,
    layout: PageLayout,
    rows: usize,
    visible: [(usize, usize); QUERY_BLOCK],
    softmax: [Softmax; QUERY_BLOCK],
    /// Between rows of `sums`: the head size in whole strips.
    stride: usize,
    queries: &'a mut [f32],
    scores: &'a mut [f32],
    sums: &'a mut [f32],
    widened: &'a mut [f32],
}

impl<'a, S: Simd> Flash<'a, S> {
    pub fn new(simd: S, heads: Heads, layout: PageLayout, scratch: &'a mut [f32]) -> Self {
        let stride = layout.value_strips * strip_width::<S>();
        let (queries, rest) = scratch.split_at_mut(QUERY_BLOCK * LEFT_STRIDE);
        let (scores, rest) = rest.split_at_mut(QUERY_BLOCK * LEFT_STRIDE);
        let (sums, widened) = rest.split_at_mut(QUERY_BLOCK * stride);
        // Finite, so that a row which has seen no key yet still has a defined correction.
        let softmax = [Softmax {
            largest: f32::MIN,
            total: 0.0,
        }; QUERY_BLOCK];
        Self {
            simd,
            heads,
            layout,
            rows: 0,
            visible: [(0, 0); QUERY_BLOCK],
            softmax,
            stride,
            queries,
            scores,
            sums,
            widened,
        }
    }

    pub fn push_query<F: Format>(&mut self, query: &[f32], visible: Range<usize>) {
        let (simd, scale) = (self.simd, self.heads.scale * std::f32::consts::LOG2_E);
        let row = &mut self.queries[self.rows * LEFT_STRIDE..][..query.len()];
        simd.enter(
            #[inline(always)]
            || {
                row.iter_mut()
                    .zip(query)
                    .for_each(|(out, x)| *out = x * scale);
                F::prepare_row(simd, row);
            },
        );
        self.sums[self.rows * self.stride..][..self.stride].fill(0.0);
        self.visible[self.rows] = (visible.start, visible.end);
        self.rows += 1;
    }

    /// `page(i)` gives the page that holds the keys from `i * layout.tokens` on.
    pub fn run<'p, F: Format>(&mut self, page: impl Fn(usize) -> &'p [F::Value]) {
        let Self {
            simd,
            layout,
            rows,
            stride,
            ..
        } = *self;
        let first = self.visible[..rows]
            .iter()
            .map(|visible| visible.0)
            .min()
            .unwrap_or(0);
        let end = self.visible[..rows]
            .iter()
            .map(|visible| visible.1)
            .max()
            .unwrap_or(0);
        for block in (first / KEY_BLOCK * KEY_BLOCK..end).step_by(KEY_BLOCK) {
            let keys = block.max(first / layout.tokens * layout.tokens)..end.min(block + KEY_BLOCK);
            let pages = keys.clone().step_by(layout.tokens);
            let pages = pages.map(|key| {
                (
                    page(key / layout.tokens),
                    key - keys.start,
                    layout.tokens.min(keys.end - key),
                )
            });
            for (keys_page, column, count) in pages.clone() {
                // A product asks ahead only within its page, and the next one lies elsewhere.
                let next = keys.start + column + count;
                if next < end {
                    let next = page(next / layout.tokens);
                    request(
                        simd,
                        &next[..next.len().min(STREAM_AHEAD / size_of::<F::Value>())],
                    );
                }
                Product::<F> {
                    rows,
                    strips: count.div_ceil(strip_width::<S>()),
                    steps: self.heads.size.div_ceil(F::TERMS),
                    left: self.queries,
                    right: keys_page,
                    strip_stride: layout.key_strip,
                    sums: &mut self.scores[column..],
                    sums_stride: LEFT_STRIDE,
                    carry: false,
                    widened: self.widened,
                    upcoming: Upcoming::NOTHING,
                }
                .run(simd);
            }
            self.weigh::<F>(keys.clone());
            // Only tokens that were written are summed: the rest of a page may hold anything.
            for (page, column, count) in pages {
                Product::<F> {
                    rows,
                    strips: layout.value_strips,
                    steps: count.div_ceil(F::TERMS),
                    left: &self.scores[column / F::TERMS..],
                    right: &page[layout.values_offset..],
                    strip_stride: layout.value_strip,
                    sums: self.sums,
                    sums_stride: stride,
                    carry: true,
                    widened: self.widened,
                    upcoming: Upcoming::NOTHING,
                }
                .run(simd);
            }
        }
    }

    /// Turns the scores of `keys` into weights, and rescales what each row has summed so far.
    fn weigh<F: Format>(&mut self, keys: Range<usize>) {
        let (simd, width) = (self.simd, keys.len().next_multiple_of(strip_width::<S>()));
        simd.enter(
            #[inline(always)]
            || {
                for row in 0..self.rows {
                    let scores = &mut self.scores[row * LEFT_STRIDE..][..width];
                    let (first, end) = self.visible[row];
                    scores[..first.clamp(keys.start, keys.end) - keys.start]
                        .fill(f32::NEG_INFINITY);
                    scores[end.clamp(keys.start, keys.end) - keys.start..].fill(f32::NEG_INFINITY);

                    let softmax = &mut self.softmax[row];
                    let largest = largest(simd, scores, softmax.largest);
                    if largest > softmax.largest {
                        let correction =
                            simd.largest(exp2(simd, simd.splat(softmax.largest - largest)));
                        self.sums[row * self.stride..][..self.stride]
                            .iter_mut()
                            .for_each(|sum| *sum *= correction);
                        *softmax = Softmax {
                            largest,
                            total: softmax.total * correction,
                        };
                    }
                    let mut total = simd.splat(0.0);
                    for scores in scores.chunks_exact_mut(S::LANES) {
                        let weights =
                            exp2(simd, simd.sub(simd.read(scores, 0.0), simd.splat(largest)));
                        total = simd.add(total, weights);
                        simd.write(scores, weights);
                    }
                    softmax.total += simd.sum(total);
                    F::prepare_row(simd, scores);
                }
            },
        );
    }

    pub fn write_row(&self, row: usize, out: &mut [f32]) {
        let factor = self.softmax[row].total.recip();
        out.iter_mut()
            .zip(&self.sums[row * self.stride..])
            .for_each(|(out, sum)| *out = sum * factor);
    }
}

#[inline(always)]
fn largest<S: Simd>(simd: S, strips: &[f32], so_far: f32) -> f32 {
    let mut pair = [simd.splat(so_far); 2];
    for strip in strips.chunks_exact(2 * S::LANES) {
        pair = [
            simd.max(simd.read(strip, 0.0), pair[0]),
            simd.max(simd.read(&strip[S::LANES..], 0.0), pair[1]),
        ];
    }
    simd.largest(simd.max(pair[0], pair[1]))
}
