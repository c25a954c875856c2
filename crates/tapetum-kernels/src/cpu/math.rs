//! The exponential and the activations, on vectors.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::simd::{Portable, Simd};
use crate::Activation;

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

/// `2^x` for `x < 127`, to within 3e-7. Exactly 1 at 0 and exactly 0 below -126.5, which attention's masks rely on.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias of 127, in the low bits.
    let magic = simd.splat(12_582_912.0 + 127.0);
    let x = simd.max(simd.splat(-127.0), x);
    let shifted = simd.add(x, magic);
    let fraction = simd.sub(x, simd.sub(shifted, magic));
    // A minimax fit on [-1/2, 1/2] with the constant term held at 1.
    #[expect(
        clippy::approx_constant,
        reason = "the fit's linear term is near ln 2, but is not it"
    )]
    let power = polynomial(
        simd,
        fraction,
        [
            0.0013264727,
            0.009671513,
            0.055507336,
            0.24022242,
            0.693147,
            1.0,
        ],
    );
    simd.mul(power, simd.shift_to_exponent(shifted))
}

/// `x / (1 + 2^exponent)`
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, x: S::Vector, exponent: S::Vector) -> S::Vector {
    // The bound keeps the quotient from becoming subnormal, which is slow on some CPUs.
    simd.div(
        x,
        simd.add(
            simd.splat(1.0),
            exp2(simd, simd.min(simd.splat(100.0), exponent)),
        ),
    )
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
            // max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, with erfc from Abramowitz and Stegun, 7.1.26.
            let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
            let size = simd.max(x, simd.sub(zero, x));
            let t = simd.div(
                one,
                simd.mul_add(size, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one),
            );
            let series = polynomial(
                simd,
                t,
                [
                    1.061_405_4,
                    -1.453_152,
                    1.421_413_8,
                    -0.284_496_72,
                    0.254_829_6,
                    0.0,
                ],
            );
            let erfc = simd.mul(
                series,
                exp2(simd, simd.mul(simd.mul(x, x), simd.splat(-0.5 * LOG2_E))),
            );
            simd.mul_add(simd.mul(size, simd.splat(-0.5)), erfc, simd.max(zero, x))
        }
        Activation::Relu => simd.max(simd.splat(0.0), x),
    }
}

/// Appends `exp((logit - largest) / temperature)` for each logit.
pub fn softmax_weights(logits: &[f32], largest: f32, temperature: f32, out: &mut Vec<f32>) {
    let (simd, first) = (Portable::<8, false>, out.len());
    out.resize(first + logits.len(), 0.0);
    for (out, logits) in out[first..].chunks_mut(8).zip(logits.chunks(8)) {
        let below = simd.sub(simd.read(logits, 0.0), simd.splat(largest));
        simd.write(
            out,
            exp2(simd, simd.mul(below, simd.splat(LOG2_E / temperature))),
        );
    }
}
