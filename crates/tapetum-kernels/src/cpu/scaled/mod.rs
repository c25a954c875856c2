//! Products whose two sides each have a scale for every block of terms: 16-bit integers, and the
//! codes of quantized weights.
//!
//! A block's products are summed bare in registers, and then scaled and added to the output. An
//! output takes its blocks in order, and the left side's scales never span rows. So, as with
//! floats, a row's bits depend on nothing but that row.

pub mod arithmetic;
mod crossed;
mod layout;
mod linear;
mod product;
mod tile;

pub use self::layout::{BlockLayout, LEFT_HEADER};
pub use self::linear::ScaledLinear;
pub use self::product::ScaledProduct;
