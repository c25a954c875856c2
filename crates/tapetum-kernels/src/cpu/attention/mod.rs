//! Flash attention. Vision, prefill and decode share one kernel over keys and values laid out in
//! pages.

mod flash;
pub mod indexer;
pub mod paged;
mod pages;
mod partial;
mod plan;
mod queries;
pub mod segments;
mod selection;

pub use pages::PageLayout;
