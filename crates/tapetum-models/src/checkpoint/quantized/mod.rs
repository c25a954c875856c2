//! Checkpoints that are stored quantized: GPTQ, AWQ, fp8 and compressed-tensors.

mod scheme;
mod unpack;

pub use self::scheme::{Quantization, Scheme, is_quantization};
pub use self::unpack::{StackEntry, is_quantized, read_layer, read_stacked_layer, stack_scales};
