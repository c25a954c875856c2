//! The [`Backend`] trait that models are written against, and its implementations.
//!
//! Internal to tapetum: nothing here is a stable API.

mod backend;
#[allow(unsafe_code)]
pub mod cpu;
mod handles;
pub mod reference;
mod tensor;

pub use backend::{Activation, Backend, Columns, Finish, Heads, PagedBatch, PagedRun, Placement, Segment, ZERO_ROW};
pub use handles::{KvCache, KvShape, Matrix, Norm, NormKind, PAGE_TOKENS, Weights};
pub use tensor::{DType, Tensor};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("could not reserve {bytes} bytes of memory: {source}")]
    Memory { bytes: usize, source: std::io::Error },
    #[error("{0}")]
    Device(String),
}
