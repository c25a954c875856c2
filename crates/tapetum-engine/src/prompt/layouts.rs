//! Chooses one picture's layout, counts its tokens, and checks it against the limits.

use tapetum_media::{Picture, Size};
use tapetum_models::{Layout, LayoutOptions, ModelSpec, Vision};

use super::tokenized::PictureCost;
use super::{fitting, slots};
use crate::error::Error;

pub struct LayoutChooser<'a> {
    pub spec: &'a ModelSpec,
    pub vision: &'a dyn Vision,
    /// The most pixels that a picture's header may declare.
    pub max_pixels: u64,
    /// For a layout with more slots than this, the tokens around the slots are not counted.
    pub max_counted_slots: usize,
}

impl LayoutChooser<'_> {
    /// Lays out the prompt's picture number `index`, in at most `budget` tokens if there is one.
    pub fn choose(
        &self,
        size: Size,
        index: usize,
        options: &LayoutOptions,
        budget: Option<usize>,
    ) -> Result<(Layout, PictureCost), Error> {
        let layout = match budget {
            Some(budget) => self.largest_within(size, index, options, budget)?,
            None => self.vision.layout(size, index, options),
        };
        let cost = PictureCost {
            size,
            tiles: layout.tile_count(),
            tokens: self.count_tokens(&layout)?,
        };
        if let Some(budget) = budget
            && cost.tokens > budget
        {
            let problem = format!(
                "costs at least {} tokens, but max_image_tokens is {budget}",
                cost.tokens
            );
            return Err(Error::picture(index, problem));
        }
        self.check_pixels(&layout, size, index)?;
        Ok((layout, cost))
    }

    /// Returns the smallest layout if none is within the budget.
    fn largest_within(
        &self,
        size: Size,
        index: usize,
        options: &LayoutOptions,
        budget: usize,
    ) -> Result<Layout, Error> {
        let fits = |options: &LayoutOptions| -> Result<bool, Error> {
            let layout = self.vision.layout(size, index, options);
            // A layout that is over the budget by its slots alone is not worth tokenizing.
            Ok(layout.slot_count() <= budget && self.count_tokens(&layout)? <= budget)
        };
        let fitted = fitting::largest_that_fits(options, fits)?;
        Ok(self.vision.layout(size, index, &fitted))
    }

    /// Counts a layout's slots and the tokens around them.
    fn count_tokens(&self, layout: &Layout) -> Result<usize, Error> {
        let text = if layout.slot_count() <= self.max_counted_slots {
            slots::layout_text(self.spec, layout)
        } else {
            String::new()
        };
        let tokens = self
            .spec
            .tokenizer
            .encode(&self.vision.tidy(text), None)
            .map_err(Error::invalid)?;
        let around_slots = tokens.iter().filter(|&&token| token != self.spec.slot);
        Ok(around_slots.count() + layout.slot_count())
    }

    /// Refuses a layout that needs more memory than has been planned.
    fn check_pixels(&self, layout: &Layout, size: Size, index: usize) -> Result<(), Error> {
        let max_tile = self.vision.max_tile_pixels();
        if layout.largest_tile() > max_tile {
            let problem = format!(
                "would be scaled past this model's {max_tile} pixels; lower mm_processor_kwargs"
            );
            return Err(Error::picture(index, problem));
        }
        let canvas = layout.largest_canvas();
        let max_canvas = Picture::most_canvas_pixels(self.max_pixels);
        if canvas as u64 > max_canvas {
            let problem = format!(
                "is {size}, which this model pads or scales to {canvas} pixels, and there is \
                 memory for {max_canvas}; crop it, or raise --max-image-pixels to that"
            );
            return Err(Error::picture(index, problem));
        }
        Ok(())
    }
}
