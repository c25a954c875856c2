//! What attention without a cache asks of a kernel, and the kernel for floats.

use std::marker::PhantomData;

use super::flash::Flash;
use super::pages::PageLayout;
use crate::Heads;
use crate::cpu::format::Format;
use crate::cpu::prefetch::request;
use crate::simd::Simd;

/// Rows lie too far apart for the hardware to prefetch, so packing prefetches this many ahead.
pub const ROWS_AHEAD: usize = 4;

/// One head of one row, and the place for its result.
pub struct Query<'a> {
    pub values: &'a [f32],
    pub out: &'a mut [f32],
}

/// A kernel packs one head's keys and values into pages of its own layout, and attends over them.
pub trait SegmentKernel<S>: Sync {
    /// A page holds up to `tokens` tokens, which is a whole number of strips.
    fn new(simd: S, heads: Heads, tokens: usize) -> Self;

    /// The length of a page, in 32-bit words.
    fn page_length(&self) -> usize;

    /// Fills a page with its tokens' keys and values.
    fn pack(&self, keys_and_values: [&[&[f32]]; 2], scratch: &mut [f32], page: &mut [f32]);

    /// Every query sees all `num_keys` keys of `pages`.
    fn attend(
        &self,
        queries: &mut [Query<'_>],
        num_keys: usize,
        pages: &[f32],
        scratch: &mut [f32],
    );
}

pub struct FloatPages<S, F> {
    simd: S,
    heads: Heads,
    layout: PageLayout,
    format: PhantomData<fn() -> F>,
}

impl<S: Simd, F: Format> SegmentKernel<S> for FloatPages<S, F> {
    fn new(simd: S, heads: Heads, tokens: usize) -> Self {
        Self {
            simd,
            heads,
            layout: PageLayout::new::<S, F>(tokens, heads.size),
            format: PhantomData,
        }
    }

    fn page_length(&self) -> usize {
        self.layout.length * size_of::<F::Value>() / size_of::<f32>()
    }

    fn pack(&self, [keys, values]: [&[&[f32]]; 2], _: &mut [f32], page: &mut [f32]) {
        if F::TERMS > 1 {
            // An odd count of terms leaves half a pair, which is multiplied by zero and must be
            // finite.
            page.fill(0.0);
        }
        let page = bytemuck::cast_slice_mut(page);
        for (token, (key, value)) in keys.iter().zip(values).enumerate() {
            let later_token = (token + ROWS_AHEAD).min(keys.len() - 1);
            request(self.simd, keys[later_token]);
            request(self.simd, values[later_token]);
            self.layout
                .write::<S, F>(self.simd, page, token, key, value);
        }
    }

    fn attend(
        &self,
        queries: &mut [Query<'_>],
        num_keys: usize,
        pages: &[f32],
        scratch: &mut [f32],
    ) {
        let layout = self.layout;
        let pages: &[F::Value] = bytemuck::cast_slice(pages);
        let mut flash = Flash::new(self.simd, self.heads, layout, layout.tokens, scratch);
        for query in queries.iter() {
            flash.push_query::<F>(query.values, 0..num_keys, None);
        }
        flash.run::<F>(&|page| &pages[page * layout.length..][..layout.length]);
        for (row, query) in queries.iter_mut().enumerate() {
            flash.write_row(row, query.out);
        }
    }
}
