//! The operations that a model may ask of a device.

use std::ops::Range;

use super::arguments::{
    Activation, Columns, Finish, Fused, Heads, PagedBatch, Placement, Pointwise, Segment,
};
use super::clamped::{Bounds, ClampSpace, ClampedLinear};
use super::experts::{Mixture, MixtureSpace};
use super::recurrent::{Convolution, DeltaRule, States};
use super::sparse::Indexer;
use crate::handles::{KvCache, Matrix, Norm, Pending, Weights};
use crate::{Draw, DrawResult, PatchFormat, PatchSource, Position, Rotary, Tap};

/// Fused operations on `[rows, width]` matrices.
///
/// Operations take effect in order, though perhaps only by the next `download`. On the CPU an
/// output row's bits depend only on its own inputs: never on the other rows, their number or the
/// thread count. A shape that does not fit is a fault in the caller, and panics.
pub trait Operations {
    /// Copies a matrix to the host, in place of what `out` holds.
    fn download(&self, matrix: &Matrix, out: &mut Vec<f32>);

    /// Writes one row for each patch of each source, in order.
    fn cut_patches(&self, sources: &[PatchSource<'_>], format: &PatchFormat, out: &mut Matrix);

    /// Row `i` of `out` becomes the weighted sum of the rows of `table` that the `i`th run of
    /// `count` taps names.
    fn blend_rows(&self, table: &Matrix, taps: &[Tap], count: usize, out: &mut Matrix);

    /// Writes the given rows of an embedding table, times `scale`.
    fn lookup(&self, table: &Weights, rows: &[u32], scale: f32, out: &mut Matrix);

    /// Multiplies `input` by the weights, adds their bias and the terms of any adapters, and then
    /// does what `finish` says.
    fn linear(&self, input: &Matrix, weights: &Weights, finish: Finish, out: &mut Matrix);

    /// Clamps the inputs, multiplies them, and clamps the results. The shape of `out` stays as it is.
    fn clamped_linear(
        &self,
        input: &Matrix,
        layer: &ClampedLinear,
        space: &mut ClampSpace,
        out: &mut Matrix,
    ) {
        clamp_in_passes(self, input, layer, space, out);
    }

    /// Takes each row through the experts that its `logits` choose, and sums their weighted
    /// outputs in the order of those logits.
    fn mix_experts(
        &self,
        input: &Matrix,
        logits: &Matrix,
        mixture: &Mixture,
        space: MixtureSpace<'_>,
        out: &mut Matrix,
    );

    /// Computes `activation(left half) * right half` of each row. It serves a gated layer whose
    /// sums get further terms after its own product, so that the activation cannot be fused.
    fn gate(&self, input: &Matrix, activation: Activation, out: &mut Matrix);

    /// Multiplies each value of `out` by the one at its place in `factors`, after that has gone
    /// through the activation.
    fn multiply(&self, factors: Columns<'_>, activation: Option<Activation>, out: &mut Matrix);

    /// Applies a function to every value, in place.
    fn map(&self, function: Pointwise, matrix: &mut Matrix);

    /// Writes the function of each value of `input` to the columns of `out` from `first` on. The
    /// shape of `out` stays as it is.
    fn map_to_columns(&self, function: Pointwise, input: &Matrix, first: usize, out: &mut Matrix);

    fn norm(&self, input: &Matrix, norm: &Norm, out: &mut Matrix);

    /// Normalises each head in `columns` on its own, in place. The norm's width is the head size.
    fn norm_heads(&self, matrix: &mut Matrix, columns: Range<usize>, norm: &Norm);

    /// Normalises each of `groups` runs of columns over all the rows, which are one picture's
    /// pixels. This alone of the operations mixes rows.
    fn norm_groups(
        &self,
        input: &Matrix,
        groups: usize,
        norm: &Norm,
        activation: Option<Activation>,
        out: &mut Matrix,
    );

    /// Writes one row for each position, in the form that [`Operations::rotate`] takes.
    fn angles(&self, rotary: &Rotary, positions: &[Position], out: &mut Matrix);

    /// Rotary embedding of the first `heads` heads, in place. Value `i` of a head pairs with value
    /// `i + size / 2`. A row of `angles` has a head's size: the cosines, then the sines.
    fn rotate(&self, matrix: &mut Matrix, heads: usize, angles: &Matrix);

    /// Attention within segments, whose query ranges are in order and do not overlap. `inputs` are
    /// the queries, the keys and the values. Rows that are in no segment come out zero.
    fn attend(
        &self,
        inputs: [Columns<'_>; 3],
        heads: Heads,
        segments: &[Segment],
        out: &mut Matrix,
    );

    /// Like [`Operations::attend`], for self-attention whose queries, keys and values are in one
    /// matrix.
    fn attend_fused(&self, fused: Fused<'_>, segments: &[Segment], out: &mut Matrix);

    /// Writes the rows' keys and values to the cache, then attends over the cache.
    fn attend_paged(
        &self,
        fused: Fused<'_>,
        batch: PagedBatch<'_>,
        cache: &mut KvCache,
        layer: usize,
        out: &mut Matrix,
    );

    /// Attends over keys and values that are in the cache already. The queries have been rotated.
    fn attend_cached(
        &self,
        queries: &Matrix,
        heads: Heads,
        batch: PagedBatch<'_>,
        cache: &KvCache,
        layer: usize,
        out: &mut Matrix,
    );

    /// Writes each row's best groups, as [`ChosenGroups`](crate::ChosenGroups) has them. `inputs`
    /// are the indexer's queries and keys. A row that ends a group first leaves its key in `cache`,
    /// which is in f32, as that group's.
    fn choose_groups(
        &self,
        inputs: [&Matrix; 2],
        indexer: &Indexer,
        batch: PagedBatch<'_>,
        cache: &mut Matrix,
        out: &mut Matrix,
    );

    /// Copies one page's keys and values, in every layer.
    fn copy_page(&self, cache: &mut KvCache, from: u32, to: u32);

    /// Convolves each sequence's rows, and moves its state past them.
    fn convolve(
        &self,
        input: Columns<'_>,
        convolution: &Convolution,
        states: States<'_>,
        out: &mut Matrix,
    );

    /// Takes each sequence's rows through its state. `fused` has the queries, the keys and the
    /// values side by side, and `gates` has every value head's `b` and then every one's `a`.
    fn delta_rule(
        &self,
        fused: &Matrix,
        gates: Columns<'_>,
        rule: &DeltaRule,
        states: States<'_>,
        out: &mut Matrix,
    );

    /// Row `i` of `out` becomes row `rows[i]` of `input`.
    fn gather_rows(&self, input: &Matrix, rows: &[u32], out: &mut Matrix);

    /// Row `i` of `input` goes to row `rows[i]` of `out`. No row is named twice.
    fn scatter_rows(&self, input: &Matrix, rows: &[u32], placement: Placement, out: &mut Matrix);

    /// `out += input`
    fn add(&self, input: &Matrix, out: &mut Matrix);

    /// A row of `streams` is several residual streams side by side. Each gains that row of `input`,
    /// times its own value in that row of `factors`.
    fn add_to_streams(&self, input: &Matrix, factors: &Matrix, streams: &mut Matrix);

    /// Gives one result for each draw. The logits must be in f32, and are not changed.
    fn draw(&self, logits: &Matrix, draws: &[Draw]) -> Pending<Vec<DrawResult>>;
}

/// Does [`Operations::clamped_linear`] with three other operations.
pub fn clamp_in_passes(
    backend: &(impl Operations + ?Sized),
    input: &Matrix,
    layer: &ClampedLinear,
    space: &mut ClampSpace,
    out: &mut Matrix,
) {
    let clamp = |Bounds { min, max }| Pointwise::Clamp { min, max };
    space.inputs.reshape(input.rows(), input.width());
    backend.map_to_columns(clamp(layer.input_bounds), input, 0, &mut space.inputs);
    backend.linear(
        &space.inputs,
        &layer.weights,
        Finish::Store,
        &mut space.outputs,
    );
    backend.map_to_columns(
        clamp(layer.output_bounds),
        &space.outputs,
        layer.first_column,
        out,
    );
}
