//! The ways to multiply codes by a row of inputs. A *step* is what one multiply-add takes from each lane.

use crate::Code;
use crate::cpu::simd::Simd;
use crate::quantized::{FP8_BIAS_FACTOR, ROUNDER};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Floats4,
    Floats8,
    Fp8,
    Words4,
    Words8,
    VnniWords8,
    Bytes,
}

impl Kind {
    /// With `exact`, inputs stay f32. `bytes` says that they may have 8 bits, and that the CPU gains by it. Without
    /// VNNI it does not: AVX2's product of bytes saturates, and avoiding that costs as much as 16 bits do.
    pub fn choose(code: Code, exact: bool, vnni: bool, bytes: bool) -> Self {
        match code {
            Code::Fp8 => Self::Fp8,
            Code::Int4 if exact => Self::Floats4,
            Code::Int8 if exact => Self::Floats8,
            Code::Int8 if bytes => Self::Bytes,
            Code::Int8 if vnni => Self::VnniWords8,
            Code::Int4 => Self::Words4,
            Code::Int8 => Self::Words8,
        }
    }
}

pub trait Arithmetic {
    const BITS: usize;
    /// Terms in a step. Above 1, sums are integers.
    const TERMS: usize = 1;
    const NEEDS_VNNI: bool = false;

    /// Where the `term`th code of a lane lies.
    #[inline(always)]
    fn shift(term: usize) -> usize {
        term * Self::BITS
    }

    /// The `step`th step of each lane.
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector;

    #[inline(always)]
    fn accumulate<S: Simd>(
        simd: S,
        inputs: S::Vector,
        codes: S::Vector,
        sums: S::Vector,
    ) -> S::Vector {
        simd.mul_add(inputs, codes, sums)
    }

    /// Writes a block of inputs as one word a step. Returns what one of their units is worth, and their sum in units.
    #[inline(always)]
    fn prepare(inputs: &[f32], out: &mut [f32]) -> (f32, f32) {
        out.copy_from_slice(inputs);
        (1.0, inputs.iter().sum())
    }
}

/// Rounds inputs to integers up to `top`, and keeps the low bits of each.
#[inline(always)]
fn round<T: bytemuck::Pod + Into<i32>>(
    inputs: &[f32],
    top: f32,
    narrow: impl Fn(u32) -> T,
    out: &mut [f32],
) -> (f32, f32) {
    // By their bits, so that a NaN comes out on top and reaches the output.
    let largest = f32::from_bits(
        inputs
            .iter()
            .fold(0, |largest, x| largest.max(x.abs().to_bits()))
            .max(1 << 27),
    );
    let (units, mut sum) = (top / largest, 0);
    for (out, x) in bytemuck::cast_slice_mut::<f32, T>(out)
        .iter_mut()
        .zip(inputs)
    {
        *out = narrow((x * units + ROUNDER).to_bits());
        sum += (*out).into();
    }
    (largest / top, sum as f32)
}

pub struct Floats<const BITS: usize>;

impl<const BITS: usize> Arithmetic for Floats<BITS> {
    const BITS: usize = BITS;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector {
        simd.to_float(simd.and(simd.shift_right(lanes, step * BITS), (1 << BITS) - 1))
    }
}

pub struct Fp8;

impl Arithmetic for Fp8 {
    const BITS: usize = 8;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector {
        let spread = simd.shift_right(simd.shift_left(lanes, 24 - 8 * step), 4);
        simd.mul(simd.and(spread, 0x87f0_0000), simd.splat(FP8_BIAS_FACTOR))
    }
}

/// Inputs of 16 bits, which is finer than either 16-bit float for all but the smallest in a block.
pub struct Words<const BITS: usize, const VNNI: bool = false>;

impl<const BITS: usize, const VNNI: bool> Arithmetic for Words<BITS, VNNI> {
    const BITS: usize = BITS;
    const TERMS: usize = 2;
    const NEEDS_VNNI: bool = VNNI;

    #[inline(always)]
    fn shift(term: usize) -> usize {
        term % 2 * 16 + term / 2 * BITS
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector {
        simd.and(
            simd.shift_right(lanes, step * BITS),
            ((1 << BITS) - 1) * 0x1_0001,
        )
    }

    #[inline(always)]
    fn accumulate<S: Simd>(
        simd: S,
        inputs: S::Vector,
        codes: S::Vector,
        sums: S::Vector,
    ) -> S::Vector {
        // SAFETY: with VNNI, `product::accumulate` runs this arithmetic inside `enter_with_bytes`.
        if VNNI {
            unsafe { simd.dot_words_at_once(inputs, codes, sums) }
        } else {
            simd.dot_words(inputs, codes, sums)
        }
    }

    #[inline(always)]
    fn prepare(inputs: &[f32], out: &mut [f32]) -> (f32, f32) {
        round(inputs, 32767.0, |bits| bits as i16, out)
    }
}

pub struct Bytes;

impl Arithmetic for Bytes {
    const BITS: usize = 8;
    const TERMS: usize = 4;
    const NEEDS_VNNI: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(_: S, lanes: S::Vector, _: usize) -> S::Vector {
        lanes
    }

    #[inline(always)]
    fn accumulate<S: Simd>(
        simd: S,
        inputs: S::Vector,
        codes: S::Vector,
        sums: S::Vector,
    ) -> S::Vector {
        // SAFETY: `product::accumulate` runs this arithmetic inside `enter_with_bytes`.
        unsafe { simd.dot_bytes(codes, inputs, sums) }
    }

    #[inline(always)]
    fn prepare(inputs: &[f32], out: &mut [f32]) -> (f32, f32) {
        round(inputs, 127.0, |bits| bits as i8, out)
    }
}

/// Evaluates `$body` with `$arithmetic` naming the type of a [`Kind`].
macro_rules! with_arithmetic {
    ($kind:expr, |$arithmetic:ident| $body:expr) => {{
        use $crate::cpu::quantized::{Bytes, Floats, Fp8, Kind, Words};
        match $kind {
            Kind::Floats4 => with_arithmetic!(@as Floats<4>, $arithmetic, $body),
            Kind::Floats8 => with_arithmetic!(@as Floats<8>, $arithmetic, $body),
            Kind::Fp8 => with_arithmetic!(@as Fp8, $arithmetic, $body),
            Kind::Words4 => with_arithmetic!(@as Words<4>, $arithmetic, $body),
            Kind::Words8 => with_arithmetic!(@as Words<8>, $arithmetic, $body),
            Kind::VnniWords8 => with_arithmetic!(@as Words<8, true>, $arithmetic, $body),
            Kind::Bytes => with_arithmetic!(@as Bytes, $arithmetic, $body),
        }
    }};
    (@as $type:ty, $arithmetic:ident, $body:expr) => {{
        type $arithmetic = $type;
        $body
    }};
}
pub(crate) use with_arithmetic;
