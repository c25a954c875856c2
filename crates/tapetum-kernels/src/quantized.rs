//! Quantized weights on the host. Every published format is unpacked to this one, and each backend packs it its own way.

use std::ops::Range;

use crate::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// Unsigned, as is `Int8`: a signed format has its midpoint as the zero.
    Int4,
    Int8,
    /// E4M3, with no infinities.
    Fp8,
}

/// Times the f32 that has an E4M3 code's bits at the top of its fields, this gives the code's value.
pub(crate) const FP8_BIAS_FACTOR: f32 = f32::from_bits((127 + 120) << 23);
const FP8_LARGEST: f32 = 448.0;
/// Adding this rounds to the nearest integer, and leaves it in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

impl Code {
    pub const fn bits(self) -> usize {
        if matches!(self, Self::Int4) { 4 } else { 8 }
    }

    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::Int4 | Self::Int8 => f32::from(code),
            Self::Fp8 => {
                f32::from_bits(u32::from(code & 0x80) << 24 | u32::from(code & 0x7f) << 20)
                    * FP8_BIAS_FACTOR
            }
        }
    }

    /// The weights that share a scale in a row of `width`, when it is quantized at load.
    pub fn group_at_load(self, width: usize) -> usize {
        match self {
            Self::Int4 => 64,
            Self::Int8 => 128,
            Self::Fp8 => width,
        }
    }

    /// Rounds a group to the nearest codes.
    fn encode(self, values: &[f32], codes: &mut [u8]) -> Scale {
        let (low, high) = values.iter().fold((0.0_f32, 0.0_f32), |(low, high), &x| {
            (low.min(x), high.max(x))
        });
        let top = if self == Self::Fp8 {
            FP8_LARGEST
        } else {
            ((1 << self.bits()) - 1) as f32
        };
        let factor = (if self == Self::Fp8 {
            high.max(-low)
        } else {
            high - low
        } / top)
            .max(f32::MIN_POSITIVE);
        if self == Self::Fp8 {
            codes
                .iter_mut()
                .zip(values)
                .for_each(|(code, x)| *code = round_to_fp8(x / factor));
            return Scale { factor, zero: 0.0 };
        }
        let zero = (-low / factor).round_ties_even();
        for (code, x) in codes.iter_mut().zip(values) {
            *code = ((x / factor + zero).clamp(0.0, top) + ROUNDER).to_bits() as u8;
        }
        Scale { factor, zero }
    }
}

/// To the nearest, and to the even code in a tie.
fn round_to_fp8(value: f32) -> u8 {
    let bits = (value.abs().min(FP8_LARGEST) / FP8_BIAS_FACTOR).to_bits();
    ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) as u8 | if value < 0.0 { 0x80 } else { 0 }
}

/// A weight is `(its code's value - zero) * factor`. The zero is a whole number from 0 to 256.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scale {
    pub factor: f32,
    pub zero: f32,
}

#[derive(Clone)]
pub struct Quantized {
    pub code: Code,
    /// `[rows, width]`, a byte each.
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
    pub(crate) fn round(tensor: &Tensor, code: Code) -> Self {
        let (rows, width, group) = (
            tensor.rows(),
            tensor.width(),
            code.group_at_load(tensor.width()),
        );
        let group_count = width.div_ceil(group);
        let (mut codes, mut scales) = (
            vec![0; rows * width],
            vec![Scale::default(); rows * group_count],
        );
        let share = rows
            .div_ceil(std::thread::available_parallelism().map_or(1, usize::from))
            .max(256);
        std::thread::scope(|scope| {
            let shares = codes
                .chunks_mut(share * width)
                .zip(scales.chunks_mut(share * group_count));
            for (index, (codes, scales)) in shares.enumerate() {
                scope.spawn(move || {
                    let mut values = vec![0.0; width];
                    for (row, (codes, scales)) in codes
                        .chunks_mut(width)
                        .zip(scales.chunks_mut(group_count))
                        .enumerate()
                    {
                        tensor.read_row(index * share + row, 0, &mut values);
                        for ((values, codes), scale) in values
                            .chunks(group)
                            .zip(codes.chunks_mut(group))
                            .zip(scales)
                        {
                            *scale = code.encode(values, codes);
                        }
                    }
                });
            }
        });
        let groups = (0..width).map(|column| (column / group) as u32).collect();
        Self {
            code,
            codes,
            groups,
            scales,
            group_count,
            byte_inputs: false,
        }
    }

    pub(crate) fn row(&self, row: usize) -> (&[u8], &[Scale]) {
        let width = self.groups.len();
        (
            &self.codes[row * width..][..width],
            &self.scales[row * self.group_count..][..self.group_count],
        )
    }

    pub(crate) fn read_row(&self, row: usize, first: usize, out: &mut [f32]) {
        let (codes, scales) = self.row(row);
        for ((out, &code), &group) in out
            .iter_mut()
            .zip(&codes[first..])
            .zip(&self.groups[first..])
        {
            let Scale { factor, zero } = scales[group as usize];
            *out = (self.code.value(code) - zero) * factor;
        }
    }

    pub(crate) fn select(&self, rows: &[usize], columns: Range<usize>) -> Self {
        Self {
            codes: rows
                .iter()
                .map(|&row| &self.row(row).0[columns.clone()])
                .collect::<Vec<_>>()
                .concat(),
            scales: rows
                .iter()
                .flat_map(|&row| self.row(row).1)
                .copied()
                .collect(),
            groups: self.groups[columns].to_vec(),
            ..*self
        }
    }
}

/// Among the terms of a sum, stands for one that is zero.
pub(crate) const PADDING: u32 = u32::MAX;

/// A sum's terms, rearranged and padded into blocks of one size, each within one group.
pub(crate) struct Blocks {
    pub code: Code,
    pub size: usize,
    /// The group of each block.
    pub groups: Vec<u32>,
    /// The column of each term. `None` if they are the columns as they stand.
    pub order: Option<Vec<u32>>,
}

impl Blocks {
    pub const SMALLEST: usize = 8;
    pub const LARGEST: usize = 128;

    /// `None` unless all the parts are quantized, and grouped alike.
    pub fn plan(parts: &[&Tensor]) -> Option<Self> {
        let first = parts[0]
            .quantized()
            .filter(|_| Tensor::can_stay_quantized(parts))?;
        let mut members = vec![Vec::new(); first.group_count];
        first
            .groups
            .iter()
            .zip(0..)
            .for_each(|(&group, column)| members[group as usize].push(column));
        let sizes = (Self::SMALLEST.ilog2()..=Self::LARGEST.ilog2()).map(|power| 1_usize << power);
        let bits = |size: usize| {
            members
                .iter()
                .map(|columns| columns.len().div_ceil(size))
                .sum::<usize>()
                * (size * first.code.bits() + 64)
        };
        let size = sizes.min_by_key(|&size| bits(size))?;
        let (mut groups, mut order) = (Vec::new(), Vec::new());
        for (columns, group) in members.iter().zip(0..) {
            order.extend(columns);
            order.resize(order.len().next_multiple_of(size), PADDING);
            groups.resize(order.len() / size, group);
        }
        let as_they_stand = order.iter().copied().eq(0..first.groups.len() as u32);
        Some(Self {
            code: first.code,
            size,
            groups,
            order: (!as_they_stand).then_some(order),
        })
    }

    pub fn terms(&self) -> usize {
        self.groups.len() * self.size
    }

    /// A row's codes, one for each term.
    pub fn arrange<'a>(&self, codes: &'a [u8]) -> std::borrow::Cow<'a, [u8]> {
        let code = |&column: &u32| codes.get(column as usize).copied().unwrap_or(0);
        self.order
            .as_ref()
            .map_or(codes.into(), |order| order.iter().map(code).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    /// The figures are those of the OCP 8-bit floating point specification.
    #[test]
    fn fp8_codes_have_their_specified_values_and_round_to_the_nearest() {
        let values = [0x7e, 0x08, 0x07, 0x01, 0x38, 0xb8].map(|code| Code::Fp8.value(code));
        assert_eq!(
            values,
            [448.0, 1.0 / 64.0, 0.875 / 64.0, 1.0 / 512.0, 1.0, -1.0]
        );
        for code in 0..0x7e {
            let (low, high) = (Code::Fp8.value(code), Code::Fp8.value(code + 1));
            let rounded =
                [0.0, 0.49, 0.5, 0.51].map(|share| round_to_fp8(low + share * (high - low)));
            assert_eq!(rounded, [code, code, code + code % 2, code + 1]);
        }
    }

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
