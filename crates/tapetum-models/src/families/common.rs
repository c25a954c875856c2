//! Small steps that unrelated families share.

use std::ops::RangeInclusive;

use anyhow::Result;
use tapetum_media::Size;

use crate::checkpoint::Settings;

/// Returns how many of a tower's `stored` layers run. `key` is a Python index into the tower's hidden states, which are
/// the embeddings and then each layer's output.
pub fn layers_up_to(settings: &Settings, key: &str, default: i64, stored: usize) -> Result<usize> {
    let Ok(mut index) = settings.or(key, default) else {
        return Err(settings.unsupported(key));
    };
    let states = stored as i64 + 1;
    if index < 0 {
        index += states;
    }
    if !(0..states).contains(&index) {
        return Err(settings.unsupported(key));
    }
    Ok(index as usize)
}

/// Returns every grid of `tiles` tiles, as columns and rows, the narrowest first.
pub fn grids_of(tiles: usize) -> impl Iterator<Item = Size> {
    (1..=tiles)
        .filter(move |&columns| tiles.is_multiple_of(columns))
        .map(move |columns| Size::new(columns, tiles / columns))
}

/// Returns the columns and rows of square tiles whose shape is nearest to the picture's, or one tile if `counts` is
/// empty.
pub fn nearest_grid(size: Size, tile_side: usize, counts: RangeInclusive<usize>) -> Size {
    let mut best = Size::square(1);
    let mut best_gap = f64::INFINITY;
    for grid in counts.flat_map(grids_of) {
        let gap = (aspect_ratio(size) - aspect_ratio(grid)).abs();
        // Among equally near shapes, a larger grid wins if the picture has over half of its pixels.
        let fills_half = 2 * size.pixels() > tile_side * tile_side * grid.pixels();
        if gap < best_gap || (gap == best_gap && fills_half) {
            best = grid;
            best_gap = gap;
        }
    }
    best
}

pub fn aspect_ratio(size: Size) -> f64 {
    size.width as f64 / size.height as f64
}

pub fn longer_side(size: Size) -> usize {
    size.width.max(size.height)
}
