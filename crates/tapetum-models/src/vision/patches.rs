//! Cutting a tile into patches, in the order that the connector wants them.
//!
//! Attention does not care about the order of its rows. So patches that are merged later, or that share a window,
//! are made neighbours here, and merging costs nothing.

use std::ops::Range;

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
        Self { merge, window: None }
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
        let mut grid = Self { columns: size.width / patch, rows: size.height / patch, ..Self::default() };
        let (across, down) = (grid.columns / merge, grid.rows / merge);
        let side = window.unwrap_or(across.max(down));
        for (top, left) in cells((0..down).step_by(side), (0..across).step_by(side)) {
            let first = grid.patches.len();
            for (row, column) in cells(top..down.min(top + side), left..across.min(left + side)) {
                grid.tokens.push(row * across + column);
                let square = cells(row * merge..(row + 1) * merge, column * merge..(column + 1) * merge);
                grid.patches.extend(square.map(|(row, column)| [row as u32, column as u32]));
            }
            grid.windows.push(first..grid.patches.len());
        }
        grid
    }

    /// Appends one row a patch, laid out as a convolution's kernel is: channel, frame, row, column. A model that
    /// also reads video takes a still picture as several equal `frames`.
    pub fn extract(&self, tile: &Tile, settings: &PixelSettings, patch: usize, frames: usize, out: &mut Vec<f32>) {
        let tables: [[f32; 256]; 3] =
            std::array::from_fn(|channel| std::array::from_fn(|level| settings.normalize(channel, level as f64)));
        for &[row, column] in &self.patches {
            let (top, left) = (row as usize * patch, column as usize * patch);
            for (channel, _) in cells(0..3, 0..frames) {
                for y in top..top + patch {
                    let line = (y * tile.size().width + left..).take(patch).map(|pixel| pixel * 3 + channel);
                    match tile {
                        Tile::Levels(pixels) => {
                            out.extend(line.map(|index| tables[channel][usize::from(pixels.values()[index])]))
                        }
                        Tile::Unrounded(_, levels) => {
                            out.extend(line.map(|index| settings.normalize(channel, levels[index].into())))
                        }
                    }
                }
            }
        }
    }
}
