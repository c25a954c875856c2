//! The engine's step: schedule, run, process the outputs.
//!
//! An accelerator must not wait while the host reads a step's tokens. So it is first given more to
//! do: the step's work on pictures and, if the same sequences will go on, their next step, whose
//! tokens it takes from its own draws.

mod draft;
mod tasks;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use tapetum_kernels::{Draw, DrawResult};
use tapetum_models::{Batch, ModelSpec};

use self::draft::Computed;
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
    /// The row of the batch at which the chunk starts.
    first_row: usize,
    /// How many tokens its sequence has gained in this step. With speculation there may be several.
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
    /// This is a row of the batch until the logits are computed, and then a row of the logits.
    row: u32,
}

/// A row whose draws are being made.
struct PlannedRow {
    wanted: WantedRow,
    purpose: Purpose,
    draw_count: usize,
}

/// A chunk of the next step, which was started before its token was known.
struct ChunkAhead {
    running: RunningChunk,
    /// How many times its sequence had lost its pages by then.
    releases: usize,
}

/// The work of all the steps so far that have run the decoder.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub steps: u64,
    pub tokens: u64,
}

pub struct EngineCore<R> {
    pub totals: Totals,
    runner: R,
    spec: Arc<ModelSpec>,
    policy: Policy,
    scheduler: Scheduler,
    tasks: Tasks,
    /// These are the next step's chunks, if that step has been started ahead.
    ahead: Vec<ChunkAhead>,
    /// This is set once the step's work on pictures has been done, and says whether there was any.
    encoded: Option<bool>,
}

/// Builds a batch of the chunks, and notes each chunk's place in it.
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
        let allocation = scheduler.allocation(id);
        let sequence = tasks[id].view(id);
        sequence.add_to_batch(chunk.tokens.clone(), allocation, &mut batch);
        let segments = allocation.states.segments(&chunk.tokens, first_row);
        batch.states.extend(segments);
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
            totals: Totals::default(),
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
        let spec = Arc::clone(&self.spec);
        let first = self.tasks.add(submission, spec, self.policy.prefix_caching);
        self.scheduler.add(first, &self.tasks);
    }

    /// Returns false if there is nothing to do until a request comes or a picture has been decoded.
    /// `report` is given the load that the step works on.
    pub fn step(&mut self, report: impl FnOnce(Usage)) -> bool {
        self.schedule();
        report(self.scheduler.usage());
        let mut chunks = self.run();
        let tokens = chunks.iter().map(|running| running.chunk.tokens.len());
        self.totals.tokens += tokens.sum::<usize>() as u64;
        self.totals.steps += u64::from(!chunks.is_empty());
        self.process_outputs(&mut chunks);
        if self.policy.speculation {
            self.speculate(&chunks);
        }
        self.commit(&chunks);

        let has_encoded = match self.encoded.take() {
            Some(has_encoded) => has_encoded,
            None => self.runner.encode_pictures(),
        };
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
            let computed = self.scheduler.allocation(id).computed;
            self.tasks[id].claim_features(id, computed, &mut self.runner);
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
        let (mut batch, chunks) = build_batch(&self.tasks, &self.scheduler, plan);
        if !chunks.is_empty() {
            let wanted = self.wanted_rows(&chunks);
            batch.wanted_rows = wanted.iter().map(|wanted| wanted.row).collect();
            self.runner.forward(batch);
        }
        chunks
    }

    /// Computes the logits that are wanted, and hands them or their draws to the requests.
    fn process_outputs(&mut self, chunks: &mut [RunningChunk]) {
        for RunningChunk { chunk, .. } in &*chunks {
            self.tasks[chunk.sequence].begin_verifying(chunk.sequence, chunk.tokens.end);
        }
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
            // A speculative token's row waits for a later round, since its draw depends on the
            // token before it.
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
        for (place, running) in chunks.iter().enumerate() {
            let sequence = running.chunk.sequence;
            let tokens = &running.chunk.tokens;
            let first_wanted = self.tasks[sequence].first_wanted_logits(sequence);
            for index in first_wanted.max(tokens.start)..tokens.end {
                let row = (running.first_row + index - tokens.start) as u32;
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

    /// Makes the draws of some rows together, with one wait for the device. `is_last` says that the
    /// step has no more rows, so the device can be given its next work before that wait.
    fn draw_round(&mut self, chunks: &mut [RunningChunk], round: &[WantedRow], is_last: bool) {
        let (planned, draws) = self.plan_draws(chunks, round);
        let pending = self.runner.draw(&draws);
        if is_last && self.policy.is_asynchronous {
            self.start_step_ahead(&planned);
            self.encoded = Some(self.runner.encode_pictures());
        }
        let mut results = pending.wait().into_iter();
        for row in planned {
            let row_results = results.by_ref().take(row.draw_count).collect();
            let is_taken = self.hand_over(&row, row_results);
            if is_taken && row.purpose == Purpose::Generate {
                chunks[row.wanted.chunk].gained += 1;
            }
        }
    }

    /// Asks each row's request what it wants. The draws are in the order of the planned rows.
    fn plan_draws(
        &mut self,
        chunks: &[RunningChunk],
        round: &[WantedRow],
    ) -> (Vec<PlannedRow>, Vec<Draw>) {
        let ids: Vec<_> = round.iter().map(|wanted| wanted.sequence).collect();
        let plans = self.tasks.map(&ids, self.runner.threads(), |task, place| {
            let wanted = round[place];
            let id = wanted.sequence;
            // The row of a speculative token is of use only if that token has really been drawn.
            let gained = chunks[wanted.chunk].gained;
            if gained > 0 && !task.has_accepted(id, wanted.index, gained - 1) {
                return None;
            }
            task.guarded(|task| task.plan_draws(id, wanted.index, wanted.row))
        });
        let mut planned = Vec::new();
        let mut draws = Vec::new();
        for (&wanted, plan) in round.iter().zip(plans) {
            let Some((purpose, row_draws)) = plan else {
                continue;
            };
            planned.push(PlannedRow {
                wanted,
                purpose,
                draw_count: row_draws.len(),
            });
            draws.extend(row_draws);
        }
        (planned, draws)
    }

    /// Gives a row's results to its request. Returns false if the request has failed or is
    /// cancelled.
    fn hand_over(&mut self, row: &PlannedRow, results: Vec<DrawResult>) -> bool {
        let id = row.wanted.sequence;
        let task = &mut self.tasks[id];
        if row.purpose != Purpose::ScorePrompt {
            task.start_answer(self.scheduler.allocation(id).cached);
        }
        let outcome = task.guarded(|task| match row.purpose {
            Purpose::ScorePrompt => task.take_prompt_scores(results),
            Purpose::Generate => task.take_tokens(id, results),
            Purpose::Search => {
                let mut logits = self.runner.read_logits(row.wanted.row);
                task.take_beam_logits(id, &mut logits)
            }
            Purpose::Pool => task.take_pooled_row(id, &self.runner.read_logits(row.wanted.row)),
        });
        outcome.is_some()
    }

    /// The tokens of a chunk that its sequence keeps, once the step's draws are in.
    fn computed_tokens(&self, running: &RunningChunk) -> Range<usize> {
        let tokens = &running.chunk.tokens;
        // The token that has just been drawn is not computed yet, whatever speculative token stood
        // in its place.
        let just_drawn = usize::from(running.gained > 0);
        let known = self.length(running.chunk.sequence) - just_drawn;
        tokens.start..tokens.end.min(known)
    }

    /// Proposes the next step's speculative tokens.
    fn speculate(&mut self, chunks: &[RunningChunk]) {
        let mut steps = Vec::new();
        for running in chunks {
            let id = running.chunk.sequence;
            let goes_on = running.gained > 0 && !self.tasks[id].is_finished(id);
            if goes_on {
                self.tasks[id].speculate(id, running.gained);
            }
            steps.push(Computed {
                sequence: id,
                tokens: self.computed_tokens(running),
                first_row: running.first_row,
                goes_on,
            });
        }
        if self.runner.has_draft_layer() && !steps.is_empty() {
            // A draft is of use only if the next step has a row to spare for it.
            let spare_rows = self
                .policy
                .budget
                .memory_bound_rows
                .saturating_sub(steps.len());
            let most_drafts = spare_rows.min(self.runner.max_logit_rows());
            draft::run(
                &mut self.runner,
                &mut self.tasks,
                &self.scheduler,
                &steps,
                most_drafts,
            );
        }
    }

    /// Tells the scheduler what has been computed, and which sequences have been forked.
    fn commit(&mut self, chunks: &[RunningChunk]) {
        for running in chunks {
            let computed = self.computed_tokens(running).end;
            self.scheduler
                .commit(running.chunk.sequence, computed, &self.tasks);
        }
        for RunningChunk { chunk, .. } in chunks {
            let forks = self.tasks[chunk.sequence].take_forks();
            // Each child is placed just after its parent, so adding the last first keeps their
            // order.
            for Fork { parent, child } in forks.into_iter().rev() {
                for copy in self.scheduler.fork(parent, child) {
                    self.runner.copy_page(copy);
                }
            }
        }
    }

    /// Starts the next step, if every running sequence is having one token drawn.
    fn start_step_ahead(&mut self, planned: &[PlannedRow]) {
        let all_decode = planned
            .iter()
            .all(|row| row.purpose == Purpose::Generate && row.draw_count == 1);
        let covers_all_running = planned.len() == self.scheduler.running().len();
        if !(self.policy.runs_ahead && all_decode && covers_all_running) {
            return;
        }
        let mut plan = Vec::new();
        // In place of its token, each row names the draw that will give it.
        let mut draw_indices = Vec::new();
        for (draw_index, row) in (0..).zip(planned) {
            let id = row.wanted.sequence;
            let sequence = self.tasks[id].view(id);
            let index = sequence.length();
            if sequence.is_at_last_token() {
                continue;
            }
            if !sequence.may_run_ahead() {
                return;
            }
            plan.push(Chunk {
                sequence: id,
                tokens: index..index + 1,
            });
            draw_indices.push(draw_index);
        }
        if plan.is_empty() || !self.scheduler.plan_ahead(&plan) {
            return;
        }
        let (batch, chunks) = build_batch(&self.tasks, &self.scheduler, plan);
        self.runner.forward(Batch {
            wanted_rows: (0..draw_indices.len() as u32).collect(),
            tokens: draw_indices,
            follows_draws: true,
            ..batch
        });
        for running in chunks {
            let releases = self.scheduler.allocation(running.chunk.sequence).releases;
            self.ahead.push(ChunkAhead { running, releases });
        }
    }

    /// Returns the step that has been started ahead, without the sequences that have ended or lost
    /// their pages since.
    fn take_step_ahead(&mut self) -> Vec<RunningChunk> {
        let mut chunks = Vec::new();
        for ChunkAhead { running, releases } in std::mem::take(&mut self.ahead) {
            let Chunk { sequence, tokens } = &running.chunk;
            if !self.tasks.contains(*sequence) {
                continue;
            }
            let allocation = self.scheduler.allocation(*sequence);
            if allocation.releases == releases && allocation.computed == tokens.start {
                chunks.push(running);
            }
        }
        chunks
    }
}
