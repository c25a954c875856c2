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

/// Features are claimed a window of this many tokens at a time, for the window that prefill is in and
/// for the next. So those of a long document or clip never all exist at once, and one pass through a
/// clip still decodes many frames.
const WINDOW_TOKENS: usize = 2048;

#[derive(Clone)]
pub struct FeatureClaims {
    /// Each picture's handle is held only while tokens that need it are soon to be computed.
    handles: Vec<Option<Arc<FeatureHandle>>>,
}

impl FeatureClaims {
    pub fn new(prompt: &Prompt) -> Self {
        Self {
            handles: vec![None; prompt.pictures.len()],
        }
    }

    pub fn release(&mut self) {
        self.handles.fill(None);
    }

    /// Claims the features that are needed next from token `computed` on, and releases the earlier
    /// ones. Returns the number of tiles that are encoded or no longer needed.
    pub fn update(
        &mut self,
        context: &Context,
        computed: usize,
        runner: &mut impl Runner,
    ) -> Result<usize, Error> {
        let prompt = context.prompt();
        let horizon = (computed / WINDOW_TOKENS + 2) * WINDOW_TOKENS;
        let mut tiles = 0;
        for (index, placed) in prompt.pictures.iter().enumerate() {
            if placed.span.start >= horizon {
                break;
            }
            let claim = &mut self.handles[index];
            if placed.dependent_tokens().end <= computed {
                *claim = None;
                tiles += placed.layout.tile_count();
                continue;
            }
            let handle = claim.get_or_insert_with(|| {
                runner.request_features(FeatureRequest {
                    source: placed.source.clone(),
                    layout: Arc::clone(&placed.layout),
                    adapter: context.request.adapter.clone(),
                    salt: context.keys.picture_salt,
                    key: context.keys.pictures[index].key,
                    requester: context.request.owner,
                })
            });
            if let Some(Err(problem)) = handle.result.get() {
                let name = prompt.media[placed.medium].name;
                return Err(Error::undecodable(name, problem.clone()));
            }
            tiles += handle.tiles_done.load(Relaxed);
        }
        Ok(tiles)
    }

    /// Returns the features of each tile, once the picture is encoded.
    fn ready(&self, picture: usize) -> Option<&[Arc<Features>]> {
        let handle = self.handles[picture].as_ref()?;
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
