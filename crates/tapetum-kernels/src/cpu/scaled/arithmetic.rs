//! The ways to multiply codes by a row of inputs. A *step* is what one multiply-add takes from each
//! lane.

use crate::quantized::FP8_BIAS_FACTOR;
use crate::simd::Simd;

pub trait Arithmetic {
    /// The same multiply-add, for codes that fill a step and so need no unpacking.
    type Unpacked: Arithmetic;
    /// The number of bits in a code.
    const BITS: usize;
    /// The number of terms in a step. If it is above 1, the sums are integers.
    const TERMS: usize = 1;
    /// Whether it needs [`Simd::enter_with_bytes`].
    const NEEDS_DOT: bool = false;
    /// Whether a tile takes its steps in [crossed](super::crossed) pairs.
    const IS_CROSSED: bool = false;
    const STEPS_IN_LANE: usize = 32 / Self::BITS / Self::TERMS;

    /// The bit at which the `term`th code of a lane starts.
    #[inline(always)]
    fn shift(term: usize) -> usize {
        term * Self::BITS
    }

    /// Extracts the codes of the `step`th step from each lane, in the form that `accumulate` takes.
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector;

    /// # Safety
    /// Only inside [`enter`].
    #[inline(always)]
    unsafe fn accumulate<S: Simd>(
        simd: S,
        inputs: S::Vector,
        codes: S::Vector,
        sums: S::Vector,
    ) -> S::Vector {
        simd.mul_add(inputs, codes, sums)
    }
}

/// Runs `kernel` in a function that is compiled for the instructions that `A` needs.
#[inline(always)]
pub fn enter<S: Simd, A: Arithmetic>(simd: S, kernel: impl FnOnce()) {
    if const { A::NEEDS_DOT } {
        simd.enter_with_bytes(kernel);
    } else {
        simd.enter(kernel);
    }
}

/// Integer codes are converted to f32, and the inputs stay in f32. A code of 32 bits is an f32.
pub struct Floats<const BITS: usize>;

impl<const BITS: usize> Arithmetic for Floats<BITS> {
    type Unpacked = Floats<32>;
    const BITS: usize = BITS;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector {
        if BITS == 32 {
            return lanes;
        }
        let mask = u32::MAX >> (32 - BITS);
        simd.to_float(simd.and(simd.shift_right(lanes, step * BITS), mask))
    }
}

/// E4M3 codes are widened to f32, and the inputs stay in f32.
pub struct Fp8;

impl Arithmetic for Fp8 {
    type Unpacked = Floats<32>;
    const BITS: usize = 8;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector {
        let spread = simd.shift_right(simd.shift_left(lanes, 24 - 8 * step), 4);
        simd.mul(simd.and(spread, 0x87f0_0000), simd.splat(FP8_BIAS_FACTOR))
    }
}

/// Codes and inputs are multiplied as 16-bit integers, with `DOT` in one instruction. A code of 16
/// bits is signed.
pub struct Words<const BITS: usize, const DOT: bool = false>;

impl<const BITS: usize, const DOT: bool> Arithmetic for Words<BITS, DOT> {
    type Unpacked = Words<16, DOT>;
    const BITS: usize = BITS;
    const TERMS: usize = 2;
    const NEEDS_DOT: bool = DOT;

    #[inline(always)]
    fn shift(term: usize) -> usize {
        term % 2 * 16 + term / 2 * BITS
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector {
        if BITS == 16 {
            return lanes;
        }
        let mask = ((1 << BITS) - 1) * 0x1_0001;
        simd.and(simd.shift_right(lanes, step * BITS), mask)
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(
        simd: S,
        inputs: S::Vector,
        codes: S::Vector,
        sums: S::Vector,
    ) -> S::Vector {
        if const { DOT } {
            unsafe { simd.dot_words_at_once(inputs, codes, sums) }
        } else {
            simd.dot_words(inputs, codes, sums)
        }
    }
}

/// Codes and inputs are multiplied as 8-bit integers.
pub struct Bytes;

impl Arithmetic for Bytes {
    type Unpacked = Self;
    const BITS: usize = 8;
    const TERMS: usize = 4;
    const NEEDS_DOT: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(_: S, lanes: S::Vector, _: usize) -> S::Vector {
        lanes
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd>(
        simd: S,
        inputs: S::Vector,
        codes: S::Vector,
        sums: S::Vector,
    ) -> S::Vector {
        unsafe { simd.dot_bytes(codes, inputs, sums) }
    }
}
