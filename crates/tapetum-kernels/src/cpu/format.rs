//! How the right-hand side of a product lies in memory: weights, keys and values alike.
//!
//! It is cut into *strips* of two vectors' worth of columns. A strip is contiguous along the sum,
//! so the inner loop reads one stream. One *step* of a strip is what one round of multiply-adds
//! consumes.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::DType;
use crate::simd::Simd;

/// The number of columns in a strip.
pub const fn strip_width<S: Simd>() -> usize {
    2 * S::LANES
}

/// Whether a backend of this type rounds the inputs of products to bf16.
#[inline(always)]
pub fn uses_pairs<S: Simd>(dtype: DType) -> bool {
    S::DOT_PAIRS && dtype == DType::Bf16
}

/// A stored type, with its order within a strip and the instructions that multiply it.
pub trait Format: 'static {
    type Value: Pod + Send + Sync;
    const DTYPE: DType;
    /// The number of terms of the sum in one step.
    const TERMS: usize = 1;

    fn round(value: f32) -> Self::Value;

    fn widen(value: Self::Value) -> f32;

    /// Where a term of a column lies in its strip.
    #[inline(always)]
    fn index<S: Simd>(term: usize, column: usize) -> usize {
        term * strip_width::<S>() + column
    }

    /// The number of stored values in a strip whose sum has `terms` terms.
    #[inline(always)]
    fn strip_length<S: Simd>(terms: usize) -> usize {
        terms.next_multiple_of(Self::TERMS) * strip_width::<S>()
    }

    /// Loads one step as two vectors.
    ///
    /// # Safety
    /// One step must be readable.
    unsafe fn load_step<S: Simd>(simd: S, step: *const Self::Value) -> [S::Vector; 2];

    #[inline(always)]
    fn accumulate<S: Simd>(
        simd: S,
        left: S::Vector,
        right: S::Vector,
        sums: S::Vector,
    ) -> S::Vector {
        simd.mul_add(left, right, sums)
    }

    /// Writes two vectors of a row of the left-hand side, which start at its term `first`. A
    /// prepared row has one 32-bit word for each step.
    #[inline(always)]
    fn write_prepared<S: Simd>(simd: S, terms: [S::Vector; 2], first: usize, row: &mut [f32]) {
        let (low, high) = row[first..][..strip_width::<S>()].split_at_mut(S::LANES);
        simd.write(low, terms[0]);
        simd.write(high, terms[1]);
    }

    /// Prepares a row of the left-hand side from `values`, each of which first goes through
    /// `change`. `row` needs room for whole strips.
    #[inline(always)]
    fn prepare_row<S: Simd>(
        simd: S,
        values: &[f32],
        change: impl Fn(S::Vector) -> S::Vector,
        row: &mut [f32],
    ) {
        let whole = values.chunks_exact(strip_width::<S>());
        let tail = whole.remainder();
        for (index, values) in whole.enumerate() {
            let terms = [
                change(simd.read(values, 0.0)),
                change(simd.read(&values[S::LANES..], 0.0)),
            ];
            Self::write_prepared(simd, terms, index * strip_width::<S>(), row);
        }
        if !tail.is_empty() {
            let (low, high) = tail.split_at(tail.len().min(S::LANES));
            let terms = [change(simd.read(low, 0.0)), change(simd.read(high, 0.0))];
            Self::write_prepared(simd, terms, values.len() - tail.len(), row);
        }
    }
}

pub struct Float32;

impl Format for Float32 {
    type Value = f32;
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn round(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn widen(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    unsafe fn load_step<S: Simd>(simd: S, step: *const f32) -> [S::Vector; 2] {
        unsafe { [simd.load(step), simd.load(step.add(S::LANES))] }
    }
}

pub struct Float16;

impl Format for Float16 {
    type Value = f16;
    const DTYPE: DType = DType::F16;

    /// Saturates, since one infinite key or value would turn a whole answer into NaN.
    #[inline(always)]
    fn round(value: f32) -> f16 {
        f16::from_f32(value.clamp(-65504.0, 65504.0))
    }

    #[inline(always)]
    fn widen(value: f16) -> f32 {
        value.to_f32()
    }

    #[inline(always)]
    unsafe fn load_step<S: Simd>(simd: S, step: *const f16) -> [S::Vector; 2] {
        unsafe {
            [
                simd.load_f16(step.cast()),
                simd.load_f16(step.add(S::LANES).cast()),
            ]
        }
    }
}

/// The two vectors of a step are interleaved, so that a shift and a mask widen them.
pub struct Bfloat16;

impl Format for Bfloat16 {
    type Value = bf16;
    const DTYPE: DType = DType::Bf16;

    #[inline(always)]
    fn round(value: f32) -> bf16 {
        bf16::from_f32(value)
    }

    #[inline(always)]
    fn widen(value: bf16) -> f32 {
        value.to_f32()
    }

    #[inline(always)]
    fn index<S: Simd>(term: usize, column: usize) -> usize {
        term * strip_width::<S>() + column % S::LANES * 2 + column / S::LANES
    }

    #[inline(always)]
    unsafe fn load_step<S: Simd>(simd: S, step: *const bf16) -> [S::Vector; 2] {
        simd.split_bf16(unsafe { simd.load(step.cast()) })
    }
}

/// Two terms side by side, for CPUs that multiply bf16. The left-hand side is rounded to bf16 too.
pub struct Bfloat16Pairs;

impl Format for Bfloat16Pairs {
    type Value = bf16;
    const DTYPE: DType = DType::Bf16;
    const TERMS: usize = 2;

    #[inline(always)]
    fn round(value: f32) -> bf16 {
        bf16::from_f32(value)
    }

    #[inline(always)]
    fn widen(value: bf16) -> f32 {
        value.to_f32()
    }

    #[inline(always)]
    fn index<S: Simd>(term: usize, column: usize) -> usize {
        (term / 2 * strip_width::<S>() + column) * 2 + term % 2
    }

    #[inline(always)]
    unsafe fn load_step<S: Simd>(simd: S, step: *const bf16) -> [S::Vector; 2] {
        unsafe { Float32::load_step(simd, step.cast()) }
    }

    #[inline(always)]
    fn accumulate<S: Simd>(
        simd: S,
        left: S::Vector,
        right: S::Vector,
        sums: S::Vector,
    ) -> S::Vector {
        simd.dot_pairs(left, right, sums)
    }

    #[inline(always)]
    fn write_prepared<S: Simd>(simd: S, terms: [S::Vector; 2], first: usize, row: &mut [f32]) {
        let pairs = simd.round_to_pairs(terms[0], terms[1]);
        simd.write(&mut row[first / 2..][..S::LANES], pairs);
    }
}

/// Evaluates `$body` with `$format` naming the format for a type, in pairs if `$pairs` and the type
/// is bf16.
macro_rules! with_format {
    ($dtype:expr, $pairs:expr, |$format:ident| $body:expr) => {
        match $dtype {
            $crate::DType::F32 => with_format!(@as Float32, $format, $body),
            $crate::DType::F16 => with_format!(@as Float16, $format, $body),
            $crate::DType::Bf16 if $pairs => with_format!(@as Bfloat16Pairs, $format, $body),
            $crate::DType::Bf16 => with_format!(@as Bfloat16, $format, $body),
        }
    };
    (@as $name:ident, $format:ident, $body:expr) => {{
        type $format = $crate::cpu::format::$name;
        $body
    }};
}
pub(crate) use with_format;
