//! Follows an answer through its reasoning and its free text, up to where its grammar begins.
//!
//! Neither needs a mask, so they cost nothing and may hold any token.

use std::sync::Arc;

use tapetum_kernels::Edits;
use tapetum_models::ModelSpec;
use tapetum_models::chat::{CallFormat, Reasoning, ReasoningFormat};

use super::progress::Grammar;
use crate::error::Error;

/// What a request allows of its answers.
#[derive(Default)]
pub struct Guidance {
    pub reasoning: Option<Reasoning>,
    /// After this many tokens of reasoning, the marker that closes it is forced.
    pub reasoning_budget: Option<usize>,
    /// It applies after the reasoning.
    pub grammar: Option<Grammar>,
    /// The format of the calls that the grammar allows.
    pub calls: Option<&'static CallFormat>,
    /// Whether text is free until the marker of a call, where the grammar begins.
    pub has_free_text: bool,
}

impl Guidance {
    /// Whether all that follows the reasoning is under the grammar.
    fn binds_answer(&self) -> bool {
        self.grammar.is_some() && !self.has_free_text
    }
}

#[derive(Clone)]
enum Phase {
    /// There has been only white space, so reasoning may yet begin.
    Opening(&'static ReasoningFormat),
    Reasoning(Thought),
    /// The reasoning is over, and one token of line ends may come before the grammar.
    Gap,
    Text,
    Grammar,
}

#[derive(Clone)]
struct Thought {
    format: &'static ReasoningFormat,
    /// The bytes of the format's label that are still to come. They are outside the budget.
    label_bytes: usize,
    tokens: usize,
}

#[derive(Clone)]
pub struct Guide {
    guidance: Arc<Guidance>,
    phase: Phase,
    grammar: Option<Grammar>,
    /// The end of the answer, in which a marker may have begun.
    tail: Vec<u8>,
}

/// No marker is longer.
const TAIL_BYTES: usize = 32;

/// Returns where the first `marker` ends, among those that end after `from`.
fn find_end(bytes: &[u8], marker: &str, from: usize) -> Option<usize> {
    (from + 1..=bytes.len()).find(|&end| bytes[..end].ends_with(marker.as_bytes()))
}

fn set_bit(mask: &mut [u32], token: u32, is_allowed: bool) {
    if let Some(word) = mask.get_mut(token as usize / 32) {
        let bit = 1 << (token % 32);
        *word = if is_allowed {
            *word | bit
        } else {
            *word & !bit
        };
    }
}

impl Guide {
    pub fn new(guidance: Arc<Guidance>) -> Self {
        let phase = match guidance.reasoning {
            Some(reasoning) if reasoning.is_open => Phase::Reasoning(Thought {
                format: reasoning.format,
                label_bytes: 0,
                tokens: 0,
            }),
            Some(reasoning) => Phase::Opening(reasoning.format),
            None if guidance.binds_answer() => Phase::Grammar,
            None => Phase::Text,
        };
        Self {
            phase,
            grammar: guidance.grammar.clone(),
            guidance,
            tail: Vec::new(),
        }
    }

    pub fn grammar(&self) -> Option<&Grammar> {
        self.grammar.as_ref()
    }

    /// Narrows the allowed tokens, of which a mask has `words` words, to those that may come next.
    pub fn restrict(
        &mut self,
        spec: &ModelSpec,
        edits: &mut Edits,
        words: usize,
    ) -> Result<(), Error> {
        if let Phase::Reasoning(thought) = &self.phase
            && let Some(token) = self.forced_token(spec, thought)?
        {
            *edits = Edits::NONE;
            set_bit(edits.allowed.insert(vec![0; words]), token, true);
            return Ok(());
        }
        let is_bound = self.guidance.binds_answer();
        let Some(grammar) = &mut self.grammar else {
            return Ok(());
        };
        let others = match &self.phase {
            Phase::Grammar => Vec::new(),
            Phase::Gap => [&b"\n"[..], b"\n\n"]
                .into_iter()
                .flat_map(|gap| grammar.tokenize(gap))
                .collect(),
            Phase::Opening(_) if is_bound && self.guidance.reasoning_budget == Some(0) => {
                Vec::new()
            }
            Phase::Opening(format) if is_bound => {
                Vec::from_iter(spec.tokenizer.added_token(format.open))
            }
            Phase::Reasoning(_) if is_bound => {
                // An answer that ended here would not be in its format.
                let allowed = edits.allowed.get_or_insert_with(|| vec![u32::MAX; words]);
                for &token in &spec.end_tokens {
                    set_bit(allowed, token, false);
                }
                return Ok(());
            }
            Phase::Opening(_) | Phase::Reasoning(_) | Phase::Text => return Ok(()),
        };
        grammar.restrict(edits, words, &others)
    }

    /// The next token of the marker that closes reasoning, if the budget is spent.
    fn forced_token(&self, spec: &ModelSpec, thought: &Thought) -> Result<Option<u32>, Error> {
        let budget = self.guidance.reasoning_budget.unwrap_or(usize::MAX);
        if thought.label_bytes > 0 || thought.tokens < budget {
            return Ok(None);
        }
        let close = thought.format.close;
        if let Some(token) = spec.tokenizer.added_token(close) {
            return Ok(Some(token));
        }
        let tokens = spec.tokenizer.encode(close, None);
        let tokens = tokens.map_err(|error| Error::Internal(error.to_string()))?;
        Ok(tokens.get(thought.tokens - budget).copied())
    }

    /// Moves past a token. Returns whether it is known that nothing more may follow.
    pub fn accept(&mut self, spec: &ModelSpec, token: u32) -> Result<bool, Error> {
        let bytes = spec.tokenizer.bytes(token);
        match self.phase {
            Phase::Gap if bytes.iter().all(|&byte| byte == b'\n') => {
                self.phase = Phase::Grammar;
                return Ok(false);
            }
            Phase::Opening(format)
                if self.guidance.binds_answer()
                    && spec.tokenizer.added_token(format.open) != Some(token) =>
            {
                self.phase = Phase::Grammar;
            }
            Phase::Gap => self.phase = Phase::Grammar,
            _ => {}
        }
        if let (Phase::Grammar, Some(grammar)) = (&self.phase, &mut self.grammar) {
            return grammar.accept(token);
        }
        self.tail
            .drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        let from = self.tail.len();
        self.tail.extend(bytes);
        if let Phase::Reasoning(thought) = &mut self.phase {
            thought.tokens += usize::from(thought.label_bytes == 0);
            thought.label_bytes = thought.label_bytes.saturating_sub(bytes.len());
        }
        self.follow(from)
    }

    /// Looks for the markers that end in the tail after its first `from` bytes.
    fn follow(&mut self, from: usize) -> Result<bool, Error> {
        match self.phase {
            Phase::Opening(format) => self.follow_opening(format, from),
            Phase::Reasoning(Thought { format, .. }) => self.follow_reasoning(format, from),
            Phase::Text => self.follow_text(from),
            Phase::Gap | Phase::Grammar => Ok(false),
        }
    }

    fn follow_opening(
        &mut self,
        format: &'static ReasoningFormat,
        from: usize,
    ) -> Result<bool, Error> {
        let text = self.tail.trim_ascii_start();
        if let Some(rest) = text.strip_prefix(format.open.as_bytes()) {
            let after_marker = self.tail.len() - rest.len();
            self.phase = Phase::Reasoning(Thought {
                format,
                label_bytes: format.label.len().saturating_sub(rest.len()),
                tokens: 0,
            });
            return self.follow(after_marker);
        }
        if format.open.as_bytes().starts_with(text) {
            return Ok(false);
        }
        self.phase = Phase::Text;
        self.follow(from)
    }

    fn follow_reasoning(&mut self, format: &ReasoningFormat, from: usize) -> Result<bool, Error> {
        let close = find_end(&self.tail, format.close, from);
        if let Some(calls) = self.guidance.calls
            && calls.ends_reasoning
            && let Some(end) = find_end(&self.tail, calls.marker, from)
            && close.is_none_or(|close| end < close)
        {
            return self.begin_answer(calls.marker, end, from);
        }
        match close {
            Some(end) => self.begin_answer("", end, end),
            None => Ok(false),
        }
    }

    /// The answer begins with `marker`, which ends at `end`. Free text is searched after `from`.
    fn begin_answer(&mut self, marker: &str, end: usize, from: usize) -> Result<bool, Error> {
        if !self.guidance.binds_answer() {
            self.phase = Phase::Text;
            return self.follow(from);
        }
        let mut start = end;
        if marker.is_empty() {
            start += self.tail[end..]
                .iter()
                .take_while(|&&byte| byte == b'\n')
                .count();
            if start == self.tail.len() {
                self.phase = Phase::Gap;
                return Ok(false);
            }
        }
        self.begin_grammar(marker, start).ok_or_else(|| {
            Error::invalid(
                "the token that ended the model's reasoning went on outside the output format",
            )
        })
    }

    fn follow_text(&mut self, mut from: usize) -> Result<bool, Error> {
        let Some(calls) = self.guidance.calls else {
            return Ok(false);
        };
        while let Some(end) = find_end(&self.tail, calls.marker, from) {
            if let Some(is_over) = self.begin_grammar(calls.marker, end) {
                return Ok(is_over);
            }
            from = end;
        }
        Ok(false)
    }

    /// Gives the grammar `marker`, and the tail from `start` on. Returns whether nothing more may follow, or `None` if
    /// the grammar does not begin like that.
    fn begin_grammar(&mut self, marker: &str, start: usize) -> Option<bool> {
        let grammar = self.grammar.as_mut()?;
        let is_over = grammar.begin_with(marker, &self.tail[start..])?;
        self.phase = Phase::Grammar;
        Some(is_over)
    }
}
