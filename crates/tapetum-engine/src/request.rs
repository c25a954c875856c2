//! What every way into the engine is translated to.

use std::sync::Arc;

use serde_json::{Map, Value};
use tapetum_media::Picture;
use tapetum_models::GenerationDefaults;
use tapetum_models::template::ChatTemplate;

use crate::{Grammar, Prompt};

#[derive(Clone, Debug)]
pub struct Attached {
    pub picture: Picture,
    pub size: OwnSize,
}

impl From<Picture> for Attached {
    fn from(picture: Picture) -> Self {
        Self { picture, size: OwnSize::default() }
    }
}

/// What a request says about the size of one picture.
#[derive(Clone, Copy, Debug, Default)]
pub struct OwnSize {
    pub low_detail: bool,
    pub min_pixels: Option<usize>,
    pub max_pixels: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Part {
    Text(String),
    Picture(Attached),
}

#[derive(Clone, Debug)]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Clone, Debug)]
pub struct Message {
    pub role: String,
    pub content: Content,
    /// Passed to the template as they are, such as `tool_calls`.
    pub fields: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: Content) -> Self {
        Self { role: role.to_owned(), content, fields: Map::new() }
    }
}

#[derive(Clone)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub add_generation_prompt: bool,
    /// The answer goes on from the last message's text.
    pub continue_final_message: bool,
    /// More variables for the template, such as `tools`.
    pub variables: Map<String, Value>,
    /// In place of the model's.
    pub template: Option<Arc<ChatTemplate>>,
    /// Lets the tokenizer add a BOS token that the template left out. A vision model's processor always does.
    pub add_special_tokens: bool,
}

impl Chat {
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            add_generation_prompt: true,
            continue_final_message: false,
            variables: Map::new(),
            template: None,
            add_special_tokens: false,
        }
    }
}

#[derive(Clone)]
pub enum Input {
    /// Special tokens typed in a message stay text.
    Chat(Chat),
    /// The author has written the model's turn format, so special tokens count.
    Raw {
        parts: Vec<Part>,
        add_special_tokens: bool,
    },
    Tokens(Vec<u32>),
}

/// How a token is drawn. The steps apply in the order of the fields, which is that of `transformers`.
#[derive(Clone, Debug)]
pub struct Sampling {
    pub logit_bias: Vec<(u32, f32)>,
    /// Applies to tokens of the prompt and of the answer.
    pub repetition_penalty: f32,
    /// These two apply to tokens of the answer.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub allowed_tokens: Option<Vec<u32>>,
    /// Token sequences that the answer never completes.
    pub banned_sequences: Vec<Vec<u32>>,
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    /// A draw depends only on this, the choice and the position.
    pub seed: u64,
}

impl Sampling {
    /// With a random seed.
    pub fn new(defaults: &GenerationDefaults) -> Self {
        Self {
            logit_bias: Vec::new(),
            repetition_penalty: defaults.repetition_penalty.unwrap_or(1.0),
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            allowed_tokens: None,
            banned_sequences: Vec::new(),
            temperature: defaults.temperature.unwrap_or(1.0),
            top_k: defaults.top_k.unwrap_or(0),
            top_p: defaults.top_p.unwrap_or(1.0),
            min_p: defaults.min_p.unwrap_or(0.0),
            typical_p: 1.0,
            seed: fastrand::u64(..),
        }
    }
}

/// When an answer ends, and what its text shows.
#[derive(Clone, Debug, Default)]
pub struct Stopping {
    /// The end of the context applies too.
    pub max_tokens: Option<usize>,
    pub min_tokens: usize,
    pub ignore_end_tokens: bool,
    pub tokens: Vec<u32>,
    pub texts: Vec<String>,
    /// Whether what stopped the answer stays in its text.
    pub keep_stop_text: bool,
    pub keep_stop_token: bool,
    /// Unset, special tokens are left out but for those that the model writes as content, such as markup.
    pub skip_special_tokens: Option<bool>,
}

/// Which log-probabilities to report. A number says how many of the likeliest tokens to give beside the actual one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scoring {
    pub answer: Option<usize>,
    pub prompt: Option<usize>,
    /// The answer's are those that tokens were drawn from, after penalties, temperature and filters.
    pub processed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Beams {
    /// At least the request's number of choices.
    pub width: usize,
    /// An answer's score is its log-probability over its length to this power.
    pub length_penalty: f32,
}

pub struct Request {
    pub prompt: Arc<Prompt>,
    pub sampling: Sampling,
    pub stopping: Stopping,
    pub scoring: Scoring,
    /// Answers to generate. They share the prompt's pages.
    pub choices: usize,
    /// Requests share cached work only if this is equal.
    pub cache_salt: String,
    pub grammar: Option<Grammar>,
    /// Searches for the likeliest answers instead of drawing tokens.
    pub beams: Option<Beams>,
    /// Dropped when the engine is done with the request, whether or not its events have been read.
    pub lease: Option<Arc<dyn Send + Sync>>,
}

impl Request {
    pub fn new(prompt: Prompt, sampling: Sampling) -> Self {
        let (stopping, scoring, cache_salt, grammar, beams, lease) = Default::default();
        Self { prompt: Arc::new(prompt), sampling, stopping, scoring, choices: 1, cache_salt, grammar, beams, lease }
    }
}
