//! Cutting a tile into patches, in the order that the connector wants them.
//!
//! Attention does not care about the order of its rows. So patches that are merged later, or that share a window,
//! are made neighbours here, and merging costs nothing.

use std::ops::Range;

use tapetum_kernels::{PatchSource, Pixels};
use tapetum_media::Size;

use super::PixelSettings;
use crate::Tile;

#[derive(Clone, Copy, Debug)]
pub struct PatchOrder {
    /// Patches along the side of a square that becomes one token.
    pub merge: usize,
    /// Tokens along the side of an attention window.
    pub window: Option<usize>,
}

impl PatchOrder {
    pub const fn merged(merge: usize) -> Self {
        Self {
            merge,
            window: None,
        }
    }
}

#[derive(Default)]
pub struct PatchGrid {
    pub columns: usize,
    pub rows: usize,
    /// The row and column of each patch, in order.
    pub patches: Vec<[u32; 2]>,
    /// Ranges of `patches`.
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
    pub fn new(size: Size, patch: usize, PatchOrder { merge, window }: PatchOrder) -> Self {
        let mut grid = Self {
            columns: size.width / patch,
            rows: size.height / patch,
            ..Self::default()
        };
        let (across, down) = (grid.columns / merge, grid.rows / merge);
        let side = window.unwrap_or(across.max(down));
        for (top, left) in cells((0..down).step_by(side), (0..across).step_by(side)) {
            let first = grid.patches.len();
            for (row, column) in cells(top..down.min(top + side), left..across.min(left + side)) {
                grid.tokens.push(row * across + column);
                let square = cells(
                    row * merge..(row + 1) * merge,
                    column * merge..(column + 1) * merge,
                );
                grid.patches
                    .extend(square.map(|(row, column)| [row as u32, column as u32]));
            }
            grid.windows.push(first..grid.patches.len());
        }
        grid
    }
}

/// A tile's pixels, in the form that a backend cuts into patches.
pub struct TilePixels<'a> {
    tile: &'a Tile,
    /// Only for a tile whose levels are not whole numbers.
    normalized: Vec<f32>,
}

impl<'a> TilePixels<'a> {
    pub fn new(tile: &'a Tile, settings: &PixelSettings) -> Self {
        let unrounded = if let Tile::Unrounded(_, levels) = tile {
            &levels[..]
        } else {
            &[]
        };
        let normalized = unrounded
            .iter()
            .enumerate()
            .map(|(at, &level)| settings.normalize(at % 3, level.into()));
        Self {
            tile,
            normalized: normalized.collect(),
        }
    }

    pub fn source<'s>(&'s self, patches: &'s [[u32; 2]]) -> PatchSource<'s> {
        let pixels = match self.tile {
            Tile::Levels(pixels) => Pixels::Levels(pixels.values()),
            Tile::Unrounded(..) => Pixels::Values(&self.normalized),
        };
        PatchSource {
            pixels,
            width: self.tile.size().width,
            patches,
        }
    }
}
