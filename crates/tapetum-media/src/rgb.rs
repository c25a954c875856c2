//! Decoded pixels, and the one geometric step that every family's preprocessing is made of.

use std::ops::Range;

use crate::Filter;
use crate::resize::resize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub const fn new(width: usize, height: usize) -> Self {
        Self { width, height }
    }

    pub const fn square(side: usize) -> Self {
        Self::new(side, side)
    }

    pub fn pixels(self) -> usize {
        self.width * self.height
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

/// Scales a picture, then takes a window of it. A window inside is a crop; one that reaches outside is padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reframe {
    pub scaled: Size,
    pub filter: Filter,
    pub left: isize,
    pub top: isize,
    pub window: Size,
    pub fill: [u8; 3],
}

impl Reframe {
    pub fn resize(to: Size, filter: Filter) -> Self {
        Self {
            scaled: to,
            filter,
            left: 0,
            top: 0,
            window: to,
            fill: [0; 3],
        }
    }

    /// In the middle of a larger window. An odd pixel of padding goes to the right or below.
    pub fn centred(scaled: Size, filter: Filter, window: Size, fill: [u8; 3]) -> Self {
        let before = |inner: usize, outer: usize| -(((outer - inner) / 2) as isize);
        Self {
            scaled,
            filter,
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

/// Rows of interleaved 8-bit red, green and blue.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Rgb {
    size: Size,
    values: Vec<u8>,
}

impl Rgb {
    pub fn new(size: Size, values: Vec<u8>) -> Self {
        assert_eq!(values.len(), size.pixels() * 3);
        Self { size, values }
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn values(&self) -> &[u8] {
        &self.values
    }

    pub fn row(&self, y: usize) -> &[u8] {
        &self.values[y * self.size.width * 3..][..self.size.width * 3]
    }

    /// Equals Pillow's `resize` followed by a crop or a paste, but computes only what the window shows.
    pub fn reframe(&self, step: &Reframe) -> Self {
        let overlap = |start: isize, length: usize, whole: usize| -> Range<usize> {
            let inside = |edge: isize| edge.clamp(0, whole as isize) as usize;
            inside(start)..inside(start + length as isize)
        };
        let columns = overlap(step.left, step.window.width, step.scaled.width);
        let rows = overlap(step.top, step.window.height, step.scaled.height);
        if Size::new(columns.len(), rows.len()) == step.window {
            return resize(self, step.scaled, step.filter, columns, rows);
        }
        let mut values = step.fill.repeat(step.window.pixels());
        if !columns.is_empty() && !rows.is_empty() {
            let shown = resize(self, step.scaled, step.filter, columns, rows);
            let (left, top) = ((-step.left).max(0) as usize, (-step.top).max(0) as usize);
            for y in 0..shown.size.height {
                values[((top + y) * step.window.width + left) * 3..][..shown.size.width * 3]
                    .copy_from_slice(shown.row(y));
            }
        }
        Self::new(step.window, values)
    }
}
