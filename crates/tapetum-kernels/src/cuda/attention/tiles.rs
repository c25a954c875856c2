//! Cuts attention into tiles, and launches the kernel that suits each.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::pages::{Pages, Strided, padded_size};
use crate::cuda::builder::{Builder, threads_for};
use crate::cuda::card::AMPERE;
use crate::cuda::libraries::{Address, NULL};
use crate::cuda::memory::values;
use crate::cuda::program::{Kernel, Module, Values, words};
use crate::{ChosenGroups, DType, Heads};

/// The most slots in a tile of `attend_decode`. A slot is one query head of one row.
const DECODE_SLOTS: usize = 16;
/// The most slots in a tile of `attend_flash` or `attend_plain`.
const FLASH_SLOTS: usize = 64;
/// In decode, each of the four warps of `attend_plain` gets only one slot, so that more blocks run.
const PLAIN_DECODE_SLOTS: usize = 4;
/// The number of blocks of `attend_decode` that a multiprocessor runs at once.
const DECODE_BLOCKS: usize = 3;
/// The most blocks among which one tile's keys are split, as in flash decoding. Each block's part
/// is a *share*.
const MAX_SHARES: usize = 16;

/// The module of tensor-core kernels for heads of `size`. Returns `None` for heads that only the
/// plain kernel takes.
pub fn flash_module(capability: u32, dtype: DType, size: usize) -> Option<Module> {
    // The queries and the sums of the widest heads take 192 registers, which leaves a T4 none to
    // copy through.
    let largest = if capability < AMPERE { 128 } else { 256 };
    if dtype == DType::F32 || size > largest {
        return None;
    }
    Some(Module::Flash(padded_size(dtype, size)))
}

/// This mirrors `Tile` in `kernels/pages.cuh`.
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
pub struct Run {
    pub rows: Range<usize>,
    /// Where its pages start in [`Attention::tables`].
    pub table: usize,
    /// The tokens that each row sees, unless [`Attention::visible`] narrows them.
    pub tokens: Range<usize>,
}

/// The operands of attention over keys and values that are already in pages.
pub struct Attention<'a> {
    pub heads: Heads,
    pub queries: Strided,
    pub pages: Pages,
    /// The page tables of all the runs, end to end. It is null if the pages are in order.
    pub tables: Address,
    /// The tokens that each row sees.
    pub visible: Option<&'a [Range<usize>]>,
    pub chosen: Option<ChosenGroups<'a>>,
    pub out: Strided,
    /// Scratch memory for the partial results of a tile's shares.
    pub spare: Range<Address>,
}

impl Attention<'_> {
    /// Each run's last tiles come first, since under a causal mask they have the most work.
    fn tiles<'r>(&self, runs: impl Iterator<Item = &'r Run>, tile_slots: usize) -> Vec<Tile> {
        let mut tiles = Vec::new();
        for run in runs {
            let num_slots = run.rows.len() * self.heads.group_size();
            for first in (0..num_slots).step_by(tile_slots).rev() {
                let slots = first..num_slots.min(first + tile_slots);
                tiles.push(self.tile(run, slots));
            }
        }
        tiles
    }

    fn tile(&self, run: &Run, slots: Range<usize>) -> Tile {
        let group_size = self.heads.group_size();
        let first_row = run.rows.start + slots.start / group_size;
        let end_row = run.rows.start + slots.end.div_ceil(group_size);
        let seen = match self.visible {
            Some(visible) => hull(&visible[first_row..end_row]),
            None => run.tokens.clone(),
        };
        assert!(
            !seen.is_empty() && seen.end <= run.tokens.end,
            "a row sees some of its own pages, and no others"
        );
        Tile {
            first_row: run.rows.start as u32,
            first_slot: slots.start as u32,
            slots: slots.len() as u32,
            table: run.table as u32,
            first_token: seen.start as u32,
            end_token: seen.end as u32,
        }
    }

    /// The label under which layers share their list of tiles. It is the address of `visible`,
    /// since layers that have the same mask are given the very same slice.
    fn label(&self) -> usize {
        self.visible.map_or(0, |visible| visible.as_ptr().addr())
    }

    /// The arguments that `ATTENTION` declares in `kernels/pages.cuh`.
    fn arguments(&self, tiles: Address, visible: Address) -> Vec<u64> {
        words![
            self.queries.values,
            self.queries.stride,
            self.pages.first,
            self.pages.stride,
            tiles,
            self.tables,
            visible,
            self.heads.group_size(),
            self.heads.size,
            self.heads.scale * LOG2_E,
            self.out.values,
            self.out.stride
        ]
    }
}

/// The smallest range that contains all of `ranges`.
fn hull(ranges: &[Range<usize>]) -> Range<usize> {
    ranges
        .iter()
        .cloned()
        .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
        .unwrap_or_default()
}

impl Builder {
    /// Short runs go to the decode kernel, which is made for reading the cache. The others go to
    /// the flash kernel, which is made for arithmetic. Without the tensor cores, or with chosen
    /// groups, all go to the plain kernel.
    pub(super) fn attention(&mut self, attention: &Attention<'_>, runs: &[Run]) {
        let heads = attention.heads;
        let visible = self.visible_list(attention, runs);
        let module = flash_module(self.card.capability, self.dtype, heads.size);
        let (Some(module), None) = (module, attention.chosen) else {
            let is_decode = runs.iter().all(|run| run.rows.len() == 1);
            let slots = if is_decode {
                PLAIN_DECODE_SLOTS
            } else {
                FLASH_SLOTS
            };
            let tiles = attention.tiles(runs.iter(), slots);
            self.attend_long_runs(attention, &tiles, visible, None);
            return;
        };
        let is_short =
            |run: &Run| run.rows.len() == 1 || run.rows.len() * heads.group_size() < FLASH_SLOTS;
        let short_tiles = attention.tiles(runs.iter().filter(|run| is_short(run)), DECODE_SLOTS);
        self.attend_short_runs(attention, &short_tiles, visible, module);
        let long_tiles = attention.tiles(runs.iter().filter(|run| !is_short(run)), FLASH_SLOTS);
        self.attend_long_runs(attention, &long_tiles, visible, Some(module));
    }

    /// Uploads the range that each row sees. Returns null if the tiles already say it, as they do
    /// when every run has one row.
    fn visible_list(&mut self, attention: &Attention<'_>, runs: &[Run]) -> Address {
        let Some(visible) = attention.visible else {
            return NULL;
        };
        if runs.iter().all(|run| run.rows.len() <= 1) {
            return NULL;
        }
        let bounds: Vec<[u32; 2]> = visible
            .iter()
            .map(|seen| [seen.start as u32, seen.end as u32])
            .collect();
        self.list(&bounds)
    }

    /// Launches the flash kernel of `module`, or the plain kernel if there is no module.
    fn attend_long_runs(
        &mut self,
        attention: &Attention<'_>,
        tiles: &[Tile],
        visible: Address,
        module: Option<Module>,
    ) {
        if tiles.is_empty() {
            return;
        }
        let heads = attention.heads;
        let tile_list = self.repeated_list(attention.label(), tiles);
        let mut arguments = attention.arguments(tile_list, visible);
        let kernel = match module {
            Some(module) => Kernel {
                module,
                name: "attend_flash",
            },
            None => {
                arguments.extend(words![padded_size(self.dtype, heads.size)]);
                arguments.extend(match attention.chosen {
                    Some(ChosenGroups { numbers, group }) => {
                        words![values(numbers), numbers.width(), group]
                    }
                    None => words![Values::NULL, 0_usize, 0_usize],
                });
                "attend_plain".into()
            }
        };
        // A warp of 32 threads has 16 slots.
        let threads = 2 * FLASH_SLOTS;
        self.launch(
            kernel,
            [tiles.len(), heads.key_value, 1],
            threads,
            arguments,
        );
    }

    /// Launches the decode kernel, and then joins each tile's shares if there are several.
    fn attend_short_runs(
        &mut self,
        attention: &Attention<'_>,
        tiles: &[Tile],
        visible: Address,
        module: Module,
    ) {
        let Some(max_slots) = tiles.iter().map(|tile| tile.slots as usize).max() else {
            return;
        };
        let heads = attention.heads;
        let partials = attention.spare.start;
        let kernel = |name| Kernel { module, name };
        let shares = self.num_shares(attention, tiles.len());
        let tile_list = self.repeated_list(attention.label(), tiles);

        let mut arguments = attention.arguments(tile_list, visible);
        arguments.extend(words![partials]);
        let grid = [tiles.len(), heads.key_value, shares];
        // This is `32 * DECODE_WARPS` in `kernels/flash_decode.cuh`.
        let threads = if padded_size(self.dtype, heads.size) > 128 {
            64
        } else {
            128
        };
        self.launch(kernel("attend_decode"), grid, threads, arguments);

        if shares > 1 {
            let arguments = words![
                partials,
                shares,
                tile_list,
                heads.group_size(),
                heads.size,
                attention.out.values,
                attention.out.stride
            ];
            let grid = [tiles.len(), heads.key_value, max_slots];
            let threads = threads_for(heads.size, 256);
            self.launch(kernel("join_shares"), grid, threads, arguments);
        }
    }

    /// Chooses enough shares for each tile to fill the card. The number does not depend on any
    /// sequence's length, so a graph can be replayed.
    fn num_shares(&self, attention: &Attention<'_>, num_tiles: usize) -> usize {
        let blocks_per_share = num_tiles * attention.heads.key_value;
        let to_fill_card = DECODE_BLOCKS * self.card.multiprocessors / blocks_per_share;
        // A slot's partial result is its sums, its largest score and its total weight.
        let padded = padded_size(self.dtype, attention.heads.size);
        let partial_bytes = (padded + 2) * size_of::<f32>();
        let spare_bytes = (attention.spare.end - attention.spare.start) as usize;
        let that_fit = spare_bytes / (blocks_per_share * DECODE_SLOTS * partial_bytes);
        to_fill_card.min(that_fit).clamp(1, MAX_SHARES)
    }
}
