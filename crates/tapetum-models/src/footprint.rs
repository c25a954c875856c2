//! How much work a model must have room for, and how much memory that takes.

use tapetum_kernels::Heads;

use crate::AdaptableLayers;

/// The limits that the workspace is sized for.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The most tokens in one step, over all its sequences.
    pub step_tokens: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The most sequences in one step.
    pub sequences: usize,
    /// Whether a layer for multi-token prediction is loaded, if the checkpoint has one.
    pub drafts: bool,
}

/// How many pages of each pool, and how many slots for recurrent states, sequences may have.
#[derive(Clone, Copy, Debug)]
pub struct CacheSize {
    pub pages: usize,
    /// It is 0 for a model without a pool for sliding windows.
    pub sliding_pages: usize,
    pub state_slots: usize,
}

/// The memory that a model takes on one rank, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub weights: usize,
    /// What is set aside for adapters. A dry run leaves it at 0.
    pub adapters: usize,
    pub workspace: usize,
    /// The size of one page of the KV cache, in the layers that keep all their tokens.
    pub page: usize,
    /// Its size in the layers with a sliding window.
    pub sliding_page: usize,
    /// The size of one slot for recurrent states. It is 0 for a model that has none.
    pub state: usize,
    /// The size of the quantized layers alone: as they are packed, and as they would be in 16 bits.
    pub quantized: [usize; 2],
}

/// What a dry run finds that a model will need, before any weight is read.
pub struct Needs {
    /// There is one footprint for each rank.
    pub footprints: Vec<Footprint>,
    /// The head shape of each attention in the model.
    pub heads: Vec<Heads>,
    pub layers: AdaptableLayers,
}
