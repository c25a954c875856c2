//! Cuts attention into tiles, and picks their kernels. `kernels/pages.cuh` describes pages, slots
//! and tiles.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::builder::{Builder, threads_for};
use super::card::AMPERE;
use super::libraries::Address;
use super::memory::{Buffer, values};
use super::program::{Command, Kernel, Module, Values, words};
use crate::{Columns, DType, Fused, Heads, KvCache, Matrix, PAGE_TOKENS, PagedBatch, Segment};

const LARGEST_HEAD: usize = 512;
/// What heads are padded to for the tensor cores.
pub const FLASH_HEADS: [usize; 6] = [64, 80, 96, 112, 128, 256];
/// The slots in a tile of `attend_decode`, and in one of `attend_flash` or `attend_plain`.
const DECODE_SLOTS: usize = 16;
const FLASH_SLOTS: usize = 64;
/// The blocks of `attend_decode` that a processor runs at once, and the most that share a tile.
const DECODE_BLOCKS: usize = 3;
const MAX_SHARES: usize = 16;

fn padded_size(dtype: DType, size: usize) -> usize {
    let for_tensor_cores = FLASH_HEADS
        .into_iter()
        .find(|&padded| dtype != DType::F32 && size <= padded);
    for_tensor_cores.unwrap_or(size.next_multiple_of(8))
}

/// `None` for heads that only the plain kernel takes.
pub fn flash_module(capability: u32, dtype: DType, size: usize) -> Option<Module> {
    // The queries and the sums of the widest heads take 192 registers, which leaves a T4 none to
    // copy through.
    let largest = if capability < AMPERE { 128 } else { 256 };
    (dtype != DType::F32 && size <= largest).then(|| Module::Flash(padded_size(dtype, size)))
}

/// The values that one key head has in a page.
pub fn head_page(dtype: DType, size: usize) -> usize {
    2 * PAGE_TOKENS * padded_size(dtype, size)
}

/// `Tile` in `kernels/pages.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    first_row: u32,
    first_slot: u32,
    slots: u32,
    table: u32,
    first_token: u32,
    end_token: u32,
}

/// Consecutive rows that read the same pages.
struct Run {
    rows: Range<usize>,
    /// Where its pages start in the tables.
    table: usize,
    /// What each row sees, unless the attention has a list of that.
    tokens: Range<usize>,
}

/// The start of some columns, and the values from one row to the next.
#[derive(Clone, Copy)]
struct Strided {
    values: Values,
    stride: usize,
}

impl Strided {
    fn of(Columns { matrix, first }: Columns<'_>) -> Self {
        Self {
            values: values(matrix).skip(first),
            stride: matrix.width(),
        }
    }

    fn skip(self, columns: usize) -> Self {
        Self {
            values: self.values.skip(columns),
            ..self
        }
    }
}

#[derive(Clone, Copy)]
struct Pages {
    first: Address,
    /// The values from one page to the next.
    stride: usize,
}

struct Attention<'a> {
    heads: Heads,
    queries: Strided,
    pages: Pages,
    /// Null if the pages are in order.
    tables: Address,
    /// What each row sees.
    visible: Option<&'a [Range<usize>]>,
    out: Strided,
    /// Where the partial results of a tile's shares may go.
    spare: Range<Address>,
}

impl Attention<'_> {
    /// The last of each run come first, since under a causal mask they have the most work.
    fn tiles<'r>(&self, runs: impl Iterator<Item = &'r Run>, tile_slots: usize) -> Vec<Tile> {
        let group = self.heads.query / self.heads.key_value;
        let mut tiles = Vec::new();
        for Run {
            rows,
            table,
            tokens,
        } in runs
        {
            for first_slot in (0..rows.len() * group).step_by(tile_slots).rev() {
                let slots = tile_slots.min(rows.len() * group - first_slot);
                let own_rows = rows.start + first_slot / group
                    ..rows.start + (first_slot + slots).div_ceil(group);
                let seen = self
                    .visible
                    .map_or(tokens.clone(), |visible| hull(&visible[own_rows]));
                assert!(
                    !seen.is_empty() && seen.end <= tokens.end,
                    "a row sees some of its own pages, and no others"
                );
                tiles.push(Tile {
                    first_row: rows.start as u32,
                    first_slot: first_slot as u32,
                    slots: slots as u32,
                    table: *table as u32,
                    first_token: seen.start as u32,
                    end_token: seen.end as u32,
                });
            }
        }
        tiles
    }

    /// Layers that have the same mask are given the very same list of what is visible.
    fn label(&self) -> usize {
        self.visible.map_or(0, |visible| visible.as_ptr().addr())
    }
}

fn hull(ranges: &[Range<usize>]) -> Range<usize> {
    ranges
        .iter()
        .cloned()
        .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
        .unwrap_or_default()
}

impl Builder {
    pub fn rotate(&mut self, matrix: &Matrix, heads: usize, angles: &Matrix) {
        let size = angles.width();
        assert!(matrix.rows() == angles.rows() && heads * size <= matrix.width());
        let arguments = words![values(matrix), matrix.width(), heads, size, values(angles)];
        self.launch(
            "rotate",
            [matrix.rows(), 1, 1],
            threads_for(heads * size.div_ceil(16), 512),
            arguments,
        );
    }

    /// Rotates `fused` first, if it has angles. Row `r` goes to place `places[r]` of the pages, or
    /// to place `r`.
    fn store_keys(
        &mut self,
        rows: usize,
        fused: Option<&Fused<'_>>,
        sources: [Strided; 2],
        heads: Heads,
        places: Address,
        pages: Pages,
    ) {
        assert!(heads.size <= LARGEST_HEAD);
        let mut of_rotation = words![Values::NULL, 0_usize, Values::NULL];
        let mut rotated_heads = 0;
        if let Some(Fused {
            matrix,
            angles: Some(angles),
            ..
        }) = fused
        {
            assert_eq!((angles.rows(), angles.width()), (rows, heads.size));
            rotated_heads = heads.query + heads.key_value;
            of_rotation = words![values(matrix), rotated_heads, values(angles)];
        }
        // Eight rows of a block write whole lines of a page, but few rows are done sooner by a
        // block each.
        let row_shift: usize = if rows > 2 * self.card.processors {
            3
        } else {
            0
        };
        let padded = padded_size(self.dtype, heads.size);
        let [keys, values] = sources;
        let of_keys = words![
            keys.values,
            keys.stride,
            values.values,
            values.stride,
            rows,
            row_shift,
            places,
            heads.key_value,
            heads.size,
            padded,
            pages.first,
            pages.stride,
        ];
        let pieces = (rotated_heads * heads.size.div_ceil(16)).max(heads.key_value * padded / 8);
        let grid = [rows.div_ceil(1 << row_shift), 1, 1];
        self.launch(
            "store_keys",
            grid,
            threads_for(pieces << row_shift, 512),
            [of_rotation, of_keys].concat(),
        );
    }

    /// `ATTENTION` in `kernels/pages.cuh`.
    fn attention_arguments(
        &mut self,
        attention: &Attention<'_>,
        tiles: Address,
        visible: Address,
    ) -> Vec<u64> {
        let Attention {
            heads,
            queries,
            pages,
            tables,
            out,
            ..
        } = *attention;
        let group = heads.query / heads.key_value;
        words![
            queries.values,
            queries.stride,
            pages.first,
            pages.stride,
            tiles,
            tables,
            visible,
            group,
            heads.size,
            heads.scale * LOG2_E,
            out.values,
            out.stride,
        ]
    }

    /// Short runs go to the kernel that is made for reading the cache, and the others to one that
    /// is made for arithmetic.
    fn attention(&mut self, attention: &Attention<'_>, runs: &[Run]) {
        let heads = attention.heads;
        let padded = padded_size(self.dtype, heads.size);
        let slots_of = |run: &Run| run.rows.len() * (heads.query / heads.key_value);
        // A tile of one row says itself what that row sees.
        let visible = match attention.visible {
            Some(visible) if runs.iter().any(|run| run.rows.len() > 1) => self.list(
                &visible
                    .iter()
                    .map(|seen| [seen.start as u32, seen.end as u32])
                    .collect::<Vec<_>>(),
            ),
            _ => 0,
        };
        let module = flash_module(self.card.capability, self.dtype, heads.size);
        let is_short =
            |run: &&Run| module.is_some() && (run.rows.len() == 1 || slots_of(run) < FLASH_SLOTS);
        if let Some(module) = module {
            self.attend_short_runs(
                attention,
                &attention.tiles(runs.iter().filter(is_short), DECODE_SLOTS),
                visible,
                module,
            );
        }

        let long = runs.iter().filter(|run| !is_short(run));
        let kernel = module.map_or("attend_plain".into(), |module| Kernel {
            module,
            name: "attend_flash",
        });
        let tiles = attention.tiles(long, FLASH_SLOTS);
        if tiles.is_empty() {
            return;
        }
        let list = self.repeated_list(attention.label(), &tiles);
        let mut arguments = self.attention_arguments(attention, list, visible);
        if module.is_none() {
            arguments.extend(words![padded]);
        }
        // A warp has 16 slots.
        self.launch(
            kernel,
            [tiles.len(), heads.key_value, 1],
            2 * FLASH_SLOTS,
            arguments,
        );
    }

    fn attend_short_runs(
        &mut self,
        attention: &Attention<'_>,
        tiles: &[Tile],
        visible: Address,
        module: Module,
    ) {
        let Some(most_slots) = tiles.iter().map(|tile| tile.slots as usize).max() else {
            return;
        };
        let Attention {
            heads,
            out,
            ref spare,
            ..
        } = *attention;
        let padded = padded_size(self.dtype, heads.size);
        let kernel = |name| Kernel { module, name };

        // Enough blocks to fill the card. The number does not depend on any length, so a graph can
        // be replayed.
        let blocks = tiles.len() * heads.key_value;
        let room = (spare.end - spare.start) as usize / (blocks * DECODE_SLOTS * 4 * (padded + 2));
        let shares = (DECODE_BLOCKS * self.card.processors / blocks)
            .min(room)
            .clamp(1, MAX_SHARES);
        let list = self.repeated_list(attention.label(), tiles);
        let arguments = [
            self.attention_arguments(attention, list, visible),
            words![spare.start],
        ]
        .concat();
        let threads = if padded > 128 { 64 } else { 128 };
        self.launch(
            kernel("attend_decode"),
            [tiles.len(), heads.key_value, shares],
            threads,
            arguments,
        );
        if shares > 1 {
            let group = heads.query / heads.key_value;
            let arguments = words![
                spare.start,
                shares,
                list,
                group,
                heads.size,
                out.values,
                out.stride
            ];
            let grid = [tiles.len(), heads.key_value, most_slots];
            self.launch(
                kernel("join_shares"),
                grid,
                threads_for(heads.size, 256),
                arguments,
            );
        }
    }

    /// Packs as many heads' keys at a time as the scratch buffer holds. `fused` is what the inputs
    /// are columns of, if they are of one matrix.
    pub fn attend(
        &mut self,
        inputs: [Columns<'_>; 3],
        mut fused: Option<&Fused<'_>>,
        heads: Heads,
        segments: &[Segment],
        out: &Matrix,
    ) {
        let key_rows = inputs[1].matrix.rows().min(inputs[2].matrix.rows());
        assert!(
            segments
                .iter()
                .all(|segment| segment.queries.end <= out.rows() && segment.keys.end <= key_rows)
        );
        let run = |segment: &Segment| Run {
            rows: segment.queries.clone(),
            table: 0,
            tokens: segment.keys.clone(),
        };
        let runs: Vec<Run> = segments.iter().map(run).collect();
        let head_page = head_page(self.dtype, heads.size);
        let head_bytes = key_rows.div_ceil(PAGE_TOKENS).max(1) * head_page * self.dtype.bytes();
        let scratch =
            self.scratch.sums.address..self.scratch.sums.address + self.scratch.sums.bytes as u64;
        let at_once = self.scratch.sums.bytes / head_bytes;
        assert!(
            at_once > 0,
            "one head of {key_rows} keys does not fit this card's scratch memory"
        );

        if runs.iter().map(|run| run.rows.len()).sum::<usize>() < out.rows() {
            let out_bytes = out.rows() * out.width() * values(out).dtype().bytes();
            self.push(Command::Zero {
                to: values(out).address,
                bytes: out_bytes,
            });
        }
        if at_once < heads.key_value
            && let Some(Fused {
                matrix,
                angles: Some(angles),
                ..
            }) = fused.take()
        {
            self.rotate(matrix, heads.query + heads.key_value, angles);
        }
        let [queries, keys, values] = inputs.map(Strided::of);
        let out = Strided::of(Columns {
            matrix: out,
            first: 0,
        });
        let group = heads.query / heads.key_value;
        for first in (0..heads.key_value).step_by(at_once) {
            let count = at_once.min(heads.key_value - first);
            let heads = Heads {
                query: count * group,
                key_value: count,
                ..heads
            };
            let skipped = first * heads.size;
            let pages = Pages {
                first: scratch.start,
                stride: count * head_page,
            };
            self.store_keys(
                key_rows,
                fused,
                [keys.skip(skipped), values.skip(skipped)],
                heads,
                0,
                pages,
            );
            let attention = Attention {
                heads,
                queries: queries.skip(skipped * group),
                pages,
                tables: 0,
                visible: None,
                out: out.skip(skipped * group),
                spare: scratch.start + (count * head_bytes) as u64..scratch.end,
            };
            self.attention(&attention, &runs);
        }
    }

    pub fn attend_paged(
        &mut self,
        fused: &Fused<'_>,
        batch: PagedBatch<'_>,
        cache: &KvCache,
        layer: usize,
        out: &Matrix,
    ) {
        let mut runs = Vec::new();
        let mut tables: Vec<u32> = Vec::new();
        let mut places: Vec<u32> = Vec::new();
        for run in batch.runs {
            runs.push(Run {
                rows: run.rows.clone(),
                table: tables.len(),
                tokens: 0..run.pages.len() * PAGE_TOKENS,
            });
            tables.extend(run.pages);
            let place = |token: usize| {
                run.pages[token / PAGE_TOKENS] * PAGE_TOKENS as u32 + (token % PAGE_TOKENS) as u32
            };
            places.extend((run.start..run.start + run.rows.len()).map(place));
        }
        assert!(
            places.len() == fused.matrix.rows()
                && tables.iter().all(|&page| (page as usize) < cache.pages)
        );

        let heads = fused.heads;
        let in_layer = heads.key_value * head_page(self.dtype, heads.size);
        let pages = Pages {
            first: cache.storage.get::<Buffer>().address
                + (layer * in_layer * self.dtype.bytes()) as u64,
            stride: cache.shape.layers * in_layer,
        };
        let [queries, keys, values] = fused.columns().map(Strided::of);
        let places = self.repeated_list(0, &places);
        self.store_keys(
            out.rows(),
            Some(fused),
            [keys, values],
            heads,
            places,
            pages,
        );
        let attention = Attention {
            heads,
            queries,
            pages,
            tables: self.page_tables(&tables),
            visible: Some(batch.visible),
            out: Strided::of(Columns {
                matrix: out,
                first: 0,
            }),
            spare: self.scratch.sums.address
                ..self.scratch.sums.address + self.scratch.sums.bytes as u64,
        };
        self.attention(&attention, &runs);
    }
}
