//! The ways to multiply codes by a row of inputs. A *step* is what one multiply-add takes from each
//! lane.

use crate::quantized::{FP8_BIAS_FACTOR, ROUNDER};
use crate::simd::Simd;
use crate::{Code, DType};

/// Names an [`Arithmetic`] at run time. The digit is the number of bits in a code.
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
    /// With `float32`, inputs stay in f32. Otherwise they are rounded to 16 bits, or to 8 if
    /// `byte_inputs` allows it and the CPU has VNNI. Without VNNI bytes gain nothing: AVX2's
    /// product of bytes saturates, and avoiding that costs as much as 16 bits do.
    pub fn choose(code: Code, dtype: DType, has_vnni: bool, byte_inputs: bool) -> Self {
        let exact = dtype == DType::F32;
        match code {
            Code::Fp8 => Self::Fp8,
            Code::Int4 if exact => Self::Floats4,
            Code::Int8 if exact => Self::Floats8,
            Code::Int8 if has_vnni && byte_inputs => Self::Bytes,
            Code::Int8 if has_vnni => Self::VnniWords8,
            Code::Int4 => Self::Words4,
            Code::Int8 => Self::Words8,
        }
    }
}

pub trait Arithmetic {
    /// The number of bits in a code.
    const BITS: usize;
    /// The number of terms in a step. If it is above 1, the sums are integers.
    const TERMS: usize = 1;
    const NEEDS_VNNI: bool = false;

    /// The bit at which the `term`th code of a lane starts.
    #[inline(always)]
    fn shift(term: usize) -> usize {
        term * Self::BITS
    }

    /// Extracts the codes of the `step`th step from each lane, in the form that `accumulate` takes.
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

    /// Writes a block of inputs as one word for each step. Returns the scale of the written values,
    /// and their sum before that scale.
    #[inline(always)]
    fn prepare(inputs: &[f32], out: &mut [f32]) -> (f32, f32) {
        out.copy_from_slice(inputs);
        (1.0, inputs.iter().sum())
    }
}

/// Scales inputs to integers whose magnitude is at most `top`, and keeps the low bits of each.
/// Returns what [`Arithmetic::prepare`] does.
#[inline(always)]
fn round<T: bytemuck::Pod + Into<i32>>(
    inputs: &[f32],
    top: f32,
    narrow: impl Fn(u32) -> T,
    out: &mut [f32],
) -> (f32, f32) {
    // Magnitudes are compared by their bits, so that a NaN comes out on top and reaches the output.
    let largest_bits = inputs
        .iter()
        .fold(0, |largest, x| largest.max(x.abs().to_bits()));
    // The floor of 2^-111 keeps the inverse scale finite when the inputs are all zero.
    let largest = f32::from_bits(largest_bits.max(1 << 27));
    let inverse_scale = top / largest;
    let mut sum = 0;
    let out = bytemuck::cast_slice_mut::<f32, T>(out);
    for (out, x) in out.iter_mut().zip(inputs) {
        *out = narrow((x * inverse_scale + ROUNDER).to_bits());
        sum += (*out).into();
    }
    (largest / top, sum as f32)
}

/// Integer codes are converted to f32, and the inputs stay in f32.
pub struct Floats<const BITS: usize>;

impl<const BITS: usize> Arithmetic for Floats<BITS> {
    const BITS: usize = BITS;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector {
        simd.to_float(simd.and(simd.shift_right(lanes, step * BITS), (1 << BITS) - 1))
    }
}

/// E4M3 codes are widened to f32, and the inputs stay in f32.
pub struct Fp8;

impl Arithmetic for Fp8 {
    const BITS: usize = 8;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector {
        let spread = simd.shift_right(simd.shift_left(lanes, 24 - 8 * step), 4);
        simd.mul(simd.and(spread, 0x87f0_0000), simd.splat(FP8_BIAS_FACTOR))
    }
}

/// The inputs are rounded to 16-bit integers, which is finer than either 16-bit float for all but
/// the smallest in a block.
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
        // SAFETY: with VNNI, `QuantizedProduct` runs this arithmetic inside `enter_with_bytes`.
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

/// The inputs are rounded to 8-bit integers, and multiplied by 8-bit codes with VNNI.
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
        // SAFETY: `QuantizedProduct` runs this arithmetic inside `enter_with_bytes`.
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
        use $crate::cpu::quantized::arithmetic::{Bytes, Floats, Fp8, Kind, Words};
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
