//! The CUDA backend: cuBLASLt for dense products, our own kernels for the rest, and NCCL between
//! cards.

mod adapters;
mod attention;
mod backend;
mod blas;
mod builder;
mod card;
mod cards;
mod compile;
mod device;
mod draw;
mod executor;
mod experts;
mod group;
mod inputs;
mod launcher;
mod libraries;
mod linear;
mod lists;
mod locate;
mod membership;
mod memory;
mod program;
mod queue;
mod recurrent;
mod rows;
mod search;
mod stack;
mod stream;
mod weights;

use std::sync::Arc;

pub use self::card::Card;
pub use self::cards::Cards;
use self::compile::Compiler;
pub use self::device::Cuda;
use self::program::Module;
pub use self::search::{Search, search};
use crate::{DType, Error};

/// Compiles every kernel, and returns the assembler's report. It needs NVRTC, but neither a driver
/// nor a card.
pub fn compile_all(capability: u32, dtype: DType) -> Result<String, Error> {
    let nvrtc = locate::open_nvrtc(13, &[capability])?;
    let compiler = Compiler::new(Arc::new(nvrtc), capability, dtype);
    let flash_modules = attention::FLASH_HEADS
        .into_iter()
        .filter_map(|size| attention::flash_module(capability, dtype, size));
    let mut report = String::new();
    for module in flash_modules.chain([Module::General]) {
        report += &compiler.compile(module)?.log;
    }
    Ok(report)
}
