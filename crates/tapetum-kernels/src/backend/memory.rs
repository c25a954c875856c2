//! A device's memory: reserving it, packing weights into it, and copying to and from it.

use super::experts::Stack;
use crate::handles::{KvCache, KvShape, Matrix, Weights};
use crate::{DType, Error, Tensor};

/// All that loading a model needs of a device.
pub trait Memory {
    /// Reserves room for `capacity` values in f32.
    fn matrix(&self, capacity: usize) -> Result<Matrix, Error>;

    /// The type of [`Memory::activations`].
    fn activation_dtype(&self) -> DType {
        DType::F32
    }

    /// Reserves room for values that only pass between two operations, and so may be rounded as a
    /// product's inputs are. Every operation takes either kind of matrix.
    fn activations(&self, capacity: usize) -> Result<Matrix, Error> {
        self.matrix(capacity)
    }

    /// Estimates the bytes that a tensor will take once it is packed.
    fn packed_bytes(&self, tensor: &Tensor) -> usize;

    /// Packs `parts` as one layer whose outputs are their rows, one part after another.
    fn pack(&self, parts: &[&Tensor], bias: Option<&[f32]>) -> Result<Weights, Error>;

    /// Packs both halves of a gated layer. `bias` holds the gate's, then the up projection's.
    fn pack_gated(
        &self,
        gate: &Tensor,
        up: &Tensor,
        bias: Option<&[f32]>,
    ) -> Result<Weights, Error>;

    /// Joins one layer of each expert of a mixture. That takes no more memory than they have.
    fn stack(&self, layers: Vec<Weights>) -> Result<Stack, Error> {
        Ok(Stack::plain(layers))
    }

    /// The bytes of one page of the KV cache, over all layers.
    fn kv_page_bytes(&self, shape: KvShape) -> usize;

    fn kv_cache(&self, shape: KvShape, pages: usize) -> Result<KvCache, Error>;

    /// Copies rows of `width` values from the host, and sets the shape of `out`.
    fn upload(&self, values: &[f32], width: usize, out: &mut Matrix);
}
