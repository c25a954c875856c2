//! Attention over the KV cache, whose order in memory is page, layer, head.

use std::ops::Range;

use super::flash::Flash;
use super::pages::PageLayout;
use super::partial;
use super::plan::{KEY_BLOCK, Merge, Plan};
use super::selection::Selection;
use crate::cpu::census::VALUE_COST;
use crate::cpu::format::Format;
use crate::cpu::memory::{Buffer, Disjoint, Region, values, values_mut};
use crate::cpu::pool::Pool;
use crate::simd::Simd;
use crate::{Heads, KvCache, KvShape, Matrix, PAGE_TOKENS, PagedBatch};

/// Rows of one run that go to one page.
struct PageWrite {
    page: u32,
    /// The first row's place in the page.
    place: usize,
    rows: Range<usize>,
}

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

    /// Attends over the cache. It reads only the queries of `fused`. `buffer` holds the partials of
    /// split keys.
    pub fn run<F: Format>(
        &self,
        pool: &Pool,
        cache: &KvCache,
        buffer: &mut Buffer,
        out: &mut Matrix,
    ) {
        let index = self.index::<F>(cache);
        out.reshape(self.fused.rows(), self.heads.query_width());
        let stored = cache.storage.get::<Region>().values::<F::Value>();
        let length = partial::length::<S>(index.layout.value_strips);
        let plan = Plan::new(
            self.batch,
            self.heads,
            pool.threads(),
            length * size_of::<f32>(),
        );
        let partials = buffer.room(plan.num_partials * length);
        let out = Disjoint::new(values_mut(out));
        self.attend::<F>(pool, &plan, index, stored, partials, &out);
        self.merge(pool, &plan.merges, partials, length, &out);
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

    /// Cuts the runs at the edges of pages, and sorts the pieces by page.
    fn page_writes(&self) -> Vec<PageWrite> {
        let mut writes = Vec::new();
        for run in self.batch.runs {
            let mut row = run.rows.start;
            while row < run.rows.end {
                let token = run.start + row - run.rows.start;
                let place = token % PAGE_TOKENS;
                let end = run.rows.end.min(row + PAGE_TOKENS - place);
                writes.push(PageWrite {
                    page: run.pages[token / PAGE_TOKENS],
                    place,
                    rows: row..end,
                });
                row = end;
            }
        }
        writes.sort_by_key(|write| write.page);
        writes
    }

    /// Writes each row's keys and values to its page, with one task for each page and key head.
    fn write_cache<F: Format>(&self, pool: &Pool, index: CacheIndex, stored: &mut [F::Value]) {
        let heads = self.heads;
        let layout = index.layout;
        let stored = Disjoint::new(stored);
        let writes = self.page_writes();
        let pages: Vec<_> = writes.chunk_by(|a, b| a.page == b.page).collect();
        let cost = |task: usize| {
            let writes = pages[task / heads.key_value].iter();
            let rows: usize = writes.map(|write| write.rows.len()).sum();
            rows * 2 * heads.size * VALUE_COST
        };
        let tasks = pages.len() * heads.key_value;
        pool.run_costed("cache writes", tasks, cost, |task, _| {
            let writes = pages[task / heads.key_value];
            let head = task % heads.key_value;
            // SAFETY: each head of each page belongs to one task.
            let page = unsafe { stored.part(index.offset(writes[0].page, head), layout.length) };
            for write in writes {
                for (place, row) in (write.place..).zip(write.rows.clone()) {
                    let key = self.head_of(row, heads.query + head);
                    let value = self.head_of(row, heads.query + heads.key_value + head);
                    layout.write::<S, F>(self.simd, page, place, key, value);
                }
            }
        });
    }

    /// Runs the plan's tasks. One that has all its queries' keys writes their results, and any
    /// other leaves partials.
    fn attend<F: Format>(
        &self,
        pool: &Pool,
        plan: &Plan<'_>,
        index: CacheIndex,
        stored: &[F::Value],
        partials: &mut [f32],
        out: &Disjoint<'_, f32>,
    ) {
        let heads = self.heads;
        let layout = index.layout;
        let partials = Disjoint::new(partials);
        let cost = |task: usize| plan.tasks[task].scores() * 2 * heads.size;
        pool.run_costed("attention", plan.tasks.len(), cost, |task, scratch| {
            let task = &plan.tasks[task];
            let mut flash = Flash::new(self.simd, heads, layout, KEY_BLOCK, scratch);
            for (row, head) in task.block.queries() {
                let visible = self.batch.visible[row].clone();
                let select = |chosen| Selection::of_row(chosen, row, visible.end);
                let selection = self.batch.chosen.and_then(select);
                flash.push_query::<F>(self.head_of(row, head), visible, selection);
            }
            let page = |page: usize| {
                &stored[index.offset(task.pages[page], task.block.key_head)..][..layout.length]
            };
            if let Some(first_partial) = task.first_partial {
                let mut offset = first_partial * partial::length::<S>(layout.value_strips);
                for key_block in task.key_blocks() {
                    let results = flash.attend_block::<F>(key_block, &page);
                    // SAFETY: the plan gives each task partials of its own.
                    unsafe { partials.part(offset, results.len()) }.copy_from_slice(results);
                    offset += results.len();
                }
            } else {
                flash.run::<F>(&page);
                for (query, (row, head)) in task.block.queries().enumerate() {
                    // SAFETY: runs do not overlap, so each head of each row belongs to one task.
                    let out =
                        unsafe { out.part((row * heads.query + head) * heads.size, heads.size) };
                    flash.write_row(query, out);
                }
            }
        });
    }

    /// Merges the partials of each query whose keys were split, as [`Flash::run`] would have.
    /// `length` is that of a partial.
    fn merge(
        &self,
        pool: &Pool,
        merges: &[Merge],
        partials: &[f32],
        length: usize,
        out: &Disjoint<'_, f32>,
    ) {
        let Self { simd, heads, .. } = *self;
        let cost = |task: usize| merges[task].partials.len() * 2 * length;
        pool.run_costed("merging", merges.len(), cost, |task, scratch| {
            let Merge { row, head, .. } = merges[task];
            let merged = &mut scratch[..length];
            // SAFETY: each head of each row has at most one merge.
            let out = unsafe { out.part((row * heads.query + head) * heads.size, heads.size) };
            simd.enter(
                #[inline(always)]
                || {
                    partial::clear::<S>(merged);
                    for number in merges[task].partials.clone() {
                        partial::merge(simd, merged, &partials[number * length..][..length]);
                    }
                    partial::finish(simd, merged, out);
                },
            );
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
