//! One tensor as it lies in a safetensors or PyTorch file.
//!
//! Tensors are mapped or read one at a time and dropped once packed, so loading needs little more memory than the
//! result.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::rc::Rc;

use anamnesis::ParsedPth;
use anyhow::{Result, bail, ensure};
use safetensors::tensor::Dtype;
use tapetum_kernels::{DType, Precision, Tensor};

pub enum Place {
    Safetensors {
        file: Rc<File>,
        offset: u64,
        bytes: usize,
    },
    /// The file is parsed by a library that runs none of its code.
    Torch { file: Rc<ParsedPth>, index: usize },
    /// A dry run knows only types and shapes.
    Nowhere,
}

pub struct Stored {
    pub place: Place,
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

    /// Copies the tensor's bytes to `out`, which must have their length.
    pub fn read_into(&self, out: &mut [u8]) -> Result<()> {
        match &self.place {
            Place::Safetensors {
                file,
                offset,
                bytes,
            } => {
                self.check_length(*bytes, out.len())?;
                let mut file: &File = file;
                file.seek(SeekFrom::Start(*offset))?;
                file.read_exact(out)?;
            }
            Place::Torch { file, index } => {
                let tensor = file.tensors()?.swap_remove(*index);
                self.check_length(tensor.data.len(), out.len())?;
                out.copy_from_slice(&tensor.data);
            }
            Place::Nowhere => bail!("a dry run reads no values"),
        }
        Ok(())
    }

    fn check_length(&self, stored_bytes: usize, needed_bytes: usize) -> Result<()> {
        ensure!(
            stored_bytes == needed_bytes,
            "a tensor of {} and shape {:?} is not what the layer needs",
            self.dtype,
            self.shape
        );
        Ok(())
    }

    /// Returns one entry along the tensor's first axis.
    pub fn entry(&self, index: usize) -> Result<Self> {
        let place = match &self.place {
            Place::Safetensors {
                file,
                offset,
                bytes,
            } => {
                let bytes = bytes / self.shape[0];
                Place::Safetensors {
                    file: Rc::clone(file),
                    offset: offset + (index * bytes) as u64,
                    bytes,
                }
            }
            Place::Torch { .. } => bail!("stacked tensors are read only from safetensors files"),
            Place::Nowhere => Place::Nowhere,
        };
        Ok(Self {
            place,
            dtype: self.dtype,
            shape: self.shape[1..].to_vec(),
        })
    }

    /// Maps the tensor from its file if it is aligned there, and otherwise reads it.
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
        self.read_into(tensor.bytes_mut())?;
        Ok(tensor)
    }

    /// Reads a tensor of 32-bit words, in which quantized checkpoints pack their codes.
    pub fn words(&self, shape: &[usize]) -> Result<Vec<u32>> {
        ensure!(
            self.dtype == Dtype::I32 && self.shape == shape,
            "a tensor is {} {:?}, not I32 {shape:?}",
            self.dtype,
            self.shape
        );
        let mut words = vec![0; shape.iter().product()];
        self.read_into(bytemuck::cast_slice_mut(&mut words))?;
        Ok(words)
    }
}
