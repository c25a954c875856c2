//! Embeddings and scores: what a pooling model gives in place of answers.

mod calls;
mod drafts;
mod request;
mod results;
mod truncation;

pub use self::request::{Instruction, Item, Pairs, PoolingOptions, check_shared_bytes};
pub use self::results::{Pooled, Pooling};
