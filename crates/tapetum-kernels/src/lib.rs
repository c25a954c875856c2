//! The [`Backend`] trait that models are written against, and its implementations.
//!
//! Internal to tapetum: nothing here is a stable API.

mod backend;
mod blocks;
#[allow(unsafe_code)]
pub mod cpu;
#[allow(unsafe_code)]
pub mod cuda;
mod device;
mod draw;
mod error;
mod handles;
mod inputs;
mod quantized;
pub mod reference;
pub mod sampling;
pub mod self_test;
#[allow(unsafe_code)]
mod simd;
mod tensor;

pub use backend::{
    Accelerator, Activation, AdapterRows, Backend, Bounds, Capabilities, ChosenGroups, ClampSpace,
    ClampedLinear, Columns, Convolution, DeltaHeads, DeltaRule, DryRun, Finish, Fused, Heads,
    Indexer, KEPT_DRAWS, LayerTerms, LowRank, MAX_DELTA_HEAD_SIZE, MAX_EXPERTS, MAX_TAPS, Memory,
    Mixture, MixtureSpace, Operations, PackedAdapter, PagedBatch, PagedRun, Placement, Pointwise,
    Router, Segment, Stack, StateSegment, States, ZERO_ROW,
};
pub use device::{Choice, Device};
pub use draw::{Draw, DrawFailure, DrawResult, Drawn, Edits, Filters, Score};
pub use error::Error;
pub use handles::{KvCache, KvShape, Matrix, Norm, NormKind, PAGE_TOKENS, Pending, Weights};
pub use inputs::{BLANK_PATCH, Frequency, PatchFormat, PatchSource, Pixels, Position, Rotary, Tap};
pub use quantized::{Code, Quantized, Scale};
pub use tensor::{DType, Precision, Tensor};
