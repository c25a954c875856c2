//! What LoRA adapters take. An adapter adds low-rank terms to the sums of some linear layers, before
//! their activation, and each row of a batch may have another adapter.

use std::sync::Arc;

use crate::handles::{Matrix, Storage, Weights};
use crate::simd::MAX_LANES;
use crate::{DType, Tensor};

/// Adds `up(down(input))` to some consecutive outputs of a layer.
#[derive(Clone)]
pub struct LowRank {
    /// `[rank, inputs]`
    pub down: Tensor,
    /// `[outputs, rank]`
    pub up: Tensor,
    /// In a gated layer, the gates count first, and a term lies within one half.
    pub first_output: usize,
}

impl LowRank {
    /// The type in which a backend of `dtype` keeps terms. It is never f16, in which the small
    /// weights of a young adapter would vanish.
    pub(crate) fn stored_dtype(dtype: DType) -> DType {
        match dtype {
            DType::Bf16 => DType::Bf16,
            DType::F16 | DType::F32 => DType::F32,
        }
    }

    /// The most bytes that a term takes on a backend of `dtype`, with all its padding.
    pub fn packed_bytes(dtype: DType, rank: usize, inputs: usize, outputs: usize) -> usize {
        let down = rank.next_multiple_of(MAX_LANES) * inputs.next_multiple_of(2);
        let up = (outputs + 2 * MAX_LANES) * rank.next_multiple_of(2);
        (down + up) * Self::stored_dtype(dtype).bytes()
    }

    pub(crate) fn rank(&self) -> usize {
        self.down.rows()
    }
}

/// What an adapter adds to one layer. No two of its terms share an output.
#[derive(Default)]
pub struct LayerTerms {
    /// It is empty if the adapter leaves the layer as it is.
    pub terms: Vec<LowRank>,
    /// The number of gates, if the layer is gated.
    pub gates: Option<usize>,
}

/// One adapter's terms for all the layers of a rank, packed for its backend's kernels.
pub struct PackedAdapter(pub(crate) Storage);

/// In a list of choices, this stands for a row that has no adapter.
pub(crate) const NO_ADAPTER: u32 = u32::MAX;

/// The adapter of each row of a product's input. By default no row has one.
#[derive(Clone, Default)]
pub struct AdapterRows {
    pub(crate) adapters: Vec<Arc<PackedAdapter>>,
    /// For each row, an index into `adapters`. Without it, any number of rows have the first.
    pub(crate) choices: Option<Vec<u32>>,
}

impl AdapterRows {
    /// Gives one adapter to all rows, however many an input has.
    pub fn all(adapter: Arc<PackedAdapter>) -> Self {
        Self {
            adapters: vec![adapter],
            choices: None,
        }
    }

    /// Takes the adapter of each row in turn.
    pub fn each<'a>(rows: impl IntoIterator<Item = Option<&'a Arc<PackedAdapter>>>) -> Self {
        let mut adapters: Vec<Arc<PackedAdapter>> = Vec::new();
        let mut choices = Vec::new();
        for adapter in rows {
            let Some(adapter) = adapter else {
                choices.push(NO_ADAPTER);
                continue;
            };
            let known = adapters
                .iter()
                .position(|known| Arc::ptr_eq(known, adapter));
            let index = known.unwrap_or_else(|| {
                adapters.push(Arc::clone(adapter));
                adapters.len() - 1
            });
            choices.push(index as u32);
        }
        Self {
            adapters,
            choices: Some(choices),
        }
    }

    /// Returns the layer's site, if some row of `input` has an adapter.
    pub(crate) fn site_of(&self, weights: &Weights, input: &Matrix) -> Option<usize> {
        if self.adapters.is_empty() {
            return None;
        }
        let site = weights.site?;
        if let Some(choices) = &self.choices {
            assert_eq!(choices.len(), input.rows());
        }
        Some(site)
    }
}
