//! Scoped, shape-checked loading of tensors onto a backend.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use tapetum_kernels::{Backend, DType, Matrix, Norm, Tensor, Weights};

use super::TensorFiles;
use crate::Footprint;
use crate::block::NormConfig;

/// How a family spells its tensors.
#[derive(Clone, Debug)]
pub struct TensorNames {
    /// The weights files' name, before `.safetensors`.
    pub stem: &'static str,
    /// Other spellings of a prefix, and ours. Each is tried once, in order.
    pub prefixes: Vec<(&'static str, &'static str)>,
    /// Parts of the names, in our spelling, of tensors that a checkpoint may ship and the model never uses.
    pub ignored: Vec<String>,
}

impl TensorNames {
    pub fn new(prefixes: &[(&'static str, &'static str)]) -> Self {
        // Older `transformers` saved these two, which are computed from the settings.
        let ignored = ["rotary_emb.inv_freq", "embeddings.position_ids"].map(String::from).into();
        Self { stem: "model", prefixes: prefixes.to_vec(), ignored }
    }

    pub fn ignoring(mut self, parts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.ignored.extend(parts.into_iter().map(Into::into));
        self
    }

    fn ours(&self, name: &str) -> String {
        let respell = |name: String, (theirs, ours): &(&str, &str)| match name.strip_prefix(theirs) {
            Some(rest) => format!("{ours}{rest}"),
            None => name,
        };
        self.prefixes.iter().fold(name.to_owned(), respell)
    }
}

/// One pass over a checkpoint. A rehearsal checks names and shapes and sums the memory, but reads and packs nothing.
pub struct Reading<'a> {
    backend: &'a dyn Backend,
    files: &'a TensorFiles,
    names: &'a TensorNames,
    rehearsal: bool,
    /// Our spelling to the checkpoint's.
    spellings: BTreeMap<String, &'a str>,
    used: RefCell<BTreeSet<String>>,
    footprint: Cell<Footprint>,
}

impl<'a> Reading<'a> {
    pub fn new(backend: &'a dyn Backend, files: &'a TensorFiles, names: &'a TensorNames, rehearsal: bool) -> Self {
        let spellings = files.0.keys().map(|name| (names.ours(name), name.as_str())).collect();
        Self { backend, files, names, rehearsal, spellings, used: RefCell::default(), footprint: Cell::default() }
    }

    pub fn loader(&self) -> Loader<'_> {
        Loader { reading: self, prefix: String::new() }
    }

    /// A name that the checkpoint lacks, with the prefix that it gives the most similar name that it has.
    fn their_spelling(&self, name: &str) -> String {
        let shared = |other: &str| other.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
        let Some((ours, theirs)) = self.spellings.iter().max_by_key(|(ours, _)| shared(ours)) else {
            return name.to_owned();
        };
        let kept: usize =
            ours.chars().rev().zip(theirs.chars().rev()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
        match name.strip_prefix(&ours[..ours.len() - kept]).filter(|_| shared(ours) > name.find('.').unwrap_or(0)) {
            Some(rest) => format!("{}{rest}", &theirs[..theirs.len() - kept]),
            None => name.to_owned(),
        }
    }

    /// A tensor that nothing asked for means that the checkpoint computes something that we do not.
    pub fn finish(&self) -> Result<Footprint> {
        let used = self.used.borrow();
        let is_known = |name: &str| used.contains(name) || self.names.ignored.iter().any(|part| name.contains(part));
        let unknown: Vec<_> =
            self.spellings.iter().filter(|(ours, _)| !is_known(ours)).map(|(_, theirs)| theirs).collect();
        match unknown[..] {
            [] => Ok(self.footprint.get()),
            [name] => bail!("the checkpoint has a tensor that this family does not use: {name}"),
            [name, ..] => {
                bail!("the checkpoint has {} tensors that this family does not use, such as {name}", unknown.len())
            }
        }
    }
}

#[derive(Clone)]
pub struct Loader<'a> {
    reading: &'a Reading<'a>,
    prefix: String,
}

impl Loader<'_> {
    /// The tensors under `scope`.
    pub fn at(&self, scope: impl std::fmt::Display) -> Self {
        Self { reading: self.reading, prefix: format!("{}{scope}.", self.prefix) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.reading.spellings.contains_key(&format!("{}{name}", self.prefix))
    }

    /// The first axis becomes the rows and the others the width; a vector is one row.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let ours = format!("{}{name}", self.prefix);
        let theirs = *self
            .reading
            .spellings
            .get(&ours)
            .with_context(|| format!("the checkpoint has no tensor {}", self.reading.their_spelling(&ours)))?;
        self.reading.used.borrow_mut().insert(ours);
        let rows = if shape.len() > 1 { shape[0] } else { 1 };
        let width = shape.iter().product::<usize>() / rows;
        let Some(stored) = &self.reading.files.0[theirs] else { return Ok(Tensor::zeros(DType::Bf16, rows, width)) };
        ensure!(stored.shape == shape, "tensor {theirs} has shape {:?}, but the settings give {shape:?}", stored.shape);
        // Zeros that are never touched take no memory.
        let tensor = if self.reading.rehearsal {
            stored.dtype().map(|dtype| Tensor::zeros(dtype, rows, width))
        } else {
            stored.read(rows, width)
        };
        tensor.with_context(|| format!("could not read tensor {theirs}"))
    }

    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.tensor(name, shape)?.to_f32())
    }

    /// The biases of layers that are packed as one, each with its number of outputs.
    pub fn biases(&self, layers: &[(&str, usize)], present: bool) -> Result<Option<Vec<f32>>> {
        let biases = layers.iter().map(|&(name, outputs)| self.at(name).values("bias", &[outputs]));
        present.then(|| Ok(biases.collect::<Result<Vec<_>>>()?.concat())).transpose()
    }

    pub fn linear(&self, name: &str, outputs: usize, inputs: usize, bias: bool) -> Result<Weights> {
        let weight = self.at(name).tensor("weight", &[outputs, inputs])?;
        self.pack(&[&weight], self.biases(&[(name, outputs)], bias)?.as_deref())
    }

    /// A layer with no bias, each of whose outputs is multiplied by its scale.
    pub fn scaled_linear(&self, name: &str, scales: &[f32], inputs: usize) -> Result<Weights> {
        let mut values = self.at(name).values("weight", &[scales.len(), inputs])?;
        values
            .chunks_mut(inputs)
            .zip(scales)
            .for_each(|(row, scale)| row.iter_mut().for_each(|weight| *weight *= scale));
        self.pack(&[&Tensor::from_f32(DType::F32, &values, inputs)], None)
    }

    pub fn pack(&self, parts: &[&Tensor], bias: Option<&[f32]>) -> Result<Weights> {
        self.packed(parts, |backend| backend.pack(parts, bias))
    }

    pub fn pack_gated(&self, gate: &Tensor, up: &Tensor, bias: Option<&[f32]>) -> Result<Weights> {
        self.packed(&[gate, up], |backend| backend.pack_gated(gate, up, bias))
    }

    fn packed(
        &self,
        parts: &[&Tensor],
        pack: impl FnOnce(&dyn Backend) -> Result<Weights, tapetum_kernels::Error>,
    ) -> Result<Weights> {
        let backend = self.reading.backend;
        let bytes = |part: &&Tensor| part.rows() * part.width() * part.dtype().bytes().min(backend.dtype().bytes());
        self.reading
            .footprint
            .update(|so_far| Footprint { weights: so_far.weights + parts.iter().map(bytes).sum::<usize>(), ..so_far });
        Ok(if self.reading.rehearsal {
            backend.pack(&[&Tensor::zeros(DType::Bf16, 1, 1)], None)
        } else {
            pack(backend)
        }?)
    }

    /// Room for activations.
    pub fn matrix(&self, capacity: usize) -> Result<Matrix> {
        self.reading.footprint.update(|so_far| Footprint { workspace: so_far.workspace + 4 * capacity, ..so_far });
        Ok(self.reading.backend.matrix(if self.reading.rehearsal { 0 } else { capacity })?)
    }

    pub fn constant(&self, values: &[f32], width: usize) -> Result<Matrix> {
        let mut matrix = self.matrix(values.len())?;
        if !self.reading.rehearsal {
            self.reading.backend.upload(values, width, &mut matrix);
        }
        Ok(matrix)
    }

    /// `shape` is `[width]`, or `[heads, size]` where each head has its own weights.
    pub fn norm(&self, name: &str, shape: &[usize], config: NormConfig) -> Result<Norm> {
        let (scope, width) = (self.at(name), shape[shape.len() - 1]);
        let scale: Vec<f32> =
            scope.values("weight", shape)?.iter().map(|weight| weight + config.weight_offset).collect();
        let shift = config.has_bias().then(|| self.constant(&scope.values("bias", shape)?, width)).transpose()?;
        Ok(Norm { kind: config.kind, epsilon: config.epsilon, scale: self.constant(&scale, width)?, shift })
    }
}
