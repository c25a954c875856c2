//! Attention over the KV cache, whose order in memory is page, layer, head.

use super::PageLayout;
use super::flash::{Flash, QUERY_BLOCK};
use crate::cpu::format::Format;
use crate::cpu::memory::{Disjoint, Region, values, values_mut};
use crate::cpu::pool::Pool;
use crate::cpu::simd::Simd;
use crate::{Heads, KvCache, Matrix, PAGE_TOKENS, PagedBatch};

pub struct Paged<'a, S> {
    pub simd: S,
    pub fused: &'a Matrix,
    pub heads: Heads,
    pub batch: PagedBatch<'a>,
    pub layer: usize,
}

impl<S: Simd> Paged<'_, S> {
    pub fn run<F: Format>(&self, pool: &Pool, cache: &mut KvCache, out: &mut Matrix) {
        let Self {
            simd,
            fused,
            heads,
            batch,
            layer,
        } = *self;
        let shape = cache.shape;
        batch.check(fused, heads, cache, layer);
        out.reshape(fused.rows(), heads.query_width());
        let out = Disjoint::new(values_mut(out));

        let layout = PageLayout::new::<S, F>(PAGE_TOKENS, heads.size);
        let offset = |page: u32, head| {
            ((page as usize * shape.layers + layer) * shape.heads + head) * layout.length
        };
        let head_of = |row: usize, head: usize| {
            &values(fused)[row * fused.width() + head * heads.size..][..heads.size]
        };
        let stored = cache.storage.get_mut::<Region>().values_mut::<F::Value>();

        let pages = Disjoint::new(stored);
        pool.run(heads.key_value, |head, _| {
            for run in batch.runs {
                for (token, row) in (run.start..).zip(run.rows.clone()) {
                    // SAFETY: each head belongs to one task, which holds one page at a time.
                    let page = unsafe {
                        pages.part(offset(run.pages[token / PAGE_TOKENS], head), layout.length)
                    };
                    let key_head = heads.query + head;
                    let (key, value) = (
                        head_of(row, key_head),
                        head_of(row, key_head + heads.key_value),
                    );
                    layout.write::<S, F>(simd, page, token % PAGE_TOKENS, key, value);
                }
            }
        });

        // The query heads that share a key head are rows of one block, so its keys are read once for all of them.
        let (stored, group) = (&*stored, heads.query / heads.key_value);
        let blocks = batch.runs.iter().flat_map(|run| {
            // A run's last rows see the most keys. They go first, so that the threads end together.
            (0..run.rows.len() * group)
                .step_by(QUERY_BLOCK)
                .rev()
                .map(move |first| (run, first))
        });
        pool.run(blocks.clone().count() * heads.key_value, |task, scratch| {
            let key_head = task % heads.key_value;
            let (run, first) = blocks
                .clone()
                .nth(task / heads.key_value)
                .expect("tasks were counted from blocks");
            let block = (first..(run.rows.len() * group).min(first + QUERY_BLOCK)).map(|index| {
                (
                    run.rows.start + index / group,
                    key_head * group + index % group,
                )
            });
            let mut flash = Flash::new(simd, heads, layout, scratch);
            for (row, head) in block.clone() {
                flash.push_query::<F>(head_of(row, head), batch.visible[row].clone());
            }
            flash.run::<F>(|page| &stored[offset(run.pages[page], key_head)..][..layout.length]);
            for (index, (row, head)) in block.enumerate() {
                // SAFETY: runs do not overlap, so each head of each row belongs to one task.
                flash.write_row(index, unsafe {
                    out.part((row * heads.query + head) * heads.size, heads.size)
                });
            }
        });
    }
}
