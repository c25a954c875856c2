//! Attention over the KV cache, whose order in memory is page, layer, head.

use super::flash::{Flash, QUERY_BLOCK};
use super::pages::PageLayout;
use super::queries::query_block;
use super::selection::Selection;
use crate::cpu::format::Format;
use crate::cpu::memory::{Disjoint, Region, values, values_mut};
use crate::cpu::pool::Pool;
use crate::simd::Simd;
use crate::{Heads, KvCache, KvShape, Matrix, PAGE_TOKENS, PagedBatch};

/// One layer's call of paged attention.
pub struct Paged<'a, S> {
    pub simd: S,
    pub fused: &'a Matrix,
    pub heads: Heads,
    pub batch: PagedBatch<'a>,
    pub layer: usize,
}

impl<S: Simd> Paged<'_, S> {
    /// Writes the rows' keys and values to the cache.
    pub fn store<F: Format>(&self, pool: &Pool, cache: &mut KvCache) {
        assert_eq!(self.fused.width(), self.heads.fused_width());
        let index = self.index::<F>(cache);
        let stored = cache.storage.get_mut::<Region>().values_mut::<F::Value>();
        self.write_cache::<F>(pool, index, stored);
    }

    /// Attends over the cache. It reads only the queries of `fused`.
    pub fn run<F: Format>(&self, pool: &Pool, cache: &KvCache, out: &mut Matrix) {
        let index = self.index::<F>(cache);
        out.reshape(self.fused.rows(), self.heads.query_width());
        let stored = cache.storage.get::<Region>().values::<F::Value>();
        self.attend::<F>(pool, index, stored, values_mut(out));
    }

    fn index<F: Format>(&self, cache: &KvCache) -> CacheIndex {
        self.batch.check(self.fused, self.heads, cache, self.layer);
        CacheIndex {
            layout: PageLayout::new::<S, F>(PAGE_TOKENS, self.heads.size),
            shape: cache.shape,
            layer: self.layer,
        }
    }

    /// One head of a fused row. The query heads come first, then the key heads, then the value
    /// heads.
    #[inline(always)]
    fn head_of(&self, row: usize, head: usize) -> &[f32] {
        let size = self.heads.size;
        &values(self.fused)[row * self.fused.width() + head * size..][..size]
    }

    /// Writes each row's keys and values to its page, with one task for each key head.
    fn write_cache<F: Format>(&self, pool: &Pool, index: CacheIndex, stored: &mut [F::Value]) {
        let heads = self.heads;
        let layout = index.layout;
        let stored = Disjoint::new(stored);
        pool.run(heads.key_value, |head, _| {
            for run in self.batch.runs {
                for (token, row) in (run.start..).zip(run.rows.clone()) {
                    let offset = index.offset(run.pages[token / PAGE_TOKENS], head);
                    // SAFETY: each head belongs to one task, which holds one page at a time.
                    let page = unsafe { stored.part(offset, layout.length) };
                    let key = self.head_of(row, heads.query + head);
                    let value = self.head_of(row, heads.query + heads.key_value + head);
                    layout.write::<S, F>(self.simd, page, token % PAGE_TOKENS, key, value);
                }
            }
        });
    }

    /// Attends over the cache, with one task for each key head and block of queries.
    fn attend<F: Format>(
        &self,
        pool: &Pool,
        index: CacheIndex,
        stored: &[F::Value],
        out: &mut [f32],
    ) {
        let heads = self.heads;
        let layout = index.layout;
        let group_size = heads.group_size();
        let out = Disjoint::new(out);
        let blocks = self.batch.runs.iter().flat_map(|run| {
            // A run's last rows see the most keys. They go first, so that the threads end together.
            let firsts = (0..run.rows.len() * group_size).step_by(QUERY_BLOCK).rev();
            firsts.map(move |first| (run, first))
        });
        pool.run(blocks.clone().count() * heads.key_value, |task, scratch| {
            let key_head = task % heads.key_value;
            let (run, first) = blocks
                .clone()
                .nth(task / heads.key_value)
                .expect("tasks were counted from blocks");
            let block = query_block(&run.rows, key_head, group_size, first);
            let mut flash = Flash::new(self.simd, heads, layout, scratch);
            for (row, head) in block.clone() {
                let visible = self.batch.visible[row].clone();
                let select = |chosen| Selection::of_row(chosen, row, visible.end);
                let selection = self.batch.chosen.and_then(select);
                flash.push_query::<F>(self.head_of(row, head), visible, selection);
            }
            flash.run::<F>(|page| {
                &stored[index.offset(run.pages[page], key_head)..][..layout.length]
            });
            for (query, (row, head)) in block.enumerate() {
                // SAFETY: runs do not overlap, so each head of each row belongs to one task.
                let out = unsafe { out.part((row * heads.query + head) * heads.size, heads.size) };
                flash.write_row(query, out);
            }
        });
    }
}

/// Finds one layer's keys and values in the cache.
#[derive(Clone, Copy)]
struct CacheIndex {
    layout: PageLayout,
    shape: KvShape,
    layer: usize,
}

impl CacheIndex {
    /// Where one key head's part of a page starts, in stored values.
    #[inline(always)]
    fn offset(&self, page: u32, head: usize) -> usize {
        let page_layer = page as usize * self.shape.layers + self.layer;
        (page_layer * self.shape.heads + head) * self.layout.length
    }
}
