//! Products in 16-bit integers, which x86 multiplies up to twice as fast as f32.
//!
//! Both sides have a scale for each block of 128 terms. That alone would let one large channel take
//! the precision of the 127 beside it. So the right side is first divided by a *factor* for each
//! channel, and the left side is multiplied by it. What is rounded is then each term's share in the
//! result, however a model has divided it between its activations and its weights.

pub mod factors;
mod product;
pub mod rounding;
pub mod strips;
mod weights;

pub use self::product::{multiply, run_product};
pub use self::weights::{pack, packed_bytes, read_row};
