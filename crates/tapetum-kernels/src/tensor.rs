//! Weights on the host, as a checkpoint stores them.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use memmap2::{Mmap, MmapOptions};

use crate::{Code, Quantized};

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

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Float(DType),
    /// The tensor is quantized, and this many weights share a scale.
    Codes(Code, usize),
}

#[derive(Clone)]
enum Bytes {
    /// The bytes are held as words, so that they are aligned for every type.
    Owned(Vec<u32>),
    Mapped(Arc<Mmap>),
}

#[derive(Clone)]
enum Values {
    Floats(DType, Bytes),
    Codes(Quantized),
    /// The tensor reads as zeros and takes no memory, for a dry run of loading.
    ShapeOnly(Precision),
}

/// A row-major `[rows, width]` matrix. For a linear layer, a row is one output.
#[derive(Clone)]
pub struct Tensor {
    rows: usize,
    width: usize,
    values: Values,
}

/// Transposes rows of `width` values, each of `BYTES`. It goes through a few rows at a time, whose
/// cache lines then serve many columns.
fn transpose<const BYTES: usize>(source: &[u8], width: usize, target: &mut [u8]) {
    const BAND_ROWS: usize = 32;
    let (source, _) = source.as_chunks::<BYTES>();
    let (target, _) = target.as_chunks_mut::<BYTES>();
    let rows = source.len() / width;
    for (band, first_row) in source
        .chunks(BAND_ROWS * width)
        .zip((0..).step_by(BAND_ROWS))
    {
        for (column, target) in target.chunks_mut(rows).enumerate() {
            for (target, row) in target[first_row..].iter_mut().zip(band.chunks_exact(width)) {
                *target = row[column];
            }
        }
    }
}

impl From<Quantized> for Tensor {
    fn from(quantized: Quantized) -> Self {
        let width = quantized.groups.len();
        let rows = quantized.scales.len() / quantized.group_count;
        assert_eq!(quantized.codes.len(), rows * width);
        Self {
            rows,
            width,
            values: Values::Codes(quantized),
        }
    }
}

impl Tensor {
    pub fn zeros(dtype: DType, rows: usize, width: usize) -> Self {
        let words = vec![0; (rows * width * dtype.bytes()).div_ceil(4)];
        Self {
            rows,
            width,
            values: Values::Floats(dtype, Bytes::Owned(words)),
        }
    }

    /// Maps the values at `offset` in a file, without a copy. They must be aligned, and lie within
    /// the file.
    #[allow(unsafe_code)]
    pub fn map(
        file: &File,
        offset: u64,
        dtype: DType,
        rows: usize,
        width: usize,
    ) -> std::io::Result<Self> {
        assert!(offset.is_multiple_of(dtype.bytes() as u64));
        // SAFETY: any bytes are valid floats. The mapping lasts only until the tensor is packed,
        // and a checkpoint must not be overwritten while it loads.
        let mapping = unsafe {
            MmapOptions::new()
                .offset(offset)
                .len(rows * width * dtype.bytes())
                .populate()
                .map(file)?
        };
        Ok(Self {
            rows,
            width,
            values: Values::Floats(dtype, Bytes::Mapped(Arc::new(mapping))),
        })
    }

    pub fn shape_only(precision: Precision, rows: usize, width: usize) -> Self {
        Self {
            rows,
            width,
            values: Values::ShapeOnly(precision),
        }
    }

    /// Rounds `values` to `dtype`.
    pub fn from_f32(dtype: DType, values: &[f32], width: usize) -> Self {
        let mut tensor = Self::zeros(dtype, values.len() / width, width);
        let bytes = tensor.bytes_mut();
        match dtype {
            DType::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
            DType::Bf16 => {
                bytemuck::cast_slice_mut::<u8, bf16>(bytes).convert_from_f32_slice(values)
            }
            DType::F16 => bytemuck::cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(values),
        }
        tensor
    }

    pub fn precision(&self) -> Precision {
        match &self.values {
            Values::Floats(dtype, _) => Precision::Float(*dtype),
            Values::Codes(quantized) => {
                Precision::Codes(quantized.code, self.width.div_ceil(quantized.group_count))
            }
            Values::ShapeOnly(precision) => *precision,
        }
    }

    /// The narrowest type that holds the values exactly.
    pub fn dtype(&self) -> DType {
        if let Precision::Float(dtype) = self.precision() {
            dtype
        } else {
            DType::F32
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn quantized(&self) -> Option<&Quantized> {
        if let Values::Codes(quantized) = &self.values {
            Some(quantized)
        } else {
            None
        }
    }

    /// Whether parts that are packed as one layer keep their codes. Otherwise they are packed as
    /// floats.
    pub fn can_stay_quantized(parts: &[&Tensor]) -> bool {
        let first = parts[0];
        let is_like_first = |part: &Tensor| match (part.quantized(), first.quantized()) {
            (Some(part), Some(first)) => part.code == first.code && part.groups == first.groups,
            // In a dry run there are no codes, so only the precisions can be compared.
            _ => {
                matches!(part.precision(), Precision::Codes(..))
                    && part.precision() == first.precision()
            }
        };
        parts.iter().all(|part| is_like_first(part))
    }

    /// Rounds to the nearest codes.
    pub fn quantize(&self, code: Code) -> Self {
        if matches!(self.values, Values::ShapeOnly(_)) {
            let precision = Precision::Codes(code, code.group_at_load(self.width));
            return Self::shape_only(precision, self.rows, self.width);
        }
        let read_row = |row, out: &mut [f32]| self.read_row(row, 0, out);
        Quantized::round(code, self.rows, self.width, read_row).into()
    }

    /// Lets the inputs of its products be rounded to 8 bits, if its codes are 8-bit integers.
    pub fn with_byte_inputs(mut self) -> Self {
        if let Values::Codes(quantized) = &mut self.values {
            quantized.byte_inputs = quantized.code == Code::Int8;
        }
        self
    }

    /// The bytes of a tensor from [`Tensor::zeros`]. Panics for one that is mapped or quantized.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let Values::Floats(dtype, Bytes::Owned(words)) = &mut self.values else {
            panic!("the tensor owns no floats")
        };
        &mut bytemuck::cast_slice_mut(words)[..self.rows * self.width * dtype.bytes()]
    }

    /// Returns `None` unless the tensor holds floats of type `wanted`.
    pub(crate) fn bytes(&self, wanted: DType) -> Option<&[u8]> {
        let Values::Floats(dtype, bytes) = &self.values else {
            return None;
        };
        let bytes: &[u8] = match bytes {
            Bytes::Owned(words) => bytemuck::cast_slice(words),
            Bytes::Mapped(mapping) => mapping,
        };
        (*dtype == wanted).then(|| &bytes[..self.rows * self.width * wanted.bytes()])
    }

    pub(crate) fn row_bytes(&self, row: usize, wanted: DType) -> Option<&[u8]> {
        let length = self.width * wanted.bytes();
        Some(&self.bytes(wanted)?[row * length..][..length])
    }

    /// Widens `out.len()` values of a row, from column `first` on.
    pub fn read_row(&self, row: usize, first: usize, out: &mut [f32]) {
        let dtype = self.dtype();
        let Some(bytes) = self.row_bytes(row, dtype) else {
            match self.quantized() {
                Some(quantized) => quantized.read_row(row, first, out),
                None => out.fill(0.0),
            }
            return;
        };
        let bytes = &bytes[first * dtype.bytes()..][..out.len() * dtype.bytes()];
        match dtype {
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
        self.select(rows, 0..self.width)
    }

    /// A tensor of the given rows, cut to the given columns.
    pub fn select(&self, rows: impl IntoIterator<Item = usize>, columns: Range<usize>) -> Self {
        let rows: Vec<usize> = rows.into_iter().collect();
        let dtype = match &self.values {
            Values::Floats(dtype, _) => *dtype,
            Values::Codes(quantized) => return quantized.select(&rows, columns).into(),
            Values::ShapeOnly(precision) => {
                return Self::shape_only(*precision, rows.len(), columns.len());
            }
        };
        let mut selected = Self::zeros(dtype, rows.len(), columns.len());
        let sources = rows
            .into_iter()
            .filter_map(|row| self.row_bytes(row, dtype));
        let kept_bytes = columns.start * dtype.bytes()..columns.end * dtype.bytes();
        let targets = selected.bytes_mut().chunks_exact_mut(kept_bytes.len());
        for (target, source) in targets.zip(sources) {
            target.copy_from_slice(&source[kept_bytes.clone()]);
        }
        selected
    }

    /// Swaps the rows and the columns. Panics for a quantized tensor.
    pub fn transposed(&self) -> Self {
        if let Values::ShapeOnly(precision) = self.values {
            return Self::shape_only(precision, self.width, self.rows);
        }
        let dtype = self.dtype();
        let source = self.bytes(dtype).expect("the tensor holds floats");
        let mut transposed = Self::zeros(dtype, self.width, self.rows);
        match dtype {
            DType::F32 => transpose::<4>(source, self.width, transposed.bytes_mut()),
            DType::Bf16 | DType::F16 => transpose::<2>(source, self.width, transposed.bytes_mut()),
        }
        transposed
    }

    /// Multiplies each row by its factor. Floats become f32, so that nothing is rounded twice.
    pub fn scale_rows(mut self, factors: &[f32]) -> Self {
        match &mut self.values {
            Values::Floats(..) => {
                let mut values = self.to_f32();
                for (index, value) in values.iter_mut().enumerate() {
                    *value *= factors[index / self.width];
                }
                return Self::from_f32(DType::F32, &values, self.width);
            }
            Values::Codes(Quantized {
                scales,
                group_count,
                ..
            }) => {
                for (index, scale) in scales.iter_mut().enumerate() {
                    scale.factor *= factors[index / *group_count];
                }
            }
            Values::ShapeOnly(Precision::Float(dtype)) => *dtype = DType::F32,
            Values::ShapeOnly(Precision::Codes(..)) => {}
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_at_load_moves_no_weight_by_more_than_half_a_step() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut values: Vec<f32> = (0..700 * 150).map(|_| 2.0 * random.f32() - 1.0).collect();
        values[..150].fill(0.0);
        for (code, step) in [
            (Code::Int4, 2.0 / 15.0),
            (Code::Int8, 2.0 / 255.0),
            (Code::Fp8, 32.0 / 448.0),
        ] {
            let rounded = Tensor::from_f32(DType::F32, &values, 150)
                .quantize(code)
                .to_f32();
            let worst = values
                .iter()
                .zip(rounded)
                .map(|(x, rounded)| (x - rounded).abs())
                .max_by(f32::total_cmp);
            assert!(worst.unwrap() <= 0.5001 * step, "{code:?}: {worst:?}");
        }
    }
}
