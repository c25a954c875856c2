//! A sequence's claims on the features of its prompt's pictures.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tapetum_models::{FeatureRows, Features};

use super::context::Context;
use crate::error::Error;
use crate::pictures::{Order, Ticket};
use crate::prompt::Prompt;
use crate::runner::Runner;

/// One for each picture, held only while tokens that need it are still to be computed.
#[derive(Clone)]
pub struct FeatureClaims(Vec<Option<Arc<Ticket>>>);

impl FeatureClaims {
    pub fn new(prompt: &Prompt) -> Self {
        Self(vec![None; prompt.pictures.len()])
    }

    pub fn release(&mut self) {
        self.0.fill(None);
    }

    /// Claims the features that are needed from token `computed` on, and releases the others. Returns the number of tiles
    /// that are encoded or no longer needed.
    pub fn update(
        &mut self,
        context: &Context,
        computed: usize,
        runner: &mut impl Runner,
    ) -> Result<usize, Error> {
        let mut tiles = 0;
        for (index, (placed, claim)) in context
            .prompt()
            .pictures
            .iter()
            .zip(&mut self.0)
            .enumerate()
        {
            if placed.reach().end <= computed {
                *claim = None;
                tiles += placed.cost.tiles;
                continue;
            }
            let ticket = claim.get_or_insert_with(|| {
                runner.request_features(Order {
                    picture: placed.picture.clone(),
                    layout: Arc::clone(&placed.layout),
                    salt: context.keys.salt,
                    key: context.keys.pictures[index].1,
                })
            });
            if let Some(Err(problem)) = ticket.result.get() {
                return Err(Error::picture(index, problem));
            }
            tiles += ticket.tiles_done.load(Relaxed);
        }
        Ok(tiles)
    }

    /// One entry for each tile, once the picture is encoded.
    fn ready(&self, picture: usize) -> Option<&[Arc<Features>]> {
        self.0[picture].as_ref()?.result.get()?.as_deref().ok()
    }

    /// The first token from `first` on that waits for a picture, if any does.
    pub fn first_waiting(&self, prompt: &Prompt, first: usize) -> Option<usize> {
        let mut pictures = prompt.pictures.iter().enumerate();
        let (_, placed) = pictures
            .find(|(index, placed)| first < placed.reach().end && self.ready(*index).is_none())?;
        Some(placed.span.start.max(first))
    }

    /// The features that `tokens` read, where the first of those tokens has the row `first_row` of a batch.
    pub fn rows<'a>(
        &'a self,
        prompt: &Prompt,
        tokens: &Range<usize>,
        first_row: usize,
    ) -> Vec<FeatureRows<'a>> {
        let mut rows = Vec::new();
        for (index, placed) in prompt.pictures.iter().enumerate() {
            let Some(tiles) = self.ready(index) else {
                continue;
            };
            for run in &placed.runs {
                let slots = run.tokens.start.max(tokens.start)..run.tokens.end.min(tokens.end);
                if slots.is_empty() {
                    continue;
                }
                let row = first_row + slots.start - tokens.start;
                rows.push(FeatureRows {
                    rows: row..row + slots.len(),
                    features: &tiles[run.tile],
                    first: run.first_row + slots.start - run.tokens.start,
                });
            }
        }
        rows
    }
}
