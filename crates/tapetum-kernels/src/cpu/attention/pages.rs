//! One head's keys and values for a run of tokens, as the right-hand sides of attention's two products.

use crate::cpu::format::{Format, strip_width};
use crate::cpu::simd::Simd;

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
        let (key_strip, value_strip) = (F::strip_length::<S>(head_size), F::strip_length::<S>(tokens));
        let values_offset = tokens / strip_width::<S>() * key_strip;
        let value_strips = head_size.div_ceil(strip_width::<S>());
        let length = values_offset + value_strips * value_strip;
        Self { tokens, key_strip, values_offset, value_strip, value_strips, length }
    }

    #[inline(always)]
    pub fn write<S: Simd, F: Format>(&self, page: &mut [F::Value], token: usize, key: &[f32], value: &[f32]) {
        let width = strip_width::<S>();
        let (keys, values) = page.split_at_mut(self.values_offset);
        let keys = &mut keys[token / width * self.key_strip..];
        for (term, &x) in key.iter().enumerate() {
            keys[F::index::<S>(term, token % width)] = F::round(x);
        }
        for (strip, value) in values.chunks_mut(self.value_strip).zip(value.chunks(width)) {
            for (column, &x) in value.iter().enumerate() {
                strip[F::index::<S>(token, column)] = F::round(x);
            }
        }
    }
}
