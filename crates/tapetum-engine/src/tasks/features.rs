//! A sequence's claims on the features of its prompt's pictures.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tapetum_models::{FeatureRows, Features};

use super::context::Context;
use crate::error::Error;
use crate::pictures::{FeatureHandle, FeatureRequest};
use crate::prompt::Prompt;
use crate::runner::Runner;

/// There is a handle for each picture, which is held only while tokens that need it are still to be
/// computed.
#[derive(Clone)]
pub struct FeatureClaims(Vec<Option<Arc<FeatureHandle>>>);

impl FeatureClaims {
    pub fn new(prompt: &Prompt) -> Self {
        Self(vec![None; prompt.pictures.len()])
    }

    pub fn release(&mut self) {
        self.0.fill(None);
    }

    /// Claims the features that are needed from token `computed` on, and releases the others.
    /// Returns the number of tiles that are encoded or no longer needed.
    pub fn update(
        &mut self,
        context: &Context,
        computed: usize,
        runner: &mut impl Runner,
    ) -> Result<usize, Error> {
        let mut tiles = 0;
        for (index, placed) in context.prompt().pictures.iter().enumerate() {
            let claim = &mut self.0[index];
            if placed.dependent_tokens().end <= computed {
                *claim = None;
                tiles += placed.cost.tiles;
                continue;
            }
            let handle = claim.get_or_insert_with(|| {
                runner.request_features(FeatureRequest {
                    picture: placed.picture.clone(),
                    layout: Arc::clone(&placed.layout),
                    salt: context.keys.salt,
                    key: context.keys.pictures[index].key,
                })
            });
            if let Some(Err(problem)) = handle.result.get() {
                return Err(Error::picture(index, problem));
            }
            tiles += handle.tiles_done.load(Relaxed);
        }
        Ok(tiles)
    }

    /// Returns the features of each tile, once the picture is encoded.
    fn ready(&self, picture: usize) -> Option<&[Arc<Features>]> {
        let handle = self.0[picture].as_ref()?;
        handle.result.get()?.as_deref().ok()
    }

    /// The first token from `first` on that waits for a picture, if any does.
    pub fn first_waiting(&self, prompt: &Prompt, first: usize) -> Option<usize> {
        for (index, placed) in prompt.pictures.iter().enumerate() {
            let is_needed = first < placed.dependent_tokens().end;
            if is_needed && self.ready(index).is_none() {
                return Some(placed.span.start.max(first));
            }
        }
        None
    }

    /// The features that `tokens` read, where the first of those tokens has the row `first_row` of
    /// a batch.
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
