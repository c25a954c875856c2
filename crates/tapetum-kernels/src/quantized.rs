//! Quantized weights on the host. Every published format is unpacked to this one, and each backend
//! packs it its own way.

use std::ops::Range;

/// When weights are quantized at load, fewer rows than this are not worth a thread.
const MIN_ROWS_PER_THREAD: usize = 256;

/// The type of one quantized weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// Both integer types are unsigned. A signed format has its midpoint as the zero point.
    Int4,
    Int8,
    /// E4M3, with no infinities.
    Fp8,
}

/// Put an E4M3 code's sign, exponent and mantissa in the fields of an f32, and multiply by this to
/// get the code's value. It makes up for the difference of the exponents' biases.
pub(crate) const FP8_BIAS_FACTOR: f32 = f32::from_bits((127 + 120) << 23);
const FP8_LARGEST: f32 = 448.0;
/// This is 1.5 * 2^23. Adding it to a float rounds that to the nearest integer, and leaves the
/// integer in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

impl Code {
    pub const fn bits(self) -> usize {
        if matches!(self, Self::Int4) { 4 } else { 8 }
    }

    /// The number that a code stands for, before its scale is applied.
    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::Int4 | Self::Int8 => f32::from(code),
            Self::Fp8 => {
                let sign = u32::from(code & 0x80) << 24;
                let magnitude = u32::from(code & 0x7f) << 20;
                f32::from_bits(sign | magnitude) * FP8_BIAS_FACTOR
            }
        }
    }

    /// The number of weights that share a scale in a row of `width`, when it is quantized at load.
    pub fn group_at_load(self, width: usize) -> usize {
        match self {
            Self::Int4 => 64,
            Self::Int8 => 128,
            Self::Fp8 => width,
        }
    }

    /// Rounds one group of weights to the nearest codes, and returns their scale.
    fn encode(self, values: &[f32], codes: &mut [u8]) -> Scale {
        let (low, high) = values.iter().fold((0.0_f32, 0.0_f32), |(low, high), &x| {
            (low.min(x), high.max(x))
        });
        if self == Self::Fp8 {
            let factor = (high.max(-low) / FP8_LARGEST).max(f32::MIN_POSITIVE);
            for (code, x) in codes.iter_mut().zip(values) {
                *code = round_to_fp8(x / factor);
            }
            return Scale { factor, zero: 0.0 };
        }
        let max_code = ((1 << self.bits()) - 1) as f32;
        let factor = ((high - low) / max_code).max(f32::MIN_POSITIVE);
        let zero = (-low / factor).round_ties_even();
        for (code, x) in codes.iter_mut().zip(values) {
            *code = ((x / factor + zero).clamp(0.0, max_code) + ROUNDER).to_bits() as u8;
        }
        Scale { factor, zero }
    }
}

/// Rounds to the nearest code, and to the even code in a tie.
fn round_to_fp8(value: f32) -> u8 {
    let bits = (value.abs().min(FP8_LARGEST) / FP8_BIAS_FACTOR).to_bits();
    let is_odd = bits >> 20 & 1;
    let magnitude = ((bits + 0x7_ffff + is_odd) >> 20) as u8;
    let sign = if value < 0.0 { 0x80 } else { 0 };
    magnitude | sign
}

/// A weight is `(its code's value - zero) * factor`. The zero is a whole number from 0 to 256.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scale {
    pub factor: f32,
    pub zero: f32,
}

/// A `[rows, width]` matrix of codes, with a scale for each group of columns in each row.
#[derive(Clone)]
pub struct Quantized {
    pub code: Code,
    /// The shape is `[rows, width]`. Each code takes a byte, even one of four bits.
    pub codes: Vec<u8>,
    /// The group of each column. With GPTQ's act-order, a group's columns are not neighbours.
    pub groups: Vec<u32>,
    /// `[rows, group_count]`
    pub scales: Vec<Scale>,
    pub group_count: usize,
    /// Whether the inputs of its products may be rounded to 8 bits.
    pub byte_inputs: bool,
}

impl Quantized {
    /// Quantizes a `[rows, width]` matrix, on all cores. `read_row(index, out)` gives one row of
    /// it.
    pub(crate) fn round(
        code: Code,
        rows: usize,
        width: usize,
        read_row: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Self {
        let group_size = code.group_at_load(width);
        let group_count = width.div_ceil(group_size);
        let round_rows = |first_row: usize, codes: &mut [u8], scales: &mut [Scale]| {
            let mut values = vec![0.0; width];
            let outputs = codes.chunks_mut(width).zip(scales.chunks_mut(group_count));
            for (row, (codes, scales)) in (first_row..).zip(outputs) {
                read_row(row, &mut values);
                let groups = values.chunks(group_size).zip(codes.chunks_mut(group_size));
                for ((values, codes), scale) in groups.zip(scales) {
                    *scale = code.encode(values, codes);
                }
            }
        };

        let mut codes = vec![0; rows * width];
        let mut scales = vec![Scale::default(); rows * group_count];
        let num_threads = std::thread::available_parallelism().map_or(1, usize::from);
        let rows_per_thread = rows.div_ceil(num_threads).max(MIN_ROWS_PER_THREAD);
        std::thread::scope(|scope| {
            let code_parts = codes.chunks_mut(rows_per_thread * width);
            let scale_parts = scales.chunks_mut(rows_per_thread * group_count);
            for (index, (codes, scales)) in code_parts.zip(scale_parts).enumerate() {
                scope.spawn(move || round_rows(index * rows_per_thread, codes, scales));
            }
        });
        let groups = (0..width)
            .map(|column| (column / group_size) as u32)
            .collect();
        Self {
            code,
            codes,
            groups,
            scales,
            group_count,
            byte_inputs: false,
        }
    }

    /// One row's codes, and the scales of its groups.
    pub(crate) fn row(&self, row: usize) -> (&[u8], &[Scale]) {
        let width = self.groups.len();
        (
            &self.codes[row * width..][..width],
            &self.scales[row * self.group_count..][..self.group_count],
        )
    }

    /// Dequantizes `out.len()` values of a row, from column `first` on.
    pub(crate) fn read_row(&self, row: usize, first: usize, out: &mut [f32]) {
        let (codes, scales) = self.row(row);
        let columns = codes[first..].iter().zip(&self.groups[first..]);
        for (out, (&code, &group)) in out.iter_mut().zip(columns) {
            let Scale { factor, zero } = scales[group as usize];
            *out = (self.code.value(code) - zero) * factor;
        }
    }

    pub(crate) fn select(&self, rows: &[usize], columns: Range<usize>) -> Self {
        let mut codes = Vec::with_capacity(rows.len() * columns.len());
        let mut scales = Vec::with_capacity(rows.len() * self.group_count);
        for &row in rows {
            let (row_codes, row_scales) = self.row(row);
            codes.extend_from_slice(&row_codes[columns.clone()]);
            scales.extend_from_slice(row_scales);
        }
        Self {
            codes,
            scales,
            groups: self.groups[columns].to_vec(),
            ..*self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The figures are those of the OCP 8-bit floating point specification.
    #[test]
    fn fp8_codes_have_their_specified_values_and_round_to_the_nearest() {
        let values = [0x7e, 0x08, 0x07, 0x01, 0x38, 0xb8].map(|code| Code::Fp8.value(code));
        assert_eq!(
            values,
            [448.0, 1.0 / 64.0, 0.875 / 64.0, 1.0 / 512.0, 1.0, -1.0]
        );
        for code in 0..0x7e {
            let low = Code::Fp8.value(code);
            let high = Code::Fp8.value(code + 1);
            let rounded =
                [0.0, 0.49, 0.5, 0.51].map(|share| round_to_fp8(low + share * (high - low)));
            assert_eq!(rounded, [code, code, code + code % 2, code + 1]);
        }
    }
}
