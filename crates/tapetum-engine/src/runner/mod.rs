//! A runner does all that a step asks of a model. Tests drive the engine with a fake one.

#[cfg(test)]
pub mod fake;

use std::sync::Arc;

use tapetum_kernels::cpu::Threads;
use tapetum_kernels::{Draw, DrawResult, Pending};
use tapetum_models::{Batch, Decoder};

use crate::pictures::{FeatureHandle, FeatureRequest, PictureQueue};
use crate::scheduler::PageCopy;

pub trait Runner {
    /// Writes the keys and values of the batch's tokens to their pages.
    fn forward(&mut self, batch: Batch<'_>);

    /// The most rows that [`Runner::compute_logits`] takes at once.
    fn max_logit_rows(&self) -> usize;

    /// Computes the logits of some rows of the last batch, and returns for each its row of the
    /// logits.
    fn compute_logits(&mut self, rows: &[u32]) -> Vec<u32>;

    /// Draws from the latest logits.
    fn draw(&mut self, draws: &[Draw]) -> Pending<Vec<DrawResult>>;

    /// The threads on which a step's draws may be planned.
    fn threads(&self) -> &Threads;

    /// Copies a whole row of the latest logits to the host.
    fn read_logits(&mut self, row: u32) -> Vec<f32>;

    /// Whether the model has a layer for multi-token prediction.
    fn has_draft_layer(&self) -> bool;

    /// Runs that layer as [`Decoder::draft`] does, and returns its likeliest token for each wanted
    /// row that has one.
    fn draft(&mut self, batch: &Batch<'_>, sources: &[u32]) -> Vec<Option<u32>>;

    fn copy_page(&mut self, copy: PageCopy);

    /// The picture is encoded for as long as anyone holds the handle.
    fn request_features(&mut self, request: FeatureRequest) -> Arc<FeatureHandle>;

    /// Does one step's share of the work on pictures. Returns false if there is none to do now.
    fn encode_pictures(&mut self) -> bool;

    /// Waits until the device has finished the step before this one. Steps that read nothing back
    /// would otherwise pile up in front of any new request.
    fn end_step(&mut self);
}

/// Owns a loaded model.
pub struct ModelRunner {
    decoder: Decoder,
    pictures: PictureQueue,
    threads: Threads,
    /// For each accelerator, this marks the end of the previous step.
    previous_step: Vec<Pending<()>>,
}

impl ModelRunner {
    pub fn new(decoder: Decoder, pictures: PictureQueue, threads: Threads) -> Self {
        Self {
            decoder,
            pictures,
            threads,
            previous_step: Vec::new(),
        }
    }
}

impl Runner for ModelRunner {
    fn forward(&mut self, batch: Batch<'_>) {
        self.decoder.forward(batch);
    }

    fn max_logit_rows(&self) -> usize {
        self.decoder.logit_rows()
    }

    fn compute_logits(&mut self, rows: &[u32]) -> Vec<u32> {
        self.decoder.logits(rows)
    }

    fn draw(&mut self, draws: &[Draw]) -> Pending<Vec<DrawResult>> {
        self.decoder.draw(draws)
    }

    fn threads(&self) -> &Threads {
        &self.threads
    }

    fn read_logits(&mut self, row: u32) -> Vec<f32> {
        self.decoder.read_logits(row)
    }

    fn has_draft_layer(&self) -> bool {
        self.decoder.drafts()
    }

    fn draft(&mut self, batch: &Batch<'_>, sources: &[u32]) -> Vec<Option<u32>> {
        self.decoder.draft(batch, sources);
        let draws: Vec<_> = (0..batch.wanted_rows.len() as u32)
            .map(Draw::greedy)
            .collect();
        let results = self.decoder.draw(&draws).wait().into_iter();
        results
            .map(|result| result.ok().map(|drawn| drawn.token))
            .collect()
    }

    fn copy_page(&mut self, copy: PageCopy) {
        self.decoder.copy_page(copy.pool, copy.from, copy.to);
    }

    fn request_features(&mut self, request: FeatureRequest) -> Arc<FeatureHandle> {
        self.pictures.request(request)
    }

    fn encode_pictures(&mut self) -> bool {
        self.pictures.advance()
    }

    fn end_step(&mut self) {
        let this_step = self.decoder.progress();
        for mark in self.previous_step.drain(..) {
            mark.wait();
        }
        self.previous_step = this_step;
    }
}
