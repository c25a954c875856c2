//! What the operations take beside their matrices.

use std::ops::Range;

use crate::handles::{KvCache, Matrix, Weights};

/// In a list of rows to gather, this stands for a row of zeros.
pub const ZERO_ROW: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// The exact form, with the error function.
    Gelu,
    GeluTanh,
    /// `x * sigmoid(1.702 x)`, as CLIP has it.
    QuickGelu,
    Silu,
    Relu,
    Sigmoid,
}

/// A function that is applied to each value on its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pointwise {
    Scale(f32),
    Clamp {
        min: f32,
        max: f32,
    },
    /// `cap * tanh(x / cap)`
    SoftCap(f32),
}

/// What becomes of a product once its bias is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Store,
    /// For gated weights the result is `activation(gate) * up`.
    Activate(Activation),
    /// The result is added to what the output holds, which is usually the residual stream.
    Add,
}

impl Weights {
    /// Checks the shapes of a product, and sets that of its output.
    pub(crate) fn shape_output(&self, input: &Matrix, finish: Finish, out: &mut Matrix) {
        assert_eq!(input.width(), self.inputs);
        assert!(!self.gated || matches!(finish, Finish::Activate(_)));
        if finish == Finish::Add {
            assert!(out.rows() == input.rows() && out.width() == self.outputs);
        }
        out.reshape(input.rows(), self.outputs);
    }
}

impl Matrix {
    /// Checks that it has a residual stream as wide as `input` for each of `factors`.
    pub(crate) fn check_streams(&self, input: &Matrix, factors: &Matrix) {
        assert!(self.rows() == input.rows() && self.rows() == factors.rows());
        assert_eq!(self.width(), factors.width() * input.width());
    }
}

/// Whether a row that is copied replaces its target or is added to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Replace,
    Add,
}

/// The columns of a matrix from `first` on, such as the keys in a fused query, key and value
/// product.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub matrix: &'a Matrix,
    pub first: usize,
}

impl Columns<'_> {
    /// Checks that there is a value for each of those in `other`.
    pub(crate) fn check_covers(&self, other: &Matrix) {
        assert_eq!(self.matrix.rows(), other.rows());
        assert!(self.first + other.width() <= self.matrix.width());
    }
}

/// The numbers of attention heads, and their size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub query: usize,
    /// This divides `query`. Consecutive query heads share one key and value head.
    pub key_value: usize,
    pub size: usize,
    /// The factor that multiplies the scores before the softmax.
    pub scale: f32,
}

impl Heads {
    /// Uses the usual scale, `1 / sqrt(size)`.
    pub fn new(query: usize, key_value: usize, size: usize) -> Self {
        Self {
            query,
            key_value,
            size,
            scale: (size as f32).sqrt().recip(),
        }
    }

    /// The number of query heads that share one key and value head.
    pub(crate) fn group_size(&self) -> usize {
        self.query / self.key_value
    }

    pub fn query_width(&self) -> usize {
        self.query * self.size
    }

    pub fn key_width(&self) -> usize {
        self.key_value * self.size
    }

    /// The width of a row that has its queries, keys and values side by side.
    pub fn fused_width(&self) -> usize {
        self.query_width() + 2 * self.key_width()
    }
}

/// Each row's queries, keys and values side by side, as one product has left them.
pub struct Fused<'a> {
    pub matrix: &'a mut Matrix,
    pub heads: Heads,
    /// If given, attention first rotates the queries and the keys in place, as the operation
    /// `rotate` does.
    pub angles: Option<&'a Matrix>,
}

impl Fused<'_> {
    /// The columns of the queries, of the keys and of the values.
    pub(crate) fn columns(&self) -> [Columns<'_>; 3] {
        let first_key = self.heads.query_width();
        [0, first_key, first_key + self.heads.key_width()].map(|first| Columns {
            matrix: self.matrix,
            first,
        })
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
    /// The first row's index in its sequence. This places it in the cache; rotary positions may
    /// differ.
    pub start: usize,
    /// The sequence's page table.
    pub pages: &'a [u32],
}

/// The metadata that paged attention needs for one flat batch.
#[derive(Clone, Copy)]
pub struct PagedBatch<'a> {
    /// The runs are in row order, and cover every row.
    pub runs: &'a [PagedRun<'a>],
    /// For each row, the indices in its sequence that it sees. Causal, sliding and two-way masks
    /// are all of this form.
    pub visible: &'a [Range<usize>],
    /// With these, a row attends only to some of the tokens that it sees.
    pub chosen: Option<ChosenGroups<'a>>,
}

/// The groups that each row of a causal batch attends to. It also attends to the tokens after its
/// last whole group.
#[derive(Clone, Copy)]
pub struct ChosenGroups<'a> {
    /// It is in f32. A row has its groups' numbers in rising order, and then zeros if it has fewer
    /// whole groups than there are columns.
    pub numbers: &'a Matrix,
    /// The tokens in a group.
    pub group: usize,
}

impl ChosenGroups<'_> {
    /// Whether a row that sees this many tokens has had to leave some out.
    pub(crate) fn leaves_out_any(&self, tokens: usize) -> bool {
        tokens / self.group > self.numbers.width()
    }
}

impl<'a> PagedBatch<'a> {
    /// Makes a batch whose rows attend to all that they see.
    pub fn dense(runs: &'a [PagedRun<'a>], visible: &'a [Range<usize>]) -> Self {
        Self {
            runs,
            visible,
            chosen: None,
        }
    }

    /// A row of `input` starts with its queries.
    pub(crate) fn check(&self, input: &Matrix, heads: Heads, cache: &KvCache, layer: usize) {
        let shape = cache.shape;
        assert!(layer < shape.layers);
        assert!(shape.heads == heads.key_value && shape.head_size == heads.size);
        assert!(input.width() >= heads.query_width());
        assert!(self.visible.len() == input.rows());
        assert!(self.runs.is_sorted_by(|a, b| a.rows.end == b.rows.start));
        assert!(self.runs.iter().all(|run| run.rows.start <= run.rows.end));
        if let Some(chosen) = self.chosen {
            assert_eq!(chosen.numbers.rows(), input.rows());
            assert!(self.visible.iter().all(|seen| seen.start == 0));
        }
    }
}
