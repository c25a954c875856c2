//! Weights on the host, as a checkpoint stores them.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    Bf16,
    F16,
}

impl DType {
    pub fn bytes(self) -> usize {
        if self == DType::F32 { 4 } else { 2 }
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            DType::F32 => "float32",
            DType::Bf16 => "bfloat16",
            DType::F16 => "float16",
        })
    }
}

/// A row-major `[rows, width]` matrix. For a linear layer, a row is one output.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    rows: usize,
    width: usize,
    /// Words, so that the values are aligned for every type.
    words: Vec<u32>,
}

impl Tensor {
    pub fn zeros(dtype: DType, rows: usize, width: usize) -> Self {
        Self { dtype, rows, width, words: vec![0; (rows * width * dtype.bytes()).div_ceil(4)] }
    }

    /// Rounds `values` to `dtype`.
    pub fn from_f32(dtype: DType, values: &[f32], width: usize) -> Self {
        let mut tensor = Self::zeros(dtype, values.len() / width, width);
        match dtype {
            DType::F32 => tensor.bytes_mut().copy_from_slice(bytemuck::cast_slice(values)),
            DType::Bf16 => bytemuck::cast_slice_mut::<u8, bf16>(tensor.bytes_mut()).convert_from_f32_slice(values),
            DType::F16 => bytemuck::cast_slice_mut::<u8, f16>(tensor.bytes_mut()).convert_from_f32_slice(values),
        }
        tensor
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.rows * self.width * self.dtype.bytes()]
    }

    pub fn row_bytes(&self, row: usize) -> &[u8] {
        let length = self.width * self.dtype.bytes();
        &bytemuck::cast_slice(&self.words)[row * length..][..length]
    }

    /// Widens `out.len()` values of a row, from column `first` on.
    pub fn read_row(&self, row: usize, first: usize, out: &mut [f32]) {
        let bytes = &self.row_bytes(row)[first * self.dtype.bytes()..][..out.len() * self.dtype.bytes()];
        match self.dtype {
            DType::F32 => out.copy_from_slice(bytemuck::cast_slice(bytes)),
            DType::Bf16 => bytemuck::cast_slice::<u8, bf16>(bytes).convert_to_f32_slice(out),
            DType::F16 => bytemuck::cast_slice::<u8, f16>(bytes).convert_to_f32_slice(out),
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.width];
        for (row, out) in values.chunks_exact_mut(self.width).enumerate() {
            self.read_row(row, 0, out);
        }
        values
    }

    /// A tensor of the given rows, in the given order.
    pub fn select_rows(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let rows: Vec<usize> = rows.into_iter().collect();
        let mut selected = Self::zeros(self.dtype, rows.len(), self.width);
        let length = self.width * self.dtype.bytes();
        for (out, row) in selected.bytes_mut().chunks_exact_mut(length).zip(rows) {
            out.copy_from_slice(self.row_bytes(row));
        }
        selected
    }
}
