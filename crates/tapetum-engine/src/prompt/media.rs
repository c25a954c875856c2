//! Lays out a prompt's pictures, pages and clips, one placeholder after another.

use std::sync::Arc;

use tapetum_models::{Layout, LayoutOptions};

use super::layouts::LayoutChooser;
use super::tokenized::{PictureCost, PlacedPicture};
use super::{clips, fitting, slots};
use crate::error::Error;
use crate::input::{Attached, AttachedClip, Frame, Part};
use crate::medium::MediumName;
use crate::pictures::Source;

/// The media so far.
pub struct MediaLayouts<'a> {
    chooser: LayoutChooser<'a>,
    options: &'a LayoutOptions,
    /// The most frames of a clip, if the prompt is being fitted.
    max_frames: Option<usize>,
    pub pictures: Vec<PlacedPicture>,
    pub costs: Vec<PictureCost>,
    pub slot_count: usize,
    /// How many pictures there are, without pages and frames.
    picture_count: usize,
    clip_count: usize,
    /// The options of the latest frame that was shown as a picture.
    frame_options: LayoutOptions,
}

impl<'a> MediaLayouts<'a> {
    pub fn new(
        chooser: LayoutChooser<'a>,
        options: &'a LayoutOptions,
        max_frames: Option<usize>,
    ) -> Self {
        Self {
            chooser,
            options,
            max_frames,
            pictures: Vec::new(),
            costs: Vec::new(),
            slot_count: 0,
            picture_count: 0,
            clip_count: 0,
            frame_options: options.clone(),
        }
    }

    /// Lays out a part, and returns the text that replaces its placeholder.
    pub fn add(&mut self, part: &Part) -> Result<String, Error> {
        let first = self.pictures.len();
        match part {
            Part::Text(text) => return Ok(text.clone()),
            Part::Picture(picture) => self.add_picture(picture)?,
            Part::Frame(frame) => self.add_frame(frame)?,
            Part::Clip(clip) => self.add_clip(clip)?,
        }
        let text_of =
            |placed: &PlacedPicture| slots::layout_text(self.chooser.spec, &placed.layout);
        Ok(self.pictures[first..].iter().map(text_of).collect())
    }

    fn add_picture(&mut self, attached: &Attached) -> Result<(), Error> {
        let name = match attached.picture.page_number() {
            Some(number) => MediumName::Page {
                document: attached.document,
                number,
            },
            None => {
                self.picture_count += 1;
                MediumName::Picture(self.picture_count - 1)
            }
        };
        let size = attached.picture.size();
        let options = fitting::with_own_size(self.options, attached.size, size);
        let index = self.pictures.len();
        let (layout, cost) = self.chooser.picture(name, size, index, &options)?;
        self.costs.push(cost);
        let source = Source::Picture(attached.picture.clone());
        self.place(source, layout, self.chooser.spec.slot, cost.tokens);
        Ok(())
    }

    /// A frame is laid out as a picture is, and its cost goes to its clip.
    fn add_frame(&mut self, frame: &Frame) -> Result<(), Error> {
        let name = MediumName::Clip(frame.clip_index);
        let size = frame.group.clip.size();
        let index = self.pictures.len();
        // A clip's frames have one size, so one search within the budget serves them all.
        if self.costs.last().is_none_or(|cost| cost.name != name) {
            let options = fitting::with_own_size(self.options, frame.size, size);
            self.frame_options = self.chooser.within_budget(size, index, &options)?;
            self.costs.push(PictureCost {
                name,
                size,
                tiles: 0,
                tokens: 0,
                frames: 0,
            });
        }
        let (layout, cost) = self
            .chooser
            .picture(name, size, index, &self.frame_options)?;
        if let Some(whole) = self.costs.last_mut() {
            whole.tiles += cost.tiles;
            whole.tokens += cost.tokens;
            whole.frames += 1;
        }
        let source = Source::Frames(frame.group.clone());
        self.place(source, layout, self.chooser.spec.slot, cost.tokens);
        Ok(())
    }

    fn add_clip(&mut self, attached: &AttachedClip) -> Result<(), Error> {
        let spec = self.chooser.spec;
        let video = spec
            .video()
            .expect("other families get a clip's frames as pictures");
        let name = MediumName::Clip(self.clip_count);
        self.clip_count += 1;
        let (sampled, options) = clips::sample(spec, attached, self.options, self.max_frames)?;
        let (layouts, cost) = self.chooser.clip(name, video, &sampled, &options)?;
        self.costs.push(cost);
        let groups = clips::groups(attached, &sampled, video.group_frames());
        for (group, layout) in groups.into_iter().zip(layouts) {
            let slot_count = layout.slot_count();
            self.place(Source::Frames(group), layout, video.slot(), slot_count);
        }
        Ok(())
    }

    /// Adds a layout to the latest medium.
    fn place(&mut self, source: Source, layout: Layout, slot: u32, budgeted_tokens: usize) {
        self.slot_count += layout.slot_count();
        self.pictures.push(PlacedPicture {
            source,
            layout: Arc::new(layout),
            medium: self.costs.len() - 1,
            slot,
            budgeted_tokens,
            runs: Vec::new(),
            span: 0..0,
            corner: 0,
        });
    }
}
