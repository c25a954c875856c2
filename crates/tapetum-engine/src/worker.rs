//! The engine's thread. Each step plans, runs the model, draws tokens, and does a slice of vision work.
//!
//! An accelerator must not wait while the host reads a step's tokens. So it is first given more to do: the slice of
//! vision work or, if the same streams will go on, their next step, whose tokens it takes from its own draws.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use tapetum_kernels::{PAGE_TOKENS, Pending};
use tapetum_models::{Batch, Decoder, ModelSpec};

use crate::outputs::{Outcome, Purpose, WantedRow};
use crate::pictures::PictureQueue;
use crate::scheduler::{Budget, Chunk, Scheduler};
use crate::sequence::{RowAhead, Sequence, Submission};
use crate::{Error, Load};

pub enum Command {
    Submit(Box<Submission>),
    /// A picture's pixels are ready.
    Wake,
    Stop,
}

/// Everything that the thread is given.
pub struct Parts {
    pub spec: Arc<ModelSpec>,
    pub decoder: Decoder,
    pub pictures: Option<PictureQueue>,
    pub budget: Budget,
    pub prefix_caching: bool,
    pub speculation: bool,
    /// The multiply-adds that a step may spend on pictures.
    pub vision_cost: usize,
    /// Whether the device works on its own, while the host does something else.
    pub is_asynchronous: bool,
    /// Whether a step may start before the last one's tokens have reached the host.
    pub runs_ahead: bool,
    pub load: Arc<Load>,
}

struct Worker {
    parts: Parts,
    scheduler: Scheduler<Sequence>,
    /// The end of the step before this one, on each accelerator.
    last_step: Vec<Pending<()>>,
}

pub fn run(parts: Parts, commands: &mpsc::Receiver<Command>) {
    let mut worker = Worker { scheduler: Scheduler::new(parts.budget), parts, last_step: Vec::new() };
    let mut busy = false;
    loop {
        let awaited = (!busy).then(|| commands.recv().unwrap_or(Command::Stop));
        for command in awaited.into_iter().chain(commands.try_iter()) {
            match command {
                Command::Submit(submission) => {
                    let Parts { spec, prefix_caching, .. } = &worker.parts;
                    worker.scheduler.add(Sequence::new(*submission, Arc::clone(spec), *prefix_caching));
                }
                Command::Wake => {}
                Command::Stop => return,
            }
        }
        busy = worker.step();
    }
}

fn batch(scheduler: &Scheduler<Sequence>, chunks: impl Iterator<Item = Chunk>) -> Batch<'_> {
    let mut batch = Batch::default();
    for Chunk { entry, tokens } in chunks {
        let entry = &scheduler.entries()[entry];
        entry.work.add_to_batch(tokens, &entry.pages, &mut batch);
    }
    batch
}

/// A step whose layers have been run, or queued on an accelerator.
struct Step {
    chunks: Vec<Chunk>,
    /// For each chunk, its first row in the batch.
    first_rows: Vec<usize>,
    outcomes: Vec<Outcome>,
    /// Once the step's slice of vision work has been done, whether there was any.
    encoded: Option<bool>,
}

impl Step {
    fn new(chunks: Vec<Chunk>, first_rows: Vec<usize>) -> Self {
        Self { outcomes: chunks.iter().map(|_| Outcome::default()).collect(), chunks, first_rows, encoded: None }
    }
}

/// Runs work that belongs to one sequence, so that its error or panic fails only that sequence's request.
fn guarded<T>(sequence: &mut Sequence, work: impl FnOnce(&mut Sequence) -> Result<T, Error>) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(|| work(sequence)));
    let result = result.unwrap_or_else(|_| Err(Error::Internal("drawing a token failed".to_owned())));
    result.map_err(|error| sequence.shared.fail(error)).ok()
}

impl Worker {
    /// False if there is nothing to do until a command comes.
    fn step(&mut self) -> bool {
        self.scheduler.remove_if(Sequence::is_over);
        self.scheduler.allocate();
        for entry in 0..self.scheduler.entries().len() {
            let computed = (entry < self.scheduler.running()).then(|| self.scheduler.entries()[entry].computed);
            self.scheduler.work_mut(entry).attend_to_pictures(computed, self.parts.pictures.as_mut());
        }
        let load = &self.parts.load;
        load.running.store(self.scheduler.running(), Relaxed);
        load.waiting.store(self.scheduler.entries().len() - self.scheduler.running(), Relaxed);
        load.used_pages.store(self.scheduler.used_pages(), Relaxed);

        let mut step = self.adopt_step_ahead().unwrap_or_else(|| self.start_step());
        let computed = !step.chunks.is_empty();
        self.read_logits(&mut step);
        self.commit(step.chunks.into_iter().zip(step.outcomes).collect());
        self.advance_beams();
        let encoded = step.encoded.unwrap_or_else(|| self.encode());
        if computed || encoded {
            // Steps that read nothing back would otherwise pile up in front of any new request.
            let step_before = std::mem::replace(&mut self.last_step, self.parts.decoder.progress());
            step_before.into_iter().for_each(Pending::wait);
        }
        computed || encoded || self.scheduler.entries().iter().any(|entry| entry.work.is_over())
    }

    /// False if there is no vision work to do now.
    fn encode(&mut self) -> bool {
        self.parts.pictures.as_mut().is_some_and(|queue| queue.advance(self.parts.vision_cost))
    }

    fn start_step(&mut self) -> Step {
        let chunks = self.scheduler.plan();
        let batch = batch(&self.scheduler, chunks.iter().cloned());
        let first_rows = batch.runs.iter().map(|run| run.rows.start).collect();
        if !chunks.is_empty() {
            self.parts.decoder.forward(batch);
        }
        Step::new(chunks, first_rows)
    }

    /// The step that [`Worker::run_ahead`] has started, without the rows of sequences that have ended or lost their pages
    /// since. `None` if no row is left.
    fn adopt_step_ahead(&mut self) -> Option<Step> {
        let mut chunks = Vec::new();
        let mut first_rows = Vec::new();
        for entry in 0..self.scheduler.entries().len() {
            let Some(RowAhead { row, index, page }) = self.scheduler.work_mut(entry).ahead.take() else { continue };
            let state = &self.scheduler.entries()[entry];
            if entry < self.scheduler.running() && state.computed == index && state.pages[index / PAGE_TOKENS] == page {
                chunks.push(Chunk { entry, tokens: index..index + 1 });
                first_rows.push(row);
            }
        }
        (!chunks.is_empty()).then(|| Step::new(chunks, first_rows))
    }

    /// Starts the next step, if every running sequence is having one token drawn. `asked` are the rows of those draws.
    fn run_ahead(&mut self, step: &Step, asked: &[(WantedRow, Purpose, usize)]) {
        let all_go_on = asked.iter().all(|&(_, purpose, _)| purpose == Purpose::Continue(1));
        if !self.parts.runs_ahead || !all_go_on || asked.len() != self.scheduler.running() {
            return;
        }
        let mut chunks = Vec::new();
        let mut draws = Vec::new();
        for (draw, (wanted, ..)) in (0..).zip(asked) {
            let entry = step.chunks[wanted.chunk].entry;
            let sequence = &self.scheduler.entries()[entry].work;
            let index = sequence.tokens.len();
            if sequence.is_at_last_token() {
                continue;
            }
            if !sequence.keeps_stretch() || !self.scheduler.grow(entry, index + 1) {
                return;
            }
            chunks.push(Chunk { entry, tokens: index..index + 1 });
            draws.push(draw);
        }
        if chunks.is_empty() {
            return;
        }
        let rows = batch(&self.scheduler, chunks.iter().cloned());
        self.parts.decoder.forward(Batch { tokens: draws, follows_draws: true, ..rows });
        for (row, Chunk { entry, tokens }) in chunks.into_iter().enumerate() {
            let page = self.scheduler.entries()[entry].pages[tokens.start / PAGE_TOKENS];
            self.scheduler.work_mut(entry).ahead = Some(RowAhead { row, index: tokens.start, page });
        }
    }

    fn read_logits(&mut self, step: &mut Step) {
        let mut wanted = Vec::new();
        for (chunk, (Chunk { entry, tokens }, first_row)) in step.chunks.iter().zip(&step.first_rows).enumerate() {
            let first = self.scheduler.entries()[*entry].work.first_wanted_logits().max(tokens.start);
            let row = |index| WantedRow { chunk, index, row: (first_row + index - tokens.start) as u32 };
            wanted.extend((first..tokens.end).map(row));
        }
        let mut left = wanted.len();
        for group in wanted.chunks(self.parts.decoder.logit_rows()) {
            let rows = self.parts.decoder.logits(&group.iter().map(|wanted| wanted.row).collect::<Vec<_>>());
            let mut open: Vec<_> = group.iter().zip(rows).map(|(&wanted, row)| WantedRow { row, ..wanted }).collect();
            // A draft's row waits for a later round, since its draw depends on the token before it.
            loop {
                let length = |chunk: usize| self.scheduler.entries()[step.chunks[chunk].entry].work.tokens.len();
                let round: Vec<_> = open.extract_if(.., |wanted| wanted.index < length(wanted.chunk)).collect();
                if round.is_empty() {
                    break;
                }
                left -= round.len();
                self.draw_round(step, &round, left == 0);
            }
        }
    }

    /// Makes the draws of some rows together, with one wait for the device.
    fn draw_round(&mut self, step: &mut Step, round: &[WantedRow], is_last: bool) {
        // Each row with its purpose and its number of draws.
        let mut asked = Vec::new();
        let mut draws = Vec::new();
        for &wanted in round {
            let sequence = self.scheduler.work_mut(step.chunks[wanted.chunk].entry);
            let ask = |sequence: &mut Sequence| step.outcomes[wanted.chunk].ask(sequence, wanted);
            if let Some((purpose, own)) = guarded(sequence, ask).flatten() {
                asked.push((wanted, purpose, own.len()));
                draws.extend(own);
            }
        }
        let pending = self.parts.decoder.draw(&draws);
        if is_last && self.parts.is_asynchronous {
            self.run_ahead(step, &asked);
            step.encoded = Some(self.encode());
        }
        let mut results = pending.wait().into_iter();
        for (wanted, purpose, count) in asked {
            let entry = step.chunks[wanted.chunk].entry;
            let cached = self.scheduler.entries()[entry].skipped;
            let own = results.by_ref().take(count).collect();
            let outcome = &mut step.outcomes[wanted.chunk];
            let take = |sequence: &mut Sequence| {
                outcome.take(sequence, (wanted, purpose), own, cached, &mut self.parts.decoder)
            };
            guarded(self.scheduler.work_mut(entry), take);
        }
    }

    fn commit(&mut self, mut results: Vec<(Chunk, Outcome)>) {
        // A fork moves the entries after it.
        results.sort_unstable_by_key(|(chunk, _)| std::cmp::Reverse(chunk.entry));
        for (Chunk { entry, tokens }, Outcome { gained, siblings }) in results {
            let sequence = self.scheduler.work_mut(entry);
            let computed = tokens.end.min(sequence.tokens.len() - gained.min(1));
            if gained > 0 && self.parts.speculation {
                sequence.draft(gained);
            }
            self.scheduler.commit(entry, computed);
            siblings
                .into_iter()
                .rev()
                .filter(|sibling| !sibling.is_over())
                .for_each(|sibling| self.fork(entry, sibling));
        }
    }

    fn fork(&mut self, parent: usize, child: Sequence) {
        if let Some((from, to)) = self.scheduler.fork(parent, child) {
            self.parts.decoder.copy_page(from, to);
        }
    }

    /// Moves on each search whose beams, which are neighbours in the scheduler, all have their candidates.
    fn advance_beams(&mut self) {
        let mut end = self.scheduler.entries().len();
        while end > 0 {
            let entries = &self.scheduler.entries()[..end];
            let shared = Rc::clone(&entries[end - 1].work.shared);
            let first = end - entries.iter().rev().take_while(|entry| Rc::ptr_eq(&entry.work.shared, &shared)).count();
            let beams: Vec<&Sequence> = entries[first..].iter().map(|entry| &entry.work).collect();
            if let Some(settings) =
                shared.submission.request.beams.filter(|_| beams.iter().all(|beam| beam.beam.candidates.is_some()))
            {
                let mut next = shared
                    .search
                    .borrow_mut()
                    .advance(settings, &beams)
                    .map_err(|error| shared.fail(error))
                    .unwrap_or_default();
                (first..end).for_each(|entry| self.scheduler.work_mut(entry).finished = true);
                next.sort_by_key(|(parent, _)| std::cmp::Reverse(*parent));
                next.into_iter().for_each(|(parent, child)| self.fork(first + parent, child));
            }
            end = first;
        }
    }
}
