//! How one picture becomes tiles and tokens. Counting, preprocessing and the model all read this one value.

use std::ops::Range;

use tapetum_media::{Reframe, Rgb, Size};

/// A part of a picture's place in the prompt.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Piece {
    /// May hold special tokens. It is joined with the text around it before it is tokenized.
    Text(String),
    /// One token for each of these rows of a tile's features.
    Slots { tile: usize, rows: Range<usize> },
}

/// One input of the vision encoder. Tiles are encoded independently, so equal tiles have equal features.
pub enum Tile {
    Levels(Rgb),
    /// Interleaved, on the same scale.
    Unrounded(Size, Vec<f32>),
}

impl Tile {
    pub fn size(&self) -> Size {
        match self {
            Self::Levels(pixels) => pixels.size(),
            Self::Unrounded(size, _) => *size,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Levels(pixels) => pixels.values(),
            Self::Unrounded(_, values) => bytemuck::cast_slice(values),
        }
    }
}

/// The picture as sent is canvas 0, and each step makes a further canvas from an earlier one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    original: Size,
    steps: Vec<(usize, Reframe)>,
    /// The canvas of each tile.
    tiles: Vec<usize>,
    /// The canvas and size of a last tile that is made with [`Rgb::stretch_unrounded`].
    unrounded: Option<(usize, Size)>,
    pub pieces: Vec<Piece>,
    /// Where the slots take positions in two dimensions: their columns and rows.
    pub position_grid: Option<Size>,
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
            position_grid: None,
        }
    }

    /// Returns the new canvas.
    pub(crate) fn step(&mut self, from: usize, step: Reframe) -> usize {
        if step == Reframe::resize(self.size(from), step.filter) {
            return from;
        }
        self.steps.push((from, step));
        self.steps.len()
    }

    pub(crate) fn size(&self, canvas: usize) -> Size {
        canvas
            .checked_sub(1)
            .map_or(self.original, |step| self.steps[step].1.window)
    }

    /// Makes a tile from a canvas, and returns its index.
    pub(crate) fn tile(&mut self, from: usize, step: Reframe) -> usize {
        self.steps.push((from, step));
        self.tiles.push(self.steps.len());
        self.tiles.len() - 1
    }

    /// Cuts a whole canvas into tiles, in reading order.
    pub(crate) fn cut_evenly(&mut self, canvas: usize, tile: Size) -> Vec<usize> {
        let whole = self.size(canvas);
        let corners = (0..whole.height).step_by(tile.height).flat_map(|top| {
            (0..whole.width)
                .step_by(tile.width)
                .map(move |left| (left, top))
        });
        corners
            .map(|(left, top)| self.tile(canvas, Reframe::crop(whole, left, top, tile)))
            .collect()
    }

    /// No tile may follow it.
    pub(crate) fn unrounded_tile(&mut self, from: usize, size: Size) -> usize {
        self.unrounded = Some((from, size));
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

    /// In pixels.
    pub fn largest_tile(&self) -> usize {
        self.tiles
            .iter()
            .map(|&canvas| self.size(canvas))
            .chain(self.unrounded.map(|(_, size)| size))
            .map(Size::pixels)
            .max()
            .unwrap_or(0)
    }

    pub fn slot_count(&self) -> usize {
        self.pieces
            .iter()
            .map(|piece| {
                if let Piece::Slots { rows, .. } = piece {
                    rows.len()
                } else {
                    0
                }
            })
            .sum()
    }

    /// In pixels.
    pub fn largest_canvas(&self) -> usize {
        self.steps
            .iter()
            .map(|(_, step)| step.window.pixels())
            .fold(self.original.pixels(), usize::max)
    }

    fn canvases(&self, picture: Rgb) -> Vec<Rgb> {
        let mut canvases = vec![picture];
        for (from, step) in &self.steps {
            canvases.push(canvases[*from].reframe(step));
        }
        canvases
    }

    pub fn cut(&self, picture: Rgb) -> Vec<Tile> {
        let canvases = self.canvases(picture);
        let unrounded = self
            .unrounded
            .map(|(canvas, size)| Tile::Unrounded(size, canvases[canvas].stretch_unrounded(size)));
        let tiles = canvases
            .into_iter()
            .enumerate()
            .filter(|(canvas, _)| self.tiles.contains(canvas));
        tiles
            .map(|(_, pixels)| Tile::Levels(pixels))
            .chain(unrounded)
            .collect()
    }

    /// What the model sees, for showing to a person: tiles that are cut from one scaling are put together again.
    pub fn views(&self, picture: Rgb) -> Vec<View> {
        let (canvases, mut views) = (self.canvases(picture), Vec::new());
        let steps: Vec<(usize, Reframe)> = self
            .tiles
            .iter()
            .map(|&canvas| self.steps[canvas - 1])
            .collect();
        for tiles in steps.chunk_by(|(a, a_step), (b, b_step)| {
            (a, a_step.scaled) == (b, b_step.scaled) && a_step != b_step
        }) {
            let ((from, first), (_, last)) = (tiles[0], tiles[tiles.len() - 1]);
            let corner =
                |step: &Reframe| [step.left.abs_diff(first.left), step.top.abs_diff(first.top)];
            let window = Size::new(
                corner(&last)[0] + last.window.width,
                corner(&last)[1] + last.window.height,
            );
            let tiles = tiles
                .iter()
                .map(|(_, step)| {
                    [
                        corner(step)[0],
                        corner(step)[1],
                        step.window.width,
                        step.window.height,
                    ]
                })
                .collect();
            views.push(View {
                pixels: canvases[from].reframe(&Reframe { window, ..first }),
                tiles,
            });
        }
        views.extend(self.unrounded.map(|(canvas, size)| {
            let levels = canvases[canvas]
                .stretch_unrounded(size)
                .into_iter()
                .map(|level| level.round() as u8);
            View {
                pixels: Rgb::new(size, levels.collect()),
                tiles: vec![[0, 0, size.width, size.height]],
            }
        }));
        views
    }
}

pub struct View {
    pub pixels: Rgb,
    /// The left, top, width and height of each.
    pub tiles: Vec<[usize; 4]>,
}
