//! How one picture, or one group of a clip's frames, becomes tiles and tokens. Counting, preprocessing and the model
//! all read this one value.

use std::ops::Range;

use tapetum_media::{Reframe, Rgb, Size};

/// A part of a picture's place in the prompt.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Piece {
    /// The text may hold special tokens. It is joined with the text around it before it is tokenized.
    Text(String),
    /// One token for each of these rows of a tile's features.
    Slots { tile: usize, rows: Range<usize> },
}

/// One input of the vision encoder. Tiles are encoded independently, so equal tiles have equal features.
pub enum Tile {
    /// RGB in 8 bits.
    Levels(Rgb),
    /// Interleaved RGB from 0 to 255, for processors that resize in floating point.
    Unrounded(Size, Vec<f32>),
    /// Each pixel has the 8-bit RGB of each frame in turn, for a tower whose patches span several frames.
    Frames(Size, Vec<u8>),
}

impl Tile {
    /// Joins the same [`Tile::Levels`] of each frame of a group. Equal frames are a still picture, and share its features.
    fn of_frames(mut frames: Vec<Self>) -> Self {
        let first = &frames[0];
        if frames[1..]
            .iter()
            .all(|frame| frame.bytes() == first.bytes())
        {
            return frames.swap_remove(0);
        }
        let mut levels = Vec::with_capacity(first.bytes().len() * frames.len());
        for pixel in 0..first.size().pixels() {
            for frame in &frames {
                levels.extend_from_slice(&frame.bytes()[3 * pixel..][..3]);
            }
        }
        Self::Frames(first.size(), levels)
    }

    /// `frames` has the tiles of each frame of a group. Returns the group's tiles.
    pub fn of_group(frames: Vec<Vec<Self>>) -> Vec<Self> {
        let mut by_tile: Vec<Vec<Self>> = frames[0].iter().map(|_| Vec::new()).collect();
        for tiles in frames {
            for (same_tile, tile) in by_tile.iter_mut().zip(tiles) {
                same_tile.push(tile);
            }
        }
        by_tile.into_iter().map(Self::of_frames).collect()
    }

    pub fn size(&self) -> Size {
        match self {
            Self::Levels(pixels) => pixels.size(),
            Self::Unrounded(size, _) | Self::Frames(size, _) => *size,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Levels(pixels) => pixels.values(),
            Self::Unrounded(_, values) => bytemuck::cast_slice(values),
            Self::Frames(_, levels) => levels,
        }
    }
}

/// The rotary positions of a layout's slots, on the axes of time, height and width.
///
/// They count from a corner, which is the position that a token of text would have had in the first slot's place. The
/// token after them comes one past the highest position on any axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GridPositions {
    /// The columns and rows of the slots.
    pub grid: Size,
    /// A later group of a clip may share the corner of the group before it, and then lies this far along the axis of
    /// time.
    pub time_offset: Option<usize>,
}

impl GridPositions {
    /// Returns a slot's distance from the corner on each axis.
    pub fn of_slot(self, slot: usize) -> [usize; 3] {
        let time = self.time_offset.unwrap_or(0);
        [time, slot / self.grid.width, slot % self.grid.width]
    }

    /// Returns the distance from the corner to the next token's position.
    pub fn extent(self) -> usize {
        let time = self.time_offset.unwrap_or(0);
        (time + 1).max(self.grid.width).max(self.grid.height)
    }
}

/// Makes a new canvas from an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Step {
    from: usize,
    reframe: Reframe,
}

/// A tile that is stretched from a canvas with [`Rgb::stretch_unrounded`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct UnroundedTile {
    from: usize,
    size: Size,
}

/// A recipe of intermediate pictures, called canvases. Canvas 0 is the picture as sent, and step `i` makes canvas `i +
/// 1`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    original: Size,
    steps: Vec<Step>,
    /// The canvas of each tile.
    tiles: Vec<usize>,
    /// If there is one, it comes after all of `tiles`.
    unrounded: Option<UnroundedTile>,
    pub pieces: Vec<Piece>,
    /// Without these, the slots have the positions of text.
    pub positions: Option<GridPositions>,
}

impl Layout {
    pub(crate) const ORIGINAL: usize = 0;

    pub(crate) fn new(original: Size) -> Self {
        Self {
            original,
            steps: Vec::new(),
            tiles: Vec::new(),
            unrounded: None,
            pieces: Vec::new(),
            positions: None,
        }
    }

    /// Makes a canvas from another, and returns its index. A step that would change nothing is left out.
    pub(crate) fn step(&mut self, from: usize, reframe: Reframe) -> usize {
        if reframe == Reframe::resize(self.size(from), reframe.filter) {
            return from;
        }
        self.steps.push(Step { from, reframe });
        self.steps.len()
    }

    pub(crate) fn size(&self, canvas: usize) -> Size {
        match canvas {
            Self::ORIGINAL => self.original,
            _ => self.steps[canvas - 1].reframe.window,
        }
    }

    /// Makes a tile from a canvas, and returns its index.
    pub(crate) fn tile(&mut self, from: usize, reframe: Reframe) -> usize {
        self.steps.push(Step { from, reframe });
        self.tiles.push(self.steps.len());
        self.tiles.len() - 1
    }

    /// Cuts a whole canvas into tiles, and returns their indices in reading order.
    pub(crate) fn cut_evenly(&mut self, canvas: usize, tile: Size) -> Vec<usize> {
        let whole = self.size(canvas);
        let mut tiles = Vec::new();
        for top in (0..whole.height).step_by(tile.height) {
            for left in (0..whole.width).step_by(tile.width) {
                tiles.push(self.tile(canvas, Reframe::crop(whole, left, top, tile)));
            }
        }
        tiles
    }

    /// Makes a [`Tile::Unrounded`] from a canvas, and returns its index. No other tile may follow it.
    pub(crate) fn unrounded_tile(&mut self, from: usize, size: Size) -> usize {
        self.unrounded = Some(UnroundedTile { from, size });
        self.tiles.len()
    }

    pub(crate) fn text(&mut self, text: impl Into<String>) {
        self.pieces.push(Piece::Text(text.into()));
    }

    pub(crate) fn slots(&mut self, tile: usize, rows: Range<usize>) {
        self.pieces.push(Piece::Slots { tile, rows });
    }

    pub fn tile_count(&self) -> usize {
        self.tiles.len() + usize::from(self.unrounded.is_some())
    }

    /// Returns each tile's area, in pixels.
    pub fn tile_areas(&self) -> impl Iterator<Item = usize> {
        let rounded = self.tiles.iter().map(|&canvas| self.size(canvas));
        let unrounded = self.unrounded.map(|tile| tile.size);
        rounded.chain(unrounded).map(Size::pixels)
    }

    pub fn slot_count(&self) -> usize {
        let slots_in = |piece: &Piece| match piece {
            Piece::Slots { rows, .. } => rows.len(),
            Piece::Text(_) => 0,
        };
        self.pieces.iter().map(slots_in).sum()
    }

    /// Returns the area of the largest canvas, in pixels.
    pub fn largest_canvas(&self) -> usize {
        self.steps
            .iter()
            .map(|step| step.reframe.window.pixels())
            .fold(self.original.pixels(), usize::max)
    }

    fn canvases(&self, picture: Rgb) -> Vec<Rgb> {
        let mut canvases = vec![picture];
        for step in &self.steps {
            canvases.push(canvases[step.from].reframe(&step.reframe));
        }
        canvases
    }

    /// Follows the recipe on the picture's pixels.
    pub fn cut(&self, picture: Rgb) -> Vec<Tile> {
        let canvases = self.canvases(picture);
        let unrounded = self.unrounded.map(|UnroundedTile { from, size }| {
            Tile::Unrounded(size, canvases[from].stretch_unrounded(size))
        });
        let mut tiles = Vec::new();
        for (canvas, pixels) in canvases.into_iter().enumerate() {
            if self.tiles.contains(&canvas) {
                tiles.push(Tile::Levels(pixels));
            }
        }
        tiles.extend(unrounded);
        tiles
    }

    /// Returns what the model sees, for showing to a person. The tiles of one grid are put together again.
    pub fn views(&self, picture: Rgb) -> Vec<View> {
        let canvases = self.canvases(picture);
        let steps: Vec<Step> = self
            .tiles
            .iter()
            .map(|&canvas| self.steps[canvas - 1])
            .collect();
        let share_a_grid = |a: &Step, b: &Step| {
            a.from == b.from && a.reframe.scaled == b.reframe.scaled && a.reframe != b.reframe
        };
        let mut views = Vec::new();
        for grid in steps.chunk_by(share_a_grid) {
            views.push(View::of_grid(&canvases[grid[0].from], grid));
        }
        if let Some(tile) = self.unrounded {
            views.push(View::of_unrounded(&canvases[tile.from], tile.size));
        }
        views
    }
}

pub struct View {
    pub pixels: Rgb,
    /// The left, top, width and height of each tile within `pixels`.
    pub tiles: Vec<[usize; 4]>,
}

impl View {
    /// `grid` has the steps that cut neighbouring tiles from `canvas`, in reading order.
    fn of_grid(canvas: &Rgb, grid: &[Step]) -> Self {
        let first = grid[0].reframe;
        let mut tiles = Vec::new();
        for Step { reframe, .. } in grid {
            let left = reframe.left.abs_diff(first.left);
            let top = reframe.top.abs_diff(first.top);
            tiles.push([left, top, reframe.window.width, reframe.window.height]);
        }
        // The last tile ends at the grid's lower right corner.
        let [left, top, width, height] = tiles[tiles.len() - 1];
        let window = Size::new(left + width, top + height);
        let pixels = canvas.reframe(&Reframe { window, ..first });
        Self { pixels, tiles }
    }

    fn of_unrounded(canvas: &Rgb, size: Size) -> Self {
        let levels = canvas.stretch_unrounded(size);
        let rounded = levels.into_iter().map(|level| level.round() as u8);
        Self {
            pixels: Rgb::new(size, rounded.collect()),
            tiles: vec![[0, 0, size.width, size.height]],
        }
    }
}
