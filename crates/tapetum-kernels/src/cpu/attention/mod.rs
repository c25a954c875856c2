//! Flash attention. Vision, prefill and decode share one kernel over keys and values laid out in
//! pages.

mod flash;
pub mod indexer;
mod integer_pages;
pub mod paged;
mod pages;
mod partial;
mod plan;
mod queries;
mod segment_kernel;
pub mod segments;
mod selection;

pub use integer_pages::IntegerPages;
pub use pages::PageLayout;
pub use segment_kernel::FloatPages;
