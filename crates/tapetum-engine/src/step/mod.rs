//! The engine's step: schedule, run, process the outputs.
//!
//! An accelerator must not wait while the host reads a step's tokens. So it is first given more to do: the step's work on
//! pictures and, if the same sequences will go on, their next step, whose tokens it takes from its own draws.

mod tasks;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tapetum_kernels::PAGE_TOKENS;
use tapetum_models::{Batch, ModelSpec};

use self::tasks::Tasks;
use crate::runner::Runner;
use crate::scheduler::{Budget, Chunk, Schedulable, Scheduler, SequenceId, Usage};
use crate::tasks::{Fork, Purpose, Submission};

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub budget: Budget,
    pub prefix_caching: bool,
    pub speculation: bool,
    /// Whether the device works on its own, while the host does something else.
    pub is_asynchronous: bool,
    /// Whether a step may start before the last one's tokens have reached the host.
    pub runs_ahead: bool,
}

/// A chunk whose layers have been run, or queued on an accelerator.
struct RunningChunk {
    chunk: Chunk,
    /// Of the batch.
    first_row: usize,
    /// The tokens that its sequence has gained in this step. With speculation there may be several.
    gained: usize,
}

/// A row whose logits are wanted.
#[derive(Clone, Copy)]
struct WantedRow {
    /// Its place among the step's chunks.
    chunk: usize,
    sequence: SequenceId,
    /// The index in its sequence of the token that the logits follow.
    index: usize,
    /// Of the batch and, once they are computed, of the logits.
    row: u32,
}

/// A row whose draws are being made.
struct PlannedRow {
    wanted: WantedRow,
    purpose: Purpose,
    draws: usize,
}

pub struct EngineCore<R> {
    runner: R,
    spec: Arc<ModelSpec>,
    policy: Policy,
    scheduler: Scheduler,
    tasks: Tasks,
    /// The next step's chunks, if that has been started early, each with the page that it writes to.
    ahead: Vec<(RunningChunk, u32)>,
    /// Once this step's work on pictures has been done, whether there was any.
    encoded: Option<bool>,
}

/// A batch of the chunks, and each chunk's place in it.
fn build_batch<'a>(
    tasks: &'a Tasks,
    scheduler: &'a Scheduler,
    chunks: Vec<Chunk>,
) -> (Batch<'a>, Vec<RunningChunk>) {
    let mut batch = Batch::default();
    let mut running = Vec::new();
    for chunk in chunks {
        let id = chunk.sequence;
        let first_row = batch.positions.len();
        tasks[id].view(id).add_to_batch(
            chunk.tokens.clone(),
            &scheduler.allocation(id).pages,
            &mut batch,
        );
        running.push(RunningChunk {
            chunk,
            first_row,
            gained: 0,
        });
    }
    (batch, running)
}

impl<R: Runner> EngineCore<R> {
    pub fn new(runner: R, spec: Arc<ModelSpec>, policy: Policy) -> Self {
        Self {
            runner,
            spec,
            policy,
            scheduler: Scheduler::new(policy.budget),
            tasks: Tasks::default(),
            ahead: Vec::new(),
            encoded: None,
        }
    }

    pub fn submit(&mut self, submission: Submission) {
        let first = self.tasks.add(
            submission,
            Arc::clone(&self.spec),
            self.policy.prefix_caching,
        );
        self.scheduler.add(first, &self.tasks);
    }

    /// Returns false if there is nothing to do until a request comes or a picture has been decoded. `report` is given the
    /// load that the step works on.
    pub fn step(&mut self, report: impl FnOnce(Usage)) -> bool {
        self.schedule();
        report(self.scheduler.usage());
        let mut chunks = self.run();
        self.process_outputs(&mut chunks);
        self.commit(&chunks);

        let has_encoded = self
            .encoded
            .take()
            .unwrap_or_else(|| self.runner.encode_pictures());
        let has_worked = has_encoded || !chunks.is_empty();
        if has_worked {
            self.runner.end_step();
        }
        has_worked || self.tasks.any_is_closed()
    }

    /// Decides which sequences hold pages, and has their pictures encoded.
    fn schedule(&mut self) {
        self.tasks.retire();
        self.scheduler.retain(|id| self.tasks.contains(id));
        self.scheduler.allocate(&self.tasks);
        for &id in self.scheduler.running() {
            self.tasks[id].claim_features(
                id,
                self.scheduler.allocation(id).computed,
                &mut self.runner,
            );
        }
        for &id in self.scheduler.waiting() {
            self.tasks[id].release_features(id);
        }
    }

    /// Runs the model's layers for the scheduler's plan, unless the step has been started ahead.
    fn run(&mut self) -> Vec<RunningChunk> {
        let started = self.take_step_ahead();
        if !started.is_empty() {
            return started;
        }
        let plan = self.scheduler.plan(&self.tasks);
        let (batch, chunks) = build_batch(&self.tasks, &self.scheduler, plan);
        if !chunks.is_empty() {
            self.runner.forward(batch);
        }
        chunks
    }

    /// Computes the logits that are wanted, and hands them or their draws to the requests.
    fn process_outputs(&mut self, chunks: &mut [RunningChunk]) {
        let wanted = self.wanted_rows(chunks);
        let mut rows_left = wanted.len();
        for group in wanted.chunks(self.runner.max_logit_rows()) {
            let batch_rows: Vec<u32> = group.iter().map(|wanted| wanted.row).collect();
            let logit_rows = self.runner.compute_logits(&batch_rows);
            let mut open: Vec<_> = group
                .iter()
                .zip(logit_rows)
                .map(|(&wanted, row)| WantedRow { row, ..wanted })
                .collect();
            // A speculative token's row waits for a later round, since its draw depends on the token before it.
            loop {
                let is_known = |wanted: &mut WantedRow| wanted.index < self.length(wanted.sequence);
                let round: Vec<_> = open.extract_if(.., is_known).collect();
                if round.is_empty() {
                    break;
                }
                rows_left -= round.len();
                self.draw_round(chunks, &round, rows_left == 0);
            }
        }
    }

    fn length(&self, id: SequenceId) -> usize {
        self.tasks[id].view(id).length()
    }

    fn wanted_rows(&self, chunks: &[RunningChunk]) -> Vec<WantedRow> {
        let mut wanted = Vec::new();
        for (
            place,
            RunningChunk {
                chunk, first_row, ..
            },
        ) in chunks.iter().enumerate()
        {
            let sequence = chunk.sequence;
            let first = self.tasks[sequence]
                .first_wanted_logits(sequence)
                .max(chunk.tokens.start);
            for index in first..chunk.tokens.end {
                let row = (first_row + index - chunk.tokens.start) as u32;
                wanted.push(WantedRow {
                    chunk: place,
                    sequence,
                    index,
                    row,
                });
            }
        }
        wanted
    }

    /// Makes the draws of some rows together, with one wait for the device.
    fn draw_round(&mut self, chunks: &mut [RunningChunk], round: &[WantedRow], is_last: bool) {
        let mut planned = Vec::new();
        let mut draws = Vec::new();
        for &wanted in round {
            let WantedRow {
                chunk,
                sequence,
                index,
                row,
            } = wanted;
            let task = &mut self.tasks[sequence];
            // The row of a speculative token is of use only if that token has really been drawn.
            let gained = chunks[chunk].gained;
            if gained > 0 && !task.has_accepted(sequence, index, gained - 1) {
                continue;
            }
            if let Some((purpose, own)) = task.guarded(|task| task.plan_draws(sequence, index, row))
            {
                planned.push(PlannedRow {
                    wanted,
                    purpose,
                    draws: own.len(),
                });
                draws.extend(own);
            }
        }

        let pending = self.runner.draw(&draws);
        if is_last && self.policy.is_asynchronous {
            self.start_step_ahead(&planned);
            self.encoded = Some(self.runner.encode_pictures());
        }
        let mut results = pending.wait().into_iter();

        for PlannedRow {
            wanted,
            purpose,
            draws,
        } in planned
        {
            let id = wanted.sequence;
            let own = results.by_ref().take(draws).collect();
            let task = &mut self.tasks[id];
            if purpose != Purpose::ScorePrompt {
                task.start_answer(self.scheduler.allocation(id).cached);
            }
            let taken = task.guarded(|task| match purpose {
                Purpose::ScorePrompt => task.take_prompt_scores(own),
                Purpose::Generate => task.take_tokens(id, own),
                Purpose::Search => {
                    task.take_beam_logits(id, &mut self.runner.read_logits(wanted.row))
                }
            });
            if purpose == Purpose::Generate && taken.is_some() {
                chunks[wanted.chunk].gained += 1;
            }
        }
    }

    /// Tells the scheduler what has been computed, and which sequences have been forked.
    fn commit(&mut self, chunks: &[RunningChunk]) {
        for RunningChunk { chunk, gained, .. } in chunks {
            let id = chunk.sequence;
            // A token that has just been drawn is not computed yet, whatever speculative token stood in its place.
            let computed = chunk
                .tokens
                .end
                .min(self.length(id) - usize::from(*gained > 0));
            if *gained > 0 && self.policy.speculation && !self.tasks[id].is_finished(id) {
                self.tasks[id].speculate(id, *gained);
            }
            self.scheduler.commit(id, computed, &self.tasks);
        }
        for RunningChunk { chunk, .. } in chunks {
            // Each child is placed just after its parent, so this keeps them in order.
            for Fork { parent, child } in self.tasks[chunk.sequence].take_forks().into_iter().rev()
            {
                if let Some((from, to)) = self.scheduler.fork(parent, child) {
                    self.runner.copy_page(from, to);
                }
            }
        }
    }

    /// Starts the next step, if every running sequence is having one token drawn.
    fn start_step_ahead(&mut self, planned: &[PlannedRow]) {
        let all_decode = planned
            .iter()
            .all(|row| row.purpose == Purpose::Generate && row.draws == 1);
        if !self.policy.runs_ahead || !all_decode || planned.len() != self.scheduler.running().len()
        {
            return;
        }
        let mut plan = Vec::new();
        let mut draws = Vec::new();
        for (draw, row) in (0..).zip(planned) {
            let id = row.wanted.sequence;
            let sequence = self.tasks[id].view(id);
            let index = sequence.length();
            if sequence.is_at_last_token() {
                continue;
            }
            if !sequence.stays_valid() || !self.scheduler.grow(id, index + 1) {
                return;
            }
            plan.push(Chunk {
                sequence: id,
                tokens: index..index + 1,
            });
            draws.push(draw);
        }
        if plan.is_empty() {
            return;
        }
        let (batch, chunks) = build_batch(&self.tasks, &self.scheduler, plan);
        self.runner.forward(Batch {
            tokens: draws,
            follows_draws: true,
            ..batch
        });
        for running in chunks {
            let Chunk { sequence, tokens } = &running.chunk;
            let page = self.scheduler.allocation(*sequence).pages[tokens.start / PAGE_TOKENS];
            self.ahead.push((running, page));
        }
    }

    /// The step that has been started ahead, without the sequences that have ended or lost their pages since.
    fn take_step_ahead(&mut self) -> Vec<RunningChunk> {
        let mut chunks = Vec::new();
        for (running, page) in std::mem::take(&mut self.ahead) {
            let Chunk { sequence, tokens } = &running.chunk;
            if !self.tasks.contains(*sequence) {
                continue;
            }
            let allocation = self.scheduler.allocation(*sequence);
            if allocation.computed == tokens.start
                && allocation.pages.get(tokens.start / PAGE_TOKENS) == Some(&page)
            {
                chunks.push(running);
            }
        }
        chunks
    }
}
