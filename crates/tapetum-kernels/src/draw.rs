//! How one token is drawn from a row of logits, and what comes back.

/// Changes to the logits that come before the temperature, in the order of the fields.
#[derive(Clone, Debug)]
pub struct Edits {
    /// No token is named twice. A bias of minus infinity rules its token out.
    pub biases: Vec<(u32, f32)>,
    /// The tokens that are penalised, each with how often the answer has it. One that only the prompt has counts 0.
    pub counts: Vec<(u32, u32)>,
    pub repetition_penalty: f32,
    /// These two apply to tokens of the answer.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Bit `t % 32` of word `t / 32` says whether token `t` may be drawn. It has just the words that the tokens need.
    pub allowed: Option<Vec<u32>>,
}

impl Edits {
    pub const NONE: Self = Self {
        biases: Vec::new(),
        counts: Vec::new(),
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        allowed: None,
    };

    pub fn is_empty(&self) -> bool {
        self.biases.is_empty() && self.counts.is_empty() && self.allowed.is_none()
    }
}

/// They apply in the order of the fields, which is that of `transformers`. Tokens that tie stay together.
#[derive(Clone, Copy, Debug)]
pub struct Filters {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
}

impl Filters {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        typical_p: 1.0,
    };

    /// Below this temperature, every token but the likeliest has no weight anyway.
    pub fn is_greedy(&self) -> bool {
        self.temperature < 1e-5
    }
}

#[derive(Clone, Debug)]
pub struct Draw {
    /// Of the logits.
    pub row: u32,
    /// A token that is only to be scored, such as one of a prompt.
    pub given: Option<u32>,
    pub edits: Edits,
    pub filters: Filters,
    /// In [0, 1). The token is the one at which the probabilities, added up in the order of the ids, pass this.
    pub uniform: f64,
    /// Asks for a score, with this many of the likeliest tokens.
    pub top: Option<usize>,
    /// Whether the score is that of the distribution that the token is drawn from, and not that of the raw logits.
    pub scores_processed: bool,
}

impl Draw {
    /// The likeliest token of a row, without a score.
    pub fn greedy(row: u32) -> Self {
        Self {
            row,
            given: None,
            edits: Edits::NONE,
            filters: Filters::GREEDY,
            uniform: 0.0,
            top: None,
            scores_processed: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    pub logprob: f32,
    /// 1 for the likeliest token.
    pub rank: usize,
    /// The likeliest first.
    pub top: Vec<(u32, f32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Drawn {
    pub token: u32,
    pub score: Option<Score>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrawFailure {
    /// The model's own logits are infinite or NaN.
    NotFinite,
    /// The edits leave no token.
    AllRuledOut,
}

pub type DrawResult = Result<Drawn, DrawFailure>;
