//! A sequence is one answer that is being generated, or one beam of a search.

use tapetum_kernels::{Draw, Edits, Score};

use super::context::Context;
use super::features::FeatureClaims;
use super::sampler::SamplerState;
use crate::cache::PageKeys;
use crate::error::Error;
use crate::events::{Finish, Token};
use crate::grammar::Grammar;
use crate::output::{LoopWatch, Output};
use crate::speculation::Speculation;

#[derive(Clone)]
pub struct Sequence {
    pub choice: usize,
    /// These are the prompt's tokens, and then the answer's.
    pub tokens: Vec<u32>,
    prompt_length: usize,
    /// Which rotary frequencies its tokens have. In some models that changes with the length.
    pub frequency_set: usize,
    pub page_keys: PageKeys,
    pub features: FeatureClaims,
    sampler: SamplerState,
    output: Output,
    loop_watch: LoopWatch,
    pub speculation: Speculation,
    pub is_finished: bool,
}

impl Sequence {
    pub fn new(context: &Context) -> Self {
        let prompt = context.prompt();
        let mut sequence = Self {
            choice: 0,
            tokens: prompt.tokens.clone(),
            prompt_length: prompt.tokens.len(),
            frequency_set: 0,
            page_keys: PageKeys::default(),
            features: FeatureClaims::new(prompt),
            sampler: SamplerState::new(context),
            output: Output::default(),
            loop_watch: LoopWatch::default(),
            speculation: Speculation::new(context.request.predictions.clone()),
            is_finished: false,
        };
        sequence.update_page_keys(context);
        sequence
    }

    pub fn answer(&self) -> &[u32] {
        &self.tokens[self.prompt_length..]
    }

    fn update_page_keys(&mut self, context: &Context) {
        let frequency_set = context.frequency_set(self.tokens.len());
        if frequency_set != self.frequency_set {
            self.frequency_set = frequency_set;
            self.page_keys = PageKeys::default();
        }
        if context.prefix_caching {
            self.page_keys
                .extend(&context.keys, &self.tokens, frequency_set);
        }
    }

    /// Whether all that has been computed stays valid when it gains this many tokens.
    pub fn stays_valid(&self, context: &Context, gained: usize) -> bool {
        context.frequency_set(self.tokens.len() + gained) == self.frequency_set
    }

    /// Whether its next token can be drawn without waiting for its grammar's mask.
    pub fn can_draw(&self) -> bool {
        self.sampler.grammar().is_none_or(Grammar::is_ready)
    }

    /// Whether the draw after the next one will have to wait for its grammar's mask.
    pub fn has_slow_grammar(&self) -> bool {
        self.sampler.grammar().is_some_and(Grammar::is_over_budget)
    }

    pub fn next_edits(&mut self, context: &Context) -> Result<Edits, Error> {
        let answer = &self.tokens[self.prompt_length..];
        self.sampler.edits(context, answer)
    }

    pub fn next_draw(&mut self, context: &Context, row: u32) -> Result<Draw, Error> {
        let answer = &self.tokens[self.prompt_length..];
        self.sampler.next_draw(context, answer, self.choice, row)
    }

    /// Adds a token to the answer, which may finish it.
    pub fn append(
        &mut self,
        context: &Context,
        id: u32,
        score: Option<Score>,
    ) -> Result<Token, Error> {
        self.tokens.push(id);
        self.update_page_keys(context);
        let grammar_has_ended = self.sampler.accept(context, id)?;
        let is_loop = self.watch_for_loop(context);
        let limit = if grammar_has_ended {
            Some(Finish::End)
        } else if self.answer().len() >= context.max_tokens {
            Some(Finish::Length)
        } else if is_loop {
            Some(Finish::Repetition)
        } else {
            None
        };
        let (text, finish) = self
            .output
            .push(id, &context.spec, &context.request.stopping, limit);
        self.is_finished = finish.is_some();
        Ok(Token {
            choice: self.choice,
            id,
            text,
            score,
            finish,
            prediction: self.speculation.verify(id, self.is_finished),
        })
    }

    /// Returns whether the answer's newest token has completed a loop that may end it.
    fn watch_for_loop(&mut self, context: &Context) -> bool {
        let stopping = &context.request.stopping;
        let Some(rule) = stopping.repetition else {
            return false;
        };
        let answer = &self.tokens[self.prompt_length..];
        let is_loop = self.loop_watch.push(rule, answer);
        is_loop && answer.len() >= stopping.min_tokens
    }

    /// How many speculative tokens could still be of use. The answer's last token needs no logits.
    fn room_to_speculate(&self, context: &Context) -> usize {
        (context.max_tokens - self.answer().len()).saturating_sub(1)
    }

    pub fn wants_draft(&self, context: &Context) -> bool {
        self.speculation.wants_draft()
            && self.room_to_speculate(context) > 0
            && self.stays_valid(context, 1)
    }

    /// Proposes speculative tokens, after a step in which the sequence has gained `gained` tokens.
    pub fn speculate(&mut self, context: &Context, gained: usize) {
        let room = self.room_to_speculate(context);
        let answer = &self.tokens[self.prompt_length..];
        self.speculation
            .propose(&context.spec, &self.tokens, answer, gained, room);
        if !self.stays_valid(context, self.speculation.tokens.len()) {
            self.speculation.tokens.clear();
        }
    }
}
