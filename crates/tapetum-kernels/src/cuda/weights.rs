//! Weights on a card: row-major, with each row padded to whole 16-byte pieces.

use std::sync::Arc;

use half::{bf16, f16};

use super::memory::Buffer;
use super::program::{Values, words};
use super::queue::Queue;
use crate::blocks::Blocks;
use crate::handles::Storage;
use crate::{Code, DType, Error, Tensor, Weights};

/// The terms of a sum come in runs of this many.
pub const RUN: usize = Blocks::MIN_SIZE;

pub struct Codes {
    pub code: Code,
    /// A block is `RUN << block_shift` terms.
    pub block_shift: usize,
    /// A factor and a zero for each block.
    pub scales: Buffer,
    pub order: Option<Buffer>,
}

pub struct Packed {
    pub values: Buffer,
    /// In a row, with the padding.
    pub terms: usize,
    pub codes: Option<Codes>,
    /// In f32, and for a bf16 backend also in that type, since cuBLASLt takes a bias in the type of
    /// its output.
    biases: [Option<Buffer>; 2],
}

impl Packed {
    /// Null if the layer has none.
    pub fn bias(&self, is_narrow: bool) -> Values {
        self.biases[usize::from(is_narrow)]
            .as_ref()
            .map_or(Values::NULL, |bias| Values {
                address: bias.address,
                is_narrow,
            })
    }

    /// `QUANTIZED` in `kernels/quantized.cuh`. `None` for floats.
    pub fn quantized_arguments(&self) -> Option<Vec<u64>> {
        let Codes {
            code,
            block_shift,
            scales,
            ..
        } = self.codes.as_ref()?;
        Some(words![
            self.values.address,
            scales.address,
            *code as usize,
            *block_shift,
            self.terms
        ])
    }

    /// The address of the column of each term, or null if they are the columns as they stand.
    pub fn order(&self) -> u64 {
        self.codes
            .as_ref()
            .and_then(|codes| codes.order.as_ref())
            .map_or(0, |order| order.address)
    }
}

/// A gated layer has all its gates, then all the outputs that they multiply.
pub fn pack(
    queue: &Arc<Queue>,
    dtype: DType,
    parts: &[&Tensor],
    bias: Option<&[f32]>,
    gated: bool,
) -> Result<Weights, Error> {
    let inputs = parts[0].width();
    let rows: usize = parts.iter().map(|part| part.rows()).sum();
    assert!(
        parts.iter().all(|part| part.width() == inputs)
            && bias.is_none_or(|bias| bias.len() >= rows)
    );
    let mut packed = match Blocks::plan(parts) {
        None => pack_floats(queue, dtype, parts, rows)?,
        Some(blocks) => pack_codes(queue, parts, blocks)?,
    };
    if let Some(bias) = bias {
        packed.biases[0] = Some(Buffer::holding(queue, bias.to_vec())?);
        if dtype == DType::Bf16 {
            packed.biases[1] = Some(Buffer::holding(
                queue,
                bias.iter().copied().map(bf16::from_f32).collect(),
            )?);
        }
    }
    let bytes = packed.values.bytes + packed.codes.as_ref().map_or(0, |codes| codes.scales.bytes);
    Ok(Weights {
        inputs,
        outputs: if gated { rows / 2 } else { rows },
        gated,
        bytes,
        storage: Storage::new(packed),
    })
}

fn pack_codes(queue: &Arc<Queue>, parts: &[&Tensor], blocks: Blocks) -> Result<Packed, Error> {
    let mut values = Vec::new();
    let mut scales = Vec::new();
    let rows = parts
        .iter()
        .flat_map(|part| (0..part.rows()).filter_map(|row| Some(part.quantized()?.row(row))));
    for (codes, row_scales) in rows {
        match (blocks.code, blocks.arrange(codes)) {
            (Code::Int4, codes) => {
                values.extend(codes.chunks_exact(2).map(|pair| pair[0] | pair[1] << 4))
            }
            (_, codes) => values.extend_from_slice(&codes),
        }
        let of_blocks = blocks
            .groups
            .iter()
            .map(|&group| row_scales[group as usize]);
        scales.extend(of_blocks.map(|scale| [scale.factor, scale.zero]));
    }
    let terms = blocks.terms();
    let codes = Codes {
        code: blocks.code,
        block_shift: (blocks.size / RUN).ilog2() as usize,
        scales: Buffer::holding(queue, scales)?,
        order: blocks
            .order
            .map(|order| Buffer::holding(queue, order))
            .transpose()?,
    };
    Ok(Packed {
        values: Buffer::holding(queue, values)?,
        terms,
        codes: Some(codes),
        biases: [None, None],
    })
}

fn pack_floats(
    queue: &Arc<Queue>,
    dtype: DType,
    parts: &[&Tensor],
    rows: usize,
) -> Result<Packed, Error> {
    let terms = parts[0].width().next_multiple_of(RUN);
    let values = Buffer::new(queue, rows * terms * dtype.bytes())?;
    let mut to = values.address;
    for &part in parts {
        // A mapped tensor is cloned without a copy, and so goes from its file straight to pinned
        // memory.
        let is_ready = part.width() == terms && part.bytes(dtype).is_some();
        let tensor = if is_ready {
            part.clone()
        } else {
            convert(part, dtype, terms)?
        };
        queue.call(move |executor| {
            executor.write(to, tensor.bytes(dtype).expect("it has that type"))
        })?;
        to += (part.rows() * terms * dtype.bytes()) as u64;
    }
    Ok(Packed {
        values,
        terms,
        codes: None,
        biases: [None, None],
    })
}

/// Rounds to `dtype`, and pads each row to `terms`.
fn convert(tensor: &Tensor, dtype: DType, terms: usize) -> Result<Tensor, Error> {
    let mut converted = Tensor::zeros(dtype, tensor.rows(), terms);
    let mut wide = vec![0.0; terms];
    for (row, out) in converted
        .bytes_mut()
        .chunks_mut(terms * dtype.bytes())
        .enumerate()
    {
        tensor.read_row(row, 0, &mut wide[..tensor.width()]);
        if dtype == DType::F16 && wide.iter().any(|value| value.abs() > f16::MAX.to_f32()) {
            return Err(Error::Device(
                "a weight is too large for float16; give --dtype float32".to_owned(),
            ));
        }
        out.copy_from_slice(Tensor::from_f32(dtype, &wide, terms).bytes_mut());
    }
    Ok(converted)
}
