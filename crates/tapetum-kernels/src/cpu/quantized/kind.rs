//! Chooses the arithmetic for a quantized layer.

use crate::simd::Simd;
use crate::{Code, DType};

/// Names an [`Arithmetic`](crate::cpu::scaled::arithmetic::Arithmetic) at run time. The digit is
/// the number of bits in a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Floats4,
    Floats8,
    Fp8,
    Words4,
    Words8,
    DotWords4,
    DotWords8,
    Bytes,
}

impl Kind {
    /// With `float32`, inputs stay in f32. Otherwise they are rounded to 8 bits if `byte_inputs`
    /// allows it and the CPU multiplies bytes, or else to 16 bits where that is faster than f32.
    /// Without VNNI bytes gain nothing: AVX2's product of bytes saturates, and avoiding that costs
    /// as much as 16 bits do.
    pub fn choose<S: Simd>(simd: S, code: Code, dtype: DType, byte_inputs: bool) -> Self {
        let rounds = dtype != DType::F32;
        let has_dot = simd.multiplies_bytes();
        let takes_words = rounds && S::MULTIPLIES_WORDS;
        match code {
            Code::Fp8 => Self::Fp8,
            Code::Int8 if rounds && has_dot && byte_inputs => Self::Bytes,
            Code::Int4 if takes_words && has_dot => Self::DotWords4,
            Code::Int8 if takes_words && has_dot => Self::DotWords8,
            Code::Int4 if takes_words => Self::Words4,
            Code::Int8 if takes_words => Self::Words8,
            Code::Int4 => Self::Floats4,
            Code::Int8 => Self::Floats8,
        }
    }
}

/// Evaluates `$body` with `$arithmetic` naming the type of a [`Kind`].
macro_rules! with_arithmetic {
    ($kind:expr, |$arithmetic:ident| $body:expr) => {{
        use $crate::cpu::scaled::arithmetic::{Bytes, Floats, Fp8, Words};
        match $kind {
            Kind::Floats4 => with_arithmetic!(@as Floats<4>, $arithmetic, $body),
            Kind::Floats8 => with_arithmetic!(@as Floats<8>, $arithmetic, $body),
            Kind::Fp8 => with_arithmetic!(@as Fp8, $arithmetic, $body),
            Kind::Words4 => with_arithmetic!(@as Words<4>, $arithmetic, $body),
            Kind::Words8 => with_arithmetic!(@as Words<8>, $arithmetic, $body),
            Kind::DotWords4 => with_arithmetic!(@as Words<4, true>, $arithmetic, $body),
            Kind::DotWords8 => with_arithmetic!(@as Words<8, true>, $arithmetic, $body),
            Kind::Bytes => with_arithmetic!(@as Bytes, $arithmetic, $body),
        }
    }};
    (@as $type:ty, $arithmetic:ident, $body:expr) => {{
        type $arithmetic = $type;
        $body
    }};
}
pub(super) use with_arithmetic;
