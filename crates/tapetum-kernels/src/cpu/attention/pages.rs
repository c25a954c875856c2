//! One head's keys and values for a run of tokens, as the right-hand sides of attention's two
//! products.

use crate::cpu::format::{Format, strip_width};
use crate::simd::{MAX_LANES, Simd};

/// The keys come first, as a matrix with a column for each token and a term for each value of the
/// head. The values follow, with a column for each value of the head and a term for each token.
/// Offsets and lengths count stored values.
#[derive(Clone, Copy)]
pub struct PageLayout {
    /// The number of tokens in a page.
    pub tokens: usize,
    /// The length of one strip of keys.
    pub key_strip: usize,
    pub values_offset: usize,
    /// The length of one strip of values.
    pub value_strip: usize,
    pub value_strips: usize,
    /// The length of the whole page.
    pub length: usize,
}

impl PageLayout {
    pub fn new<S: Simd, F: Format>(tokens: usize, head_size: usize) -> Self {
        assert!(tokens.is_multiple_of(strip_width::<S>()));
        let key_strip = F::strip_length::<S>(head_size);
        let value_strip = F::strip_length::<S>(tokens);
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

    /// Rounds one token's key and value, and writes them to place `token` of the page.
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
                    let steps = steps.chunks_exact_mut(F::TERMS * width);
                    for (step, terms) in steps.zip(rounded.chunks_exact(F::TERMS)) {
                        step[F::index::<S>(0, token % width)..][..F::TERMS].copy_from_slice(terms);
                    }
                }
                for (strip, value) in value.chunks(width).enumerate() {
                    let rounded = round::<S, F>(value);
                    let step_start = strip * self.value_strip + token / F::TERMS * F::TERMS * width;
                    let step = &mut values[step_start..][..F::TERMS * width];
                    for column in 0..width {
                        step[F::index::<S>(token % F::TERMS, column)] = rounded[column];
                    }
                }
            },
        );
    }
}

/// Rounds up to a strip's width of values, and pads them with zeros. This is kept apart from the
/// scattered stores so that it is vectorised.
#[inline(always)]
fn round<S: Simd, F: Format>(values: &[f32]) -> [F::Value; 2 * MAX_LANES] {
    let mut rounded = [F::round(0.0); 2 * MAX_LANES];
    // A whole strip has a constant length, so its loop is unrolled.
    if let Some(whole) = values.get(..strip_width::<S>()) {
        for index in 0..strip_width::<S>() {
            rounded[index] = F::round(whole[index]);
        }
    } else {
        for (out, &x) in rounded.iter_mut().zip(values) {
            *out = F::round(x);
        }
    }
    rounded
}
