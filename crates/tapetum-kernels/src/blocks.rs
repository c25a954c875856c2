//! Arranges a quantized layer's columns into blocks that each have one scale, as the kernels of
//! both backends need them.

use std::borrow::Cow;

use crate::{Code, Tensor};

/// In [`Blocks::order`], this stands for a term that is zero.
pub const PADDING: u32 = u32::MAX;
/// What a block's factor and zero cost, when block sizes are compared.
const SCALE_BITS: usize = 64;

/// The terms of a product's sum, rearranged and padded into blocks of one size. Each block lies
/// within one quantization group.
pub struct Blocks {
    pub code: Code,
    /// The number of terms in a block, which is a power of two.
    pub size: usize,
    /// The group of each block.
    pub groups: Vec<u32>,
    /// The column of each term. It is `None` if the terms are the columns in their own order.
    pub order: Option<Vec<u32>>,
}

impl Blocks {
    pub const MIN_SIZE: usize = 8;
    pub const MAX_SIZE: usize = 128;

    /// Chooses the block size that takes the least memory. Returns `None` unless all the parts are
    /// quantized and grouped alike.
    pub fn plan(parts: &[&Tensor]) -> Option<Self> {
        let first = parts[0].quantized()?;
        if !Tensor::can_stay_quantized(parts) {
            return None;
        }
        let mut columns_by_group = vec![Vec::new(); first.group_count];
        for (&group, column) in first.groups.iter().zip(0..) {
            columns_by_group[group as usize].push(column);
        }

        let bits_per_row = |size: usize| {
            let num_blocks: usize = columns_by_group
                .iter()
                .map(|columns| columns.len().div_ceil(size))
                .sum();
            num_blocks * (size * first.code.bits() + SCALE_BITS)
        };
        let sizes = (Self::MIN_SIZE.ilog2()..=Self::MAX_SIZE.ilog2()).map(|power| 1_usize << power);
        let size = sizes.min_by_key(|&size| bits_per_row(size))?;

        let mut groups = Vec::new();
        let mut order = Vec::new();
        for (columns, group) in columns_by_group.iter().zip(0..) {
            order.extend(columns);
            order.resize(order.len().next_multiple_of(size), PADDING);
            groups.resize(order.len() / size, group);
        }
        let is_identity = order.iter().copied().eq(0..first.groups.len() as u32);
        Some(Self {
            code: first.code,
            size,
            groups,
            order: (!is_identity).then_some(order),
        })
    }

    /// The number of terms in a row, with the padding.
    pub fn terms(&self) -> usize {
        self.groups.len() * self.size
    }

    /// Puts a row's codes in the order of the terms.
    pub fn arrange<'a>(&self, codes: &'a [u8]) -> Cow<'a, [u8]> {
        let Some(order) = &self.order else {
            return codes.into();
        };
        let code_of = |&column: &u32| codes.get(column as usize).copied().unwrap_or(0);
        order.iter().map(code_of).collect()
    }
}
