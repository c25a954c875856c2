//! Sends a request's events to its client.

use std::time::{Duration, Instant};

use tapetum_kernels::Score;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::Error;
use crate::events::{Event, Start, Token};

pub struct Reporter {
    events: UnboundedSender<Result<Event, Error>>,
    arrived: Instant,
    /// How long it waited until it first got pages.
    queued: Option<Duration>,
    /// The tiles and the tokens of the prompt that were last reported as done.
    progress: (usize, usize),
    /// These scores are sent with the start event.
    pub prompt_scores: Vec<Score>,
    pub has_started: bool,
    has_failed: bool,
}

impl Reporter {
    pub fn new(events: UnboundedSender<Result<Event, Error>>) -> Self {
        Self {
            events,
            arrived: Instant::now(),
            queued: None,
            progress: (0, 0),
            prompt_scores: Vec::new(),
            has_started: false,
            has_failed: false,
        }
    }

    /// Whether the request has failed, or its client has left.
    pub fn is_closed(&self) -> bool {
        self.has_failed || self.events.is_closed()
    }

    fn send(&self, event: Result<Event, Error>) {
        // A request whose client has left is removed before the next step.
        let _ = self.events.send(event);
    }

    /// Reports the progress of prefill, if it has changed and the answer has not started.
    pub fn progress(&mut self, tiles: usize, tokens: usize) {
        self.queued.get_or_insert_with(|| self.arrived.elapsed());
        if !self.has_started && self.progress != (tiles, tokens) {
            self.progress = (tiles, tokens);
            self.send(Ok(Event::Progress { tiles, tokens }));
        }
    }

    /// Sends the start event, unless it has been sent already.
    pub fn start(&mut self, cached_tokens: usize) {
        if self.has_started {
            return;
        }
        self.has_started = true;
        let prompt_scores = std::mem::take(&mut self.prompt_scores);
        self.send(Ok(Event::Start(Start {
            cached_tokens,
            prompt_scores,
            queued: self.queued.unwrap_or_default(),
        })));
    }

    pub fn token(&self, token: Token) {
        self.send(Ok(Event::Token(token)));
    }

    pub fn pooled(&self, values: Vec<f32>) {
        self.send(Ok(Event::Pooled(values)));
    }

    pub fn fail(&mut self, error: Error) {
        self.has_failed = true;
        self.send(Err(error));
    }
}
