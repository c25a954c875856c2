//! A block of query rows against one head's pages, with a running softmax.
//!
//! Keys are walked in blocks at fixed positions in their sequence, and a key that a row does not
//! see weighs exactly zero. So a row's bits do not depend on the rows beside it, and decode equals
//! prefill.

use std::ops::Range;

use super::pages::PageLayout;
use super::selection::Selection;
use crate::Heads;
use crate::cpu::format::{Format, strip_width};
use crate::cpu::prefetch::{STREAM_AHEAD, Upcoming, request};
use crate::cpu::product::{LEFT_STRIDE, Product};
use crate::simd::Simd;
use crate::simd::math::exp2;

/// The number of keys between two updates of the softmax.
pub const KEY_BLOCK: usize = 256;
/// The most query rows that share one pass over the keys.
pub const QUERY_BLOCK: usize = 48;

/// A row's running softmax. Scores are scaled by log2(e), so that `exp2` turns them into weights.
#[derive(Clone, Copy)]
struct Softmax {
    largest: f32,
    total: f32,
}

/// The keys of one key block that lie in one page.
struct PageSpan<'p, T> {
    page: &'p [T],
    /// The column of its first key among the block's scores.
    column: usize,
    num_keys: usize,
}

/// Attention for one block of queries: push each query, `run`, and then write each row.
pub struct Flash<'a, S> {
    simd: S,
    heads: Heads,
    layout: PageLayout,
    /// The number of queries that have been pushed.
    rows: usize,
    /// The start and the end of the keys that each row sees.
    visible: [(usize, usize); QUERY_BLOCK],
    /// Those of them that it reads, if it leaves any out.
    selections: [Option<Selection<'a>>; QUERY_BLOCK],
    softmax: [Softmax; QUERY_BLOCK],
    /// The stride of `sums`, which is the head size rounded up to whole strips.
    stride: usize,
    /// The scaled queries, with a stride of [`LEFT_STRIDE`].
    queries: &'a mut [f32],
    /// The current key block's scores, and then its weights, with a stride of [`LEFT_STRIDE`].
    scores: &'a mut [f32],
    /// Each row's weighted sum of values so far.
    sums: &'a mut [f32],
    /// The room in which products keep 16-bit values that they have widened.
    widened: &'a mut [f32],
}

impl<'a, S: Simd> Flash<'a, S> {
    pub fn new(simd: S, heads: Heads, layout: PageLayout, scratch: &'a mut [f32]) -> Self {
        let stride = layout.value_strips * strip_width::<S>();
        let (queries, rest) = scratch.split_at_mut(QUERY_BLOCK * LEFT_STRIDE);
        let (scores, rest) = rest.split_at_mut(QUERY_BLOCK * LEFT_STRIDE);
        let (sums, widened) = rest.split_at_mut(QUERY_BLOCK * stride);
        // The maximum starts finite, so that a row which has seen no key yet still has a defined
        // correction.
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
            selections: [None; QUERY_BLOCK],
            softmax,
            stride,
            queries,
            scores,
            sums,
            widened,
        }
    }

    pub fn push_query<F: Format>(
        &mut self,
        query: &[f32],
        visible: Range<usize>,
        selection: Option<Selection<'a>>,
    ) {
        let simd = self.simd;
        let scale = self.heads.scale * std::f32::consts::LOG2_E;
        let row = &mut self.queries[self.rows * LEFT_STRIDE..];
        simd.enter(
            #[inline(always)]
            || {
                F::prepare_row(
                    simd,
                    query,
                    #[inline(always)]
                    |x| simd.mul(x, simd.splat(scale)),
                    row,
                )
            },
        );
        self.sums[self.rows * self.stride..][..self.stride].fill(0.0);
        self.visible[self.rows] = (visible.start, visible.end);
        self.selections[self.rows] = selection;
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
        let visible = &self.visible[..rows];
        let first = visible.iter().map(|&(start, _)| start).min().unwrap_or(0);
        let end = visible.iter().map(|&(_, end)| end).max().unwrap_or(0);
        // A page that no row reads is skipped. Its scores are hidden like any other unread key's.
        let selections = self.selections;
        let is_read = |&first_key: &usize| {
            let page = first_key..first_key + layout.tokens;
            let mut selections = selections[..rows].iter();
            selections.any(|selection| selection.is_none_or(|own| own.reads_any(&page)))
        };
        let first_block_start = first / KEY_BLOCK * KEY_BLOCK;
        for block_start in (first_block_start..end).step_by(KEY_BLOCK) {
            let first_page_start = first / layout.tokens * layout.tokens;
            let keys = block_start.max(first_page_start)..end.min(block_start + KEY_BLOCK);
            let pages_read = keys.clone().step_by(layout.tokens).filter(is_read);
            let spans = pages_read.map(|key| PageSpan {
                page: page(key / layout.tokens),
                column: key - keys.start,
                num_keys: layout.tokens.min(keys.end - key),
            });

            // The scores are the queries times the keys.
            for span in spans.clone() {
                // A product prefetches only within its own page, and the next page lies elsewhere.
                let next_key = keys.start + span.column + span.num_keys;
                if next_key < end {
                    let next_page = page(next_key / layout.tokens);
                    let length = next_page.len().min(STREAM_AHEAD / size_of::<F::Value>());
                    request(simd, &next_page[..length]);
                }
                Product::<F> {
                    rows,
                    strips: span.num_keys.div_ceil(strip_width::<S>()),
                    steps: self.heads.size.div_ceil(F::TERMS),
                    left: self.queries,
                    right: span.page,
                    strip_stride: layout.key_strip,
                    sums: &mut self.scores[span.column..],
                    sums_stride: LEFT_STRIDE,
                    carry: false,
                    widened: self.widened,
                    upcoming: Upcoming::NOTHING,
                }
                .run(simd);
            }
            self.weigh::<F>(keys.clone());

            // The sums gain the weights times the values. Only tokens that were written are summed,
            // since the rest of a page may hold anything.
            for span in spans {
                Product::<F> {
                    rows,
                    strips: layout.value_strips,
                    steps: span.num_keys.div_ceil(F::TERMS),
                    left: &self.scores[span.column / F::TERMS..],
                    right: &span.page[layout.values_offset..],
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

    /// Gives the keys that a row does not read a score that weighs nothing. There are `width`
    /// columns for `keys`.
    fn hide_unread(&mut self, keys: &Range<usize>, width: usize) {
        for row in 0..self.rows {
            let scores = &mut self.scores[row * LEFT_STRIDE..][..width];
            let (first, end) = self.visible[row];
            let first_column = first.clamp(keys.start, keys.end) - keys.start;
            let end_column = end.clamp(keys.start, keys.end) - keys.start;
            if end_column - first_column < width {
                scores[..first_column].fill(f32::NEG_INFINITY);
                scores[end_column..].fill(f32::NEG_INFINITY);
            }
            if let Some(selection) = self.selections[row] {
                selection.hide_others(keys, scores);
            }
        }
    }

    /// Turns the scores of `keys` into weights, and rescales what each row has summed so far.
    ///
    /// Each stage goes over all the rows, so that one row's chain of dependent steps overlaps the
    /// next row's.
    fn weigh<F: Format>(&mut self, keys: Range<usize>) {
        let simd = self.simd;
        let width = keys.len().next_multiple_of(strip_width::<S>());
        self.hide_unread(&keys, width);
        let softmax = &mut self.softmax[..self.rows];
        simd.enter(
            #[inline(always)]
            || {
                let mut corrections = [0.0; QUERY_BLOCK];
                for (row, softmax) in softmax.iter_mut().enumerate() {
                    let scores = &self.scores[row * LEFT_STRIDE..][..width];
                    let largest = largest(simd, scores, softmax.largest);
                    corrections[row] = softmax.largest - largest;
                    softmax.largest = largest;
                }
                // Where the largest score has stayed, the correction is exactly 1.
                for changes in corrections[..softmax.len()].chunks_mut(S::LANES) {
                    let factors = exp2(simd, simd.read(changes, 0.0));
                    simd.write(changes, factors);
                }
                for (row, softmax) in softmax.iter_mut().enumerate() {
                    let correction = corrections[row];
                    for sums in
                        self.sums[row * self.stride..][..self.stride].chunks_exact_mut(S::LANES)
                    {
                        let corrected = simd.mul(simd.read(sums, 0.0), simd.splat(correction));
                        simd.write(sums, corrected);
                    }
                    let scores = &mut self.scores[row * LEFT_STRIDE..][..width];
                    let total = to_weights::<S, F>(simd, scores, softmax.largest);
                    softmax.total = softmax.total * correction + total;
                }
            },
        );
    }

    /// Writes the result of the `row`th query that was pushed.
    pub fn write_row(&self, row: usize, out: &mut [f32]) {
        let factor = self.softmax[row].total.recip();
        for (out, sum) in out.iter_mut().zip(&self.sums[row * self.stride..]) {
            *out = sum * factor;
        }
    }
}

/// The largest of `so_far` and the scores in `strips`.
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

/// Replaces whole strips of scores with their weights, prepared for a product. Returns their sum.
#[inline(always)]
fn to_weights<S: Simd, F: Format>(simd: S, scores: &mut [f32], largest: f32) -> f32 {
    let largest = simd.splat(largest);
    let mut total = simd.splat(0.0);
    for first in (0..scores.len()).step_by(strip_width::<S>()) {
        let (low, high) = scores[first..][..strip_width::<S>()].split_at(S::LANES);
        let weights = [
            exp2(simd, simd.sub(simd.read(low, 0.0), largest)),
            exp2(simd, simd.sub(simd.read(high, 0.0), largest)),
        ];
        total = simd.add(simd.add(total, weights[0]), weights[1]);
        F::write_prepared(simd, weights, first, scores);
    }
    simd.sum(total)
}
