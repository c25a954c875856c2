//! Memory that gives another's sizes but reserves nothing, so that a model can be measured before
//! it is loaded.

use super::memory::Memory;
use crate::handles::{KvCache, KvShape, Matrix, Storage, Weights};
use crate::{DType, Error, Tensor};

/// The buffers that it returns have shapes but no contents, so no operation can take them.
pub struct DryRun<'a>(pub &'a dyn Memory);

fn shape_only_weights(inputs: usize, outputs: usize, gated: bool) -> Weights {
    Weights {
        inputs,
        outputs,
        gated,
        bytes: 0,
        site: None,
        storage: Storage::new(()),
    }
}

impl Memory for DryRun<'_> {
    fn matrix(&self, capacity: usize) -> Result<Matrix, Error> {
        Ok(Matrix::new(capacity, Storage::new(())))
    }

    fn activation_dtype(&self) -> DType {
        self.0.activation_dtype()
    }

    fn packed_bytes(&self, tensor: &Tensor) -> usize {
        self.0.packed_bytes(tensor)
    }

    fn pack(&self, parts: &[&Tensor], _bias: Option<&[f32]>) -> Result<Weights, Error> {
        let outputs = parts.iter().map(|part| part.rows()).sum();
        Ok(shape_only_weights(parts[0].width(), outputs, false))
    }

    fn pack_gated(
        &self,
        gate: &Tensor,
        _up: &Tensor,
        _bias: Option<&[f32]>,
    ) -> Result<Weights, Error> {
        Ok(shape_only_weights(gate.width(), gate.rows(), true))
    }

    fn kv_page_bytes(&self, shape: KvShape) -> usize {
        self.0.kv_page_bytes(shape)
    }

    fn kv_cache(&self, shape: KvShape, pages: usize) -> Result<KvCache, Error> {
        Ok(KvCache {
            shape,
            pages,
            storage: Storage::new(()),
        })
    }

    fn upload(&self, values: &[f32], width: usize, out: &mut Matrix) {
        out.reshape(values.len() / width, width);
    }
}
