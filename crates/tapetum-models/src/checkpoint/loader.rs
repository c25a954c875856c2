//! Scoped, shape-checked loading of tensors onto a backend.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tapetum_kernels::{
    Backend, Code, DType, Heads, Matrix, Memory, Norm, Precision, Tensor, Weights,
};

use super::tensors::Stored;
use super::{Quantization, Scheme, TensorFiles, quantized};
use crate::block::NormConfig;
use crate::{Footprint, ModelSpec};

/// How a family spells its tensors.
#[derive(Clone, Debug)]
pub struct TensorNames {
    /// The weights files' name, before `.safetensors`.
    pub stem: &'static str,
    /// Other spellings of a prefix, and ours. Each is tried once, in order.
    pub prefixes: Vec<(&'static str, &'static str)>,
    /// The same, for parts anywhere in a name.
    pub infixes: &'static [(&'static str, &'static str)],
    /// Parts of the names, in our spelling, of tensors that a checkpoint may ship and the model never uses.
    pub ignored: Vec<String>,
}

impl TensorNames {
    pub fn new(prefixes: &[(&'static str, &'static str)]) -> Self {
        // Older `transformers` saved these two, which are computed from the settings.
        let ignored = ["rotary_emb.inv_freq", "embeddings.position_ids"]
            .map(String::from)
            .into();
        Self {
            stem: "model",
            prefixes: prefixes.to_vec(),
            infixes: &[],
            ignored,
        }
    }

    pub fn ignoring(mut self, parts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.ignored.extend(parts.into_iter().map(Into::into));
        self
    }

    fn ours(&self, name: &str) -> String {
        let respell = |name: String, (theirs, ours): &(&str, &str)| match name.strip_prefix(theirs)
        {
            Some(rest) => format!("{ours}{rest}"),
            None => name,
        };
        let name = self.prefixes.iter().fold(name.to_owned(), respell);
        self.infixes
            .iter()
            .fold(name, |name, (theirs, ours)| name.replace(theirs, ours))
    }
}

/// One pass over a checkpoint, which checks its tensors' names and shapes and sums the memory that they take.
pub struct Reading<'a> {
    backend: &'a Arc<dyn Backend>,
    /// The backend's own, or a dry run of it.
    memory: &'a dyn Memory,
    files: &'a TensorFiles,
    names: &'a TensorNames,
    scheme: &'a Scheme,
    quantization: Quantization,
    /// Our spelling to the checkpoint's.
    spellings: BTreeMap<String, &'a str>,
    used: RefCell<BTreeSet<String>>,
    footprint: Cell<Footprint>,
    heads: RefCell<Vec<Heads>>,
}

impl<'a> Reading<'a> {
    pub fn new(
        backend: &'a Arc<dyn Backend>,
        memory: &'a dyn Memory,
        files: &'a TensorFiles,
        spec: &'a ModelSpec,
        quantization: Quantization,
    ) -> Self {
        let names = &spec.family.names;
        let spellings = files
            .0
            .keys()
            .map(|name| (names.ours(name), name.as_str()))
            .collect();
        Self {
            backend,
            memory,
            files,
            names,
            scheme: &spec.scheme,
            quantization,
            spellings,
            used: RefCell::default(),
            footprint: Cell::default(),
            heads: RefCell::default(),
        }
    }

    pub fn loader(&self) -> Loader<'_> {
        Loader {
            reading: self,
            prefix: String::new(),
            code: None,
            byte_inputs: false,
        }
    }

    /// A name that the checkpoint lacks, with the prefix that it gives the most similar name that it has.
    fn their_spelling(&self, name: &str) -> String {
        let shared = |other: &str| {
            other
                .bytes()
                .zip(name.bytes())
                .take_while(|(a, b)| a == b)
                .count()
        };
        let Some((ours, theirs)) = self.spellings.iter().max_by_key(|(ours, _)| shared(ours))
        else {
            return name.to_owned();
        };
        let kept: usize = ours
            .chars()
            .rev()
            .zip(theirs.chars().rev())
            .take_while(|(a, b)| a == b)
            .map(|(a, _)| a.len_utf8())
            .sum();
        match name
            .strip_prefix(&ours[..ours.len() - kept])
            .filter(|_| shared(ours) > name.find('.').unwrap_or(0))
        {
            Some(rest) => format!("{}{rest}", &theirs[..theirs.len() - kept]),
            None => name.to_owned(),
        }
    }

    pub fn footprint(&self) -> Footprint {
        self.footprint.get()
    }

    /// Those of each attention in the model.
    pub fn heads(&self) -> Vec<Heads> {
        self.heads.borrow().clone()
    }

    /// A tensor that nothing asked for means that the checkpoint computes something that we do not.
    pub fn check_all_used(&self) -> Result<()> {
        let used = self.used.borrow();
        let for_quantizing = quantized::UNUSED_TENSORS
            .into_iter()
            .filter(|_| self.scheme.method.is_some());
        let ignored: Vec<&str> = self
            .names
            .ignored
            .iter()
            .map(String::as_str)
            .chain(for_quantizing)
            .collect();
        let is_known =
            |name: &str| used.contains(name) || ignored.iter().any(|part| name.contains(part));
        let unknown: Vec<_> = self
            .spellings
            .iter()
            .filter(|(ours, _)| !is_known(ours))
            .map(|(_, theirs)| theirs)
            .collect();
        match unknown[..] {
            [] => Ok(()),
            [name] => bail!("the checkpoint has a tensor that this family does not use: {name}"),
            [name, ..] => {
                bail!(
                    "the checkpoint has {} tensors that this family does not use, such as {name}",
                    unknown.len()
                )
            }
        }
    }
}

#[derive(Clone)]
pub struct Loader<'a> {
    reading: &'a Reading<'a>,
    prefix: String,
    code: Option<Code>,
    byte_inputs: bool,
}

impl Loader<'_> {
    /// The tensors under `scope`.
    pub fn at(&self, scope: impl std::fmt::Display) -> Self {
        Self {
            prefix: format!("{}{scope}.", self.prefix),
            ..*self
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.reading
            .spellings
            .contains_key(&format!("{}{name}", self.prefix))
    }

    /// Layers of floats that are packed through the result are first rounded to `code`.
    pub fn quantizing(&self, code: Option<Code>) -> Self {
        Self {
            code,
            ..self.clone()
        }
    }

    /// Their inputs may have 8 bits too. That suits a tower; in a decoder, outliers would nearly double the error.
    pub fn with_byte_inputs(self) -> Self {
        Self {
            byte_inputs: true,
            ..self
        }
    }

    pub fn options(&self) -> Quantization {
        self.reading.quantization
    }

    pub fn backend(&self) -> Arc<dyn Backend> {
        Arc::clone(self.reading.backend)
    }

    pub(super) fn scope(&self) -> String {
        self.reading
            .their_spelling(self.prefix.trim_end_matches('.'))
    }

    /// Marks a tensor as used. `None` if only its name is known, from an index.
    pub(super) fn stored(&self, name: &str) -> Result<Option<&Stored>> {
        let ours = format!("{}{name}", self.prefix);
        let theirs = self.reading.spellings.get(&ours);
        let theirs = *theirs.with_context(|| {
            format!(
                "the checkpoint has no tensor {}",
                self.reading.their_spelling(&ours)
            )
        })?;
        self.reading.used.borrow_mut().insert(ours);
        Ok(self.reading.files.0[theirs].as_ref())
    }

    /// The first axis, but for a batch of one, becomes the rows and the others the width; a vector is one row. A `weight` may be quantized.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        if let ("weight", &[outputs, inputs], true) = (name, shape, quantized::is_quantized(self)) {
            return quantized::read_layer(self, self.reading.scheme, outputs, inputs);
        }
        let axes = if let [1, rest @ ..] = shape
            && rest.len() == 2
        {
            rest
        } else {
            shape
        };
        let rows = if axes.len() > 1 { axes[0] } else { 1 };
        let width = shape.iter().product::<usize>() / rows;
        let Some(stored) = self.stored(name)? else {
            return Ok(Tensor::shape_only(
                Precision::Float(DType::Bf16),
                rows,
                width,
            ));
        };
        let theirs = self.reading.spellings[&format!("{}{name}", self.prefix)];
        ensure!(
            stored.shape == shape,
            "tensor {theirs} has shape {:?}, but the settings give {shape:?}",
            stored.shape
        );
        stored
            .floats(rows, width)
            .with_context(|| format!("could not read tensor {theirs}"))
    }

    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.tensor(name, shape)?.to_f32())
    }

    /// The biases of layers that are packed as one, each with its number of outputs.
    pub fn biases(&self, layers: &[(&str, usize)], present: bool) -> Result<Option<Vec<f32>>> {
        // GPTQ's tools give every layer a bias, of zeros where it had none.
        let present = present
            || layers
                .iter()
                .all(|(name, _)| self.at(name).has("qweight") && self.at(name).has("bias"));
        let biases = layers
            .iter()
            .map(|&(name, outputs)| self.at(name).values("bias", &[outputs]));
        present
            .then(|| Ok(biases.collect::<Result<Vec<_>>>()?.concat()))
            .transpose()
    }

    pub fn linear(&self, name: &str, outputs: usize, inputs: usize, bias: bool) -> Result<Weights> {
        self.fused(&[(name, outputs)], inputs, bias)
    }

    /// Layers that run as one, each with its number of outputs.
    pub fn fused(&self, layers: &[(&str, usize)], inputs: usize, bias: bool) -> Result<Weights> {
        let parts = layers
            .iter()
            .map(|&(name, outputs)| self.at(name).tensor("weight", &[outputs, inputs]));
        let parts: Vec<Tensor> = parts.collect::<Result<_>>()?;
        self.pack(
            &parts.iter().collect::<Vec<_>>(),
            self.biases(layers, bias)?.as_deref(),
        )
    }

    /// A layer that is one tensor, with a row for each input.
    pub fn transposed(&self, name: &str, outputs: usize, inputs: usize) -> Result<Weights> {
        let stored = self.tensor(name, &[inputs, outputs])?;
        let values = stored.to_f32();
        let by_output: Vec<f32> = (0..values.len())
            .map(|at| values[at % inputs * outputs + at / inputs])
            .collect();
        self.pack(
            &[&Tensor::from_f32(stored.dtype(), &by_output, inputs)],
            None,
        )
    }

    pub fn pack(&self, parts: &[&Tensor], bias: Option<&[f32]>) -> Result<Weights> {
        self.packed(parts, |memory, parts| memory.pack(parts, bias))
    }

    pub fn pack_gated(&self, gate: &Tensor, up: &Tensor, bias: Option<&[f32]>) -> Result<Weights> {
        self.packed(&[gate, up], |memory, parts| {
            memory.pack_gated(parts[0], parts[1], bias)
        })
    }

    fn packed(
        &self,
        parts: &[&Tensor],
        pack: impl FnOnce(&dyn Memory, &[&Tensor]) -> Result<Weights, tapetum_kernels::Error>,
    ) -> Result<Weights> {
        let Reading {
            memory, footprint, ..
        } = self.reading;
        let round = |part: &Tensor, code| match part.quantize(code) {
            rounded if self.byte_inputs => rounded.with_byte_inputs(),
            rounded => rounded,
        };
        let rounded: Option<Vec<Tensor>> = self
            .code
            .map(|code| parts.iter().map(|part| round(part, code)).collect());
        let parts = rounded
            .as_ref()
            .map_or_else(|| parts.to_vec(), |rounded| rounded.iter().collect());
        let is_quantized = Tensor::can_stay_quantized(&parts);
        let rows: usize = parts.iter().map(|part| part.rows()).sum();
        let is_mixed = !is_quantized
            && parts
                .iter()
                .any(|part| matches!(part.precision(), Precision::Codes(..)));
        if is_mixed && self.reading.files.has_values() {
            tracing::warn!(
                "layers of {} that run as one are not quantized alike, so they are kept as floats",
                self.scope()
            );
        }
        let weights = pack(*memory, &parts)?;
        let precision = if is_mixed {
            Precision::Float(DType::F32)
        } else {
            parts[0].precision()
        };
        let mut so_far = footprint.get();
        so_far.weights +=
            memory.packed_bytes(&Tensor::shape_only(precision, rows, parts[0].width()));
        if is_quantized {
            so_far.quantized = [
                so_far.quantized[0] + weights.bytes(),
                so_far.quantized[1] + 2 * rows * parts[0].width(),
            ];
        }
        footprint.set(so_far);
        Ok(weights)
    }

    /// Notes that the model attends with these heads, so that their kernels are compiled and tested at start-up.
    pub fn attending_with(&self, heads: Heads) -> Heads {
        self.reading.heads.borrow_mut().push(heads);
        heads
    }

    fn count_workspace(&self, bytes: usize) {
        self.reading.footprint.update(|so_far| Footprint {
            workspace: so_far.workspace + bytes,
            ..so_far
        });
    }

    /// Room for values in f32.
    pub fn matrix(&self, capacity: usize) -> Result<Matrix> {
        self.count_workspace(4 * capacity);
        Ok(self.reading.memory.matrix(capacity)?)
    }

    /// Room for values that may be rounded to 16 bits. See [`Memory::activations`].
    pub fn activations(&self, capacity: usize) -> Result<Matrix> {
        let memory = self.reading.memory;
        self.count_workspace(memory.activation_dtype().bytes() * capacity);
        Ok(memory.activations(capacity)?)
    }

    pub fn constant(&self, values: &[f32], width: usize) -> Result<Matrix> {
        let mut matrix = self.matrix(values.len())?;
        self.reading.memory.upload(values, width, &mut matrix);
        Ok(matrix)
    }

    pub fn norm(&self, name: &str, shape: &[usize], config: NormConfig) -> Result<Norm> {
        self.norm_rows(name, shape, 0..1, config)
    }

    /// Some heads' part of a norm of shape `[heads, size]`, in which each head has its own weights.
    pub fn norm_rows(
        &self,
        name: &str,
        shape: &[usize],
        rows: Range<usize>,
        config: NormConfig,
    ) -> Result<Norm> {
        let (scope, width) = (self.at(name), shape[shape.len() - 1]);
        let values = |name| {
            anyhow::Ok(
                scope
                    .tensor(name, shape)?
                    .select_rows(rows.clone())
                    .to_f32(),
            )
        };
        let scale: Vec<f32> = values("weight")?
            .iter()
            .map(|weight| weight + config.weight_offset)
            .collect();
        let shift = config
            .has_bias()
            .then(|| self.constant(&values("bias")?, width))
            .transpose()?;
        Ok(Norm {
            kind: config.kind,
            epsilon: config.epsilon,
            scale: self.constant(&scale, width)?,
            shift,
        })
    }
}
