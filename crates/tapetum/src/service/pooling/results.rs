//! A pooling model's results on their way from the engine, and the arithmetic that finishes them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tapetum_engine::{Event, Generation, Prompt, ReplyMemory, Start};

use crate::service::error::{Error, Result};
use crate::service::metrics::{self, Outcome};
use crate::service::models::Served;

/// torch's `normalize` divides by no less.
const LEAST_NORM: f64 = 1e-12;

/// Says which of a request's inputs an error is about.
#[derive(Clone, Copy)]
pub struct Label {
    pub noun: &'static str,
    /// It is `None` for the only one of its kind.
    pub index: Option<usize>,
}

impl Label {
    pub fn blame(self, error: Error) -> Error {
        let Some(index) = self.index else {
            return error;
        };
        Error {
            message: format!("{} at index {index}: {}", self.noun, error.message),
            ..error
        }
    }
}

/// One prompt that the engine has. Dropping it cancels the work, and records it for the metrics.
pub struct Pending {
    pub label: Label,
    pub prompt: Arc<Prompt>,
    pub events: Generation,
    /// It keeps the model loaded.
    pub model: Arc<Served>,
    pub arrived: Instant,
    pub submitted: Instant,
    pub start: Start,
    pub finished: Option<Instant>,
}

impl Pending {
    async fn values(&mut self) -> Result<Vec<f32>> {
        while let Some(event) = self.events.next().await {
            match event.map_err(|error| self.label.blame(error.into()))? {
                Event::Start(start) => self.start = start,
                Event::Pooled(values) => {
                    self.finished = Some(Instant::now());
                    return Ok(values);
                }
                Event::Progress { .. } | Event::Token(_) => {}
            }
        }
        Err(tapetum_engine::Error::Stopped.into())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let end = self.finished.unwrap_or_else(Instant::now);
        let reason = if self.finished.is_some() {
            "stop"
        } else {
            "abort"
        };
        metrics::record_outcome(&Outcome {
            model: self.model.name(),
            reasons: vec![reason],
            prompt_tokens: self.prompt.tokens().len(),
            cached_tokens: self.start.cached_tokens,
            generated: 0,
            longest: 0,
            queued: self.start.queued,
            prefill: end.duration_since(self.submitted + self.start.queued),
            decode: Duration::ZERO,
            total: end.duration_since(self.arrived),
        });
    }
}

/// How the engine's values become a request's outputs.
#[derive(Clone, Copy)]
pub enum Finishing {
    Embeddings {
        dimensions: usize,
        normalizes: bool,
    },
    /// The first prompts are the queries, and the rest are the documents.
    Cosines {
        dimensions: usize,
        queries: usize,
    },
    Scores {
        uses_sigmoid: bool,
    },
}

fn dot(left: &[f32], right: &[f32]) -> f64 {
    let products = left
        .iter()
        .zip(right)
        .map(|(&a, &b)| f64::from(a) * f64::from(b));
    products.sum()
}

fn norm(values: &[f32]) -> f64 {
    dot(values, values).sqrt().max(LEAST_NORM)
}

/// There is one logit, or those of the tokens for "no" and for "yes".
fn score(logits: &[f32], uses_sigmoid: bool) -> f32 {
    let logit = match *logits {
        [no, yes] => yes - no,
        _ => logits[0],
    };
    if uses_sigmoid {
        (1.0 + (-logit).exp()).recip()
    } else {
        logit
    }
}

impl Finishing {
    fn apply(self, mut values: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        match self {
            Self::Embeddings {
                dimensions,
                normalizes,
            } => {
                for embedding in &mut values {
                    embedding.truncate(dimensions);
                    let divisor = if normalizes {
                        norm(embedding) as f32
                    } else {
                        1.0
                    };
                    for value in embedding {
                        *value /= divisor;
                    }
                }
                values
            }
            Self::Cosines {
                dimensions,
                queries,
            } => {
                let (queries, documents) = values.split_at(queries);
                let cosine = |(query, document): (&Vec<f32>, &Vec<f32>)| {
                    let query = &query[..dimensions];
                    let document = &document[..dimensions];
                    vec![(dot(query, document) / (norm(query) * norm(document))) as f32]
                };
                queries.iter().cycle().zip(documents).map(cosine).collect()
            }
            Self::Scores { uses_sigmoid } => {
                let finish = |logits: &Vec<f32>| vec![score(logits, uses_sigmoid)];
                values.iter().map(finish).collect()
            }
        }
    }
}

/// A request that the engine has. Dropping it cancels the work.
pub struct Pooling {
    pub(super) pending: Vec<Pending>,
    pub(super) finishing: Finishing,
    pub(super) memory: Arc<ReplyMemory>,
    pub(super) logs_answer: bool,
}

/// A whole request's results.
pub struct Pooled {
    /// For each input its embedding, or for each pair its one score.
    pub outputs: Vec<Vec<f32>>,
    /// All that the model has read. Where pairs are scored by cosine, the queries come before the documents.
    pub prompts: Vec<Arc<Prompt>>,
    pub cached_tokens: usize,
    pub memory: Arc<ReplyMemory>,
}

impl Pooled {
    pub fn prompt_tokens(&self) -> usize {
        self.prompts
            .iter()
            .map(|prompt| prompt.tokens().len())
            .sum()
    }

    /// For a request that has scored pairs.
    pub fn scores(&self) -> impl Iterator<Item = f32> {
        self.outputs.iter().map(|output| output[0])
    }
}

impl Pooling {
    /// Waits for all the results. The first error cancels the rest.
    pub async fn collect(mut self) -> Result<Pooled> {
        let values = try_join_all(self.pending.iter_mut().map(Pending::values)).await?;
        let pending = &self.pending;
        let pooled = Pooled {
            outputs: self.finishing.apply(values),
            prompts: pending.iter().map(|one| Arc::clone(&one.prompt)).collect(),
            cached_tokens: pending.iter().map(|one| one.start.cached_tokens).sum(),
            memory: self.memory,
        };
        if self.logs_answer {
            tracing::info!(
                model = pending[0].model.name(),
                prompts = pending.len(),
                prompt_tokens = pooled.prompt_tokens(),
                cached_tokens = pooled.cached_tokens,
                seconds = pending[0].arrived.elapsed().as_millis() as f64 / 1e3,
                "pooled"
            );
        }
        Ok(pooled)
    }
}
