//! How one token is drawn from a row of logits, and what comes back.

/// Changes to the logits that come before the temperature, in the order of the fields.
#[derive(Clone, Debug)]
pub struct Edits {
    /// No token is named twice. A bias of minus infinity rules its token out.
    pub biases: Vec<(u32, f32)>,
    /// The tokens that are penalised, each with the number of times that it occurs in the answer. A
    /// token that occurs only in the prompt has a count of 0.
    pub counts: Vec<(u32, u32)>,
    pub repetition_penalty: f32,
    /// The presence and frequency penalties apply only to tokens of the answer.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Bit `t % 32` of word `t / 32` says whether token `t` may be drawn. The mask has exactly as
    /// many words as the vocabulary needs.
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

/// The temperature and the filters that narrow the distribution. They apply in the order of the
/// fields, which is that of `transformers`. Tokens that tie are kept or dropped together.
#[derive(Clone, Copy, Debug)]
pub struct Filters {
    /// A temperature of 0 takes the likeliest token.
    pub temperature: f32,
    /// A value of 0 turns this filter off.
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

/// A request to choose one token from one row of logits.
#[derive(Clone, Debug)]
pub struct Draw {
    /// The index of the row of logits.
    pub row: u32,
    /// If set, nothing is sampled and this token is only scored, as a prompt's tokens are.
    pub given: Option<u32>,
    pub edits: Edits,
    pub filters: Filters,
    /// A random number in [0, 1). The token drawn is the one at which the cumulative probability,
    /// in the order of the ids, passes it.
    pub uniform: f64,
    /// If set, the result has a [`Score`] that lists this many of the likeliest tokens.
    pub top: Option<usize>,
    /// Whether the score is that of the distribution that the token is drawn from, and not that of
    /// the raw logits.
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

/// A token's log-probability, and how it compares with the others.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    pub logprob: f32,
    /// The likeliest token has rank 1.
    pub rank: usize,
    /// The likeliest tokens with their log-probabilities, in falling order.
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
