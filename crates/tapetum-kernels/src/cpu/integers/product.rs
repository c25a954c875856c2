//! Multiplies inputs by weights that are integers.

use std::ops::Range;

use super::rounding::{LAYOUT, prepare_row};
use crate::Bounds;
use crate::cpu::scaled::arithmetic::Words;
use crate::cpu::scaled::{ScaledLinear, ScaledProduct};
use crate::simd::Simd;
use crate::simd::math::clamp;

/// The inputs are first clamped to `bounds`, if there are any.
pub fn multiply<S: Simd>(
    simd: S,
    linear: ScaledLinear<'_>,
    factors: &[f32],
    bounds: Option<Bounds>,
) {
    let simd = simd.without_pairs();
    let steps = factors.len().div_ceil(2);
    let prepare = |row: &[f32], terms: Range<usize>, out: &mut [f32]| {
        let terms = terms.start..terms.end.min(row.len());
        let operands = [&row[terms.clone()], &factors[terms]];
        prepare_inputs(simd, operands, bounds, out);
    };
    if simd.multiplies_bytes() {
        linear.run::<_, Words<16, true>>(simd, LAYOUT, steps, &prepare);
    } else {
        linear.run::<_, Words<16>>(simd, LAYOUT, steps, &prepare);
    }
}

/// Multiplies two sides that have both been rounded.
pub fn run_product<S: Simd>(simd: S, product: ScaledProduct<'_>) {
    let simd = simd.without_pairs();
    if simd.multiplies_bytes() {
        product.run::<_, Words<16, true>>(simd);
    } else {
        product.run::<_, Words<16>>(simd);
    }
}

fn prepare_inputs<S: Simd>(
    simd: S,
    operands: [&[f32]; 2],
    bounds: Option<Bounds>,
    out: &mut [f32],
) {
    simd.enter(
        #[inline(always)]
        || match bounds {
            None => prepare_row(
                simd,
                operands,
                #[inline(always)]
                |x| x,
                out,
            ),
            Some(bounds) => prepare_row(
                simd,
                operands,
                #[inline(always)]
                |x| clamp(simd, bounds, x),
                out,
            ),
        },
    );
}
