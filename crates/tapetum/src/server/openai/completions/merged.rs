//! Reads the answers to several prompts as one stream.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use tapetum_engine::Token;

use crate::service::{Generation, Result};

pub struct Merged {
    /// One for each prompt.
    pub generations: Vec<Generation>,
    has_begun: Vec<bool>,
    /// The prompt that gave the latest token. A step's tokens are found in one pass if each search goes on from here.
    latest: usize,
}

impl Merged {
    pub fn new(generations: Vec<Generation>) -> Self {
        Self {
            has_begun: vec![false; generations.len()],
            generations,
            latest: 0,
        }
    }

    /// Waits for the next token of any prompt, and gives that prompt's index with it. `None` means that all have
    /// finished.
    pub async fn next(&mut self) -> Result<Option<(usize, Token)>> {
        poll_fn(|context| self.poll_any(context)).await
    }

    fn poll_any(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<(usize, Token)>>> {
        let mut outcome = Poll::Ready(Ok(None));
        for prompt in (self.latest..self.generations.len()).chain(0..self.latest) {
            match self.poll_one(prompt, context)? {
                Poll::Ready(Some(token)) => {
                    self.latest = prompt;
                    return Poll::Ready(Ok(Some((prompt, token))));
                }
                Poll::Ready(None) => {}
                Poll::Pending => outcome = Poll::Pending,
            }
        }
        outcome
    }

    /// A generation's futures wait only on its channel, so dropping one loses no token.
    fn poll_one(
        &mut self,
        prompt: usize,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Token>>> {
        let generation = &mut self.generations[prompt];
        if !self.has_begun[prompt] {
            ready!(pin!(generation.begin()).poll(context))?;
            self.has_begun[prompt] = true;
        }
        pin!(generation.next()).poll(context)
    }
}
