//! What only a device with its own memory and its own queue of work can do.

use super::arguments::Placement;
use crate::Error;
use crate::handles::{Matrix, Pending, Weights};

/// How many tokens of a call to [`Operations::draw`](crate::Operations::draw), from the first on, stay on the device.
pub const KEPT_DRAWS: usize = 1024;

pub trait Accelerator {
    /// The bytes that a model may still take, if it may use `share` of the device's whole memory.
    fn free_memory(&self, share: f64) -> Result<usize, Error>;

    /// Compiles the kernels side by side, with those of attention for heads of these sizes.
    fn compile(&self, head_sizes: &[usize]) -> Result<(), Error>;

    /// Is ready once the device has done all that has been asked of it so far.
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

    /// Like [`Operations::lookup`](crate::Operations::lookup), for the tokens of the latest draws, which the host need not
    /// have seen yet. `draws` holds their places in that call. A draw that failed counts as token 0.
    fn lookup_drawn(&self, table: &Weights, draws: &[u32], scale: f32, out: &mut Matrix);

    /// False if no recording can become a graph, so that there is no use in making one.
    fn has_graphs(&self) -> bool;

    /// From here to [`Accelerator::capture`] or [`Accelerator::replay`], operations are kept instead of run. Uploads
    /// are among what can be kept, and downloads are not.
    fn begin_recording(&self);

    /// Ends a recording and keeps it as a graph. What its operations would write is undefined afterwards.
    fn capture(&self);

    /// Ends a recording and runs it. That takes one launch if a captured one differs from it only in what it uploads
    /// and in the positions and pages of its tokens.
    fn replay(&self);
}
