//! Attention without a cache: keys and values are packed into pages for this one call.

use std::ops::Range;

use super::queries::{QueryBlock, block_size};
use super::segment_kernel::{Query, SegmentKernel};
use crate::cpu::census::VALUE_COST;
use crate::cpu::format::strip_width;
use crate::cpu::memory::{Buffer, Disjoint, values, values_mut};
use crate::cpu::pool::Pool;
use crate::cpu::prefetch::request;
use crate::simd::Simd;
use crate::{Columns, Heads, Matrix, Segment};

/// The most keys in a page, which here is also a block of keys.
const KEY_BLOCK: usize = 256;
/// Heads are packed a few at a time, up to this size, so that a large picture needs little more
/// than one head's room.
const PACKED_BYTES: usize = 8 << 20;
/// Many threads need more heads in a pass to have enough tasks, so they get this much each.
const PACKED_BYTES_PER_THREAD: usize = 1 << 20;

#[inline(always)]
fn head_of<'a>(columns: Columns<'a>, row: usize, head: usize, size: usize) -> &'a [f32] {
    let width = columns.matrix.width();
    &values(columns.matrix)[row * width..][..width][columns.first + head * size..][..size]
}

/// The sizes of a *unit* of work, which is one key head of one segment. Every unit has room for the
/// largest segment.
#[derive(Clone, Copy)]
struct UnitShape {
    page_tokens: usize,
    num_pages: usize,
    num_queries: usize,
}

/// One call of attention over segments. `inputs` are the queries, the keys and the values.
pub struct Segments<'a, S> {
    pub simd: S,
    pub inputs: [Columns<'a>; 3],
    pub heads: Heads,
    pub segments: &'a [Segment],
}

impl<S: Simd> Segments<'_, S> {
    /// `buffer` holds the packed keys and values.
    pub fn run<K: SegmentKernel<S>>(&self, pool: &Pool, buffer: &mut Buffer, out: &mut Matrix) {
        let segments = self.segments;
        assert!(segments.is_sorted_by(|a, b| a.queries.end <= b.queries.start));
        assert!(
            segments
                .iter()
                .all(|segment| segment.queries.start <= segment.queries.end)
        );
        let [queries, ..] = self.inputs;
        out.reshape(queries.matrix.rows(), self.heads.query_width());
        let covered_rows: usize = segments.iter().map(|segment| segment.queries.len()).sum();
        if covered_rows < out.rows() {
            values_mut(out).fill(0.0);
        }
        let Some(shape) = self.unit_shape() else {
            return;
        };

        let num_units = segments.len() * self.heads.key_value;
        let kernel = K::new(self.simd, self.heads, shape.page_tokens);
        let unit_length = shape.num_pages * kernel.page_length();
        let room = PACKED_BYTES.max(pool.threads() * PACKED_BYTES_PER_THREAD);
        let units_that_fit = (room / (unit_length * size_of::<f32>())).max(1);
        // The passes are made even, since a short last one would have few tasks.
        let units_per_pass = num_units.div_ceil(num_units.div_ceil(units_that_fit));
        let packed = buffer.room::<f32>(units_per_pass * unit_length);

        for first_unit in (0..num_units).step_by(units_per_pass) {
            let units = first_unit..num_units.min(first_unit + units_per_pass);
            self.pack(pool, &kernel, shape, units.clone(), packed);
            self.attend(pool, &kernel, shape, units, packed, values_mut(out));
        }
    }

    /// Returns `None` if there are no segments.
    fn unit_shape(&self) -> Option<UnitShape> {
        let segments = self.segments;
        let max_keys = segments.iter().map(|segment| segment.keys.len()).max()?;
        let max_rows = segments.iter().map(|segment| segment.queries.len()).max()?;
        let page_tokens = max_keys.next_multiple_of(strip_width::<S>()).min(KEY_BLOCK);
        Some(UnitShape {
            page_tokens,
            num_pages: max_keys.div_ceil(page_tokens),
            num_queries: max_rows * self.heads.group_size(),
        })
    }

    /// The segment and the key head of a unit.
    fn unit(&self, unit: usize) -> (&Segment, usize) {
        let key_heads = self.heads.key_value;
        (&self.segments[unit / key_heads], unit % key_heads)
    }

    /// Packs the keys and values of some units, with one task for each page.
    fn pack(
        &self,
        pool: &Pool,
        kernel: &impl SegmentKernel<S>,
        shape: UnitShape,
        units: Range<usize>,
        packed: &mut [f32],
    ) {
        let [_, keys, values] = self.inputs;
        let size = self.heads.size;
        let page_length = kernel.page_length();
        let packed = Disjoint::new(packed);
        let unit_of = |task: usize| self.unit(units.start + task / shape.num_pages);
        let rows_of = |task: usize| {
            let (segment, _) = unit_of(task);
            let first_token = task % shape.num_pages * shape.page_tokens;
            segment
                .keys
                .clone()
                .skip(first_token)
                .take(shape.page_tokens)
        };
        let cost = |task: usize| rows_of(task).len() * 2 * size * VALUE_COST;
        let tasks = units.len() * shape.num_pages;
        pool.run_costed("packing", tasks, cost, |task, scratch| {
            let (_, head) = unit_of(task);
            let [keys, values] = [keys, values].map(|columns| {
                let head_of_row = |row| head_of(columns, row, head, size);
                rows_of(task).map(head_of_row).collect::<Vec<_>>()
            });
            // SAFETY: each page belongs to one task.
            let page = unsafe { packed.part(task * page_length, page_length) };
            kernel.pack([&keys, &values], scratch, page);
        });
    }

    /// Attends over the units that have been packed, with one task for each block of queries.
    fn attend(
        &self,
        pool: &Pool,
        kernel: &impl SegmentKernel<S>,
        shape: UnitShape,
        units: Range<usize>,
        packed: &[f32],
        out: &mut [f32],
    ) {
        let [queries, ..] = self.inputs;
        let heads = self.heads;
        let unit_length = shape.num_pages * kernel.page_length();
        let out = Disjoint::new(out);
        let size = block_size(units.len() * shape.num_queries, pool.threads());
        let num_blocks = shape.num_queries.div_ceil(size);
        let block_of = |task: usize| {
            let (segment, key_head) = self.unit(units.start + task / num_blocks);
            let index = task % num_blocks;
            let block =
                QueryBlock::new(&segment.queries, key_head, heads.group_size(), size, index);
            (segment, block)
        };
        let cost = |task: usize| {
            let (segment, block) = block_of(task);
            block.queries().len() * segment.keys.len() * 2 * heads.size
        };
        let tasks = units.len() * num_blocks;
        pool.run_costed("attention", tasks, cost, |task, scratch| {
            let (segment, block) = block_of(task);
            let query = |(row, head)| {
                let values = head_of(queries, row, head, heads.size);
                request(self.simd, values);
                // SAFETY: segments do not overlap, so each head of each row belongs to one task.
                let out = unsafe { out.part((row * heads.query + head) * heads.size, heads.size) };
                Query { values, out }
            };
            let mut queries: Vec<_> = block.queries().map(query).collect();
            if !queries.is_empty() {
                let pages = &packed[task / num_blocks * unit_length..][..unit_length];
                kernel.attend(&mut queries, segment.keys.len(), pages, scratch);
            }
        });
    }
}
