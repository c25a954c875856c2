//! What Python learns about a request as it runs. `_native.pyi` describes the fields.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tapetum::internal::{Error, Generation, Kind, ranked_tokens};
use tapetum_engine::{Finish, Score, Token};

use crate::pooling::Pooled;

/// For each reported token at one position: its id, its log-probability, its rank and its text.
type Position = Vec<(u32, f64, usize, String)>;

fn position(generation: &Generation, token: u32, score: &Score) -> Position {
    let mut position = Vec::new();
    for ranked in ranked_tokens(token, score) {
        let bytes = generation.spec.tokenizer.bytes(ranked.id);
        let text = String::from_utf8_lossy(bytes).into_owned();
        position.push((ranked.id, ranked.logprob, ranked.rank, text));
    }
    position
}

/// All that has happened to one request since its last update.
#[derive(Default)]
#[pyclass(frozen, module = "tapetum._native")]
pub struct Update {
    #[pyo3(get)]
    pub key: u64,
    #[pyo3(get)]
    pub seconds: f64,
    #[pyo3(get)]
    pub prompt: Option<Prompt>,
    #[pyo3(get)]
    pub prefill: Option<Prefill>,
    #[pyo3(get)]
    pub answers: Vec<AnswerPart>,
    #[pyo3(get)]
    pub pooled: Option<Pooled>,
    #[pyo3(get)]
    pub is_last: bool,
    pub error: Option<Error>,
}

#[pymethods]
impl Update {
    fn check(&self) -> PyResult<()> {
        let Some(error) = &self.error else {
            return Ok(());
        };
        let message = error.message.clone();
        match error.kind {
            Kind::Overloaded | Kind::Unavailable | Kind::Internal => {
                Err(PyRuntimeError::new_err(message))
            }
            _ => Err(PyValueError::new_err(message)),
        }
    }
}

#[derive(Clone)]
#[pyclass(frozen, get_all, skip_from_py_object, module = "tapetum._native")]
pub struct Prompt {
    text: String,
    token_ids: Vec<u32>,
    images_shrunk_to_tokens: Option<usize>,
    videos_cut_to_frames: Option<usize>,
    answer_count: usize,
    reports_logprobs: bool,
}

impl Prompt {
    pub fn of(generation: &Generation) -> Self {
        Self {
            text: generation.prompt.text().to_owned(),
            token_ids: generation.prompt.tokens().to_vec(),
            images_shrunk_to_tokens: generation.prompt.shrunk_to(),
            videos_cut_to_frames: generation.prompt.frames_to_fit(),
            answer_count: generation.choices(),
            reports_logprobs: generation.scoring.answer.is_some(),
        }
    }
}

#[derive(Clone)]
#[pyclass(frozen, get_all, skip_from_py_object, module = "tapetum._native")]
pub struct Prefill {
    cached_tokens: usize,
    queued_seconds: f64,
    first_token_seconds: f64,
    logprobs: Option<Vec<Position>>,
}

impl Prefill {
    /// Takes a generation that has begun.
    pub fn of(generation: &Generation) -> Self {
        Self {
            cached_tokens: generation.start.cached_tokens,
            queued_seconds: generation.start.queued.as_secs_f64(),
            first_token_seconds: generation.first_token.as_secs_f64(),
            logprobs: prompt_logprobs(generation),
        }
    }
}

/// The first token has no score, since nothing comes before it.
fn prompt_logprobs(generation: &Generation) -> Option<Vec<Position>> {
    generation.scoring.prompt?;
    let tokens = &generation.prompt.tokens()[1..];
    let scored = tokens.iter().zip(&generation.start.prompt_scores);
    let positions = scored.map(|(&token, score)| position(generation, token, score));
    Some(positions.collect())
}

/// The entry of `stop_token_ids` or of `stop` that has ended an answer.
#[derive(Clone, IntoPyObject)]
enum StopReason {
    Token(u32),
    Text(String),
}

#[derive(Clone)]
#[pyclass(frozen, get_all, skip_from_py_object, module = "tapetum._native")]
pub struct AnswerPart {
    index: usize,
    text: String,
    reasoning: String,
    token_ids: Vec<u32>,
    logprobs: Vec<Position>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason>,
}

impl AnswerPart {
    /// `tokens` are the next of the answer with this index.
    pub fn of(generation: &mut Generation, index: usize, tokens: &[Token]) -> Self {
        let mut logprobs = Vec::new();
        for token in tokens {
            if let Some(score) = &token.score {
                logprobs.push(position(generation, token.id, score));
            }
        }
        let finish = tokens.last().and_then(|token| token.finish.as_ref());
        let finish_reason = finish.map(|finish| match finish {
            Finish::Length => "length",
            Finish::Repetition => "repetition",
            Finish::End | Finish::StopToken(_) | Finish::StopText(_) => "stop",
        });
        let stop_reason = match finish {
            Some(Finish::StopToken(token)) => Some(StopReason::Token(*token)),
            Some(Finish::StopText(text)) => Some(StopReason::Text(text.clone())),
            Some(Finish::Repetition) => Some(StopReason::Text("repetition_detected".to_owned())),
            Some(Finish::Length | Finish::End) | None => None,
        };
        let output = generation.read_output(index, tokens);
        Self {
            index,
            text: output.text,
            reasoning: output.reasoning,
            token_ids: tokens.iter().map(|token| token.id).collect(),
            logprobs,
            finish_reason,
            stop_reason,
        }
    }
}
