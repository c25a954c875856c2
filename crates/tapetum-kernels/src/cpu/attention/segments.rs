//! Attention without a cache: keys and values are packed into pages for this one call.

use super::PageLayout;
use super::flash::{Flash, KEY_BLOCK, QUERY_BLOCK};
use crate::cpu::format::{Format, strip_width};
use crate::cpu::memory::{Disjoint, values, values_mut};
use crate::cpu::pool::Pool;
use crate::cpu::prefetch::request;
use crate::cpu::simd::Simd;
use crate::{Columns, Heads, Matrix, Segment};

/// Heads are packed a few at a time, up to this size, so that a large picture needs little more than one head's room.
const PACKED_BYTES: usize = 8 << 20;
const ROWS_AHEAD: usize = 4;

#[inline(always)]
fn head_of<'a>(columns: Columns<'a>, row: usize, head: usize, size: usize) -> &'a [f32] {
    let width = columns.matrix.width();
    &values(columns.matrix)[row * width..][..width][columns.first + head * size..][..size]
}

pub struct Segments<'a, S> {
    pub simd: S,
    pub inputs: [Columns<'a>; 3],
    pub heads: Heads,
    pub segments: &'a [Segment],
}

impl<S: Simd> Segments<'_, S> {
    /// `room` is kept between calls, and grows to the largest need.
    pub fn run<F: Format>(&self, pool: &Pool, room: &mut Vec<CacheLine>, out: &mut Matrix) {
        let Self {
            simd,
            inputs: [queries, keys, values],
            heads,
            segments,
        } = *self;
        assert!(segments.is_sorted_by(|a, b| a.queries.end <= b.queries.start));
        assert!(
            segments
                .iter()
                .all(|segment| segment.queries.start <= segment.queries.end)
        );
        out.reshape(queries.matrix.rows(), heads.query_width());
        if segments
            .iter()
            .map(|segment| segment.queries.len())
            .sum::<usize>()
            < out.rows()
        {
            values_mut(out).fill(0.0);
        }
        let Some(longest) = segments.iter().map(|segment| segment.keys.len()).max() else {
            return;
        };
        let most_queries = segments
            .iter()
            .map(|segment| segment.queries.len())
            .max()
            .unwrap_or(0);
        let layout = PageLayout::new::<S, F>(
            longest.next_multiple_of(strip_width::<S>()).min(KEY_BLOCK),
            heads.size,
        );
        let out = Disjoint::new(values_mut(out));

        // A unit is one key head of one segment.
        let (units, group) = (
            segments.len() * heads.key_value,
            heads.query / heads.key_value,
        );
        let unit_parts = |unit: usize| (&segments[unit / heads.key_value], unit % heads.key_value);
        let (unit_pages, unit_blocks) = (
            longest.div_ceil(layout.tokens),
            (most_queries * group).div_ceil(QUERY_BLOCK),
        );
        let unit_bytes = unit_pages * layout.length * size_of::<F::Value>();
        let units_at_once = (PACKED_BYTES / unit_bytes).clamp(1, units);
        let lines = (units_at_once * unit_bytes).div_ceil(size_of::<CacheLine>());
        room.resize(room.len().max(lines), bytemuck::Zeroable::zeroed());
        let packed: &mut [F::Value] = bytemuck::cast_slice_mut(room);

        for first_unit in (0..units).step_by(units_at_once) {
            let count = units_at_once.min(units - first_unit);
            let pages = Disjoint::new(packed);
            pool.run(count * unit_pages, |task, _| {
                let (segment, head) = unit_parts(first_unit + task / unit_pages);
                let rows = segment
                    .keys
                    .clone()
                    .skip(task % unit_pages * layout.tokens)
                    .take(layout.tokens);
                // SAFETY: each page belongs to one task.
                let page = unsafe { pages.part(task * layout.length, layout.length) };
                if F::TERMS > 1 {
                    // An odd count of terms leaves half a pair, which is multiplied by zero and must be finite.
                    page.fill(F::round(0.0));
                }
                for (token, row) in rows.enumerate() {
                    let [key, value] = [keys, values].map(|columns| {
                        // Rows lie too far apart for the CPU to foresee.
                        request(
                            simd,
                            head_of(
                                columns,
                                (row + ROWS_AHEAD).min(segment.keys.end - 1),
                                head,
                                heads.size,
                            ),
                        );
                        head_of(columns, row, head, heads.size)
                    });
                    layout.write::<S, F>(simd, page, token, key, value);
                }
            });
            let packed = &*packed;
            pool.run(count * unit_blocks, |task, scratch| {
                let unit = task / unit_blocks;
                let (segment, key_head) = unit_parts(first_unit + unit);
                let first = task % unit_blocks * QUERY_BLOCK;
                let block = (first..(segment.queries.len() * group).min(first + QUERY_BLOCK)).map(
                    |index| {
                        (
                            segment.queries.start + index / group,
                            key_head * group + index % group,
                        )
                    },
                );
                let mut flash = Flash::new(simd, heads, layout, scratch);
                block
                    .clone()
                    .for_each(|(row, head)| request(simd, head_of(queries, row, head, heads.size)));
                for (row, head) in block.clone() {
                    flash.push_query::<F>(
                        head_of(queries, row, head, heads.size),
                        0..segment.keys.len(),
                    );
                }
                flash.run::<F>(|page| {
                    &packed[(unit * unit_pages + page) * layout.length..][..layout.length]
                });
                for (index, (row, head)) in block.enumerate() {
                    // SAFETY: segments do not overlap, so each head of each row belongs to one task.
                    flash.write_row(index, unsafe {
                        out.part((row * heads.query + head) * heads.size, heads.size)
                    });
                }
            });
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct CacheLine([u8; 64]);

// SAFETY: plain bytes, with no padding.
unsafe impl bytemuck::Zeroable for CacheLine {}
unsafe impl bytemuck::Pod for CacheLine {}
