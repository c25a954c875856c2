//! The one geometric step that every family's preprocessing is made of.

use std::ops::Range;

use crate::resize::{Arithmetic, Filter, resize};
use crate::rgb::Rgb;
use crate::size::Size;

/// This step scales a picture, and then takes a window of it. A window inside is a crop; one that
/// reaches outside is padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reframe {
    pub scaled: Size,
    pub filter: Filter,
    pub arithmetic: Arithmetic,
    /// The window's corner, counted from that of the scaled picture.
    pub left: isize,
    pub top: isize,
    pub window: Size,
    /// The colour of the padding.
    pub fill: [u8; 3],
}

impl Reframe {
    pub fn resize(to: Size, filter: Filter) -> Self {
        Self {
            scaled: to,
            filter,
            arithmetic: Arithmetic::Pillow,
            left: 0,
            top: 0,
            window: to,
            fill: [0; 3],
        }
    }

    /// Puts the scaled picture in the middle of a larger window. An odd pixel of padding goes to
    /// the right or below.
    pub fn centred(scaled: Size, filter: Filter, window: Size, fill: [u8; 3]) -> Self {
        let before = |inner: usize, outer: usize| -(((outer - inner) / 2) as isize);
        Self {
            scaled,
            filter,
            arithmetic: Arithmetic::Pillow,
            left: before(scaled.width, window.width),
            top: before(scaled.height, window.height),
            window,
            fill,
        }
    }

    pub fn crop(whole: Size, left: usize, top: usize, window: Size) -> Self {
        Self {
            left: left as isize,
            top: top as isize,
            window,
            ..Self::resize(whole, Filter::Nearest)
        }
    }
}

/// Returns the part of `0..whole` that a window of `length` from `start` covers.
fn overlap(start: isize, length: usize, whole: usize) -> Range<usize> {
    let inside = |edge: isize| edge.clamp(0, whole as isize) as usize;
    inside(start)..inside(start + length as isize)
}

impl Rgb {
    /// This equals Pillow's `resize` followed by a crop or a paste, but computes only what the
    /// window shows.
    pub fn reframe(&self, step: &Reframe) -> Self {
        let columns = overlap(step.left, step.window.width, step.scaled.width);
        let rows = overlap(step.top, step.window.height, step.scaled.height);
        let shown_size = Size::new(columns.len(), rows.len());
        let scale = || {
            resize(
                self,
                step.scaled,
                step.filter,
                step.arithmetic,
                columns,
                rows,
            )
        };
        if shown_size == step.window {
            return scale();
        }
        let mut values = step.fill.repeat(step.window.pixels());
        if shown_size.pixels() > 0 {
            let shown = scale();
            let left_padding = (-step.left).max(0) as usize;
            let top_padding = (-step.top).max(0) as usize;
            for y in 0..shown_size.height {
                let row = shown.row(y);
                let first_pixel = (top_padding + y) * step.window.width + left_padding;
                values[first_pixel * 3..][..row.len()].copy_from_slice(row);
            }
        }
        Self::new(step.window, values)
    }
}
