//! Attention on a card. `kernels/pages.cuh` describes its pages, slots and tiles.

mod indexer;
mod operations;
mod pages;
mod tiles;

pub use self::pages::{FLASH_HEADS, head_page};
pub use self::tiles::flash_module;
