//! Attention over segments and over the KV cache. Both write their keys and values to pages, and
//! then attend over those.

use super::pages::{Pages, Strided, head_page};
use super::tiles::{Attention, Run};
use crate::cuda::builder::Builder;
use crate::cuda::libraries::NULL;
use crate::cuda::memory::{Buffer, values};
use crate::cuda::program::Command;
use crate::{
    ChosenGroups, Columns, Fused, Heads, KvCache, Matrix, PAGE_TOKENS, PagedBatch, Segment,
};

impl Builder {
    /// Attention within segments. The keys and values are packed into scratch memory, as many heads
    /// in each pass as it holds. If the inputs are columns of one matrix, `fused` is that matrix.
    pub fn attend(
        &mut self,
        inputs: [Columns<'_>; 3],
        mut fused: Option<&Fused<'_>>,
        heads: Heads,
        segments: &[Segment],
        out: &Matrix,
    ) {
        let [_, keys, values] = inputs;
        let key_rows = keys.matrix.rows().min(values.matrix.rows());
        let mut runs = Vec::new();
        for segment in segments {
            assert!(segment.queries.end <= out.rows() && segment.keys.end <= key_rows);
            runs.push(Run {
                rows: segment.queries.clone(),
                table: 0,
                tokens: segment.keys.clone(),
            });
        }
        let head_page = head_page(self.dtype, heads.size);
        let head_bytes = key_rows.div_ceil(PAGE_TOKENS).max(1) * head_page * self.dtype.bytes();
        let heads_per_pass = self.scratch.sums.bytes / head_bytes;
        assert!(
            heads_per_pass > 0,
            "one head of {key_rows} keys does not fit this card's scratch memory"
        );

        let covered_rows: usize = runs.iter().map(|run| run.rows.len()).sum();
        if covered_rows < out.rows() {
            self.zero(out);
        }
        // `store_keys` can rotate only if one pass takes all the heads.
        if heads_per_pass < heads.key_value
            && let Some(fused) = fused.take()
            && let Some(angles) = fused.angles
        {
            self.rotate(fused.matrix, heads.query + heads.key_value, angles);
        }

        let scratch = self.scratch.sums.addresses();
        let [queries, keys, values] = inputs.map(Strided::of);
        let group_size = heads.group_size();
        for first_head in (0..heads.key_value).step_by(heads_per_pass) {
            let count = heads_per_pass.min(heads.key_value - first_head);
            let heads = Heads {
                query: count * group_size,
                key_value: count,
                ..heads
            };
            let key_column = first_head * heads.size;
            let query_column = key_column * group_size;
            let pages = Pages {
                first: scratch.start,
                stride: count * head_page,
            };
            let sources = [keys.skip(key_column), values.skip(key_column)];
            self.store_keys(key_rows, fused, sources, heads, NULL, pages);

            let pages_end = scratch.start + (count * head_bytes) as u64;
            let attention = Attention {
                heads,
                queries: queries.skip(query_column),
                pages,
                tables: NULL,
                visible: None,
                chosen: None,
                out: Strided::whole(out).skip(query_column),
                spare: pages_end..scratch.end,
            };
            self.attention(&attention, &runs);
        }
    }

    fn zero(&mut self, matrix: &Matrix) {
        let values = values(matrix);
        self.push(Command::Zero {
            to: values.address,
            bytes: matrix.rows() * matrix.width() * values.dtype().bytes(),
        });
    }

    /// Finds one layer in the cache, whose order in memory is page, layer, head.
    fn layer_pages(&self, cache: &KvCache, layer: usize) -> Pages {
        let shape = cache.shape;
        let layer_values = shape.heads * head_page(self.dtype, shape.head_size);
        let layer_offset = layer * layer_values * self.dtype.bytes();
        Pages {
            first: cache.storage.get::<Buffer>().address + layer_offset as u64,
            stride: shape.layers * layer_values,
        }
    }

    /// Writes a batch's keys and values to one layer of the cache, and attends over that layer.
    pub fn attend_paged(
        &mut self,
        fused: &Fused<'_>,
        batch: PagedBatch<'_>,
        cache: &KvCache,
        layer: usize,
        out: &Matrix,
    ) {
        let mut places: Vec<u32> = Vec::new();
        for run in batch.runs {
            for token in run.start..run.start + run.rows.len() {
                let page = run.pages[token / PAGE_TOKENS];
                assert!((page as usize) < cache.pages);
                places.push(page * PAGE_TOKENS as u32 + (token % PAGE_TOKENS) as u32);
            }
        }
        assert!(places.len() == fused.matrix.rows());
        assert!(fused.matrix.width() == fused.heads.fused_width());

        let heads = fused.heads;
        let pages = self.layer_pages(cache, layer);
        let [_, keys, values] = fused.columns().map(Strided::of);
        // Two caches may have page tables of their own, which are equal only by chance.
        let label = cache.storage.get::<Buffer>().address as usize;
        let places = self.repeated_list(label, &places);
        let sources = [keys, values];
        self.store_keys(out.rows(), Some(fused), sources, heads, places, pages);
        self.attend_cached(fused.matrix, heads, batch, cache, layer, out);
    }

    /// Attends over one layer of the cache. A row of `queries` may have further columns.
    pub fn attend_cached(
        &mut self,
        queries: &Matrix,
        heads: Heads,
        batch: PagedBatch<'_>,
        cache: &KvCache,
        layer: usize,
        out: &Matrix,
    ) {
        let tables = self.page_tables(batch.runs);
        let mut runs = Vec::new();
        for (run, &table) in batch.runs.iter().zip(&tables.starts) {
            assert!(run.pages.iter().all(|&page| (page as usize) < cache.pages));
            runs.push(Run {
                rows: run.rows.clone(),
                table,
                tokens: 0..run.pages.len() * PAGE_TOKENS,
            });
        }
        // While every row has all its groups, the faster dense kernels do. A recording cannot know
        // that of the steps that will replay it.
        let is_needed = |chosen: &ChosenGroups<'_>| {
            let mut seen = batch.visible.iter();
            self.is_recording() || seen.any(|seen| chosen.leaves_out_any(seen.end))
        };

        let attention = Attention {
            heads,
            queries: Strided::whole(queries),
            pages: self.layer_pages(cache, layer),
            tables: tables.address,
            chosen: batch.chosen.filter(is_needed),
            visible: Some(batch.visible),
            out: Strided::whole(out),
            spare: self.scratch.sums.addresses(),
        };
        self.attention(&attention, &runs);
    }
}
