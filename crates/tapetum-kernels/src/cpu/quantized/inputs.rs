//! Multiplies inputs by quantized weights, once they are in the order and the type that those need.

use std::ops::Range;

use super::kind::{Kind, with_arithmetic};
use super::weights::block_layout;
use crate::blocks::Blocks;
use crate::cpu::scaled::arithmetic::Arithmetic;
use crate::cpu::scaled::{LEFT_HEADER, ScaledLinear};
use crate::quantized::ROUNDER;
use crate::simd::Simd;

/// Crossed words need an input and a code to fit 16 bits together.
const MAX_WORD: f32 = i16::MAX as f32 - u8::MAX as f32;

pub fn multiply<S: Simd>(simd: S, linear: ScaledLinear<'_>, blocks: &Blocks, kind: Kind) {
    let simd = simd.without_pairs();
    with_arithmetic!(kind, |A| linear.run::<_, A>(
        simd,
        block_layout::<A>(blocks),
        blocks.terms() / A::TERMS,
        &|row, terms, out| prepare::<_, A>(simd, blocks, row, terms, out)
    ));
}

/// Writes some terms of a row as blocks of the left side.
fn prepare<S: Simd, A: Arithmetic>(
    simd: S,
    blocks: &Blocks,
    row: &[f32],
    terms: Range<usize>,
    out: &mut [f32],
) {
    let size = blocks.size;
    let mut gathered = [0.0; Blocks::MAX_SIZE];
    let out_blocks = out.chunks_exact_mut(LEFT_HEADER + size / A::TERMS);
    simd.enter(
        #[inline(always)]
        || {
            for (first, out) in terms.step_by(size).zip(out_blocks) {
                let inputs = match &blocks.order {
                    None => &row[first..][..size],
                    Some(order) => {
                        for (value, &column) in gathered.iter_mut().zip(&order[first..][..size]) {
                            *value = row.get(column as usize).copied().unwrap_or(0.0);
                        }
                        &gathered[..size]
                    }
                };
                // A constant length lets the compiler unroll the loops of the usual blocks.
                match size {
                    128 => write_block::<A>(&inputs[..128], out),
                    64 => write_block::<A>(&inputs[..64], out),
                    _ => write_block::<A>(inputs, out),
                }
            }
        },
    );
}

#[inline(always)]
fn write_block<A: Arithmetic>(inputs: &[f32], out: &mut [f32]) {
    let (header, steps) = out.split_at_mut(LEFT_HEADER);
    let steps = &mut steps[..inputs.len() / A::TERMS];
    let (scale, sum) = match A::TERMS {
        1 => {
            steps.copy_from_slice(inputs);
            (1.0, inputs.iter().sum())
        }
        2 => round(inputs, MAX_WORD, |bits| bits as i16, steps),
        _ => round(inputs, 127.0, |bits| bits as i8, steps),
    };
    header[..2].copy_from_slice(&[scale, -sum]);
}

/// Scales inputs to integers whose magnitude is at most `top`, and keeps the low bits of each.
/// Returns the scale of the written values, and their sum before that scale.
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
