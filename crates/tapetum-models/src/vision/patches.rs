//! Cutting a tile into patches, in the order that the connector wants them.
//!
//! Attention does not care about the order of its rows. So patches that are merged later, or that share a window,
//! are made neighbours here, and merging costs nothing.

use std::ops::Range;

use tapetum_kernels::{PatchSource, Pixels};
use tapetum_media::Size;

use super::pixels::PixelSettings;
use crate::Tile;

#[derive(Clone, Copy, Debug)]
pub struct PatchOrder {
    /// Patches along the side of a square that becomes one token.
    pub merge: usize,
    /// Patches along the side of the squares within a token that are merged first, or 1 if none are.
    pub first_merge: usize,
    /// Tokens along the side of an attention window.
    pub window: Option<usize>,
}

impl PatchOrder {
    pub const fn merged(merge: usize) -> Self {
        Self {
            merge,
            first_merge: 1,
            window: None,
        }
    }

    /// Squares of `first` patches a side are merged, and later squares of `second` of those.
    pub const fn merged_twice(first: usize, second: usize) -> Self {
        Self {
            first_merge: first,
            ..Self::merged(first * second)
        }
    }
}

#[derive(Default)]
pub struct PatchGrid {
    pub columns: usize,
    pub rows: usize,
    /// The row and column of each patch, in order.
    pub patches: Vec<[u32; 2]>,
    /// The range of `patches` that each attention window has.
    pub windows: Vec<Range<usize>>,
    /// For each token in this order, its index in reading order.
    pub tokens: Vec<usize>,
}

/// The row and column of each cell of a rectangle, in reading order.
fn cells(
    rows: impl Iterator<Item = usize>,
    columns: impl Iterator<Item = usize> + Clone,
) -> impl Iterator<Item = (usize, usize)> {
    rows.flat_map(move |row| columns.clone().map(move |column| (row, column)))
}

impl PatchGrid {
    /// Pixels that do not fill a patch are dropped, as a strided convolution drops them.
    pub fn new(size: Size, patch: usize, order: PatchOrder) -> Self {
        let mut grid = Self {
            columns: size.width / patch,
            rows: size.height / patch,
            ..Self::default()
        };
        // These three count tokens, not patches.
        let across = grid.columns / order.merge;
        let down = grid.rows / order.merge;
        let window = order.window.unwrap_or(across.max(down));
        for (top, left) in cells((0..down).step_by(window), (0..across).step_by(window)) {
            let first = grid.patches.len();
            let bottom = down.min(top + window);
            let right = across.min(left + window);
            for (row, column) in cells(top..bottom, left..right) {
                grid.tokens.push(row * across + column);
                grid.add_token_patches(row, column, order);
            }
            grid.windows.push(first..grid.patches.len());
        }
        grid
    }

    fn add_token_patches(&mut self, token_row: usize, token_column: usize, order: PatchOrder) {
        let side = order.first_merge;
        let starts = |token: usize| (token * order.merge..(token + 1) * order.merge).step_by(side);
        for (top, left) in cells(starts(token_row), starts(token_column)) {
            for (row, column) in cells(top..top + side, left..left + side) {
                self.patches.push([row as u32, column as u32]);
            }
        }
    }
}

/// A tile's pixels, in the form that a backend cuts into patches.
pub struct TilePixels<'a> {
    tile: &'a Tile,
    /// It is empty unless the tile is unrounded. The backend normalises 8-bit levels through a table.
    normalized: Vec<f32>,
}

impl<'a> TilePixels<'a> {
    pub fn new(tile: &'a Tile, settings: &PixelSettings) -> Self {
        let normalize =
            |(index, &level): (usize, &f32)| settings.normalize(index % 3, level.into());
        let normalized = match tile {
            Tile::Levels(_) | Tile::Frames(..) => Vec::new(),
            Tile::Unrounded(_, levels) => levels.iter().enumerate().map(normalize).collect(),
        };
        Self { tile, normalized }
    }

    pub fn source<'s>(&'s self, patches: &'s [[u32; 2]]) -> PatchSource<'s> {
        let pixels = match self.tile {
            Tile::Levels(pixels) => Pixels::Levels(pixels.values()),
            Tile::Frames(_, levels) => Pixels::Frames(levels),
            Tile::Unrounded(..) => Pixels::Values(&self.normalized),
        };
        PatchSource {
            pixels,
            width: self.tile.size().width,
            patches,
        }
    }
}
