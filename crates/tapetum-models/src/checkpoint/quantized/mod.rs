//! Checkpoints that are stored quantized: GPTQ, AWQ, fp8 and compressed-tensors.

mod scheme;
mod unpack;

pub use self::scheme::{Quantization, Scheme, is_quantization};
pub use self::unpack::{is_quantized, read_layer};
