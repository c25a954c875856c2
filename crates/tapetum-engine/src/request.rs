//! What every way into the engine is translated to.

use std::sync::Arc;

use tapetum_models::{Adapter, GenerationDefaults};

use crate::banned::BannedSequences;
use crate::grammar::Guidance;
use crate::owner::Owner;
use crate::prompt::Prompt;
use crate::reply_memory::ReplyMemory;
use crate::speculation::PredictedText;

/// How a token is drawn. The steps apply in the order of the fields, which is that of
/// `transformers`. Its lists may be long, so its clones share them.
#[derive(Clone, Debug)]
pub struct Sampling {
    pub logit_bias: Arc<[(u32, f32)]>,
    /// This applies to tokens of the prompt and of the answer.
    pub repetition_penalty: f32,
    /// These two apply to tokens of the answer.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// If set, all three apply instead to this many of the latest tokens, as in llama.cpp.
    pub penalty_window: Option<usize>,
    pub allowed_tokens: Option<Arc<[u32]>>,
    /// Token sequences that the answer never completes.
    pub banned_sequences: Arc<BannedSequences>,
    /// A temperature of 0 means greedy decoding.
    pub temperature: f32,
    /// A value of 0 turns the filter off.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    /// A draw depends only on this, the choice and the position.
    pub seed: u64,
}

impl Sampling {
    /// Takes the model's defaults, and a random seed.
    pub fn new(defaults: &GenerationDefaults) -> Self {
        Self {
            logit_bias: Arc::default(),
            repetition_penalty: defaults.repetition_penalty.unwrap_or(1.0),
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            penalty_window: None,
            allowed_tokens: None,
            banned_sequences: Arc::default(),
            temperature: defaults.temperature.unwrap_or(1.0),
            top_k: defaults.top_k.unwrap_or(0),
            top_p: defaults.top_p.unwrap_or(1.0),
            min_p: defaults.min_p.unwrap_or(0.0),
            typical_p: 1.0,
            seed: fastrand::u64(..),
        }
    }
}

/// An answer loops when it ends in some pattern of tokens, `min_count` times in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RepetitionDetection {
    /// A value of 0 means 1.
    pub min_pattern_size: usize,
    /// A value of 0 turns the detection off, and so does a `min_count` below 2.
    pub max_pattern_size: usize,
    pub min_count: usize,
}

/// When an answer ends, and what its text shows.
#[derive(Clone, Debug, Default)]
pub struct Stopping {
    /// An answer also ends when the context is full.
    pub max_tokens: Option<usize>,
    pub min_tokens: usize,
    pub ignore_end_tokens: bool,
    pub tokens: Vec<u32>,
    /// None of them is empty.
    pub texts: Arc<[String]>,
    pub repetition: Option<RepetitionDetection>,
    /// Whether what stopped the answer stays in its text.
    pub keep_stop_text: bool,
    pub keep_stop_token: bool,
    /// By default, special tokens are left out, except those that the model writes as content, such
    /// as markup.
    pub skip_special_tokens: Option<bool>,
    /// These stay in any case, for a reader that takes the text apart by them.
    pub markers: Vec<u32>,
}

/// Which log-probabilities to report. A number says how many of the likeliest tokens to give beside
/// the actual one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scoring {
    pub answer: Option<usize>,
    pub prompt: Option<usize>,
    /// Whether the answer's log-probabilities are those that its tokens were drawn from, after
    /// penalties, temperature and filters.
    pub processed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Beams {
    /// The width is at least the request's number of choices.
    pub width: usize,
    /// An answer's score is its log-probability over its length to this power.
    pub length_penalty: f32,
}

pub struct Request {
    pub prompt: Arc<Prompt>,
    /// Requests with the same owner have one share of the engine between them.
    pub owner: Owner,
    pub sampling: Sampling,
    pub stopping: Stopping,
    pub scoring: Scoring,
    /// The number of answers to generate. They share the prompt's pages.
    pub choices: usize,
    /// Requests share cached work only if this is equal.
    pub cache_salt: String,
    /// It must have been loaded by the engine that gets the request.
    pub adapter: Option<Arc<Adapter>>,
    pub guidance: Arc<Guidance>,
    /// If this is set, the engine searches for the likeliest answers instead of drawing tokens.
    pub beams: Option<Beams>,
    /// Texts that the answer may copy from, in the order in which it is likely to. They are guesses
    /// for speculation, which the model never sees.
    pub predictions: Option<Arc<PredictedText>>,
    /// Tokens count here until they are read. The request fails if they find no room.
    pub reply_memory: Arc<ReplyMemory>,
    /// This is dropped when the engine is done with the request, whether or not its events have
    /// been read.
    pub lease: Option<Arc<dyn Send + Sync>>,
}

impl Request {
    pub fn new(prompt: Prompt, sampling: Sampling) -> Self {
        Self {
            prompt: Arc::new(prompt),
            owner: Owner::unique(),
            sampling,
            stopping: Stopping::default(),
            scoring: Scoring::default(),
            choices: 1,
            cache_salt: String::new(),
            adapter: None,
            guidance: Arc::default(),
            beams: None,
            predictions: None,
            reply_memory: Arc::default(),
            lease: None,
        }
    }
}
