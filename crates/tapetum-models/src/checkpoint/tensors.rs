//! Where each tensor lies in a checkpoint's safetensors or PyTorch files.
//!
//! Tensors are mapped or read one at a time and dropped once packed, so loading needs little more memory than the result.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path};
use std::rc::Rc;

use anamnesis::{AnamnesisError, ParsedPth, PthDtype};
use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::{Dtype, Metadata};
use tapetum_kernels::{DType, Precision, Tensor};

use super::Checkpoint;

const TORCH_FILE: &str = "pytorch_model.bin";

enum Place {
    Safetensors {
        file: Rc<File>,
        offset: u64,
        bytes: usize,
    },
    /// The file is parsed by a library that runs none of its code.
    Torch { file: Rc<ParsedPth>, index: usize },
    /// For a dry run, in which only types and shapes are known.
    Nowhere,
}

pub struct Stored {
    place: Place,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Stored {
    pub fn has_values(&self) -> bool {
        !matches!(self.place, Place::Nowhere)
    }

    pub fn float_type(&self) -> Result<DType> {
        match self.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::BF16 => Ok(DType::Bf16),
            Dtype::F16 => Ok(DType::F16),
            other => bail!("it is stored as {other}, and only F32, BF16 and F16 are read"),
        }
    }

    pub fn read_into(&self, out: &mut [u8]) -> Result<()> {
        let misfit = || {
            format!(
                "a tensor of {} and shape {:?} is not what the layer needs",
                self.dtype, self.shape
            )
        };
        match &self.place {
            Place::Safetensors {
                file,
                offset,
                bytes,
            } => {
                ensure!(*bytes == out.len(), misfit());
                (&**file).seek(SeekFrom::Start(*offset))?;
                Ok((&**file).read_exact(out)?)
            }
            Place::Torch { file, index } => {
                let tensor = file.tensors()?.swap_remove(*index);
                (tensor.data.len() == out.len())
                    .then(|| out.copy_from_slice(&tensor.data))
                    .with_context(misfit)
            }
            Place::Nowhere => bail!("a dry run reads no values"),
        }
    }

    pub fn floats(&self, rows: usize, width: usize) -> Result<Tensor> {
        let dtype = self.float_type()?;
        if !self.has_values() {
            return Ok(Tensor::shape_only(Precision::Float(dtype), rows, width));
        }
        if let Place::Safetensors {
            file,
            offset,
            bytes,
        } = &self.place
            && *bytes == rows * width * dtype.bytes()
            && offset.is_multiple_of(dtype.bytes() as u64)
        {
            return Ok(Tensor::map(file, *offset, dtype, rows, width)?);
        }
        let mut tensor = Tensor::zeros(dtype, rows, width);
        self.read_into(tensor.bytes_mut()).map(|()| tensor)
    }

    pub fn words(&self, shape: &[usize]) -> Result<Vec<u32>> {
        ensure!(
            self.dtype == Dtype::I32 && self.shape == shape,
            "a tensor is {} {:?}, not I32 {shape:?}",
            self.dtype,
            self.shape
        );
        let mut words = vec![0; shape.iter().product()];
        self.read_into(bytemuck::cast_slice_mut(&mut words))
            .map(|()| words)
    }
}

/// Tensors by their names in the checkpoint. An index gives only the names.
pub struct TensorFiles(pub BTreeMap<String, Option<Stored>>);

impl TensorFiles {
    /// The same names, types and shapes, for a dry run.
    pub fn without_values(&self) -> Self {
        let describe = |stored: &Stored| Stored {
            place: Place::Nowhere,
            dtype: stored.dtype,
            shape: stored.shape.clone(),
        };
        Self(
            self.0
                .iter()
                .map(|(name, stored)| (name.clone(), stored.as_ref().map(describe)))
                .collect(),
        )
    }

    pub fn has_values(&self) -> bool {
        self.0.values().flatten().any(Stored::has_values)
    }

    /// The names in a sharded checkpoint's index, which are known before any weights are downloaded.
    pub fn indexed(
        checkpoint: &Checkpoint,
        stem: &str,
        other_stems: &[String],
    ) -> Result<Option<Self>> {
        let map = shard_map(checkpoint, stem, other_stems)?;
        Ok(map.map(|map| Self(map.into_keys().map(|name| (name, None)).collect())))
    }

    /// `other_stems` are further names that a single file may have.
    pub fn open(checkpoint: &Checkpoint, stem: &str, other_stems: &[String]) -> Result<Self> {
        let files: BTreeSet<String> = match shard_map(checkpoint, stem, other_stems)? {
            Some(map) => map.into_values().collect(),
            None => match single_file(checkpoint, stem, other_stems)? {
                Some(name) => [name].into(),
                None if checkpoint.file(TORCH_FILE)?.is_some() => [TORCH_FILE.to_owned()].into(),
                None => bail!("{} has no {stem}.safetensors", checkpoint.describe()),
            },
        };
        let mut tensors = Self(BTreeMap::new());
        for name in files {
            ensure!(
                is_inside(&name),
                "the index of {} names {name:?}, which is outside the checkpoint",
                checkpoint.name()
            );
            let path = checkpoint
                .file(&name)?
                .with_context(|| format!("{} has no {name}", checkpoint.describe()))?;
            let file = File::open(&path).with_context(|| path.display().to_string())?;
            let added = if name.ends_with(".bin") {
                tensors.add_torch_file(&path)
            } else {
                tensors.add_file(file)
            };
            added.map_err(|error| {
                let problem = match error.downcast_ref() {
                    Some(
                        AnamnesisError::DisallowedGlobal { .. }
                        | AnamnesisError::Unsupported { .. },
                    ) => "is refused; use a checkpoint in safetensors",
                    _ => "is cut short or damaged; download it again",
                };
                error.context(format!("{} {problem}", path.display()))
            })?;
        }
        Ok(tensors)
    }

    fn add_file(&mut self, mut file: File) -> Result<()> {
        let (mut prefix, length) = ([0; 8], file.metadata()?.len());
        file.read_exact(&mut prefix)?;
        let header_length = u64::from_le_bytes(prefix);
        ensure!(
            header_length < length,
            "it does not start with a safetensors header"
        );
        let mut header = Vec::new();
        (&file).take(header_length).read_to_end(&mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header)?;
        let expected = (8 + header_length).saturating_add(metadata.data_len() as u64);
        ensure!(length >= expected, "it has {length} of {expected} bytes");
        let file = Rc::new(file);
        for (name, info) in metadata.tensors() {
            let offset = 8 + header_length + info.data_offsets.0 as u64;
            let place = Place::Safetensors {
                file: Rc::clone(&file),
                offset,
                bytes: info.data_offsets.1 - info.data_offsets.0,
            };
            self.0.insert(
                name,
                Some(Stored {
                    place,
                    dtype: info.dtype,
                    shape: info.shape.clone(),
                }),
            );
        }
        Ok(())
    }

    fn add_torch_file(&mut self, path: &Path) -> Result<()> {
        let file = Rc::new(anamnesis::parse_pth(path)?);
        for (index, info) in file.tensor_info().into_iter().enumerate() {
            let dtype = match info.dtype {
                PthDtype::F32 => Dtype::F32,
                PthDtype::BF16 => Dtype::BF16,
                PthDtype::F16 => Dtype::F16,
                PthDtype::I32 => Dtype::I32,
                PthDtype::I8 => Dtype::I8,
                // No layer reads the others, and one that is ignored may be of any type.
                _ => Dtype::I64,
            };
            self.0.insert(
                info.name,
                Some(Stored {
                    place: Place::Torch {
                        file: Rc::clone(&file),
                        index,
                    },
                    dtype,
                    shape: info.shape,
                }),
            );
        }
        Ok(())
    }

    /// The type of the largest tensor of floats.
    pub fn main_dtype(&self) -> DType {
        let largest = self
            .0
            .values()
            .flatten()
            .filter(|stored| stored.float_type().is_ok())
            .max_by_key(|stored| stored.shape.iter().product::<usize>());
        largest
            .and_then(|stored| stored.float_type().ok())
            .unwrap_or(DType::Bf16)
    }
}

fn is_inside(name: &str) -> bool {
    Path::new(name)
        .components()
        .all(|part| matches!(part, Component::Normal(_)))
}

/// The safetensors file that holds all the weights, downloaded if need be.
fn single_file(
    checkpoint: &Checkpoint,
    stem: &str,
    other_stems: &[String],
) -> Result<Option<String>> {
    let stems = [stem]
        .into_iter()
        .chain(other_stems.iter().map(String::as_str));
    for name in stems.map(|stem| format!("{stem}.safetensors")) {
        if is_inside(&name) && checkpoint.file(&name)?.is_some() {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Tensor names to file names. PyTorch's files count only where there are no safetensors.
fn shard_map(
    checkpoint: &Checkpoint,
    stem: &str,
    other_stems: &[String],
) -> Result<Option<BTreeMap<String, String>>> {
    let mut index = checkpoint.optional_settings(&format!("{stem}.safetensors.index.json"))?;
    if index.is_none() {
        index = checkpoint.optional_settings(&format!("{TORCH_FILE}.index.json"))?;
        if index.is_some() && single_file(checkpoint, stem, other_stems)?.is_some() {
            return Ok(None);
        }
    }
    index.map(|index| index.get("weight_map")).transpose()
}
