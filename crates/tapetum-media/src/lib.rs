//! This crate fetches, decodes and resizes pictures, the pages of documents and the frames of video.
//! It knows no model.
//!
//! Internal to tapetum: nothing here is a stable API.

mod bitstream;
mod boxes;
mod child;
mod cubic;
mod decode;
mod document;
mod error;
mod fetch;
mod inline;
mod jobs;
mod medium;
mod orientation;
mod page_ranges;
mod pdf;
mod picture;
mod reframe;
mod resize;
mod rgb;
mod size;
mod video;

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
pub use resize::{Arithmetic, Filter};
pub use rgb::Rgb;
pub use size::Size;
pub use video::{Clip, ClipMetadata, Frames};
