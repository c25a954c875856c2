//! What a device offers to models, by job: memory, operations, and sums across ranks.

mod accelerator;
mod adapters;
mod arguments;
mod clamped;
mod dry_run;
mod experts;
mod memory;
mod operations;
mod recurrent;
mod sparse;

use std::sync::Arc;

pub use self::accelerator::{Accelerator, KEPT_DRAWS};
pub(crate) use self::adapters::NO_ADAPTER;
pub use self::adapters::{AdapterRows, LayerTerms, LowRank, PackedAdapter};
pub use self::arguments::{
    Activation, ChosenGroups, Columns, Finish, Fused, Heads, PagedBatch, PagedRun, Placement,
    Pointwise, Segment, ZERO_ROW,
};
pub use self::clamped::{Bounds, ClampSpace, ClampedLinear};
pub use self::dry_run::DryRun;
pub use self::experts::{MAX_EXPERTS, Mixture, MixtureSpace, Router, Stack};
pub use self::memory::Memory;
pub use self::operations::Operations;
pub(crate) use self::operations::clamp_in_passes;
pub use self::recurrent::{
    Convolution, DeltaHeads, DeltaRule, MAX_DELTA_HEAD_SIZE, MAX_TAPS, StateSegment, States,
};
pub use self::sparse::Indexer;
use crate::handles::Matrix;
use crate::{DType, Error};

/// What the engine must know of a device to keep it busy, and to keep its promises.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Whether it works through a queue of its own, while the host does something else.
    pub is_asynchronous: bool,
    /// Whether a row's result has the same bits whatever shares its batch.
    pub is_batch_invariant: bool,
    /// Up to this many rows, a product is bound by reading the weights, so more rows add little
    /// time.
    pub memory_bound_rows: usize,
    /// Whether both sides of a product are rounded to 16-bit integers, with a scale for each block.
    pub rounds_to_integers: bool,
}

/// One rank of a device.
pub trait Backend: Memory + Operations + std::any::Any + Send + Sync {
    /// The device and kernels in use, for the log.
    fn describe(&self) -> String;

    /// The type of the KV cache, and the widest that weights are kept in.
    fn dtype(&self) -> DType;

    fn capabilities(&self) -> Capabilities;

    /// What only a device with its own memory can do. `None` for the CPU.
    fn accelerator(&self) -> Option<&dyn Accelerator> {
        None
    }

    /// Packs an adapter, which has an entry for each [site](crate::Weights::at_site). It may be
    /// called while another thread computes.
    fn pack_adapter(&self, layers: &[LayerTerms]) -> Result<PackedAdapter, Error>;

    /// Returns this same rank, with the same memory and queue of work, whose linear layers add
    /// these adapters' terms in place of any that its own do.
    fn with_adapters(&self, adapters: AdapterRows) -> Arc<dyn Backend>;

    /// Replaces each part with the sum of all. There is one from each rank of this backend's
    /// device, in order.
    fn all_reduce(&self, parts: &mut [(&dyn Backend, &mut Matrix)]);
}
