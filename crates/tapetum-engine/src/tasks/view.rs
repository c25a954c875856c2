//! A sequence as the scheduler and the model's batch see it.

use std::ops::Range;

use tapetum_kernels::{PAGE_TOKENS, PagedRun};
use tapetum_models::Batch;

use super::context::Context;
use super::sequence::Sequence;
use crate::owner::Owner;
use crate::scheduler::{Allocation, PageKey, Schedulable};

/// Some templates open an answer with a few tokens that they leave out once it is an earlier turn,
/// such as an empty `<think>` block. So the next turn may part from a prompt this far before its end.
const ANSWER_OPENING_TOKENS: usize = 8;

#[derive(Clone, Copy)]
pub struct SequenceView<'a> {
    pub(super) context: &'a Context,
    pub(super) sequence: &'a Sequence,
    /// Whether the logits of the prompt's tokens are still wanted.
    pub(super) reads_whole_prompt: bool,
}

impl<'a> SequenceView<'a> {
    /// Whether the answer ends with its next token at the latest.
    pub fn is_at_last_token(self) -> bool {
        self.sequence.answer().len() + 1 >= self.context.max_tokens
    }

    /// Whether its next step may start before its token is known. All that has been computed must
    /// stay valid, and that step's draw must not have to wait.
    pub fn may_run_ahead(self) -> bool {
        self.sequence.stays_valid(self.context, 1) && !self.sequence.has_slow_grammar()
    }

    pub fn wants_draft(self) -> bool {
        self.sequence.wants_draft(self.context)
    }

    /// Adds a row for each of `tokens`. Those past the sequence's end are its speculative ones.
    pub fn add_to_batch(
        self,
        tokens: Range<usize>,
        allocation: &'a Allocation,
        batch: &mut Batch<'a>,
    ) {
        let sequence = self.sequence;
        let prompt = self.context.prompt();
        let first_row = batch.positions.len();
        add_runs(&tokens, allocation, batch);
        let features = sequence.features.rows(prompt, &tokens, first_row);
        batch.features.extend(features);
        let all_tokens = sequence.tokens.iter().chain(&sequence.speculation.tokens);
        batch
            .tokens
            .extend(all_tokens.skip(tokens.start).take(tokens.len()));
        for index in tokens {
            batch.positions.push(prompt.position(index));
            batch.adapters.push(self.context.request.adapter.as_ref());
            batch.frequency_sets.push(sequence.frequency_set);
            // A token attends to those up to itself or, in a two-way picture, up to that one's end.
            let visible_end = match prompt.two_way_span(index) {
                Some(span) => span.end,
                None => index + 1,
            };
            batch.visible.push(index..visible_end);
        }
    }

    /// Adds the rows of a layer for multi-token prediction. Each has the place of one of `tokens`,
    /// but the token and the position after it. A beam has no next token yet, and repeats its last.
    pub fn add_to_draft_batch(
        self,
        tokens: Range<usize>,
        allocation: &'a Allocation,
        batch: &mut Batch<'a>,
    ) {
        let sequence = self.sequence;
        add_runs(&tokens, allocation, batch);
        for index in tokens {
            let next = (index + 1).min(self.length() - 1);
            batch.tokens.push(sequence.tokens[next]);
            batch.positions.push(self.context.prompt().position(next));
            batch.frequency_sets.push(sequence.frequency_set);
            batch.visible.push(index..index + 1);
        }
    }
}

/// Says where the keys and values of `tokens` go, which are about to become the batch's next rows.
fn add_runs<'a>(tokens: &Range<usize>, allocation: &'a Allocation, batch: &mut Batch<'a>) {
    let first_row = batch.positions.len();
    let run = |pages: &'a [u32]| PagedRun {
        rows: first_row..first_row + tokens.len(),
        start: tokens.start,
        pages,
    };
    batch.runs.push(run(&allocation.pages));
    if !allocation.sliding.table.is_empty() {
        batch.sliding_runs.push(run(&allocation.sliding.table));
    }
}

impl Schedulable for SequenceView<'_> {
    fn owner(&self) -> Owner {
        self.context.request.owner
    }

    fn waits_for_siblings(&self) -> bool {
        self.context.request.beams.is_some()
    }

    fn length(&self) -> usize {
        self.sequence.tokens.len()
    }

    fn speculative_tokens(&self) -> usize {
        self.sequence.speculation.tokens.len()
    }

    fn page_key(&self, page: usize) -> Option<PageKey> {
        self.sequence.page_keys.get(page)
    }

    fn version(&self) -> usize {
        self.sequence.frequency_set
    }

    fn may_use_cache(&self) -> bool {
        !self.reads_whole_prompt
    }

    /// Another question may follow any picture or clip, and the same prompt or its next turn may come.
    fn is_resume_point(&self, tokens: usize) -> bool {
        let prompt = self.context.prompt();
        let length = prompt.tokens.len();
        // A prompt's last token is always computed.
        let prompt_ends = [length - 1, length.saturating_sub(ANSWER_OPENING_TOKENS)];
        let mut ends = prompt.medium_ends().chain(prompt_ends);
        ends.any(|end| end / PAGE_TOKENS == tokens / PAGE_TOKENS)
    }

    fn ready_until(&self, first: usize) -> usize {
        // The last token's logits are of no use until the mask is ready.
        let end = self.length() - usize::from(!self.sequence.can_draw());
        self.sequence
            .features
            .first_waiting(self.context.prompt(), first)
            .unwrap_or(end)
    }

    fn indivisible(&self, token: usize) -> Option<Range<usize>> {
        self.context.prompt().two_way_span(token)
    }
}
