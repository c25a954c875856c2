//! What comes back from the engine.

use std::iter::Sum;
use std::ops::AddAssign;
use std::sync::Arc;

use tapetum_kernels::Score;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::error::Error;
use crate::reply_memory::ReplyMemory;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    Length,
    /// The model wrote one of its own end tokens, or the grammar allows nothing more.
    End,
    StopToken(u32),
    StopText(String),
    /// The answer has fallen into a loop.
    Repetition,
}

/// What has become of the speculative tokens that were copied from a request's predictions. Only
/// those that a step has computed count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PredictionCounts {
    pub accepted: usize,
    pub rejected: usize,
}

impl AddAssign for PredictionCounts {
    fn add_assign(&mut self, other: Self) {
        self.accepted += other.accepted;
        self.rejected += other.rejected;
    }
}

impl Sum for PredictionCounts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        for part in parts {
            total += part;
        }
        total
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub choice: usize,
    pub id: u32,
    /// The text that has become certain. Half a character, or what may begin a stop text, comes
    /// with a later token.
    pub text: String,
    pub score: Option<Score>,
    pub finish: Option<Finish>,
    /// The predicted tokens that drawing this one has accepted or rejected.
    pub prediction: PredictionCounts,
}

/// The memory that a score holds.
pub(crate) fn score_bytes(score: &Score) -> usize {
    size_of::<Score>() + score.top.capacity() * size_of::<(u32, f32)>()
}

impl Token {
    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.capacity() + self.score.as_ref().map_or(0, score_bytes)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Start {
    pub cached_tokens: usize,
    /// If scores were asked for, there is one for each token of the prompt but the first.
    pub prompt_scores: Vec<Score>,
    /// How long the request waited for room.
    pub queued: std::time::Duration,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// How much of the prompt is done.
    Progress {
        tiles: usize,
        tokens: usize,
    },
    /// This comes once, just before the first token.
    Start(Start),
    Token(Token),
    /// All that a pooling model gives, in place of tokens: its pooled state, or the logits that make its score. It
    /// stays counted in the reply's memory.
    Pooled(Vec<f32>),
}

/// A running request. Dropping it cancels the request.
pub struct Generation {
    pub(crate) events: UnboundedReceiver<Result<Event, Error>>,
    /// The number of choices that have not finished.
    pub(crate) unfinished: usize,
    pub(crate) memory: Arc<ReplyMemory>,
}

impl Generation {
    /// Returns `None` once every choice has finished, or after an error.
    pub async fn next(&mut self) -> Option<Result<Event, Error>> {
        if self.unfinished == 0 {
            return None;
        }
        let event = self.events.recv().await.unwrap_or(Err(Error::Stopped));
        match &event {
            Ok(Event::Token(token)) => {
                self.memory.release(token.bytes());
                self.unfinished -= usize::from(token.finish.is_some());
            }
            Ok(Event::Progress { .. } | Event::Start(_)) => {}
            Ok(Event::Pooled(_)) | Err(_) => self.unfinished = 0,
        }
        Some(event)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub tokens: Vec<Token>,
}

impl Choice {
    pub fn text(&self) -> String {
        self.tokens
            .iter()
            .map(|token| token.text.as_str())
            .collect()
    }

    pub fn finish(&self) -> Option<&Finish> {
        self.tokens.last()?.finish.as_ref()
    }

    pub fn prediction(&self) -> PredictionCounts {
        self.tokens.iter().map(|token| token.prediction).sum()
    }

    /// Sums the log-probabilities of the tokens that were scored.
    pub fn logprob(&self) -> f32 {
        self.tokens
            .iter()
            .filter_map(|token| token.score.as_ref())
            .map(|score| score.logprob)
            .sum()
    }
}
