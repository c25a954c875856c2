//! Weights on a card: row-major, with each row padded to whole 16-byte pieces.

use std::sync::Arc;

use half::{bf16, f16};

use super::libraries::{Address, NULL};
use super::memory::Buffer;
use super::program::{Values, words};
use super::queue::Queue;
use crate::blocks::Blocks;
use crate::handles::Storage;
use crate::{Code, DType, Error, Tensor, Weights};

/// The kernels load this many terms of a sum at a time, so each row is padded to a multiple of it.
pub const PIECE_TERMS: usize = Blocks::MIN_SIZE;

/// What a quantized layer has besides its codes.
pub struct Codes {
    pub code: Code,
    /// A block is `PIECE_TERMS << block_shift` terms.
    pub block_shift: usize,
    /// A factor and a zero for each block.
    pub scales: Buffer,
    /// The column of each term, as in [`Blocks::order`].
    pub order: Option<Buffer>,
}

/// What a [`Weights`] holds on this backend.
pub struct Packed {
    pub values: Buffer,
    /// The number of terms in a row, with the padding.
    pub terms: usize,
    pub codes: Option<Codes>,
    bias_f32: Option<Buffer>,
    /// A bf16 backend keeps this copy too, since cuBLASLt takes a bias in the type of its output.
    bias_bf16: Option<Buffer>,
}

impl Packed {
    fn new(values: Buffer, terms: usize, codes: Option<Codes>) -> Self {
        Self {
            values,
            terms,
            codes,
            bias_f32: None,
            bias_bf16: None,
        }
    }

    /// Its weights, scales, order of terms and f32 bias, as far as it has them.
    pub fn buffers(&self) -> [Option<&Buffer>; 4] {
        let codes = self.codes.as_ref();
        [
            Some(&self.values),
            codes.map(|codes| &codes.scales),
            codes.and_then(|codes| codes.order.as_ref()),
            self.bias_f32.as_ref(),
        ]
    }

    /// The bias in f32 or in bf16. It is null if the layer has none.
    pub fn bias(&self, is_bf16: bool) -> Values {
        let bias = if is_bf16 {
            &self.bias_bf16
        } else {
            &self.bias_f32
        };
        match bias {
            Some(bias) => Values {
                address: bias.address,
                is_bf16,
            },
            None => Values::NULL,
        }
    }

    /// The arguments that `QUANTIZED` declares in `kernels/quantized.cuh`. Returns `None` for float
    /// weights.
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

    /// The address of the column of each term, or null if the terms are the columns in their own
    /// order.
    pub fn order(&self) -> Address {
        self.codes
            .as_ref()
            .and_then(|codes| codes.order.as_ref())
            .map_or(NULL, |order| order.address)
    }
}

/// Uploads a layer. A gated one has all the rows of its gate, then all those of its up projection.
pub fn pack(
    queue: &Arc<Queue>,
    dtype: DType,
    parts: &[&Tensor],
    bias: Option<&[f32]>,
    gated: bool,
) -> Result<Weights, Error> {
    let inputs = parts[0].width();
    let rows: usize = parts.iter().map(|part| part.rows()).sum();
    assert!(parts.iter().all(|part| part.width() == inputs));
    assert!(bias.is_none_or(|bias| bias.len() >= rows));
    let mut packed = match Blocks::plan(parts) {
        None => pack_floats(queue, dtype, parts, rows)?,
        Some(blocks) => pack_codes(queue, parts, blocks)?,
    };
    if let Some(bias) = bias {
        packed.bias_f32 = Some(Buffer::from_vec(queue, bias.to_vec())?);
        if dtype == DType::Bf16 {
            let rounded = bias.iter().copied().map(bf16::from_f32).collect();
            packed.bias_bf16 = Some(Buffer::from_vec(queue, rounded)?);
        }
    }
    let bytes = packed.values.bytes + packed.codes.as_ref().map_or(0, |codes| codes.scales.bytes);
    Ok(Weights {
        inputs,
        outputs: if gated { rows / 2 } else { rows },
        gated,
        bytes,
        site: None,
        storage: Storage::new(packed),
    })
}

fn pack_codes(queue: &Arc<Queue>, parts: &[&Tensor], blocks: Blocks) -> Result<Packed, Error> {
    let mut values = Vec::new();
    let mut scales = Vec::new();
    for part in parts {
        let quantized = part.quantized().expect("the parts have a plan of blocks");
        for row in 0..part.rows() {
            let (codes, row_scales) = quantized.row(row);
            let codes = blocks.arrange(codes);
            if blocks.code == Code::Int4 {
                values.extend(codes.chunks_exact(2).map(|pair| pair[0] | pair[1] << 4));
            } else {
                values.extend_from_slice(&codes);
            }
            for &group in &blocks.groups {
                let scale = row_scales[group as usize];
                scales.push([scale.factor, scale.zero]);
            }
        }
    }
    let terms = blocks.terms();
    let codes = Codes {
        code: blocks.code,
        block_shift: (blocks.size / PIECE_TERMS).ilog2() as usize,
        scales: Buffer::from_vec(queue, scales)?,
        order: match blocks.order {
            Some(order) => Some(Buffer::from_vec(queue, order)?),
            None => None,
        },
    };
    let values = Buffer::from_vec(queue, values)?;
    Ok(Packed::new(values, terms, Some(codes)))
}

fn pack_floats(
    queue: &Arc<Queue>,
    dtype: DType,
    parts: &[&Tensor],
    rows: usize,
) -> Result<Packed, Error> {
    let terms = parts[0].width().next_multiple_of(PIECE_TERMS);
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
    Ok(Packed::new(values, terms, None))
}

/// Rounds to `dtype`, and pads each row to `terms`.
fn convert(tensor: &Tensor, dtype: DType, terms: usize) -> Result<Tensor, Error> {
    let mut converted = Tensor::zeros(dtype, tensor.rows(), terms);
    let mut wide = vec![0.0; terms];
    let out_rows = converted.bytes_mut().chunks_mut(terms * dtype.bytes());
    for (row, out) in out_rows.enumerate() {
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
