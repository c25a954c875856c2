//! A prompt's tokens, and the places of its pictures among them.

use std::ops::Range;
use std::sync::Arc;

use tapetum_media::{Picture, Size};
use tapetum_models::Layout;

use crate::error::Error;

/// One end of a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    First,
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PictureCost {
    pub size: Size,
    pub tiles: usize,
    /// This counts its slots and the tokens around them.
    pub tokens: usize,
}

/// A run of tokens that stand for consecutive rows of a tile's features. With cross-attention, it
/// is the tokens that attend to the tile.
#[derive(Clone, Debug)]
pub(crate) struct SlotRun {
    pub tokens: Range<usize>,
    pub tile: usize,
    pub first_row: usize,
}

pub(crate) struct PlacedPicture {
    pub picture: Picture,
    pub layout: Arc<Layout>,
    pub cost: PictureCost,
    pub runs: Vec<SlotRun>,
    /// The tokens from its first slot to its last.
    pub span: Range<usize>,
}

impl PlacedPicture {
    /// The tokens that need its features: its slots or, with cross-attention, all that attend to
    /// it.
    pub fn dependent_tokens(&self) -> Range<usize> {
        let end = self.runs.last().map_or(0, |run| run.tokens.end);
        self.span.start..end
    }
}

#[derive(Default)]
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) pictures: Vec<PlacedPicture>,
    /// Whether the slots of a picture all see each other.
    pub(crate) two_way: bool,
    /// The text before its pictures are expanded.
    pub(super) text: String,
    /// A budget for each picture under which the prompt fits, if it is too long as it is.
    pub(super) budget_to_fit: Option<usize>,
    pub(super) shrunk_to: Option<usize>,
}

impl Prompt {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// What the template wrote, with a placeholder for each picture.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The budget that each picture was shrunk to, so that the prompt would fit.
    pub fn shrunk_to(&self) -> Option<usize> {
        self.shrunk_to
    }

    pub fn picture_costs(&self) -> impl Iterator<Item = PictureCost> {
        self.pictures.iter().map(|picture| picture.cost)
    }

    /// Counts the tokens that belong to no picture.
    pub(super) fn text_tokens(&self) -> usize {
        let picture_tokens = self.picture_costs().map(|cost| cost.tokens).sum();
        self.tokens.len().saturating_sub(picture_tokens)
    }

    pub fn pictures(&self) -> impl Iterator<Item = (&Picture, &Layout)> {
        self.pictures
            .iter()
            .map(|placed| (&placed.picture, &*placed.layout))
    }

    pub fn is_first_slot(&self, index: usize) -> bool {
        self.pictures
            .binary_search_by_key(&index, |picture| picture.span.start)
            .is_ok()
    }

    /// Returns the slots of the picture that holds this token, if they all attend to each other.
    pub(crate) fn two_way_span(&self, index: usize) -> Option<Range<usize>> {
        if !self.two_way {
            return None;
        }
        let earlier_pictures = self
            .pictures
            .partition_point(|picture| picture.span.end <= index);
        let span = &self.pictures.get(earlier_pictures)?.span;
        span.contains(&index).then(|| span.clone())
    }

    /// Returns a token's rotary positions on the axes of time, height and width. A picture that is
    /// laid out on a grid uses up only as many positions as its longer side, so the positions of
    /// later tokens fall behind their indices.
    pub(crate) fn position(&self, index: usize) -> [u32; 3] {
        let mut behind = 0;
        for PlacedPicture { span, layout, .. } in &self.pictures {
            if span.start > index {
                break;
            }
            let Some(grid) = layout.position_grid else {
                continue;
            };
            if span.contains(&index) {
                let corner = span.start - behind;
                let slot = index - span.start;
                let row = slot / grid.width;
                let column = slot % grid.width;
                return [corner, corner + row, corner + column].map(|axis| axis as u32);
            }
            behind += span.len() - grid.width.max(grid.height);
        }
        [(index - behind) as u32; 3]
    }

    /// Keeps `length` tokens at one end. Only text may be cut, so it fails if a picture would be.
    pub fn truncate(&mut self, length: usize, keep: End) -> Result<(), Error> {
        let total = self.tokens.len();
        let kept = match keep {
            End::First => 0..length.min(total),
            End::Last => total.saturating_sub(length)..total,
        };
        let is_cut = |picture: &PlacedPicture| {
            picture.span.start < kept.start || picture.span.end > kept.end
        };
        if let Some(index) = self.pictures.iter().position(is_cut) {
            let needed = match keep {
                End::First => self.pictures[self.pictures.len() - 1].span.end,
                End::Last => total - self.pictures[0].span.start,
            };
            let problem = format!(
                "would be cut by keeping {length} of {total} tokens; keep at least {needed}, send \
                 fewer pictures, or set max_image_tokens"
            );
            return Err(Error::picture(index, problem));
        }
        self.tokens.truncate(kept.end);
        self.tokens.drain(..kept.start);
        let shifted = |range: &Range<usize>| range.start - kept.start..range.end - kept.start;
        for picture in &mut self.pictures {
            picture.span = shifted(&picture.span);
            for run in &mut picture.runs {
                run.tokens = shifted(&run.tokens);
            }
        }
        Ok(())
    }
}
