//! A request inside the engine. It owns its sequences, says what it wants from their logits, and
//! takes the results.

mod beam_search;
mod context;
mod features;
mod pooler;
mod reporter;
mod sampler;
mod sequence;
mod view;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tapetum_kernels::{Draw, DrawFailure, DrawResult, Drawn};
use tapetum_models::ModelSpec;

use self::beam_search::{BeamSearch, Round};
use self::context::Context;
use self::pooler::Pooler;
pub use self::reporter::Reporter;
use self::sequence::Sequence;
pub use self::view::SequenceView;
use crate::cache::RequestKeys;
use crate::error::Error;
use crate::events::{Token, score_bytes};
use crate::request::Request;
use crate::runner::Runner;
use crate::scheduler::{RequestId, SequenceId};

pub struct Submission {
    pub request: Request,
    pub reporter: Reporter,
    /// The most tokens in an answer, within the model's context.
    pub max_tokens: usize,
}

/// What a row of logits is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// One draw scores the prompt's next token.
    ScorePrompt,
    /// One draw gives the next token. For the first token, there is a draw for each choice.
    Generate,
    /// A beam reads the whole row, and has no draw.
    Search,
    /// A pooling model's row is read whole too.
    Pool,
}

/// A new sequence, which begins with what has been computed for another.
pub struct Fork {
    pub parent: SequenceId,
    pub child: SequenceId,
}

pub struct Task {
    id: RequestId,
    context: Context,
    reporter: Reporter,
    sequences: BTreeMap<SequenceId, Sequence>,
    /// How many sequences it has had so far.
    sequence_count: usize,
    /// The scheduler has not been told of these yet.
    forks: Vec<Fork>,
    search: Option<BeamSearch>,
    /// Every request to a pooling model has one, and draws nothing.
    pooler: Option<Pooler>,
}

fn explain_failure(result: DrawResult) -> Result<Drawn, Error> {
    result.map_err(|failure| match failure {
        DrawFailure::NotFinite => {
            Error::Internal("the model's logits are not finite; try --dtype float32".to_owned())
        }
        DrawFailure::AllRuledOut => {
            Error::Invalid("the request's constraints leave no token that may come next".to_owned())
        }
    })
}

impl Task {
    /// Returns the task and the id of its first sequence.
    pub fn new(
        id: RequestId,
        submission: Submission,
        spec: Arc<ModelSpec>,
        prefix_caching: bool,
    ) -> (Self, SequenceId) {
        let Submission {
            request,
            reporter,
            max_tokens,
        } = submission;
        let keys = RequestKeys::new(&request);
        let pooling = spec.pooling.as_ref();
        let pooler = pooling.map(|pooling| Pooler::new(pooling.mode, request.prompt.tokens.len()));
        let mut task = Self {
            id,
            context: Context {
                request,
                spec,
                max_tokens,
                keys,
                prefix_caching,
            },
            reporter,
            sequences: BTreeMap::new(),
            sequence_count: 0,
            forks: Vec::new(),
            search: None,
            pooler,
        };
        let first = task.add_sequence(Sequence::new(&task.context));
        if let Some(settings) = task.context.request.beams {
            task.search = Some(BeamSearch::new(settings, first));
        }
        (task, first)
    }

    fn add_sequence(&mut self, sequence: Sequence) -> SequenceId {
        let id = SequenceId {
            request: self.id,
            number: self.sequence_count,
        };
        self.sequence_count += 1;
        self.sequences.insert(id, sequence);
        id
    }

    fn fork(&mut self, parent: SequenceId, sequence: Sequence) -> SequenceId {
        let child = self.add_sequence(sequence);
        self.forks.push(Fork { parent, child });
        child
    }

    pub fn take_forks(&mut self) -> Vec<Fork> {
        std::mem::take(&mut self.forks)
    }

    /// Borrows one of its sequences beside the context that the sequence's methods take.
    fn sequence_mut(&mut self, id: SequenceId) -> (&mut Sequence, &Context) {
        let sequence = self.sequences.get_mut(&id);
        (
            sequence.expect("the sequence has not been retired"),
            &self.context,
        )
    }

    pub fn view(&self, id: SequenceId) -> SequenceView<'_> {
        SequenceView {
            context: &self.context,
            sequence: &self.sequences[&id],
            reads_whole_prompt: self.scores_prompt()
                || self.pooler.as_ref().is_some_and(Pooler::reads_whole_prompt),
        }
    }

    pub fn has_sequence(&self, id: SequenceId) -> bool {
        self.sequences.contains_key(&id)
    }

    pub fn has_grammar(&self) -> bool {
        self.context.request.guidance.grammar.is_some()
    }

    pub fn is_closed(&self) -> bool {
        self.reporter.is_closed()
    }

    /// Drops the sequences that have finished. Returns whether there is more to do.
    pub fn retire_sequences(&mut self) -> bool {
        self.sequences.retain(|_, sequence| !sequence.is_finished);
        !self.sequences.is_empty() && !self.is_closed()
    }

    /// Runs work of this request's, so that its error or panic fails no other request.
    pub fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Error>) -> Option<T> {
        if self.is_closed() {
            return None;
        }
        let error = match catch_unwind(AssertUnwindSafe(|| work(self))) {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => error,
            Err(_panic) => Error::Internal("drawing a token failed".to_owned()),
        };
        self.reporter.fail(error);
        None
    }

    /// Asks for the features that a running sequence needs after its first `computed` tokens.
    pub fn claim_features(&mut self, id: SequenceId, computed: usize, runner: &mut impl Runner) {
        let (sequence, context) = self.sequence_mut(id);
        match sequence.features.update(context, computed, runner) {
            Ok(tiles) => self.reporter.progress(tiles, computed),
            Err(error) => self.reporter.fail(error),
        }
    }

    /// Lets go of the features of a sequence that is waiting.
    pub fn release_features(&mut self, id: SequenceId) {
        let (sequence, _) = self.sequence_mut(id);
        sequence.features.release();
    }

    fn scores_prompt(&self) -> bool {
        self.context.request.scoring.prompt.is_some() && !self.reporter.has_started
    }

    /// The index of the sequence's first token whose logits are still wanted.
    pub fn first_wanted_logits(&self, id: SequenceId) -> usize {
        if let Some(pooler) = &self.pooler {
            pooler.next_wanted()
        } else if self.scores_prompt() {
            self.reporter.prompt_scores.len()
        } else {
            self.sequences[&id].tokens.len() - 1
        }
    }

    /// Whether the sequence can go on at once, and its token at `index` is the `guess`th of its
    /// speculative ones.
    pub fn has_accepted(&self, id: SequenceId, index: usize, guess: usize) -> bool {
        let sequence = &self.sequences[&id];
        !sequence.is_finished
            && sequence.can_draw()
            && sequence.speculation.tokens.get(guess) == sequence.tokens.get(index)
    }

    /// Says what the request wants from the logits that follow the token at `index`, which are in
    /// `row`.
    pub fn plan_draws(
        &mut self,
        id: SequenceId,
        index: usize,
        row: u32,
    ) -> Result<(Purpose, Vec<Draw>), Error> {
        if self.pooler.is_some() {
            return Ok((Purpose::Pool, Vec::new()));
        }
        if let Some(&next) = self.sequences[&id].tokens.get(index + 1) {
            let draw = Draw {
                given: Some(next),
                top: self.context.request.scoring.prompt,
                ..Draw::greedy(row)
            };
            return Ok((Purpose::ScorePrompt, vec![draw]));
        }
        if self.search.is_some() {
            return Ok((Purpose::Search, Vec::new()));
        }
        let (sequence, context) = self.sequence_mut(id);
        let mut draws = vec![sequence.next_draw(context, row)?];
        if sequence.answer().is_empty() {
            for choice in 1..context.request.choices {
                let uniform = sampler::uniform(context.request.sampling.seed, choice, 0);
                draws.push(Draw {
                    uniform,
                    ..draws[0].clone()
                });
            }
        }
        Ok((Purpose::Generate, draws))
    }

    pub fn take_prompt_scores(&mut self, results: Vec<DrawResult>) -> Result<(), Error> {
        for result in results {
            if let Some(score) = explain_failure(result)?.score {
                let memory = &self.context.request.reply_memory;
                memory.hold(score_bytes(&score))?;
                self.reporter.prompt_scores.push(score);
            }
        }
        Ok(())
    }

    /// Takes the next row of a pooling model's outputs. The last one ends the request.
    pub fn take_pooled_row(&mut self, id: SequenceId, row: &[f32]) -> Result<(), Error> {
        let pooler = self.pooler.as_mut().expect("only a pooling model pools");
        if let Some(values) = pooler.add(row)? {
            let memory = &self.context.request.reply_memory;
            memory.hold(size_of_val(values.as_slice()))?;
            self.reporter.pooled(values);
            let (sequence, _) = self.sequence_mut(id);
            sequence.is_finished = true;
        }
        Ok(())
    }

    /// Announces that the prompt is done. The last of its tokens is always computed, for its
    /// logits.
    pub fn start_answer(&mut self, cached_tokens: usize) {
        let most_cached = self.context.prompt().tokens.len() - 1;
        self.reporter.start(cached_tokens.min(most_cached));
    }

    /// Appends the first result to the sequence. Each further one begins another choice.
    pub fn take_tokens(&mut self, id: SequenceId, results: Vec<DrawResult>) -> Result<(), Error> {
        let drawn: Vec<Drawn> = results
            .into_iter()
            .map(explain_failure)
            .collect::<Result<_, _>>()?;
        let mut ids = vec![id];
        for choice in 1..drawn.len() {
            let mut sibling = self.sequences[&id].clone();
            sibling.choice = choice;
            ids.push(self.fork(id, sibling));
        }
        for (id, Drawn { token, score }) in ids.into_iter().zip(drawn) {
            let (sequence, context) = self.sequence_mut(id);
            let token = sequence.append(context, token, score)?;
            self.report(token)?;
        }
        self.forks
            .retain(|fork| !self.sequences[&fork.child].is_finished);
        Ok(())
    }

    fn report(&self, mut token: Token) -> Result<(), Error> {
        if let Some(score) = &mut token.score {
            score.top.shrink_to_fit();
        }
        self.context.request.reply_memory.hold(token.bytes())?;
        self.reporter.token(token);
        Ok(())
    }

    pub fn speculate(&mut self, id: SequenceId, gained: usize) {
        self.guarded(|task| {
            let (sequence, context) = task.sequence_mut(id);
            sequence.speculate(context, gained);
            Ok(())
        });
    }

    pub fn take_draft(&mut self, id: SequenceId, token: u32) {
        let (sequence, _) = self.sequence_mut(id);
        sequence.speculation.take_draft(token);
    }

    /// Notes that the step has computed the sequence up to the index `end`, which may lie among its
    /// speculative tokens.
    pub fn begin_verifying(&mut self, id: SequenceId, end: usize) {
        let (sequence, _) = self.sequence_mut(id);
        let count = end.saturating_sub(sequence.tokens.len());
        sequence.speculation.begin_verifying(count);
    }

    /// Gives a beam its logits. Once all beams have theirs, the search moves on by one token.
    pub fn take_beam_logits(&mut self, id: SequenceId, logits: &mut [f32]) -> Result<(), Error> {
        // A beam that was preempted is computed twice, and its round may have ended meanwhile.
        if self.is_finished(id) {
            return Ok(());
        }
        let mut search = self.search.take().expect("only a search has beams");
        let (sequence, context) = self.sequence_mut(id);
        search.consider(context, id, sequence, logits)?;
        if search.is_ready() {
            self.advance_search(&mut search)?;
        }
        self.search = Some(search);
        Ok(())
    }

    fn advance_search(&mut self, search: &mut BeamSearch) -> Result<(), Error> {
        let round = search.advance(&self.context, |id| &self.sequences[&id])?;
        for beam in self.sequences.values_mut() {
            beam.is_finished = true;
        }
        match round {
            Round::Continues(children) => {
                for child in children {
                    let id = self.fork(child.parent, child.sequence);
                    search.add_beam(id, child.hypothesis);
                }
            }
            Round::Ends(answers) => {
                for (choice, tokens) in answers.into_iter().enumerate() {
                    for token in tokens {
                        self.report(Token { choice, ..token })?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn is_finished(&self, id: SequenceId) -> bool {
        self.sequences[&id].is_finished
    }
}
