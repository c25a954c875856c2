//! Runs a model's layer for multi-token prediction after each step.
//!
//! The layer attends to its own keys, so it sees every token that the step has kept, each together
//! with the token after it. Its entry at the end of a shared page therefore comes from whichever
//! sequence wrote that page. That can cost a guess, and never changes an answer.

use std::ops::Range;

use tapetum_models::Batch;

use super::tasks::Tasks;
use crate::runner::Runner;
use crate::scheduler::{Scheduler, SequenceId};

/// What one sequence keeps of a step.
pub struct Computed {
    pub sequence: SequenceId,
    pub tokens: Range<usize>,
    /// The row of the step's batch that had the first of them.
    pub first_row: usize,
    /// Whether it has gained a token, and will gain more.
    pub goes_on: bool,
}

/// Gives a speculative token to at most `most_drafts` of the sequences that want one.
pub fn run(
    runner: &mut impl Runner,
    tasks: &mut Tasks,
    scheduler: &Scheduler,
    steps: &[Computed],
    most_drafts: usize,
) {
    let mut batch = Batch::default();
    let mut sources = Vec::new();
    let mut drafting = Vec::new();
    for step in steps {
        let id = step.sequence;
        let sequence = tasks[id].view(id);
        sequence.add_to_draft_batch(step.tokens.clone(), scheduler.allocation(id), &mut batch);
        let first_row = step.first_row as u32;
        sources.extend((first_row..).take(step.tokens.len()));
        if step.goes_on && drafting.len() < most_drafts && sequence.wants_draft() {
            batch.wanted_rows.push(sources.len() as u32 - 1);
            drafting.push(id);
        }
    }
    let drafts = runner.draft(&batch, &sources);
    for (id, draft) in drafting.into_iter().zip(drafts) {
        if let Some(token) = draft {
            tasks[id].take_draft(id, token);
        }
    }
}
