//! Scales a whole picture to a grid of tokens near its own size, as the processors' `smart_resize` does.

use anyhow::Result;
use tapetum_media::{Filter, Reframe, Size};

use crate::checkpoint::Settings;
use crate::options::{LONGEST_EDGE, MAX_PIXELS, MIN_PIXELS, SHORTEST_EDGE};
use crate::{GridPositions, Layout, LayoutOptions};

/// What becomes of a side that is shorter than one token. The processors differ in this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShortSide {
    /// It is rounded like any other, so the picture may count as having no area.
    Rounded,
    /// It counts as one token when the area is compared with its bounds.
    CountsAsOneToken,
    /// The picture is first enlarged until its height is one token, and then until its width is. Each step rounds.
    EnlargedAndRounded,
    /// The picture is first enlarged until the side is one token, and both sides are truncated.
    EnlargedAndTruncated,
}

#[derive(Clone, Copy, Debug)]
pub struct SmartResize {
    /// The pixels along the side of one token.
    pub token_side: usize,
    pub min_pixels: usize,
    pub max_pixels: usize,
    /// The two bounds count each of a picture's pixels this many times.
    pub frames: usize,
    pub short_side: ShortSide,
    /// The workspace holds a tile of this many tokens.
    pub capacity: usize,
}

impl SmartResize {
    /// Reads the bounds on the area, with those of `self` as the defaults, and raises the capacity to fit them.
    pub fn read(self, image: &Settings) -> Result<Self> {
        let max_pixels = read_area(image, "max_pixels", "longest_edge", self.max_pixels)?;
        let max_tokens = max_pixels / self.frames / self.token_side.pow(2);
        Ok(Self {
            min_pixels: read_area(image, "min_pixels", "shortest_edge", self.min_pixels)?,
            max_pixels,
            capacity: self.capacity.max(max_tokens),
            ..self
        })
    }

    pub fn max_tile_pixels(&self) -> usize {
        self.capacity * self.token_side.pow(2)
    }

    /// Returns the columns and rows of tokens. Most references refuse sides in a ratio over 200, but their arithmetic
    /// serves those just as well, up to a single line of tokens that fills the workspace.
    pub fn token_grid(&self, size: Size, side_limit: Option<usize>) -> Size {
        let [width, height] = self.enlarged(size);
        let frames = self.frames as f64;
        let area = frames * width * height;
        let area_limit = match side_limit {
            Some(side) => area * (side as f64 / width.max(height)).powi(2),
            None => f64::MAX,
        };
        let max_area = area_limit.min(self.max_pixels as f64);
        let min_area = area_limit.min(self.min_pixels as f64);

        let unit = self.token_side as f64;
        let fewest = f64::from(self.short_side == ShortSide::CountsAsOneToken);
        let nearest = |side: f64| (side / unit).round_ties_even().max(fewest);
        let nearest_area = frames * nearest(width) * nearest(height) * unit * unit;
        let tokens_along = |side: f64| {
            let tokens = if nearest_area > max_area {
                (side / (area / max_area).sqrt() / unit).floor()
            } else if nearest_area < min_area {
                (side * (min_area / area).sqrt() / unit).ceil()
            } else {
                nearest(side)
            };
            (tokens as usize).clamp(1, self.capacity)
        };
        Size::new(tokens_along(width), tokens_along(height))
    }

    /// Returns the width and the height that the rest of the arithmetic starts from.
    fn enlarged(&self, size: Size) -> [f64; 2] {
        let mut width = size.width as f64;
        let mut height = size.height as f64;
        let unit = self.token_side as f64;
        match self.short_side {
            ShortSide::Rounded | ShortSide::CountsAsOneToken => {}
            ShortSide::EnlargedAndRounded => {
                if height < unit {
                    width = (width * unit / height).round_ties_even();
                    height = unit;
                }
                if width < unit {
                    height = (height * unit / width).round_ties_even();
                    width = unit;
                }
            }
            ShortSide::EnlargedAndTruncated => {
                let scale = (unit / width.min(height)).max(1.0);
                width = (width * scale).trunc();
                height = (height * scale).trunc();
            }
        }
        [width, height]
    }

    /// Adds the whole picture to a layout, as one tile of `grid` tokens and its slots.
    pub fn add_tile(&self, layout: &mut Layout, grid: Size, filter: Filter) {
        let scaled = Size::new(grid.width * self.token_side, grid.height * self.token_side);
        let tile = layout.tile(Layout::ORIGINAL, Reframe::resize(scaled, filter));
        layout.slots(tile, 0..grid.width * grid.height);
    }

    /// Lays out a picture as one tile between two markers, with positions in two dimensions.
    pub fn layout(
        &self,
        size: Size,
        options: &LayoutOptions,
        filter: Filter,
        [opening, closing]: [&str; 2],
    ) -> Layout {
        let grid = self
            .bounded_by(options)
            .token_grid(size, options.side_limit);
        let mut layout = Layout::new(size);
        layout.text(opening);
        self.add_tile(&mut layout, grid, filter);
        layout.text(closing);
        layout.positions = Some(GridPositions {
            grid,
            time_offset: None,
        });
        layout
    }

    /// A request's `size` has the processor's own unit, while its `min_pixels` and `max_pixels` count a pixel once.
    fn bounded_by(&self, options: &LayoutOptions) -> Self {
        let bound = |pixels, edge| match options.count(pixels) {
            Some(pixels) => Some(pixels * self.frames),
            None => options.count(edge),
        };
        Self {
            min_pixels: bound(MIN_PIXELS, SHORTEST_EDGE).unwrap_or(self.min_pixels),
            max_pixels: bound(MAX_PIXELS, LONGEST_EDGE).unwrap_or(self.max_pixels),
            ..*self
        }
    }
}

/// Reads a bound on the area from `key`, `size.<edge_key>` or `size.<key>`, whichever is set first. Despite their
/// names, these processors' edges are areas.
fn read_area(image: &Settings, key: &str, edge_key: &str, default: usize) -> Result<usize> {
    let size = image.section("size");
    let nested = size.count_or(key, default)?;
    let edge = size.count_or(edge_key, nested)?;
    image.count_or(key, edge)
}
