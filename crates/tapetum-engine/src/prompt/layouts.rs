//! Chooses the layouts of one picture or clip, counts their tokens, and checks them against the limits.

use tapetum_media::{Picture, Size};
use tapetum_models::{Layout, LayoutOptions, ModelSpec, SampledClip, Video, Vision};

use super::tokenized::PictureCost;
use super::{fitting, slots};
use crate::error::Error;
use crate::medium::MediumName;

pub struct LayoutChooser<'a> {
    pub spec: &'a ModelSpec,
    pub vision: &'a dyn Vision,
    /// The most pixels that a picture's header may declare.
    pub max_pixels: u64,
    /// For a layout with more slots than this, the tokens around the slots are not counted.
    pub max_counted_slots: usize,
    /// The most tokens for each picture, and the most slots for each group of a clip's frames.
    pub budget: Option<usize>,
}

impl LayoutChooser<'_> {
    /// Returns the options of the largest layout of the prompt's picture number `index` that is
    /// within the budget, or those of the smallest if none is.
    pub fn within_budget(
        &self,
        size: Size,
        index: usize,
        options: &LayoutOptions,
    ) -> Result<LayoutOptions, Error> {
        let Some(budget) = self.budget else {
            return Ok(options.clone());
        };
        let fits = |options: &LayoutOptions| -> Result<bool, Error> {
            let layout = self.vision.layout(size, index, options);
            // A layout that is over the budget by its slots alone is not worth tokenizing.
            Ok(layout.slot_count() <= budget && self.count_tokens(&[layout])? <= budget)
        };
        fitting::largest_that_fits(options, fits)
    }

    /// Lays out the prompt's picture number `index`, which errors call `name`.
    pub fn picture(
        &self,
        name: MediumName,
        size: Size,
        index: usize,
        options: &LayoutOptions,
    ) -> Result<(Layout, PictureCost), Error> {
        let options = self.within_budget(size, index, options)?;
        let layout = self.vision.layout(size, index, &options);
        let cost = PictureCost {
            name,
            size,
            tiles: layout.tile_count(),
            tokens: self.count_tokens(std::slice::from_ref(&layout))?,
            frames: 0,
        };
        self.check_budget(name, cost.tokens)?;
        self.check_pixels(name, &layout, size)?;
        Ok((layout, cost))
    }

    /// Returns a layout for each group of a clip's frames, and the cost of them all.
    pub fn clip(
        &self,
        name: MediumName,
        video: &dyn Video,
        clip: &SampledClip,
        options: &LayoutOptions,
    ) -> Result<(Vec<Layout>, PictureCost), Error> {
        // All the groups have the same size.
        let fits = |options: &LayoutOptions| -> Result<bool, Error> {
            let is_within = |budget| video.layouts(clip, options)[0].slot_count() <= budget;
            Ok(self.budget.is_none_or(is_within))
        };
        let layouts = video.layouts(clip, &fitting::largest_that_fits(options, fits)?);
        self.check_budget(name, layouts[0].slot_count())?;
        self.check_pixels(name, &layouts[0], clip.size)?;
        let cost = PictureCost {
            name,
            size: clip.size,
            tiles: layouts.iter().map(Layout::tile_count).sum(),
            tokens: self.count_tokens(&layouts)?,
            frames: clip.indices.len(),
        };
        Ok((layouts, cost))
    }

    /// Counts the slots of layouts that follow each other, and the tokens around the slots.
    fn count_tokens(&self, layouts: &[Layout]) -> Result<usize, Error> {
        let mut text = String::new();
        for layout in layouts {
            if layout.slot_count() <= self.max_counted_slots {
                text += &slots::layout_text(self.spec, layout);
            }
        }
        let tokens = self
            .spec
            .tokenizer
            .encode(&self.vision.tidy(text), None)
            .map_err(Error::invalid)?;
        let around_slots = tokens.iter().filter(|&&token| token != self.spec.slot);
        Ok(around_slots.count() + layouts.iter().map(Layout::slot_count).sum::<usize>())
    }

    fn check_budget(&self, name: MediumName, tokens: usize) -> Result<(), Error> {
        let Some(budget) = self.budget.filter(|&budget| tokens > budget) else {
            return Ok(());
        };
        let unit = match name {
            MediumName::Clip(_) => " a frame",
            MediumName::Picture(_) | MediumName::Page { .. } => "",
        };
        let problem =
            format!("costs at least {tokens} tokens{unit}, but max_image_tokens is {budget}");
        Err(Error::medium(name, problem))
    }

    /// Refuses a layout that needs more memory than has been planned.
    fn check_pixels(&self, name: MediumName, layout: &Layout, size: Size) -> Result<(), Error> {
        let max_tile = self.vision.max_tile_pixels();
        if layout.tile_areas().any(|area| area > max_tile) {
            let problem = format!(
                "would be scaled past this model's {max_tile} pixels; lower mm_processor_kwargs"
            );
            return Err(Error::medium(name, problem));
        }
        let canvas = layout.largest_canvas();
        let max_canvas = Picture::most_canvas_pixels(self.max_pixels);
        if canvas as u64 > max_canvas {
            let problem = format!(
                "is {size}, which this model pads or scales to {canvas} pixels, and there is \
                 memory for {max_canvas}; crop it, or raise --max-image-pixels to that"
            );
            return Err(Error::medium(name, problem));
        }
        Ok(())
    }
}
