//! This crate fetches, decodes and resizes pictures and the pages of documents. It knows no model.
//!
//! Internal to tapetum: nothing here is a stable API.

mod child;
mod cubic;
mod decode;
mod document;
mod error;
mod fetch;
mod inline;
mod jobs;
mod medium;
mod page_ranges;
mod pdf;
mod picture;
mod reframe;
mod resize;
mod rgb;
mod size;

pub use child::{decoding_places, most_child_bytes};
pub use cubic::cubic_taps;
pub use document::{Document, PdfOptions};
pub use error::Error;
pub use fetch::{Budget, Claim, FetchPolicy, Fetcher};
pub use inline::decode_inline;
pub use medium::Medium;
pub use page_ranges::PageRanges;
pub use picture::Picture;
pub use reframe::Reframe;
pub use resize::Filter;
pub use rgb::Rgb;
pub use size::Size;
