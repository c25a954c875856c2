//! Where each tensor lies in a checkpoint's safetensors files.
//!
//! Tensors are read one at a time and dropped once packed, so loading needs little more memory than the result.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::{Dtype, Metadata};
use tapetum_kernels::{DType, Tensor};

use super::Checkpoint;

pub struct Stored {
    file: Rc<File>,
    offset: u64,
    dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Stored {
    pub fn dtype(&self) -> Result<DType> {
        match self.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::BF16 => Ok(DType::Bf16),
            Dtype::F16 => Ok(DType::F16),
            other => bail!("it is stored as {other}, and only F32, BF16 and F16 are read"),
        }
    }

    pub fn read(&self, rows: usize, width: usize) -> Result<Tensor> {
        let (mut file, mut tensor) = (&*self.file, Tensor::zeros(self.dtype()?, rows, width));
        file.seek(SeekFrom::Start(self.offset))?;
        file.read_exact(tensor.bytes_mut())?;
        Ok(tensor)
    }
}

/// Tensors by their names in the checkpoint. An index gives only the names.
pub struct TensorFiles(pub BTreeMap<String, Option<Stored>>);

impl TensorFiles {
    /// The names in a sharded checkpoint's index, which are known before any weights are downloaded.
    pub fn indexed(checkpoint: &Checkpoint, stem: &str) -> Result<Option<Self>> {
        Ok(shard_map(checkpoint, stem)?.map(|map| Self(map.into_keys().map(|name| (name, None)).collect())))
    }

    pub fn open(checkpoint: &Checkpoint, stem: &str) -> Result<Self> {
        let files: BTreeSet<String> = match shard_map(checkpoint, stem)? {
            Some(map) => map.into_values().collect(),
            None => [format!("{stem}.safetensors")].into(),
        };
        let mut tensors = Self(BTreeMap::new());
        for name in files {
            let inside = Path::new(&name).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(inside, "the index of {} names {name:?}, which is outside the checkpoint", checkpoint.name());
            let path = checkpoint.file(&name)?.with_context(|| format!("{} has no {name}", checkpoint.describe()))?;
            let damaged = || format!("{} is cut short or damaged; download it again", path.display());
            tensors.add_file(File::open(&path).with_context(|| path.display().to_string())?).with_context(damaged)?;
        }
        Ok(tensors)
    }

    fn add_file(&mut self, mut file: File) -> Result<()> {
        let (mut prefix, length) = ([0; 8], file.metadata()?.len());
        file.read_exact(&mut prefix)?;
        let header_length = u64::from_le_bytes(prefix);
        ensure!(header_length < length, "it does not start with a safetensors header");
        let mut header = Vec::new();
        (&file).take(header_length).read_to_end(&mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header)?;
        let expected = (8 + header_length).saturating_add(metadata.data_len() as u64);
        ensure!(length >= expected, "it has {length} of {expected} bytes");
        let file = Rc::new(file);
        for (name, info) in metadata.tensors() {
            let offset = 8 + header_length + info.data_offsets.0 as u64;
            self.0.insert(
                name,
                Some(Stored { file: Rc::clone(&file), offset, dtype: info.dtype, shape: info.shape.clone() }),
            );
        }
        Ok(())
    }

    /// The type of the largest tensor.
    pub fn main_dtype(&self) -> DType {
        let largest = self.0.values().flatten().max_by_key(|stored| stored.shape.iter().product::<usize>());
        largest.and_then(|stored| stored.dtype().ok()).unwrap_or(DType::Bf16)
    }
}

/// Tensor names to file names.
fn shard_map(checkpoint: &Checkpoint, stem: &str) -> Result<Option<BTreeMap<String, String>>> {
    checkpoint
        .optional_settings(&format!("{stem}.safetensors.index.json"))?
        .map(|index| index.get("weight_map"))
        .transpose()
}
