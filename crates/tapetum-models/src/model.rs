//! A model's weights on a backend.

use std::sync::Arc;

use anyhow::Result;
use tapetum_kernels::{Backend, DType};

use crate::checkpoint::{Reading, TensorFiles};
use crate::{Decoder, Encoder, ModelSpec};

/// What the workspace must hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub step_tokens: usize,
    pub context: usize,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub weights: usize,
    pub workspace: usize,
}

pub struct Model {
    pub backend: Arc<dyn Backend>,
    pub decoder: Decoder,
    pub encoder: Option<Box<dyn Encoder>>,
}

impl Model {
    /// Checks the tensor names in a sharded checkpoint's index, which needs no weights. False if it has no index.
    pub fn check_index(spec: &ModelSpec, backend: Arc<dyn Backend>) -> Result<bool> {
        let Some(index) = TensorFiles::indexed(&spec.checkpoint, spec.family.names.stem)? else { return Ok(false) };
        Self::read(spec, &index, backend, Capacity { step_tokens: 1, context: 1 }, true).map(|_| true)
    }

    /// Downloads the weights if need be. `backend_for` is given the type that they are stored in. Once every name and
    /// shape has been checked, and before any weight is read, `plan` sees what memory they will take, and may refuse.
    pub fn load<Plan>(
        spec: &ModelSpec,
        capacity: Capacity,
        backend_for: impl Fn(DType) -> Arc<dyn Backend>,
        plan: impl FnOnce(&dyn Backend, Footprint) -> Result<Plan>,
    ) -> Result<(Self, Plan)> {
        Self::check_index(spec, backend_for(DType::Bf16))?;
        let files = TensorFiles::open(&spec.checkpoint, spec.family.names.stem)?;
        let rehearsal = backend_for(files.main_dtype());
        let (_, footprint) = Self::read(spec, &files, Arc::clone(&rehearsal), capacity, true)?;
        let plan = plan(&*rehearsal, footprint)?;
        Ok((Self::read(spec, &files, backend_for(files.main_dtype()), capacity, false)?.0, plan))
    }

    fn read(
        spec: &ModelSpec,
        files: &TensorFiles,
        backend: Arc<dyn Backend>,
        capacity: Capacity,
        rehearsal: bool,
    ) -> Result<(Self, Footprint)> {
        let reading = Reading::new(&*backend, files, &spec.family.names, rehearsal);
        let decoder = Decoder::load(Arc::clone(&backend), &reading.loader(), spec.decoder(), capacity.step_tokens)?;
        let encoder = spec.vision().map(|vision| vision.load(&reading.loader(), capacity.context)).transpose()?;
        let footprint = reading.finish()?;
        Ok((Self { backend, decoder, encoder }, footprint))
    }
}
