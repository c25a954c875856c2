//! How the two sides of a scaled product lie in memory. Lengths count 32-bit words.
//!
//! A strip of the right side is a run of blocks. A block has two vectors of factors, perhaps one of
//! zero points (bf16 pairs), and then its codes, of which each lane holds several terms of one
//! column. A row of the left side is a run of blocks too, each with a header and a word for each
//! step.

use super::arithmetic::Arithmetic;
use crate::cpu::format::strip_width;
use crate::simd::Simd;

/// The words before the steps of a block of the left side: its scale, minus the sum of its terms, and
/// minus its own products. Only zero points need the second, and only [crossed
/// words](super::crossed) the third.
pub const LEFT_HEADER: usize = 3;

#[derive(Clone, Copy)]
pub struct BlockLayout {
    /// The number of steps in a block. The last block of a sum may have fewer.
    pub steps: usize,
    pub has_zeros: bool,
}

impl BlockLayout {
    /// The words before a block's codes.
    #[inline(always)]
    pub fn header<S: Simd>(self) -> usize {
        (2 + usize::from(self.has_zeros)) * S::LANES
    }

    /// The length of the part of a strip that holds its first `steps` steps.
    #[inline(always)]
    pub fn right_length<S: Simd, A: Arithmetic>(self, steps: usize) -> usize {
        let headers = steps.div_ceil(self.steps) * self.header::<S>();
        headers + steps / A::STEPS_IN_LANE * strip_width::<S>()
    }

    /// The length of the part of a prepared row that holds its first `steps` steps.
    #[inline(always)]
    pub fn left_length(self, steps: usize) -> usize {
        steps.div_ceil(self.steps) * LEFT_HEADER + steps
    }
}
