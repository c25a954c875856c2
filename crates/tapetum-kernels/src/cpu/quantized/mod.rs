//! Linear layers with quantized weights, which stay packed in main memory.

mod inputs;
mod kind;
mod weights;

pub use self::inputs::multiply;
pub use self::kind::Kind;
pub use self::weights::{pack, read_row};
