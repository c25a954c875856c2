//! Turns pictures into features. They are decoded and resized on the host's cores, and then encoded
//! slice by slice between the decoder's steps.

mod cache;
mod decoding;
mod queue;
mod queued;
mod request;
mod source;

pub use self::decoding::reserved_pixel_bytes;
pub use self::queue::{PictureLimits, PictureQueue};
pub use self::request::{FeatureHandle, FeatureRequest};
pub use self::source::{FrameGroup, Source};
