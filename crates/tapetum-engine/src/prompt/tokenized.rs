//! A prompt's tokens, and the places of its pictures among them.

use std::ops::Range;
use std::sync::Arc;

use tapetum_media::{Picture, Size};
use tapetum_models::Layout;

use crate::error::Error;
use crate::medium::MediumName;
use crate::pictures::Source;

/// One end of a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    First,
    Last,
}

/// What a picture, a page or a whole clip costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PictureCost {
    pub name: MediumName,
    pub size: Size,
    pub tiles: usize,
    /// This counts its slots and the tokens around them.
    pub tokens: usize,
    /// How many frames are taken from a clip. Other media have none.
    pub frames: usize,
}

/// Limits under which a prompt's media take fewer tokens.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reduction {
    /// The most tokens for each picture or group of frames.
    pub budget: Option<usize>,
    /// The most frames of each clip.
    pub max_frames: Option<usize>,
}

/// The ways in which a prompt that is too long would fit. Either is enough.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Remedies {
    pub reduction: Reduction,
    /// How many of the first pages fit as they are.
    pub pages: Option<usize>,
}

/// A run of tokens that stand for consecutive rows of a tile's features. With cross-attention, it
/// is the tokens that attend to the tile.
#[derive(Clone, Debug)]
pub(crate) struct SlotRun {
    pub tokens: Range<usize>,
    pub tile: usize,
    pub first_row: usize,
}

/// A picture, a page, or one group of a clip's frames.
pub(crate) struct PlacedPicture {
    pub source: Source,
    pub layout: Arc<Layout>,
    /// Its index in the prompt's `media`.
    pub medium: usize,
    /// The token that fills its slots.
    pub slot: u32,
    /// The part of its cost that a budget bounds.
    pub budgeted_tokens: usize,
    pub runs: Vec<SlotRun>,
    /// The tokens from its first slot to its last.
    pub span: Range<usize>,
    /// The rotary position from which those of its slots count.
    pub corner: usize,
}

impl PlacedPicture {
    /// The position of a token that comes after it, with only text in between.
    fn position_after(&self, index: usize) -> usize {
        let extent = match self.layout.positions {
            Some(positions) => positions.extent(),
            None => self.span.len(),
        };
        self.corner + extent + (index - self.span.end)
    }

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
    pub(crate) media: Vec<PictureCost>,
    /// Whether the slots of a picture all see each other.
    pub(crate) two_way: bool,
    /// The text before its pictures are expanded.
    pub(super) text: String,
    /// What would make it fit, if it is too long as it is.
    pub(super) remedies: Remedies,
    /// What was done to make it fit.
    pub(super) reduction: Reduction,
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
        self.reduction.budget
    }

    /// The most frames that were taken from a clip, so that the prompt would fit.
    pub fn frames_to_fit(&self) -> Option<usize> {
        self.reduction.max_frames
    }

    /// The cost of each picture, page and whole clip, in order.
    pub fn picture_costs(&self) -> impl Iterator<Item = PictureCost> {
        self.media.iter().copied()
    }

    /// Counts the tokens that belong to no picture.
    pub(super) fn text_tokens(&self) -> usize {
        let picture_tokens = self.picture_costs().map(|cost| cost.tokens).sum();
        self.tokens.len().saturating_sub(picture_tokens)
    }

    /// The pictures and pages, without any clip's frames.
    pub fn pictures(&self) -> impl Iterator<Item = (&Picture, &Layout)> {
        self.pictures
            .iter()
            .filter_map(|placed| match &placed.source {
                Source::Picture(picture) => Some((picture, &*placed.layout)),
                Source::Frames(_) => None,
            })
    }

    /// Where the last slot of each picture, page and whole clip ends.
    pub(crate) fn medium_ends(&self) -> impl Iterator<Item = usize> {
        let media = self.pictures.chunk_by(|a, b| a.medium == b.medium);
        media.map(|groups| groups[groups.len() - 1].span.end)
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

    /// Gives each picture its corner, once the spans are known.
    pub(super) fn assign_positions(&mut self) {
        for index in 0..self.pictures.len() {
            let (earlier, later) = self.pictures.split_at_mut(index);
            let picture = &mut later[0];
            let time_offset = picture.layout.positions.and_then(|grid| grid.time_offset);
            picture.corner = match earlier.last() {
                None => picture.span.start,
                Some(previous) if time_offset.is_some() => previous.corner,
                Some(previous) => previous.position_after(picture.span.start),
            };
        }
    }

    /// Returns a token's rotary positions on the axes of time, height and width. A picture that is
    /// laid out on a grid uses up only as many positions as its longest axis, so the positions of
    /// later tokens part from their indices.
    pub(crate) fn position(&self, index: usize) -> [u32; 3] {
        let begun = self
            .pictures
            .partition_point(|picture| picture.span.start <= index);
        let Some(picture) = self.pictures[..begun].last() else {
            return [index as u32; 3];
        };
        if index >= picture.span.end {
            return [picture.position_after(index) as u32; 3];
        }
        let slot = index - picture.span.start;
        let offsets = match picture.layout.positions {
            Some(positions) => positions.of_slot(slot),
            None => [slot; 3],
        };
        offsets.map(|offset| (picture.corner + offset) as u32)
    }

    /// Keeps `length` tokens at one end. Only text may be cut, so it fails if a picture would be.
    pub fn truncate(&mut self, length: usize, keep: End) -> Result<(), Error> {
        let total = self.tokens.len();
        let kept = match keep {
            End::First => 0..length.min(total),
            End::Last => total.saturating_sub(length)..total,
        };
        let is_cut = |picture: &&PlacedPicture| {
            picture.span.start < kept.start || picture.span.end > kept.end
        };
        if let Some(cut) = self.pictures.iter().find(is_cut) {
            let needed = match keep {
                End::First => self.pictures[self.pictures.len() - 1].span.end,
                End::Last => total - self.pictures[0].span.start,
            };
            let problem = format!(
                "would be cut by keeping {length} of {total} tokens; keep at least {needed}, send \
                 fewer pictures, or set max_image_tokens"
            );
            return Err(Error::medium(self.media[cut.medium].name, problem));
        }
        self.remove(kept.end..total)?;
        self.remove(0..kept.start)
    }

    /// Removes a run of tokens. It fails if a picture has any of them.
    pub fn remove(&mut self, removed: Range<usize>) -> Result<(), Error> {
        if removed.is_empty() {
            return Ok(());
        }
        let is_cut = |picture: &&PlacedPicture| {
            picture.span.start < removed.end && removed.start < picture.span.end
        };
        if let Some(cut) = self.pictures.iter().find(is_cut) {
            let total = self.tokens.len();
            let problem = format!(
                "would be cut by keeping {} of {total} tokens; keep more, send fewer pictures, or set \
                 max_image_tokens",
                total - removed.len()
            );
            return Err(Error::medium(self.media[cut.medium].name, problem));
        }
        self.tokens.drain(removed.clone());
        let moved =
            |index: usize| index - (index.clamp(removed.start, removed.end) - removed.start);
        let shifted = |range: &Range<usize>| moved(range.start)..moved(range.end);
        for picture in &mut self.pictures {
            picture.span = shifted(&picture.span);
            for run in &mut picture.runs {
                run.tokens = shifted(&run.tokens);
            }
        }
        self.assign_positions();
        Ok(())
    }
}
