//! Searches for less of a prompt that is too long: smaller pictures, fewer frames or fewer pages.

use super::clips;
use super::fitting;
use super::tokenized::{Prompt, Reduction};
use super::tokenizing::{Tokenized, Tokenizing};
use crate::input::{Input, Part};

/// When pictures are shrunk to fit, this many tokens are left for the answer, or a quarter of the
/// context if that is less.
const ANSWER_ROOM: usize = 256;
/// A clip loses frames before those are shrunk below this many tokens. It is the least that Qwen2-VL's
/// video processor gives a frame by default.
const LEAST_FRAME_BUDGET: usize = 128;

pub struct Shrinker<'a> {
    pub tokenizing: Tokenizing<'a>,
    pub input: &'a Input,
    /// The request's own `max_image_tokens`.
    pub budget: Option<usize>,
    pub context: usize,
    pub longest_prompt: usize,
}

impl Shrinker<'_> {
    /// Returns the prompt with all its media, reduced so that it fits. Room is left for an answer if
    /// they can be made that small.
    pub fn shrink(&self) -> Option<Prompt> {
        let answer_room = ANSWER_ROOM.min(self.context / 4);
        let length_with_room = self.longest_prompt.min(self.context - answer_room);
        let frames = self.most_frames();
        if frames == 0 {
            return self.shrink_pictures(None, length_with_room);
        }
        let keeps_detail = |prompt: &Prompt| {
            let budget = prompt.reduction.budget;
            prompt.tokens.len() <= length_with_room
                && budget.is_none_or(|budget| budget >= LEAST_FRAME_BUDGET)
        };
        let attempt = |max_frames| {
            let prompt = self.shrink_pictures(max_frames, length_with_room);
            prompt.filter(keeps_detail)
        };
        attempt(None)
            .or_else(|| largest_below(frames, |frames| attempt(Some(frames))))
            .or_else(|| self.shrink_pictures(Some(1), length_with_room))
    }

    /// Returns how many of the first pages would fit with the rest of the prompt, if any would.
    pub fn pages_that_fit(&self) -> Option<usize> {
        let pages = self.input.parts().filter(|part| part.is_page()).count();
        largest_below(pages, |kept| {
            let mut seen = 0;
            let input = self.input.clone().replace_parts(|part| {
                seen += usize::from(part.is_page());
                if part.is_page() && seen > kept {
                    return Vec::new();
                }
                vec![part]
            });
            let prompt = self.whole(&input, self.budget, None)?;
            (prompt.tokens.len() <= self.longest_prompt).then_some(kept)
        })
    }

    /// Returns the most frames that are sampled from any one clip.
    fn most_frames(&self) -> usize {
        let Tokenizing { spec, options, .. } = self.tokenizing;
        let clips = self.input.parts().filter_map(Part::as_clip);
        let sampled = clips.filter_map(|clip| clips::sample(spec, clip, options, None).ok());
        let counts = sampled.map(|(sampled, _)| sampled.indices.len());
        counts.max().unwrap_or(0)
    }

    /// Shares among the pictures and frames the tokens that the text leaves free. It aims at
    /// `length`, and settles for the longest prompt.
    fn shrink_pictures(&self, max_frames: Option<usize>, length: usize) -> Option<Prompt> {
        let mut counted = self.count(max_frames)?;
        let costs = counted.pictures.iter().map(|placed| placed.budgeted_tokens);
        let costs: Vec<usize> = costs.collect();
        if max_frames.is_some() && counted.tokens.len() <= length {
            counted.reduction.max_frames = max_frames;
            return Some(counted);
        }
        let other_tokens = counted.tokens.len().saturating_sub(costs.iter().sum());
        let shrink_to = |length: usize| {
            let budget = fitting::fair_budget(costs.clone(), length.checked_sub(other_tokens)?);
            let mut shrunk = self.whole(self.input, Some(budget), max_frames)?;
            shrunk.reduction = Reduction {
                budget: Some(budget),
                max_frames,
            };
            (shrunk.tokens.len() <= self.longest_prompt).then_some(shrunk)
        };
        shrink_to(length).or_else(|| shrink_to(self.longest_prompt))
    }

    /// Tokenizes the prompt as it is or, if counting is given up, under a budget that lets it end.
    fn count(&self, max_frames: Option<usize>) -> Option<Prompt> {
        if let Some(prompt) = self.whole(self.input, self.budget, max_frames) {
            return Some(prompt);
        }
        // This is still many times a picture's equal share of the context, so it rules out no layout
        // that could fit.
        let frames = max_frames.unwrap_or_else(|| self.most_frames());
        let pictures_in = |part: &Part| match part {
            Part::Text(_) => 0,
            Part::Picture(_) | Part::Frame(_) => 1,
            Part::Clip(_) => frames,
        };
        let pictures: usize = self.input.parts().map(pictures_in).sum();
        let budget = self.tokenizing.max_counted_slots / pictures.max(1);
        let mut prompt = self.whole(self.input, Some(budget), max_frames)?;
        prompt.reduction.budget = Some(budget);
        Some(prompt)
    }

    /// Returns `None` if the media cannot be laid out within these limits, or are too many to count.
    fn whole(
        &self,
        input: &Input,
        budget: Option<usize>,
        max_frames: Option<usize>,
    ) -> Option<Prompt> {
        match self
            .tokenizing
            .tokenize(input, Reduction { budget, max_frames })
        {
            Ok(Tokenized::Whole(prompt)) => Some(prompt),
            Ok(Tokenized::GivenUp(_)) | Err(_) => None,
        }
    }
}

/// Returns what `attempt` gives for the largest number in `1..end` with which it succeeds. It is taken
/// to succeed with all smaller ones.
fn largest_below<T>(end: usize, attempt: impl Fn(usize) -> Option<T>) -> Option<T> {
    let mut best = None;
    let mut small_enough = 0;
    let mut too_large = end;
    while too_large > small_enough + 1 {
        let middle = small_enough.midpoint(too_large);
        match attempt(middle) {
            Some(outcome) => {
                best = Some(outcome);
                small_enough = middle;
            }
            None => too_large = middle,
        }
    }
    best
}
