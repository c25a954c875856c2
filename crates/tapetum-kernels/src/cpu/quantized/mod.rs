//! Products with quantized weights, which are unpacked in registers and never in memory.

pub mod arithmetic;
mod product;
mod weights;

pub use self::product::QuantizedProduct;
pub use self::weights::{pack, read_row};
