//! The operations that a model may ask of a device.

use std::ops::Range;

use crate::{
    Accelerator, DType, Draw, DrawResult, Error, KvCache, KvShape, Matrix, Norm, PatchFormat, PatchSource, Pending,
    Position, Rotary, Tap, Tensor, Weights,
};

/// Among the rows to gather, stands for a row of zeros.
pub const ZERO_ROW: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// With the error function.
    Gelu,
    GeluTanh,
    /// `x * sigmoid(1.702 x)`, as CLIP has it.
    QuickGelu,
    Silu,
    Relu,
}

/// What becomes of a product once its bias is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Store,
    /// For gated weights the result is `activation(gate) * up`.
    Activate(Activation),
    /// Added to what the output holds: the residual stream.
    Add,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Replace,
    Add,
}

/// The columns of a matrix from `first` on, such as the keys in a fused query, key and value product.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub matrix: &'a Matrix,
    pub first: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub query: usize,
    /// Divides `query`: consecutive query heads share one.
    pub key_value: usize,
    pub size: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
}

impl Heads {
    /// With the usual scale, `1 / sqrt(size)`.
    pub fn new(query: usize, key_value: usize, size: usize) -> Self {
        Self { query, key_value, size, scale: (size as f32).sqrt().recip() }
    }

    pub fn query_width(&self) -> usize {
        self.query * self.size
    }

    pub fn key_width(&self) -> usize {
        self.key_value * self.size
    }

    /// Queries, keys and values side by side.
    pub fn fused_width(&self) -> usize {
        self.query_width() + 2 * self.key_width()
    }
}

/// Each row's queries, keys and values side by side, as one product has left them.
pub struct Fused<'a> {
    pub matrix: &'a mut Matrix,
    pub heads: Heads,
    /// If given, attention first rotates the queries and the keys in place, as [`Backend::rotate`] does.
    pub angles: Option<&'a Matrix>,
}

impl Fused<'_> {
    pub(crate) fn columns(&self) -> [Columns<'_>; 3] {
        let first_key = self.heads.query_width();
        [0, first_key, first_key + self.heads.key_width()].map(|first| Columns { matrix: self.matrix, first })
    }
}

/// Query rows that each see all of some key rows: a tile, a window, or a resampler's latents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// Consecutive tokens of one sequence within a flat batch.
#[derive(Clone, Debug)]
pub struct PagedRun<'a> {
    pub rows: Range<usize>,
    /// The first row's index in its sequence. This places it in the cache; rotary positions may differ.
    pub start: usize,
    pub pages: &'a [u32],
}

#[derive(Clone, Copy)]
pub struct PagedBatch<'a> {
    /// In row order, covering every row.
    pub runs: &'a [PagedRun<'a>],
    /// For each row, the indices in its sequence that it sees. Causal, sliding and two-way masks are all of this form.
    pub visible: &'a [Range<usize>],
}

impl PagedBatch<'_> {
    pub(crate) fn check(&self, fused: &Matrix, heads: Heads, cache: &KvCache, layer: usize) {
        let shape = cache.shape;
        assert!(layer < shape.layers && (shape.heads, shape.head_size) == (heads.key_value, heads.size));
        assert!(fused.width() == heads.fused_width() && self.visible.len() == fused.rows());
        assert!(self.runs.is_sorted_by(|a, b| a.rows.end == b.rows.start));
        assert!(self.runs.iter().all(|run| run.rows.start <= run.rows.end));
    }
}

/// What the engine must know of a device to keep it busy, and to keep its promises.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Whether it works through a queue of its own, while the host does something else.
    pub is_asynchronous: bool,
    /// Whether a row's result has the same bits whatever shares its batch.
    pub is_batch_invariant: bool,
    /// It reads a layer's weights in about the time that it multiplies this many rows by them.
    pub memory_bound_rows: usize,
}

/// Fused operations on `[rows, width]` matrices.
///
/// Operations take effect in order, though perhaps only by the next `download`. On the CPU an output row's bits depend
/// only on its own inputs: never on the other rows, their number or the thread count.
/// A shape that does not fit is a fault in the caller, and panics.
pub trait Backend: std::any::Any + Send + Sync {
    /// The device and kernels in use, for the log.
    fn describe(&self) -> String;

    /// The type of the KV cache, and the widest that weights are kept in.
    fn dtype(&self) -> DType;

    fn capabilities(&self) -> Capabilities;

    /// What only a device with its own memory can do. `None` for the CPU.
    fn accelerator(&self) -> Option<&dyn Accelerator> {
        None
    }

    /// Reserves room for `capacity` values in f32.
    fn matrix(&self, capacity: usize) -> Result<Matrix, Error>;

    /// The type of [`Backend::activations`].
    fn activation_dtype(&self) -> DType {
        DType::F32
    }

    /// Reserves room for values that only pass between two operations, and so may be rounded as a product's inputs are.
    /// Every operation takes either kind of matrix.
    fn activations(&self, capacity: usize) -> Result<Matrix, Error> {
        self.matrix(capacity)
    }

    /// About what a tensor will take once it is packed.
    fn packed_bytes(&self, tensor: &Tensor) -> usize;

    /// Packs `parts` as one layer whose outputs are their rows, one part after another.
    fn pack(&self, parts: &[&Tensor], bias: Option<&[f32]>) -> Result<Weights, Error>;

    /// Packs both halves of a gated layer. `bias` holds the gate's, then the other's.
    fn pack_gated(&self, gate: &Tensor, up: &Tensor, bias: Option<&[f32]>) -> Result<Weights, Error>;

    fn kv_page_bytes(&self, shape: KvShape) -> usize;

    fn kv_cache(&self, shape: KvShape, pages: usize) -> Result<KvCache, Error>;

    fn upload(&self, values: &[f32], width: usize, out: &mut Matrix);

    /// Replaces the contents of `out`.
    fn download(&self, matrix: &Matrix, out: &mut Vec<f32>);

    /// One row for each patch of each source, in order.
    fn cut_patches(&self, sources: &[PatchSource<'_>], format: &PatchFormat, out: &mut Matrix);

    /// Row `i` of `out` becomes the weighted sum of the rows of `table` that the `i`th run of `count` taps names.
    fn blend_rows(&self, table: &Matrix, taps: &[Tap], count: usize, out: &mut Matrix);

    /// Rows of an embedding table, times `scale`.
    fn lookup(&self, table: &Weights, rows: &[u32], scale: f32, out: &mut Matrix);

    fn linear(&self, input: &Matrix, weights: &Weights, finish: Finish, out: &mut Matrix);

    /// `activation(left half) * right half`, for a gated layer whose sums needed more than its own product.
    fn gate(&self, input: &Matrix, activation: Activation, out: &mut Matrix);

    fn norm(&self, input: &Matrix, norm: &Norm, out: &mut Matrix);

    /// Normalises each head in `columns` on its own, in place. The norm's width is the head size.
    fn norm_heads(&self, matrix: &mut Matrix, columns: Range<usize>, norm: &Norm);

    /// Normalises each of `groups` runs of columns over all the rows, which are one picture's pixels. This alone of
    /// the operations mixes rows.
    fn norm_groups(&self, input: &Matrix, groups: usize, norm: &Norm, activation: Option<Activation>, out: &mut Matrix);

    /// One row for each position, in the form that [`Backend::rotate`] takes.
    fn angles(&self, rotary: &Rotary, positions: &[Position], out: &mut Matrix);

    /// Rotary embedding of the first `heads` heads, in place. Value `i` of a head pairs with value `i + size / 2`.
    /// A row of `angles` has a head's size: the cosines, then the sines.
    fn rotate(&self, matrix: &mut Matrix, heads: usize, angles: &Matrix);

    /// Attention within segments, whose query ranges are in order and do not overlap. Rows in none come out zero.
    fn attend(&self, inputs: [Columns<'_>; 3], heads: Heads, segments: &[Segment], out: &mut Matrix);

    /// The same, for rows that attend to each other.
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

    fn copy_page(&self, cache: &mut KvCache, from: u32, to: u32);

    /// Row `i` of `out` becomes row `rows[i]` of `input`.
    fn gather_rows(&self, input: &Matrix, rows: &[u32], out: &mut Matrix);

    /// Row `i` of `input` goes to row `rows[i]` of `out`. No row is named twice.
    fn scatter_rows(&self, input: &Matrix, rows: &[u32], placement: Placement, out: &mut Matrix);

    /// `out += input`
    fn add(&self, input: &Matrix, out: &mut Matrix);

    /// Replaces each part with the sum of all. There is one from each rank of this backend's device, in order.
    fn all_reduce(&self, parts: &mut [(&dyn Backend, &mut Matrix)]);

    /// One result for each draw. The logits are in f32, and stay as they are.
    fn draw(&self, logits: &Matrix, draws: &[Draw]) -> Pending<Vec<DrawResult>>;
}
