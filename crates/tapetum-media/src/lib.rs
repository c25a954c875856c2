//! This crate fetches, decodes and resizes pictures. It knows no model.
//!
//! Internal to tapetum: nothing here is a stable API.

mod cubic;
mod decode;
mod error;
mod fetch;
mod inline;
mod picture;
mod reframe;
mod resize;
mod rgb;
mod size;

pub use cubic::cubic_taps;
pub use error::Error;
pub use fetch::{Budget, Claim, FetchPolicy, Fetcher};
pub use inline::decode_inline;
pub use picture::Picture;
pub use reframe::Reframe;
pub use resize::Filter;
pub use rgb::Rgb;
pub use size::Size;
