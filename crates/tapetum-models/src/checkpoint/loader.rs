//! Loads tensors onto a backend by scoped name, checks their shapes, and counts the memory that they take.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tapetum_kernels::{
    Backend, Code, DType, Heads, Matrix, Memory, Precision, Stack, Tensor, Weights,
};

use super::catalog::{TensorCatalog, TensorScope};
use super::quantized::{self, Quantization, Scheme, StackEntry};
use super::sites::{Origin, Site};
use super::stored::Stored;
use crate::Footprint;

/// One rank's pass over a checkpoint, which is either the real load or a dry run.
pub struct LoadPass<'a> {
    backend: &'a Arc<dyn Backend>,
    /// The backend's own memory, or a dry run of it.
    memory: &'a dyn Memory,
    catalog: &'a TensorCatalog<'a>,
    scheme: &'a Scheme,
    quantization: Quantization,
    footprint: RefCell<Footprint>,
    heads: RefCell<Vec<Heads>>,
    sites: RefCell<Vec<Site>>,
}

impl<'a> LoadPass<'a> {
    pub fn new(
        backend: &'a Arc<dyn Backend>,
        memory: &'a dyn Memory,
        catalog: &'a TensorCatalog<'a>,
        scheme: &'a Scheme,
        quantization: Quantization,
    ) -> Self {
        Self {
            backend,
            memory,
            catalog,
            scheme,
            quantization,
            footprint: RefCell::default(),
            heads: RefCell::default(),
            sites: RefCell::default(),
        }
    }

    pub fn loader(&self) -> Loader<'_> {
        Loader {
            pass: self,
            scope: self.catalog.root(),
            code: None,
            byte_inputs: false,
        }
    }

    pub fn footprint(&self) -> Footprint {
        *self.footprint.borrow()
    }

    /// Returns the head shape of each attention that has been loaded.
    pub fn heads(&self) -> Vec<Heads> {
        self.heads.borrow().clone()
    }

    /// Returns how many of the layers so far adapters may change.
    pub fn site_count(&self) -> usize {
        self.sites.borrow().len()
    }

    pub fn take_sites(&self) -> Vec<Site> {
        self.sites.take()
    }
}

/// What model code loads its weights and reserves its workspace through.
#[derive(Clone)]
pub struct Loader<'a> {
    pass: &'a LoadPass<'a>,
    scope: TensorScope<'a>,
    /// Layers of floats are quantized to this before they are packed.
    code: Option<Code>,
    byte_inputs: bool,
}

impl Loader<'_> {
    /// Returns a loader of the tensors under `component`.
    pub fn at(&self, component: impl std::fmt::Display) -> Self {
        Self {
            scope: self.scope.at(component),
            ..*self
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.scope.has(name)
    }

    /// Returns a loader that quantizes layers of floats to `code` as it packs them.
    pub fn quantizing(&self, code: Option<Code>) -> Self {
        Self {
            code,
            ..self.clone()
        }
    }

    /// Lets the layers that are quantized take 8-bit inputs too. That suits a vision tower, but in a decoder outliers
    /// would nearly double the error.
    pub fn with_byte_inputs(self) -> Self {
        Self {
            byte_inputs: true,
            ..self
        }
    }

    /// Returns what `--quantization` asks for in each part of the model.
    pub fn quantization(&self) -> Quantization {
        self.pass.quantization
    }

    pub fn backend(&self) -> Arc<dyn Backend> {
        Arc::clone(self.pass.backend)
    }

    /// Reads a tensor of `shape` as a matrix. A linear layer's `weight` may be stored quantized.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        if name == "weight"
            && let &[outputs, inputs] = shape
            && quantized::is_quantized(&self.scope)
        {
            return quantized::read_layer(&self.scope, self.pass.scheme, outputs, inputs);
        }
        // A vector is one row, and a batch of one matrix is that matrix. Further axes are flattened into the width.
        let rows = match *shape {
            [] | [_] => 1,
            [1, rows, _] | [rows, _, ..] => rows,
        };
        let width = shape.iter().product::<usize>() / rows;
        self.read_floats(name, shape, rows, width, |stored| {
            stored.floats(rows, width)
        })
    }

    /// Reads one layer of a stack, as `[outputs, inputs]`. The stack may be stored in fp8.
    pub fn stacked(&self, name: &str, entry: StackEntry) -> Result<Tensor> {
        if self.has(&quantized::stack_scales(name)) {
            return quantized::read_stacked_layer(&self.scope, self.pass.scheme, name, entry);
        }
        let read = |rows, width| {
            self.read_floats(name, &[entry.count, rows, width], rows, width, |stored| {
                stored.entry(entry.index)?.floats(rows, width)
            })
        };
        if entry.is_transposed {
            Ok(read(entry.inputs, entry.outputs)?.transposed())
        } else {
            read(entry.outputs, entry.inputs)
        }
    }

    /// Checks a tensor's shape, and has `read` make a matrix of `[rows, width]` from it.
    fn read_floats(
        &self,
        name: &str,
        shape: &[usize],
        rows: usize,
        width: usize,
        read: impl FnOnce(&Stored) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Some(stored) = self.scope.get(name)? else {
            return Ok(Tensor::shape_only(
                Precision::Float(DType::Bf16),
                rows,
                width,
            ));
        };
        let stored_name = self.scope.stored_name(name)?;
        ensure!(
            stored.shape == shape,
            "tensor {stored_name} has shape {:?}, but the settings give {shape:?}",
            stored.shape
        );
        read(stored).with_context(|| format!("could not read tensor {stored_name}"))
    }

    /// Returns `None` if only the tensor's name is known, from an index.
    pub fn stored_shape(&self, name: &str) -> Result<Option<&[usize]>> {
        Ok(self.scope.get(name)?.map(|stored| &stored.shape[..]))
    }

    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.tensor(name, shape)?.to_f32())
    }

    /// Joins the biases of layers that are packed as one. Each layer is given by its name and its number of outputs.
    pub fn biases(&self, layers: &[(&str, usize)], has_bias: bool) -> Result<Option<Vec<f32>>> {
        // GPTQ's tools give every layer a bias, of zeros where it had none.
        let has_gptq_bias = |&(name, _): &(&str, usize)| {
            let layer = self.at(name);
            layer.has("qweight") && layer.has("bias")
        };
        if !has_bias && !layers.iter().all(has_gptq_bias) {
            return Ok(None);
        }
        let mut biases = Vec::new();
        for &(name, outputs) in layers {
            biases.extend(self.at(name).values("bias", &[outputs])?);
        }
        Ok(Some(biases))
    }

    pub fn linear(
        &self,
        name: &str,
        outputs: usize,
        inputs: usize,
        has_bias: bool,
    ) -> Result<Weights> {
        self.fused(&[(name, outputs)], inputs, has_bias)
    }

    /// Loads layers that run as one product. Each is given by its name and its number of outputs.
    pub fn fused(
        &self,
        layers: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Result<Weights> {
        let mut parts = Vec::new();
        let mut origins = Vec::new();
        for &(name, outputs) in layers {
            parts.push(self.at(name).tensor("weight", &[outputs, inputs])?);
            origins.push(self.origin(name, outputs, inputs));
        }
        let bias = self.biases(layers, has_bias)?;
        Ok(self.adaptable(self.pack_all(&parts, bias.as_deref())?, origins))
    }

    /// Describes the whole of a stored layer, for [`Self::adaptable`].
    pub fn origin(&self, name: &str, outputs: usize, inputs: usize) -> Origin {
        Origin::whole(self.scope.at(name).canonical(""), outputs, inputs)
    }

    /// Lets adapters change a layer, whose outputs come from `origins` in their order. An adapter that has a tensor
    /// for any other layer is refused.
    pub fn adaptable(&self, weights: Weights, origins: Vec<Origin>) -> Weights {
        let mut sites = self.pass.sites.borrow_mut();
        sites.push(Site {
            origins,
            gates: weights.is_gated().then_some(weights.outputs()),
        });
        weights.at_site(sites.len() - 1)
    }

    /// Loads a layer that is stored as one tensor of shape `[inputs, outputs]`.
    pub fn transposed(&self, name: &str, outputs: usize, inputs: usize) -> Result<Weights> {
        let stored = self.tensor(name, &[inputs, outputs])?;
        self.pack(&stored.transposed(), None)
    }

    /// Packs a layer of shape `[outputs, inputs]` in the backend's own layout.
    pub fn pack(&self, weights: &Tensor, bias: Option<&[f32]>) -> Result<Weights> {
        self.pack_all(std::slice::from_ref(weights), bias)
    }

    /// Packs layers of one width as a single layer, which has their outputs in order.
    pub fn pack_all(&self, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Weights> {
        let parts: Vec<&Tensor> = parts.iter().collect();
        self.pack_with(&parts, |memory, parts| memory.pack(parts, bias))
    }

    pub fn pack_gated(&self, gate: &Tensor, up: &Tensor, bias: Option<&[f32]>) -> Result<Weights> {
        self.pack_with(&[gate, up], |memory, parts| {
            memory.pack_gated(parts[0], parts[1], bias)
        })
    }

    /// Quantizes the parts if this loader does so, packs them, and counts their memory.
    fn pack_with(
        &self,
        parts: &[&Tensor],
        pack: impl FnOnce(&dyn Memory, &[&Tensor]) -> Result<Weights, tapetum_kernels::Error>,
    ) -> Result<Weights> {
        let quantized: Vec<Tensor>;
        let parts = match self.code {
            Some(code) => {
                quantized = parts.iter().map(|part| self.quantize(part, code)).collect();
                quantized.iter().collect()
            }
            None => parts.to_vec(),
        };
        let stays_quantized = Tensor::can_stay_quantized(&parts);
        let has_codes = parts
            .iter()
            .any(|part| matches!(part.precision(), Precision::Codes(..)));
        let is_dequantized = has_codes && !stays_quantized;
        if is_dequantized && self.pass.catalog.has_values() {
            tracing::warn!(
                "layers of {} that run as one are not quantized alike, so they are kept as floats",
                self.scope.describe()
            );
        }
        let memory = self.pass.memory;
        let weights = pack(memory, &parts)?;

        let precision = if is_dequantized {
            Precision::Float(DType::F32)
        } else {
            parts[0].precision()
        };
        let rows: usize = parts.iter().map(|part| part.rows()).sum();
        let width = parts[0].width();
        let mut footprint = self.pass.footprint.borrow_mut();
        footprint.weights += memory.packed_bytes(&Tensor::shape_only(precision, rows, width));
        if stays_quantized {
            let [packed_bytes, bytes_in_16_bits] = &mut footprint.quantized;
            *packed_bytes += weights.bytes();
            *bytes_in_16_bits += 2 * rows * width;
        }
        Ok(weights)
    }

    /// Joins one layer of each expert of a mixture. A mixture adds no adapter's terms.
    pub fn stack(&self, layers: Vec<Weights>) -> Result<Stack> {
        for site in layers.iter().filter_map(Weights::site) {
            self.pass.sites.borrow_mut()[site] = Site::default();
        }
        Ok(self.pass.memory.stack(layers)?)
    }

    fn quantize(&self, part: &Tensor, code: Code) -> Tensor {
        let quantized = part.quantize(code);
        if self.byte_inputs {
            quantized.with_byte_inputs()
        } else {
            quantized
        }
    }

    /// Records that the model attends with these heads, so that their kernels are compiled and tested at start-up.
    pub fn register_attention(&self, heads: Heads) {
        self.pass.heads.borrow_mut().push(heads);
    }

    /// Reserves room for `capacity` values in f32.
    pub fn matrix(&self, capacity: usize) -> Result<Matrix> {
        self.pass.footprint.borrow_mut().workspace += size_of::<f32>() * capacity;
        Ok(self.pass.memory.matrix(capacity)?)
    }

    /// Reserves room for `capacity` values that may be rounded to 16 bits. See [`Memory::activations`].
    pub fn activations(&self, capacity: usize) -> Result<Matrix> {
        let memory = self.pass.memory;
        self.pass.footprint.borrow_mut().workspace += memory.activation_dtype().bytes() * capacity;
        Ok(memory.activations(capacity)?)
    }

    /// Uploads values that never change, as a matrix in f32.
    pub fn constant(&self, values: &[f32], width: usize) -> Result<Matrix> {
        let mut matrix = self.matrix(values.len())?;
        self.pass.memory.upload(values, width, &mut matrix);
        Ok(matrix)
    }
}
