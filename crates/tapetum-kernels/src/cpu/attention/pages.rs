//! One head's keys and values for a run of tokens, as the right-hand sides of attention's two products.

use crate::cpu::format::{Format, strip_width};
use crate::cpu::simd::{MAX_LANES, Simd};

/// The keys come first, in strips of tokens summed over the head; then the values, in strips of the head summed
/// over the tokens. Offsets count stored values.
#[derive(Clone, Copy)]
pub struct PageLayout {
    pub tokens: usize,
    pub key_strip: usize,
    pub values_offset: usize,
    pub value_strip: usize,
    pub value_strips: usize,
    pub length: usize,
}

impl PageLayout {
    pub fn new<S: Simd, F: Format>(tokens: usize, head_size: usize) -> Self {
        assert!(tokens.is_multiple_of(strip_width::<S>()));
        let (key_strip, value_strip) = (
            F::strip_length::<S>(head_size),
            F::strip_length::<S>(tokens),
        );
        let values_offset = tokens / strip_width::<S>() * key_strip;
        let value_strips = head_size.div_ceil(strip_width::<S>());
        let length = values_offset + value_strips * value_strip;
        Self {
            tokens,
            key_strip,
            values_offset,
            value_strip,
            value_strips,
            length,
        }
    }

    pub fn write<S: Simd, F: Format>(
        &self,
        simd: S,
        page: &mut [F::Value],
        token: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let width = strip_width::<S>();
        let (keys, values) = page.split_at_mut(self.values_offset);
        let keys = &mut keys[token / width * self.key_strip..];
        simd.enter(
            #[inline(always)]
            || {
                for (part, key) in key.chunks(width).enumerate() {
                    let rounded = round::<S, F>(key);
                    let steps =
                        &mut keys[part * width * width..][..F::strip_length::<S>(key.len())];
                    for (step, terms) in steps
                        .chunks_exact_mut(F::TERMS * width)
                        .zip(rounded.chunks_exact(F::TERMS))
                    {
                        step[F::index::<S>(0, token % width)..][..F::TERMS].copy_from_slice(terms);
                    }
                }
                for (strip, value) in value.chunks(width).enumerate() {
                    let rounded = round::<S, F>(value);
                    let step = &mut values
                        [strip * self.value_strip + token / F::TERMS * F::TERMS * width..];
                    let step = &mut step[..F::TERMS * width];
                    for column in 0..width {
                        step[F::index::<S>(token % F::TERMS, column)] = rounded[column];
                    }
                }
            },
        );
    }
}

/// Up to a strip's width of values, and then zeros. Apart from the scattered stores, this runs in vectors.
#[inline(always)]
fn round<S: Simd, F: Format>(values: &[f32]) -> [F::Value; 2 * MAX_LANES] {
    let mut rounded = [F::round(0.0); 2 * MAX_LANES];
    match values.get(..strip_width::<S>()) {
        Some(whole) => (0..strip_width::<S>()).for_each(|at| rounded[at] = F::round(whole[at])),
        None => rounded
            .iter_mut()
            .zip(values)
            .for_each(|(out, &x)| *out = F::round(x)),
    }
    rounded
}
