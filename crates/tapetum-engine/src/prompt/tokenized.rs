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
    /// Its slots and the tokens around them.
    pub tokens: usize,
}

/// Consecutive tokens that stand for consecutive rows of a tile's features or, with cross-attention, attend to it.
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
    /// From its first slot to its last.
    pub span: Range<usize>,
}

impl PlacedPicture {
    /// The tokens that need its features: its slots or, with cross-attention, all that attend to it.
    pub fn reach(&self) -> Range<usize> {
        self.span.start..self.runs.last().map_or(0, |run| run.tokens.end)
    }
}

#[derive(Default)]
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) pictures: Vec<PlacedPicture>,
    /// Whether the slots of a picture all see each other.
    pub(crate) two_way: bool,
    /// Before pictures are expanded.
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

    /// The slots of the two-way picture that holds this token.
    pub(crate) fn two_way_span(&self, index: usize) -> Option<Range<usize>> {
        let picture = self.pictures.get(
            self.pictures
                .partition_point(|picture| picture.span.end <= index),
        )?;
        (self.two_way && picture.span.contains(&index)).then(|| picture.span.clone())
    }

    /// Rotary positions on three axes. A picture laid out on a grid uses up only as many positions as its longer
    /// side, so from there on they fall behind the index.
    pub(crate) fn position(&self, index: usize) -> [u32; 3] {
        let mut behind = 0;
        for PlacedPicture { span, layout, .. } in self
            .pictures
            .iter()
            .take_while(|picture| picture.span.start <= index)
        {
            let Some(grid) = layout.position_grid else {
                continue;
            };
            if span.contains(&index) {
                let (corner, slot) = (span.start - behind, index - span.start);
                return [
                    corner,
                    corner + slot / grid.width,
                    corner + slot % grid.width,
                ]
                .map(|axis| axis as u32);
            }
            behind += span.len() - grid.width.max(grid.height);
        }
        [(index - behind) as u32; 3]
    }

    /// Keeps `length` tokens at one end. Only text may be cut, so it fails if a picture would be.
    pub fn truncate(&mut self, length: usize, keep: End) -> Result<(), Error> {
        let total = self.tokens.len();
        let kept = if keep == End::First {
            0..length.min(total)
        } else {
            total.saturating_sub(length)..total
        };
        let is_cut = |picture: &PlacedPicture| {
            picture.span.start < kept.start || picture.span.end > kept.end
        };
        if let Some(index) = self.pictures.iter().position(is_cut) {
            let needed = match keep {
                End::First => self.pictures[self.pictures.len() - 1].span.end,
                End::Last => total - self.pictures[0].span.start,
            };
            let advice =
                format!("keep at least {needed}, send fewer pictures, or set max_image_tokens");
            return Err(Error::picture(
                index,
                format!("would be cut by keeping {length} of {total} tokens; {advice}"),
            ));
        }
        self.tokens.truncate(kept.end);
        self.tokens.drain(..kept.start);
        for PlacedPicture { runs, span, .. } in &mut self.pictures {
            for range in runs.iter_mut().map(|run| &mut run.tokens).chain([span]) {
                *range = range.start - kept.start..range.end - kept.start;
            }
        }
        Ok(())
    }
}
