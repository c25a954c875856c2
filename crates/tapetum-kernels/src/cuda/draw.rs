//! Describes draws to `kernels/draw.cuh`, and reads what it writes.

use bytemuck::{Pod, Zeroable};

use super::builder::{Builder, threads_for};
use super::libraries::Address;
use super::memory::values;
use super::program::words;
use crate::{Draw, DrawFailure, DrawResult, Drawn, KEPT_DRAWS, Matrix, Score};

const NONE: u32 = u32::MAX;
/// What the kernel writes in place of a token.
const NOT_FINITE: f32 = -1.0;
const ALL_RULED_OUT: f32 = -2.0;

/// `Draw` in `kernels/draw.cuh`.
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
        let tokens = edits
            .biases
            .iter()
            .map(|(token, _)| token)
            .chain(edits.counts.iter().map(|(token, _)| token));
        assert!(
            tokens
                .chain(&draw.given)
                .all(|&token| (token as usize) < vocabulary)
        );
        assert!(
            edits
                .allowed
                .as_ref()
                .is_none_or(|allowed| allowed.len() == vocabulary.div_ceil(32))
        );

        let biases = lists.len() as u32;
        lists.extend(
            edits
                .biases
                .iter()
                .flat_map(|&(token, bias)| [token, bias.to_bits()]),
        );
        let counts = lists.len() as u32;
        lists.extend(
            edits
                .counts
                .iter()
                .flat_map(|&(token, count)| [token, count]),
        );
        let allowed = if edits.allowed.is_some() {
            lists.len() as u32
        } else {
            NONE
        };
        lists.extend(edits.allowed.iter().flatten());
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

/// The floats that a draw writes: its token, and then a log-probability, a rank, a count and that
/// many pairs.
fn result_width(draw: &Draw, vocabulary: usize) -> usize {
    draw.top.map_or(1, |top| 4 + 2 * top.min(vocabulary))
}

/// The results of some draws, in the scratch buffer.
pub struct Results {
    pub address: Address,
    /// In floats, from one to the next.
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
        downloaded
            .chunks(self.stride)
            .zip(&self.scored)
            .map(|(row, &is_scored)| match row[0] {
                NOT_FINITE => Err(DrawFailure::NotFinite),
                ALL_RULED_OUT => Err(DrawFailure::AllRuledOut),
                token => Ok(Drawn {
                    token: token as u32,
                    score: is_scored.then(|| read_score(&row[1..])),
                }),
            })
    }
}

fn read_score(row: &[f32]) -> Score {
    let (&[logprob, rank, count], pairs) = row
        .split_first_chunk()
        .expect("a scored draw has room for its score");
    let top = pairs.as_chunks().0[..count as usize]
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
        assert!(!values(logits).is_narrow);
        let vocabulary = logits.width();
        let stride = draws
            .iter()
            .map(|draw| result_width(draw, vocabulary))
            .max()
            .unwrap_or(1);
        // Each has a row to edit its logits in, and one for its results.
        let mut most = self.scratch.sums.bytes / (4 * (vocabulary + stride));
        assert!(
            most > 0,
            "a row of logits does not fit this card's scratch memory"
        );
        let mut drawn = 0;
        if first < KEPT_DRAWS {
            most = most.min(KEPT_DRAWS - first);
            drawn = self.scratch.drawn.address + 4 * first as u64;
        }

        let mut records = Vec::new();
        let mut lists = Vec::new();
        for draw in draws[first..].iter().take(most) {
            assert!((draw.row as usize) < logits.rows());
            let lists_before = lists.len();
            let record = Record::new(draw, vocabulary, &mut lists);
            if !records.is_empty()
                && lists.len() + (records.len() + 1) * size_of::<Record>() / 4 > self.list_room()
            {
                lists.truncate(lists_before);
                break;
            }
            records.push(record);
        }
        let copies = self.scratch.sums.address;
        let address = copies + (4 * vocabulary * records.len()) as u64;
        let arguments = words![
            values(logits).address,
            vocabulary,
            self.list(&records),
            self.list(&lists),
            copies,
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
