//! The range of costs that `max_image_tokens` can give a prompt's pictures and pages.

use tapetum_engine::{MediumName, PictureCost, PictureOptions, Prompt, PromptBuilder};
use tapetum_media::Size;

/// Each step is at most this share of the one above it, so that even 16,384 tokens give only a few dozen.
const STEP_PERCENT: usize = 80;

/// What one picture or page can cost, in tokens.
#[derive(Clone, Copy)]
pub struct CostRange {
    size: Size,
    pub least: usize,
    pub most: usize,
}

pub struct Budgets<'a> {
    pub prompts: &'a PromptBuilder,
    /// The request's options, with no budget but the server's.
    pub largest: PictureOptions,
}

impl Budgets<'_> {
    fn tokens(&self, size: Size, index: usize, options: &PictureOptions) -> Option<usize> {
        let cost = self.prompts.picture_cost(size, index, options);
        cost.ok().map(|cost| cost.tokens)
    }

    /// Gives one for each medium of the prompt. A clip has none.
    pub fn ranges(&self, prompt: &Prompt) -> Vec<Option<CostRange>> {
        let smallest = PictureOptions {
            layout: self.largest.layout.clone().with_side_limit(Some(1)),
            max_tokens: None,
            fit: self.largest.fit,
        };
        let range = |(index, cost): (usize, PictureCost)| {
            let tokens_with = |options| self.tokens(cost.size, index, options);
            match cost.name {
                MediumName::Clip(_) => None,
                MediumName::Picture(_) | MediumName::Page { .. } => Some(CostRange {
                    size: cost.size,
                    least: tokens_with(&smallest).unwrap_or(cost.tokens),
                    most: tokens_with(&self.largest).unwrap_or(cost.tokens),
                }),
            }
        };
        prompt.picture_costs().enumerate().map(range).collect()
    }

    /// Gives budgets from the lowest that all the pictures can meet to the one that shrinks none. Each gives the
    /// costliest picture another layout.
    pub fn steps(&self, ranges: &[Option<CostRange>]) -> Vec<usize> {
        let indexed = ranges.iter().enumerate();
        let pictures = indexed.filter_map(|(index, range)| Some((index, (*range)?)));
        let Some((index, costliest)) = pictures.clone().max_by_key(|(_, range)| range.most) else {
            return Vec::new();
        };
        let lowest = pictures.map(|(_, range)| range.least).fold(0, usize::max);

        let mut step = costliest.most;
        let mut steps = vec![step];
        while step > lowest {
            let budget = lowest.max(step * STEP_PERCENT / 100);
            let options = PictureOptions {
                max_tokens: Some(budget),
                ..self.largest.clone()
            };
            let tokens = self.tokens(costliest.size, index, &options);
            step = tokens.unwrap_or(lowest).clamp(lowest, budget);
            steps.push(step);
        }
        steps.reverse();
        steps
    }
}
