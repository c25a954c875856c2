//! What only a device with its own memory and its own queue of work can do.

use super::arguments::Placement;
use crate::Error;
use crate::handles::{Matrix, Pending, Weights};

/// How many tokens of a call to [`Operations::draw`](crate::Operations::draw), from the first on,
/// stay on the device.
pub const KEPT_DRAWS: usize = 1024;

pub trait Accelerator {
    /// The bytes that a model may still take, if it may use `share` of the device's whole memory.
    fn free_memory(&self, share: f64) -> Result<usize, Error>;

    /// Compiles the kernels in parallel, including the attention kernels for heads of these sizes.
    fn compile(&self, head_sizes: &[usize]) -> Result<(), Error>;

    /// Returns a marker that is ready once the device has finished all the work queued so far.
    fn progress(&self) -> Pending<()>;

    /// Row `sources[i]` of `input` goes to row `targets[i]` of `out`. No target is named twice.
    fn copy_rows(
        &self,
        input: &Matrix,
        sources: &[u32],
        targets: &[u32],
        placement: Placement,
        out: &mut Matrix,
    );

    /// Like [`Operations::lookup`](crate::Operations::lookup), for the tokens of the latest draws,
    /// which the host need not have seen yet. `draws` holds their indices in that call. A draw that
    /// failed counts as token 0.
    fn lookup_drawn(&self, table: &Weights, draws: &[u32], scale: f32, out: &mut Matrix);

    /// Whether recordings can be captured as graphs. If not, there is no use in making one.
    fn has_graphs(&self) -> bool;

    /// From here to [`Accelerator::capture`] or [`Accelerator::replay`], operations are recorded
    /// instead of run. Uploads can be recorded, but downloads cannot.
    fn begin_recording(&self);

    /// Ends a recording and keeps it as a graph. What its operations would write is undefined
    /// afterwards.
    fn capture(&self);

    /// Ends a recording and runs it. That takes one graph launch if a captured recording differs
    /// from it only in what it uploads and in the positions and pages of its tokens.
    fn replay(&self);
}
