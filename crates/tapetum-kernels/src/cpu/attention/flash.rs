//! A block of query rows against one head's pages.
//!
//! Keys are cut into blocks at fixed positions in their sequence. Each block gives a row a
//! [`partial`] that depends on no other block, and a row's partials are merged in order. A key that
//! a row does not see weighs exactly zero. So a row's bits depend neither on the rows beside it nor
//! on which threads take its blocks, and decode equals prefill.

use std::ops::Range;

use super::pages::PageLayout;
use super::partial;
use super::queries::QUERY_BLOCK;
use super::selection::Selection;
use crate::Heads;
use crate::cpu::format::{Format, strip_width};
use crate::cpu::prefetch::Upcoming;
use crate::cpu::product::{LEFT_STRIDE, Product};
use crate::simd::Simd;
use crate::simd::math::exp2;

/// The keys of one key block that lie in one page.
struct PageSpan<'p, T> {
    page: &'p [T],
    /// The column of its first key among the block's scores.
    column: usize,
    num_keys: usize,
}

/// Attention for one block of queries. Push each query. Then either `run` and write each row, or
/// take the partials of single blocks of keys.
pub struct Flash<'a, S> {
    simd: S,
    heads: Heads,
    layout: PageLayout,
    /// The number of keys in a block. It is a whole number of pages.
    key_block: usize,
    /// The number of queries that have been pushed.
    rows: usize,
    /// The start and the end of the keys that each row sees.
    visible: [(usize, usize); QUERY_BLOCK],
    /// Those of them that it reads, if it leaves any out.
    selections: [Option<Selection<'a>>; QUERY_BLOCK],
    /// The length of a partial.
    stride: usize,
    /// The scaled queries, with a stride of [`LEFT_STRIDE`].
    queries: &'a mut [f32],
    /// The current key block's scores, and then its weights, with a stride of [`LEFT_STRIDE`].
    scores: &'a mut [f32],
    /// Each row's partial over the current key block.
    partials: &'a mut [f32],
    /// Each row's partial over all the key blocks so far.
    merged: &'a mut [f32],
    /// The room in which products keep 16-bit values that they have widened.
    widened: &'a mut [f32],
}

impl<'a, S: Simd> Flash<'a, S> {
    pub fn new(
        simd: S,
        heads: Heads,
        layout: PageLayout,
        key_block: usize,
        scratch: &'a mut [f32],
    ) -> Self {
        let stride = partial::length::<S>(layout.value_strips);
        let (queries, rest) = scratch.split_at_mut(QUERY_BLOCK * LEFT_STRIDE);
        let (scores, rest) = rest.split_at_mut(QUERY_BLOCK * LEFT_STRIDE);
        let (partials, rest) = rest.split_at_mut(QUERY_BLOCK * stride);
        let (merged, widened) = rest.split_at_mut(QUERY_BLOCK * stride);
        Self {
            simd,
            heads,
            layout,
            key_block,
            rows: 0,
            visible: [(0, 0); QUERY_BLOCK],
            selections: [None; QUERY_BLOCK],
            stride,
            queries,
            scores,
            partials,
            merged,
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
        partial::clear::<S>(&mut self.merged[self.rows * self.stride..][..self.stride]);
        self.visible[self.rows] = (visible.start, visible.end);
        self.selections[self.rows] = selection;
        self.rows += 1;
    }

    /// The keys that any row sees.
    fn keys(&self) -> Range<usize> {
        let visible = &self.visible[..self.rows];
        let first = visible.iter().map(|&(start, _)| start).min().unwrap_or(0);
        let end = visible.iter().map(|&(_, end)| end).max().unwrap_or(0);
        first..end
    }

    /// Attends over all the keys. `page(i)` gives the page that holds the keys from
    /// `i * layout.tokens` on.
    pub fn run<'p, F: Format>(&mut self, page: &impl Fn(usize) -> &'p [F::Value]) {
        let Self { simd, stride, .. } = *self;
        let keys = self.keys();
        for block in keys.start / self.key_block..keys.end.div_ceil(self.key_block) {
            self.attend_block::<F>(block, page);
            let partials = &self.partials[..self.rows * stride];
            partial::merge_rows(simd, self.merged, partials, stride);
        }
    }

    /// Returns each row's partial over one block of keys, which some row sees.
    #[inline(never)]
    pub fn attend_block<'p, F: Format>(
        &mut self,
        block: usize,
        page: &impl Fn(usize) -> &'p [F::Value],
    ) -> &[f32] {
        let Self {
            simd,
            layout,
            key_block,
            rows,
            stride,
            ..
        } = *self;
        let Range { start: first, end } = self.keys();
        let first_page_start = first / layout.tokens * layout.tokens;
        let keys = first_page_start.max(block * key_block)..end.min((block + 1) * key_block);
        // A page that no row reads is skipped. Its scores are hidden like any other unread key's.
        let selections = &self.selections[..rows];
        let is_read = |&first_key: &usize| {
            let page = first_key..first_key + layout.tokens;
            let mut selections = selections.iter();
            selections.any(|selection| selection.is_none_or(|own| own.reads_any(&page)))
        };
        let pages_read = keys.clone().step_by(layout.tokens).filter(is_read);
        let spans = pages_read.map(|key| PageSpan {
            page: page(key / layout.tokens),
            column: key - keys.start,
            num_keys: layout.tokens.min(keys.end - key),
        });
        let partials = &mut self.partials[..rows * stride];
        if spans.clone().next().is_none() {
            partials.chunks_mut(stride).for_each(partial::clear::<S>);
            return partials;
        }

        // A sequence's pages lie apart, so each product prefetches the keys or values of the next.
        let values_of = |span: PageSpan<'p, F::Value>| &span.page[layout.values_offset..];
        let first_values = spans.clone().next().map(values_of);
        let mut later_keys = spans.clone().skip(1).map(|span| span.page);
        let mut later_values = spans.clone().skip(1).map(values_of);
        let next_block_keys = (keys.end < end).then(|| page(keys.end / layout.tokens));

        // The scores are the queries times the keys.
        for span in spans.clone() {
            Product::<F> {
                rows,
                strips: span.num_keys.div_ceil(strip_width::<S>()),
                steps: self.heads.size.div_ceil(F::TERMS),
                left: self.queries,
                right: span.page,
                strip_stride: layout.key_strip,
                next_right: later_keys.next().or(first_values),
                sums: &mut self.scores[span.column..],
                sums_stride: LEFT_STRIDE,
                carry: false,
                widened: self.widened,
                upcoming: Upcoming::NOTHING,
            }
            .run(simd);
        }
        let width = keys.len().next_multiple_of(strip_width::<S>());
        hide_unread(&self.visible[..rows], selections, &keys, width, self.scores);
        weigh::<S, F>(simd, self.scores, width, partials, stride);

        // The sums are the weights times the values. Only tokens that were written are summed,
        // since the rest of a page may hold anything.
        for (index, span) in spans.enumerate() {
            Product::<F> {
                rows,
                strips: layout.value_strips,
                steps: span.num_keys.div_ceil(F::TERMS),
                left: &self.scores[span.column / F::TERMS..],
                right: &span.page[layout.values_offset..],
                strip_stride: layout.value_strip,
                next_right: later_values.next().or(next_block_keys),
                sums: partials,
                sums_stride: stride,
                carry: index > 0,
                widened: self.widened,
                upcoming: Upcoming::NOTHING,
            }
            .run(simd);
        }
        partials
    }

    /// Writes the result of the `row`th query that was pushed.
    pub fn write_row(&self, row: usize, out: &mut [f32]) {
        let merged = &self.merged[row * self.stride..][..self.stride];
        self.simd.enter(
            #[inline(always)]
            || partial::finish(self.simd, merged, out),
        );
    }
}

/// Gives the keys that a row does not read a score that weighs nothing. There are `width` columns
/// for `keys`.
fn hide_unread(
    visible: &[(usize, usize)],
    selections: &[Option<Selection<'_>>],
    keys: &Range<usize>,
    width: usize,
    scores: &mut [f32],
) {
    for (row, &(first, end)) in visible.iter().enumerate() {
        let scores = &mut scores[row * LEFT_STRIDE..][..width];
        let first_column = first.clamp(keys.start, keys.end) - keys.start;
        let end_column = end.clamp(keys.start, keys.end) - keys.start;
        if end_column - first_column < width {
            scores[..first_column].fill(f32::NEG_INFINITY);
            scores[end_column..].fill(f32::NEG_INFINITY);
        }
        if let Some(selection) = selections[row] {
            selection.hide_others(keys, scores);
        }
    }
}

/// Turns each row's `width` scores into weights, and notes their softmax in its partial. A row's
/// largest weight is exactly 1, unless it reads none of these keys.
///
/// Each stage goes over all the rows, so that one row's chain of dependent steps overlaps the next
/// row's.
fn weigh<S: Simd, F: Format>(
    simd: S,
    scores: &mut [f32],
    width: usize,
    partials: &mut [f32],
    stride: usize,
) {
    let rows = partials.len() / stride;
    simd.enter(
        #[inline(always)]
        || {
            let mut maxima = [0.0; QUERY_BLOCK];
            for (row, maximum) in maxima[..rows].iter_mut().enumerate() {
                *maximum = partial::largest(simd, &scores[row * LEFT_STRIDE..][..width]);
            }
            for (row, partial) in partials.chunks_exact_mut(stride).enumerate() {
                let scores = &mut scores[row * LEFT_STRIDE..][..width];
                let totals = to_weights::<S, F>(simd, scores, maxima[row]);
                partial::set_softmax(simd, partial, totals, maxima[row]);
            }
        },
    );
}

/// Replaces whole strips of scores with their weights, prepared for a product. Returns each lane's
/// sum of them.
#[inline(always)]
fn to_weights<S: Simd, F: Format>(simd: S, scores: &mut [f32], largest: f32) -> S::Vector {
    let largest = simd.splat(largest);
    let mut totals = simd.splat(0.0);
    for first in (0..scores.len()).step_by(strip_width::<S>()) {
        let (low, high) = scores[first..][..strip_width::<S>()].split_at(S::LANES);
        let weights = [
            exp2(simd, simd.sub(simd.read(low, 0.0), largest)),
            exp2(simd, simd.sub(simd.read(high, 0.0), largest)),
        ];
        totals = simd.add(simd.add(totals, weights[0]), weights[1]);
        F::write_prepared(simd, weights, first, scores);
    }
    totals
}
