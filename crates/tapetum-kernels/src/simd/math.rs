//! The exponential and the activations, on vectors.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::vector::Simd;
use crate::{Activation, Bounds};

/// A minimax fit of `2^x` on [-1/2, 1/2], with the constant term held at 1.
#[expect(
    clippy::approx_constant,
    reason = "the fit's linear term is near ln 2, but is not it"
)]
const EXP2_COEFFICIENTS: [f32; 6] = [
    0.0013264727,
    0.009671513,
    0.055507336,
    0.24022242,
    0.693147,
    1.0,
];
/// The polynomial of `erfc` in Abramowitz and Stegun, 7.1.26.
const ERFC_COEFFICIENTS: [f32; 6] = [
    1.061_405_4,
    -1.453_152,
    1.421_413_8,
    -0.284_496_72,
    0.254_829_6,
    0.0,
];

/// Evaluates a polynomial by Horner's rule.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(
    simd: S,
    x: S::Vector,
    highest_first: [f32; N],
) -> S::Vector {
    let mut sum = simd.splat(highest_first[0]);
    for coefficient in &highest_first[1..] {
        sum = simd.mul_add(sum, x, simd.splat(*coefficient));
    }
    sum
}

/// `2^x` for `x < 127`, to within 3e-7. Exactly 1 at 0 and exactly 0 below -126.5, which
/// attention's masks rely on.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias of 127, in the
    // low bits.
    let magic = simd.splat(12_582_912.0 + 127.0);
    let x = simd.max(simd.splat(-127.0), x);
    let shifted = simd.add(x, magic);
    let fraction = simd.sub(x, simd.sub(shifted, magic));
    let power = polynomial(simd, fraction, EXP2_COEFFICIENTS);
    simd.mul(power, simd.shift_to_exponent(shifted))
}

/// A NaN stays a NaN.
#[inline(always)]
pub fn clamp<S: Simd>(simd: S, bounds: Bounds, x: S::Vector) -> S::Vector {
    simd.min(simd.splat(bounds.max), simd.max(simd.splat(bounds.min), x))
}

/// `x / (1 + 2^exponent)`
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, x: S::Vector, exponent: S::Vector) -> S::Vector {
    let one = simd.splat(1.0);
    // The bound keeps the quotient from becoming subnormal, which is slow on some CPUs.
    let bounded = simd.min(simd.splat(100.0), exponent);
    simd.div(x, simd.add(one, exp2(simd, bounded)))
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, x: S::Vector) -> S::Vector {
    match activation {
        Activation::Silu => times_sigmoid(simd, x, simd.mul(x, simd.splat(-LOG2_E))),
        Activation::QuickGelu => times_sigmoid(simd, x, simd.mul(x, simd.splat(-1.702 * LOG2_E))),
        Activation::GeluTanh => {
            // (1 + tanh(u)) / 2 is sigmoid(2u).
            const LINEAR: f32 = -2.0 * 0.797_884_6 * LOG2_E;
            let factor = polynomial(simd, simd.mul(x, x), [LINEAR * 0.044_715, LINEAR]);
            times_sigmoid(simd, x, simd.mul(x, factor))
        }
        Activation::Gelu => {
            // This is max(x, 0) - |x| erfc(|x| / sqrt 2) / 2.
            let zero = simd.splat(0.0);
            let one = simd.splat(1.0);
            let magnitude = simd.max(x, simd.sub(zero, x));
            let divisor = simd.mul_add(magnitude, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one);
            let series = polynomial(simd, simd.div(one, divisor), ERFC_COEFFICIENTS);
            let gaussian = exp2(simd, simd.mul(simd.mul(x, x), simd.splat(-0.5 * LOG2_E)));
            let erfc = simd.mul(series, gaussian);
            simd.mul_add(
                simd.mul(magnitude, simd.splat(-0.5)),
                erfc,
                simd.max(zero, x),
            )
        }
        Activation::Sigmoid => {
            times_sigmoid(simd, simd.splat(1.0), simd.mul(x, simd.splat(-LOG2_E)))
        }
        Activation::Relu => simd.max(simd.splat(0.0), x),
    }
}
