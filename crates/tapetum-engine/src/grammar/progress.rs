//! Follows an answer through its grammar.

use std::sync::{Arc, OnceLock};

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use tapetum_kernels::Edits;

use super::budget::{Budget, work};
use crate::error::Error;

/// llguidance's own message would name its limits, and hold the whole grammar.
fn too_complex<E>(_: E) -> Error {
    Error::invalid(
        "the output format is too complex to follow: the answer so far can be read in too many \
         ways, so make the grammar less ambiguous, or its patterns simpler",
    )
}

fn next_mask(matcher: &mut Matcher, budget: Option<&Budget>) -> Result<SimpleVob, Error> {
    let mask = matcher.compute_mask_or_eos().map_err(too_complex)?;
    if let Some(budget) = budget {
        budget.charge(matcher.last_step_stats().map_or(0, work));
    }
    Ok(mask)
}

/// What the request's own thread has made of a token.
struct Advanced {
    matcher: Matcher,
    mask: SimpleVob,
}

/// The request's own thread fills this.
type Promise = Arc<OnceLock<Result<Advanced, Error>>>;

#[derive(Clone)]
enum State {
    Here(Box<Matcher>),
    Aside(Promise),
}

fn wait(promise: &Promise) -> Result<&Advanced, Error> {
    promise.wait().as_ref().map_err(Clone::clone)
}

impl State {
    fn into_matcher(self) -> Result<Matcher, Error> {
        match self {
            Self::Here(matcher) => Ok(*matcher),
            Self::Aside(promise) => Ok(wait(&promise)?.matcher.clone()),
        }
    }

    fn advance(self, token: u32, budget: &Budget) -> Result<Advanced, Error> {
        let mut matcher = self.into_matcher()?;
        matcher.consume_token(token).map_err(too_complex)?;
        let mask = next_mask(&mut matcher, Some(budget))?;
        Ok(Advanced { matcher, mask })
    }
}

/// Where an answer has got to in its grammar.
#[derive(Clone)]
pub struct Grammar {
    state: State,
    /// Without one, all the work is done on the caller's thread.
    budget: Option<Arc<Budget>>,
}

impl Grammar {
    pub(super) fn new(matcher: Matcher, budget: Option<Arc<Budget>>) -> Self {
        Self {
            state: State::Here(Box::new(matcher)),
            budget,
        }
    }

    /// Whether the next mask can be had without waiting for the request's own thread.
    pub fn is_ready(&self) -> bool {
        match &self.state {
            State::Here(_) => true,
            State::Aside(promise) => promise.get().is_some(),
        }
    }

    /// Whether the mask after the next one will have to be waited for.
    pub fn is_over_budget(&self) -> bool {
        self.budget
            .as_ref()
            .is_some_and(|budget| budget.is_exceeded())
    }

    /// Narrows the allowed tokens, of which a mask has `words` words, to those that may come next and
    /// `others`.
    pub(crate) fn restrict(
        &mut self,
        edits: &mut Edits,
        words: usize,
        others: &[u32],
    ) -> Result<(), Error> {
        let mut mask = match &mut self.state {
            State::Here(matcher) => next_mask(matcher, self.budget.as_deref())?,
            State::Aside(promise) => {
                let Advanced { matcher, mask } = wait(promise)?;
                // `accept` could not yet know that the answer is complete. An end token now ends it,
                // whatever else the request forbids.
                if matcher.is_stopped() {
                    *edits = Edits::NONE;
                }
                mask.clone()
            }
        };
        for &token in others {
            if (token as usize) < mask.len() {
                mask.allow_token(token);
            }
        }
        let allowed = edits.allowed.get_or_insert_with(|| vec![u32::MAX; words]);
        for (word, grammar_word) in allowed.iter_mut().zip(mask.as_slice()) {
            *word &= grammar_word;
        }
        Ok(())
    }

    /// Some tokens that spell `bytes`, if it has not begun.
    pub(crate) fn tokenize(&self, bytes: &[u8]) -> Vec<u32> {
        let State::Here(matcher) = &self.state else {
            return Vec::new();
        };
        let environment = matcher.tok_env();
        environment.map_or(Vec::new(), |environment| {
            environment.tok_trie().greedy_tokenize(bytes)
        })
    }

    /// Moves past what was written before the grammar applied: a marker, and the rest of its last token.
    /// Returns whether nothing more may follow, or `None`, without moving, if it does not allow them.
    pub(crate) fn begin_with(&mut self, marker: &str, rest: &[u8]) -> Option<bool> {
        let mut matcher = self.state.clone().into_matcher().ok()?;
        let special = matcher.tok_env().ok()?.tok_trie().get_special_token(marker);
        let mut tokens =
            special.map_or_else(|| self.tokenize(marker.as_bytes()), |token| vec![token]);
        tokens.extend(self.tokenize(rest));
        if matcher.try_consume_tokens(&tokens).ok()? < tokens.len() {
            return None;
        }
        let is_stopped = matcher.is_stopped();
        self.state = State::Here(Box::new(matcher));
        Some(is_stopped)
    }

    /// Moves past a token. Returns whether it is known that nothing more may follow.
    pub(crate) fn accept(&mut self, token: u32) -> Result<bool, Error> {
        let is_stopped = match &self.state {
            State::Here(matcher) => matcher.is_stopped(),
            State::Aside(promise) => wait(promise)?.matcher.is_stopped(),
        };
        if is_stopped {
            return Ok(true);
        }
        let promise = Promise::default();
        let state = std::mem::replace(&mut self.state, State::Aside(Arc::clone(&promise)));
        let Some(budget) = self.budget.as_ref().filter(|budget| budget.is_exceeded()) else {
            let mut matcher = state.into_matcher()?;
            let consumed = matcher.consume_token(token);
            let is_stopped = matcher.is_stopped();
            self.state = State::Here(Box::new(matcher));
            return consumed.map(|()| is_stopped).map_err(too_complex);
        };
        let charged = Arc::clone(budget);
        let promise = Arc::downgrade(&promise);
        budget.run_aside(move || {
            // A sequence that has ended meanwhile needs no mask.
            if let Some(promise) = promise.upgrade() {
                promise.get_or_init(|| state.advance(token, &charged));
            }
        })?;
        Ok(false)
    }
}
