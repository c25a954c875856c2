//! What a request asks of its media and of its answers.

use tapetum_engine::{Constraint, End, PictureOptions, Scoring, Stopping};
use tapetum_media::{ClipMetadata, PdfOptions};

/// How a request's media are read, and how large the model sees them.
#[derive(Clone, Debug, Default)]
pub struct MediaOptions {
    pub pictures: PictureOptions,
    pub pdf: PdfOptions,
    /// The colour behind a transparent picture, in place of white.
    pub background: Option<[u8; 3]>,
    /// It describes the frames of a `data:video/jpeg` URL.
    pub jpeg_frames: ClipMetadata,
}

/// What is not set comes from the model's file, then from its generation_config.json, and is otherwise neutral.
#[derive(Clone, Debug, Default)]
pub struct SamplingOptions {
    pub logit_bias: Vec<(u32, f32)>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// If set, the three penalties count this many of the latest tokens, of the prompt or the answer.
    pub penalty_window: Option<usize>,
    pub allowed_tokens: Option<Vec<u32>>,
    pub bad_words: Vec<String>,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub seed: Option<u64>,
}

/// A format that answers must follow.
#[derive(Clone)]
pub struct Format {
    pub constraint: Constraint,
    /// The name of the field that has asked for it, for errors.
    pub field: String,
}

#[derive(Clone, Copy)]
pub struct Truncation {
    /// No more are kept than a prompt may have in any case.
    pub tokens: usize,
    pub keep: End,
}

#[derive(Clone)]
pub struct GenerationOptions {
    pub sampling: SamplingOptions,
    pub stopping: Stopping,
    pub scoring: Scoring,
    pub format: Option<Format>,
    /// The answers that are returned.
    pub choices: usize,
    /// The answers that are drawn, of which the likeliest are returned. With `length_penalty`, the number of beams.
    pub best_of: usize,
    /// If set, a beam search finds the answers.
    pub length_penalty: Option<f32>,
    pub truncation: Option<Truncation>,
    pub cache_salt: String,
    /// Text that the answer is likely to repeat in part.
    pub prediction: Option<String>,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self {
            sampling: SamplingOptions::default(),
            stopping: Stopping::default(),
            scoring: Scoring::default(),
            format: None,
            choices: 1,
            best_of: 1,
            length_penalty: None,
            truncation: None,
            cache_salt: String::new(),
            prediction: None,
        }
    }
}

impl GenerationOptions {
    /// The sequences that the engine returns for each prompt.
    pub fn drawn_choices(&self) -> usize {
        if self.length_penalty.is_some() {
            self.choices
        } else {
            self.best_of
        }
    }
}
