//! What the operations of recurrent layers take. Such a layer keeps a state of fixed size for each
//! sequence, where attention keeps keys and values for each token.

use std::ops::Range;

use super::arguments::{Activation, Columns};
use crate::handles::Matrix;

/// The most taps in a [`Convolution`].
pub const MAX_TAPS: usize = 4;
/// The most values in a key or a value of [`DeltaHeads`].
pub const MAX_DELTA_HEAD_SIZE: usize = 128;

/// Consecutive tokens of one sequence, which take its state from one slot to another.
///
/// A sequence has several segments in a batch if its state is to be kept at points between them.
/// Each then starts from the slot that the one before it has written. Apart from that, no segment
/// reads a slot that another writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateSegment {
    pub rows: Range<usize>,
    /// `None` at the start of a sequence, where the state is zero.
    pub from: Option<u32>,
    /// It may be the same slot as `from`.
    pub to: u32,
}

impl StateSegment {
    /// Whether it must wait for the segment before it.
    pub(crate) fn follows(&self, previous: &Self) -> bool {
        self.from == Some(previous.to)
    }
}

/// One operation's part of the recurrent states, and the batch's way through them.
pub struct States<'a> {
    /// It is in f32, and has a row for each slot. How an operation orders its part of a row is up
    /// to the backend.
    pub slots: &'a mut Matrix,
    /// The operation's part starts at this column.
    pub first: usize,
    /// They are in row order, and cover every row.
    pub segments: &'a [StateSegment],
}

impl States<'_> {
    /// `values` is the size of the operation's part of a slot.
    pub(crate) fn check(&self, rows: usize, values: usize) {
        assert!(self.first + values <= self.slots.width());
        let mut next_row = 0;
        for segment in self.segments {
            assert!(segment.rows.start == next_row && !segment.rows.is_empty());
            let last_slot = segment.to.max(segment.from.unwrap_or(0));
            assert!((last_slot as usize) < self.slots.rows());
            next_row = segment.rows.end;
        }
        assert_eq!(next_row, rows);
    }
}

/// A causal convolution over tokens, of each channel on its own. Its state is its latest inputs.
pub struct Convolution {
    /// `[taps, channels]`. The last row multiplies the current token.
    pub weights: Matrix,
    pub activation: Option<Activation>,
}

impl Convolution {
    pub fn channels(&self) -> usize {
        self.weights.width()
    }

    pub fn taps(&self) -> usize {
        self.weights.rows()
    }

    pub fn state_values(&self) -> usize {
        (self.taps() - 1) * self.channels()
    }

    /// Checks the shapes, and sets that of the output.
    pub(crate) fn shape_output(&self, input: Columns<'_>, states: &States<'_>, out: &mut Matrix) {
        assert!((1..=MAX_TAPS).contains(&self.taps()));
        assert!(input.first + self.channels() <= input.matrix.width());
        states.check(input.matrix.rows(), self.state_values());
        out.reshape(input.matrix.rows(), self.channels());
    }
}

/// The heads of a gated delta rule. Each value head has a state of `[key_size, value_size]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    /// This divides `value`. Consecutive value heads share one query and one key.
    pub key: usize,
    pub value: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl DeltaHeads {
    /// It is added to a query's or a key's sum of squares before its root is taken.
    pub(crate) const NORM_EPSILON: f32 = 1e-6;

    pub fn key_width(&self) -> usize {
        self.key * self.key_size
    }

    pub fn value_width(&self) -> usize {
        self.value * self.value_size
    }

    /// The width of a row that has its queries, keys and values side by side.
    pub fn fused_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    pub fn state_values(&self) -> usize {
        self.key_size * self.value_width()
    }

    /// The column of the query that a value head reads. Its key is one `key_width` further on.
    pub(crate) fn query_column(&self, value_head: usize) -> usize {
        value_head / (self.value / self.key) * self.key_size
    }
}

/// The recurrence of Gated DeltaNet. For each token and value head, with the state `S`, a query `q`
/// and a key `k` that are scaled to length 1, a value `v`, and the gates `b` and `a`:
///
/// ```text
/// S = S * exp(-rate * softplus(a + bias))
/// S = S + k (v - kᵀS) * sigmoid(b)
/// out = qᵀS / sqrt(key_size)
/// ```
pub struct DeltaRule {
    pub heads: DeltaHeads,
    /// `[2, value heads]`: the rates, and then the biases.
    pub decay: Matrix,
}

impl DeltaRule {
    /// Checks the shapes, and sets that of the output.
    pub(crate) fn shape_output(
        &self,
        fused: &Matrix,
        gates: Columns<'_>,
        states: &States<'_>,
        out: &mut Matrix,
    ) {
        let heads = self.heads;
        assert!(heads.key_size.max(heads.value_size) <= MAX_DELTA_HEAD_SIZE);
        assert!(heads.value.is_multiple_of(heads.key));
        assert!(self.decay.rows() == 2 && self.decay.width() == heads.value);
        assert!(fused.width() == heads.fused_width() && gates.matrix.rows() == fused.rows());
        assert!(gates.first + 2 * heads.value <= gates.matrix.width());
        states.check(fused.rows(), heads.state_values());
        out.reshape(fused.rows(), heads.value_width());
    }
}
