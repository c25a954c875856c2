//! Finds a checkpoint's weights files, and lists the tensors in them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path};
use std::rc::Rc;

use anamnesis::{AnamnesisError, PthDtype};
use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::{Dtype, Metadata};
use tapetum_kernels::DType;

use super::files::Checkpoint;
use super::stored::{Place, Stored};

const TORCH_FILE: &str = "pytorch_model.bin";

/// Tensors by their names in the checkpoint. An index gives only the names, so its entries are `None`.
pub struct TensorFiles(BTreeMap<String, Option<Stored>>);

impl TensorFiles {
    /// Reads the names in a sharded checkpoint's index, which are known before any weights are downloaded.
    pub fn indexed(
        checkpoint: &Checkpoint,
        stem: &str,
        other_stems: &[String],
    ) -> Result<Option<Self>> {
        let Some(shards) = shard_map(checkpoint, stem, other_stems)? else {
            return Ok(None);
        };
        let names = shards.into_keys().map(|name| (name, None));
        Ok(Some(Self(names.collect())))
    }

    /// Reads the headers of all the weights files. `other_stems` are further names that a single file may have.
    pub fn open(checkpoint: &Checkpoint, stem: &str, other_stems: &[String]) -> Result<Self> {
        let mut tensors = Self(BTreeMap::new());
        for name in file_names(checkpoint, stem, other_stems)? {
            ensure!(
                is_inside(&name),
                "the index of {} names {name:?}, which is outside the checkpoint",
                checkpoint.name()
            );
            let path = checkpoint
                .file(&name)?
                .with_context(|| format!("{} has no {name}", checkpoint.describe()))?;
            tensors.0.extend(Self::open_one(&name, &path)?.0);
        }
        Ok(tensors)
    }

    /// Reads the header of the file at `path`, whose `name` in its checkpoint tells its format.
    pub fn open_one(name: &str, path: &Path) -> Result<Self> {
        let mut tensors = Self(BTreeMap::new());
        let file = File::open(path).with_context(|| path.display().to_string())?;
        let added = if name.ends_with(".bin") {
            tensors.add_torch_file(path)
        } else {
            tensors.add_safetensors_file(file)
        };
        added.map_err(|error| with_advice(error, path))?;
        Ok(tensors)
    }

    fn add_safetensors_file(&mut self, mut file: File) -> Result<()> {
        // The file has the header's length in 8 bytes, then the header in JSON, then the data.
        let length = file.metadata()?.len();
        let mut prefix = [0; 8];
        file.read_exact(&mut prefix)?;
        let header_length = u64::from_le_bytes(prefix);
        ensure!(
            header_length < length,
            "it does not start with a safetensors header"
        );
        let mut header = Vec::new();
        (&file).take(header_length).read_to_end(&mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header)?;
        let data_start = 8 + header_length;
        let expected = data_start.saturating_add(metadata.data_len() as u64);
        ensure!(length >= expected, "it has {length} of {expected} bytes");

        let file = Rc::new(file);
        for (name, info) in metadata.tensors() {
            let (start, end) = info.data_offsets;
            let place = Place::Safetensors {
                file: Rc::clone(&file),
                offset: data_start + start as u64,
                bytes: end - start,
            };
            let stored = Stored {
                place,
                dtype: info.dtype,
                shape: info.shape.clone(),
            };
            self.0.insert(name, Some(stored));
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
            let place = Place::Torch {
                file: Rc::clone(&file),
                index,
            };
            let stored = Stored {
                place,
                dtype,
                shape: info.shape,
            };
            self.0.insert(info.name, Some(stored));
        }
        Ok(())
    }

    /// Returns the same names, types and shapes, for a dry run.
    pub fn without_values(&self) -> Self {
        let mut tensors = BTreeMap::new();
        for (name, stored) in &self.0 {
            let described = stored.as_ref().map(|stored| Stored {
                place: Place::Nowhere,
                dtype: stored.dtype,
                shape: stored.shape.clone(),
            });
            tensors.insert(name.clone(), described);
        }
        Self(tensors)
    }

    pub fn has_values(&self) -> bool {
        self.0.values().flatten().any(Stored::has_values)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.0.get(name)?.as_ref()
    }

    /// Like [`Self::get`], but also returns the name as this list holds it.
    pub fn entry(&self, name: &str) -> Option<(&str, &Stored)> {
        let (name, stored) = self.0.get_key_value(name)?;
        Some((name, stored.as_ref()?))
    }

    /// Returns the type of the largest tensor of floats.
    pub fn main_dtype(&self) -> DType {
        let tensors = self.0.values().flatten();
        let largest = tensors
            .filter(|stored| stored.float_type().is_ok())
            .max_by_key(|stored| stored.shape.iter().product::<usize>());
        largest
            .and_then(|stored| stored.float_type().ok())
            .unwrap_or(DType::Bf16)
    }
}

fn with_advice(error: anyhow::Error, path: &Path) -> anyhow::Error {
    let advice = match error.downcast_ref() {
        Some(AnamnesisError::DisallowedGlobal { .. } | AnamnesisError::Unsupported { .. }) => {
            "is refused; use a checkpoint in safetensors"
        }
        _ => "is cut short or damaged; download it again",
    };
    error.context(format!("{} {advice}", path.display()))
}

fn file_names(
    checkpoint: &Checkpoint,
    stem: &str,
    other_stems: &[String],
) -> Result<BTreeSet<String>> {
    if let Some(shards) = shard_map(checkpoint, stem, other_stems)? {
        return Ok(shards.into_values().collect());
    }
    if let Some(name) = single_file(checkpoint, stem, other_stems)? {
        return Ok([name].into());
    }
    if checkpoint.file(TORCH_FILE)?.is_some() {
        return Ok([TORCH_FILE.to_owned()].into());
    }
    bail!("{} has no {stem}.safetensors", checkpoint.describe())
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

/// Returns the file of each tensor, if there is an index. PyTorch's files count only where there are no safetensors.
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
