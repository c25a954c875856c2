//! Attention without a cache, with both of its products in 16-bit integers.
//!
//! A page is packed whole, so its keys can have a factor for each channel, and its values a scale for
//! each channel. Pages of the KV cache fill a token at a time and cannot, so they stay in floats.

use super::partial;
use super::queries::QUERY_BLOCK;
use super::segment_kernel::{Query, ROWS_AHEAD, SegmentKernel};
use crate::Heads;
use crate::cpu::format::strip_width;
use crate::cpu::integers::rounding::{
    BLOCK_TERMS, LAYOUT, LEFT, LEFT_BLOCK, prepare_row, write_words,
};
use crate::cpu::integers::strips::{fill_strip, fill_strip_from_rows, strip_length};
use crate::cpu::integers::{factors, run_product};
use crate::cpu::prefetch::{Upcoming, request};
use crate::cpu::product::LEFT_STRIDE;
use crate::cpu::scaled::{LEFT_HEADER, ScaledProduct};
use crate::simd::math::exp2;
use crate::simd::{MAX_LANES, Simd};

/// A page holds the factors for the queries, then the strips of keys, then the strips of values.
/// Offsets and lengths count words.
pub struct IntegerPages<S> {
    simd: S,
    heads: Heads,
    tokens: usize,
    keys_offset: usize,
    key_strip: usize,
    values_offset: usize,
    value_strip: usize,
    value_strips: usize,
}

impl<S: Simd> SegmentKernel<S> for IntegerPages<S> {
    fn new(simd: S, heads: Heads, tokens: usize) -> Self {
        let width = strip_width::<S>();
        let keys_offset = heads.size.next_multiple_of(width);
        let key_strip = strip_length::<S>(heads.size);
        Self {
            simd,
            heads,
            tokens,
            keys_offset,
            key_strip,
            values_offset: keys_offset + tokens / width * key_strip,
            value_strip: strip_length::<S>(tokens),
            value_strips: heads.size.div_ceil(width),
        }
    }

    fn page_length(&self) -> usize {
        self.values_offset + self.value_strips * self.value_strip
    }

    fn pack(&self, [keys, values]: [&[&[f32]]; 2], scratch: &mut [f32], page: &mut [f32]) {
        let simd = self.simd;
        let width = strip_width::<S>();
        let (page, value_strips) = page.split_at_mut(self.values_offset);
        let (query_factors, key_strips) = page.split_at_mut(self.keys_offset);
        let query_factors = &mut query_factors[..self.heads.size];
        let (inverses, scratch) = scratch.split_at_mut(self.keys_offset);
        let inverses = &mut inverses[..self.heads.size];
        simd.enter(
            #[inline(always)]
            || {
                query_factors.fill(0.0);
                for (token, key) in keys.iter().enumerate() {
                    request(simd, keys[(token + ROWS_AHEAD).min(keys.len() - 1)]);
                    request(simd, values[token]);
                    factors::add_squares(simd, key, query_factors);
                }
                factors::finish(query_factors, keys.len().max(1), inverses);
                for factor in query_factors.iter_mut() {
                    *factor *= self.heads.scale * std::f32::consts::LOG2_E;
                }
            },
        );
        for (strip, keys) in key_strips
            .chunks_mut(self.key_strip)
            .zip(keys.chunks(width))
        {
            let read = |column: usize, first: usize, out: &mut [f32]| match keys.get(column) {
                Some(key) => out.copy_from_slice(&key[first..][..out.len()]),
                None => out.fill(0.0),
            };
            fill_strip(simd, inverses, read, scratch, strip);
        }
        for (index, strip) in value_strips.chunks_mut(self.value_strip).enumerate() {
            fill_strip_from_rows(simd, values, index * width, strip);
        }
    }

    fn attend(
        &self,
        queries: &mut [Query<'_>],
        num_keys: usize,
        pages: &[f32],
        scratch: &mut [f32],
    ) {
        let simd = self.simd;
        let rows = queries.len();
        let stride = partial::length::<S>(self.value_strips);
        // The extra cache line spreads the rows over the cache's sets.
        let scores_stride = self.tokens + MAX_LANES;
        // `left` holds the queries for a page's first product, and then the weights for its second.
        let (left, rest) = scratch.split_at_mut(rows * LEFT_STRIDE);
        let (scores, rest) = rest.split_at_mut(rows * scores_stride);
        let (partials, merged) = rest.split_at_mut(rows * stride);
        let merged = &mut merged[..rows * stride];
        for partial in merged.chunks_mut(stride) {
            partial::clear::<S>(partial);
        }

        let first_keys = (0..num_keys).step_by(self.tokens);
        for (first_key, page) in first_keys.zip(pages.chunks(self.page_length())) {
            let keys = self.tokens.min(num_keys - first_key);
            self.prepare_queries(queries, &page[..self.heads.size], left);
            let queries_by_keys = ScaledProduct {
                rows,
                strips: keys.div_ceil(strip_width::<S>()),
                steps: self.heads.size.div_ceil(2),
                layout: LAYOUT,
                left,
                right: &page[self.keys_offset..],
                strip_stride: self.key_strip,
                sums: scores,
                sums_stride: scores_stride,
                carry: false,
                widened: &mut [],
                upcoming: Upcoming::NOTHING,
            };
            run_product(simd, queries_by_keys);
            weigh(simd, keys, scores, scores_stride, left, partials);
            let weights_by_values = ScaledProduct {
                rows,
                strips: self.value_strips,
                steps: keys.div_ceil(2),
                layout: LAYOUT,
                left,
                right: &page[self.values_offset..],
                strip_stride: self.value_strip,
                sums: partials,
                sums_stride: stride,
                carry: false,
                widened: &mut [],
                upcoming: Upcoming::NOTHING,
            };
            run_product(simd, weights_by_values);
            partial::merge_rows(simd, merged, partials, stride);
        }
        simd.enter(
            #[inline(always)]
            || {
                for (query, partial) in queries.iter_mut().zip(merged.chunks(stride)) {
                    partial::finish(simd, partial, query.out);
                }
            },
        );
    }
}

impl<S: Simd> IntegerPages<S> {
    fn prepare_queries(&self, queries: &[Query<'_>], factors: &[f32], left: &mut [f32]) {
        let simd = self.simd;
        simd.enter(
            #[inline(always)]
            || {
                for (query, left) in queries.iter().zip(left.chunks_mut(LEFT_STRIDE)) {
                    prepare_row(
                        simd,
                        [query.values, factors],
                        #[inline(always)]
                        |x| x,
                        left,
                    );
                }
            },
        );
    }
}

/// Turns each row's scores of `keys` keys into weights in `left`, and notes their softmax in the row's
/// partial.
///
/// Each stage goes over all the rows, so that one row's chain of dependent steps overlaps the next
/// row's.
fn weigh<S: Simd>(
    simd: S,
    keys: usize,
    scores: &mut [f32],
    scores_stride: usize,
    left: &mut [f32],
    partials: &mut [f32],
) {
    let rows = scores.len() / scores_stride;
    let width = keys.next_multiple_of(strip_width::<S>());
    simd.enter(
        #[inline(always)]
        || {
            let mut maxima = [0.0; QUERY_BLOCK];
            for (scores, maximum) in scores.chunks_mut(scores_stride).zip(&mut maxima) {
                if keys < width {
                    scores[keys..width].fill(f32::NEG_INFINITY);
                }
                *maximum = partial::largest(simd, &scores[..width]);
            }
            for (row, partial) in partials.chunks_mut(partials.len() / rows).enumerate() {
                let blocks = scores[row * scores_stride..][..width].chunks_mut(BLOCK_TERMS);
                let out_blocks = left[row * LEFT_STRIDE..].chunks_mut(LEFT_BLOCK);
                let mut totals = simd.splat(0.0);
                for (scores, out) in blocks.zip(out_blocks) {
                    // A whole block has a constant length, so that its loops are unrolled.
                    let block_totals = if scores.len() == BLOCK_TERMS {
                        weigh_block(simd, &mut scores[..BLOCK_TERMS], maxima[row], out)
                    } else {
                        weigh_block(simd, scores, maxima[row], out)
                    };
                    totals = simd.add(totals, block_totals);
                }
                partial::set_softmax(simd, partial, totals, maxima[row]);
            }
        },
    );
}

/// Writes one block's weights to `out`, as a block of the left side. Returns each lane's sum of them.
#[inline(always)]
fn weigh_block<S: Simd>(simd: S, scores: &mut [f32], largest: f32, out: &mut [f32]) -> S::Vector {
    let mut totals = simd.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = exp2(simd, simd.sub(simd.read(scores, 0.0), simd.splat(largest)));
        totals = simd.add(totals, weights);
        simd.write(scores, weights);
    }
    // No weight is above 1, nor above the sum of them all.
    let total = simd.sum(totals);
    let scale = LEFT.scale(total.min(1.0), total);
    out[0] = scale;
    write_words(simd, scores, scale, &mut out[LEFT_HEADER..]);
    totals
}
