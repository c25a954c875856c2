//! Describes draws to `kernels/draw.cuh`, and reads what it writes.

use bytemuck::{Pod, Zeroable};

use super::builder::{Builder, threads_for};
use super::libraries::{Address, NULL};
use super::memory::values;
use super::program::words;
use crate::{Draw, DrawFailure, DrawResult, Drawn, KEPT_DRAWS, Matrix, Score};

/// In a [`Record`], this stands for an optional field that is not set.
const NONE: u32 = u32::MAX;
/// When a draw fails, the kernel writes one of these two in place of a token.
const NOT_FINITE: f32 = -1.0;
const ALL_RULED_OUT: f32 = -2.0;

/// This mirrors `Draw` in `kernels/draw.cuh`. `biases`, `counts` and `allowed` are offsets into one
/// list of words.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    row: u32,
    given_token: u32,
    biases: u32,
    bias_count: u32,
    counts: u32,
    count_count: u32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    allowed: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    typical_p: f32,
    uniform_low: u32,
    uniform_high: u32,
    top: u32,
    scores_processed: u32,
}

impl Record {
    /// Appends the draw's own lists to `lists`.
    fn new(draw: &Draw, vocabulary: usize, lists: &mut Vec<u32>) -> Self {
        let Draw { edits, filters, .. } = draw;
        let is_known = |token: u32| (token as usize) < vocabulary;
        assert!(draw.given.is_none_or(is_known));

        let biases = lists.len() as u32;
        for &(token, bias) in &edits.biases {
            assert!(is_known(token));
            lists.extend([token, bias.to_bits()]);
        }
        let counts = lists.len() as u32;
        for &(token, count) in &edits.counts {
            assert!(is_known(token));
            lists.extend([token, count]);
        }
        let mut allowed = NONE;
        if let Some(mask) = &edits.allowed {
            assert!(mask.len() == vocabulary.div_ceil(32));
            allowed = lists.len() as u32;
            lists.extend(mask);
        }
        // The random number goes to the card as a 64-bit fraction.
        let uniform = (draw.uniform * 2_f64.powi(64)) as u64;
        Self {
            row: draw.row,
            given_token: draw.given.unwrap_or(NONE),
            biases,
            bias_count: edits.biases.len() as u32,
            counts,
            count_count: edits.counts.len() as u32,
            repetition_penalty: edits.repetition_penalty,
            presence_penalty: edits.presence_penalty,
            frequency_penalty: edits.frequency_penalty,
            allowed,
            temperature: if filters.is_greedy() {
                0.0
            } else {
                filters.temperature
            },
            top_k: filters.top_k.min(vocabulary) as u32,
            top_p: filters.top_p,
            min_p: filters.min_p,
            typical_p: filters.typical_p,
            uniform_low: uniform as u32,
            uniform_high: (uniform >> 32) as u32,
            top: draw.top.map_or(NONE, |top| top.min(vocabulary) as u32),
            scores_processed: draw.scores_processed.into(),
        }
    }
}

/// The number of floats that a draw writes. The first is its token. A score adds a log-probability,
/// a rank, a count, and that many pairs of a token and its log-probability.
fn result_width(draw: &Draw, vocabulary: usize) -> usize {
    draw.top.map_or(1, |top| 4 + 2 * top.min(vocabulary))
}

/// The results of some draws, in the scratch buffer.
pub struct Results {
    pub address: Address,
    /// The number of floats from one result to the next.
    stride: usize,
    /// For each draw, whether it has a score.
    scored: Vec<bool>,
}

impl Results {
    pub fn count(&self) -> usize {
        self.scored.len()
    }

    pub fn bytes(&self) -> usize {
        4 * self.stride * self.count()
    }

    pub fn read(&self, downloaded: &[f32]) -> impl Iterator<Item = DrawResult> {
        let rows = downloaded.chunks(self.stride).zip(&self.scored);
        rows.map(|(row, &is_scored)| read_result(row, is_scored))
    }
}

fn read_result(row: &[f32], is_scored: bool) -> DrawResult {
    match row[0] {
        NOT_FINITE => Err(DrawFailure::NotFinite),
        ALL_RULED_OUT => Err(DrawFailure::AllRuledOut),
        token => Ok(Drawn {
            token: token as u32,
            score: is_scored.then(|| read_score(&row[1..])),
        }),
    }
}

fn read_score(row: &[f32]) -> Score {
    let (&[logprob, rank, count], pairs) = row
        .split_first_chunk()
        .expect("a scored draw has room for its score");
    let (pairs, _) = pairs.as_chunks();
    let top = pairs[..count as usize]
        .iter()
        .map(|&[token, logprob]| (token as u32, logprob))
        .collect();
    Score {
        logprob,
        rank: rank as usize,
        top,
    }
}

impl Builder {
    /// Makes as many of the draws from `first` on as the buffers have room for, and at least one.
    pub fn draw(&mut self, logits: &Matrix, draws: &[Draw], first: usize) -> Results {
        assert!(!values(logits).is_bf16);
        let vocabulary = logits.width();
        let stride = draws
            .iter()
            .map(|draw| result_width(draw, vocabulary))
            .max()
            .unwrap_or(1);
        // Each draw needs a row to edit its logits in, and a row for its result.
        let mut max_draws = self.scratch.sums.bytes / (4 * (vocabulary + stride));
        assert!(
            max_draws > 0,
            "a row of logits does not fit this card's scratch memory"
        );
        // The first draws also leave their tokens on the card, for the next step to look up.
        let mut drawn = NULL;
        if first < KEPT_DRAWS {
            max_draws = max_draws.min(KEPT_DRAWS - first);
            drawn = self.scratch.drawn.address + 4 * first as u64;
        }

        let mut records = Vec::new();
        let mut lists = Vec::new();
        for draw in draws[first..].iter().take(max_draws) {
            assert!((draw.row as usize) < logits.rows());
            let lists_before = lists.len();
            let record = Record::new(draw, vocabulary, &mut lists);
            let record_words = (records.len() + 1) * size_of::<Record>() / 4;
            if !records.is_empty() && lists.len() + record_words > self.list_room() {
                lists.truncate(lists_before);
                break;
            }
            records.push(record);
        }
        let edited_logits = self.scratch.sums.address;
        let address = edited_logits + (4 * vocabulary * records.len()) as u64;
        let arguments = words![
            values(logits).address,
            vocabulary,
            self.list(&records),
            self.list(&lists),
            edited_logits,
            drawn,
            address,
            stride
        ];
        self.launch(
            "draw_tokens",
            [records.len(), 1, 1],
            threads_for(vocabulary / 32, 1024).max(64),
            arguments,
        );
        Results {
            address,
            stride,
            scored: records.iter().map(|record| record.top != NONE).collect(),
        }
    }
}
