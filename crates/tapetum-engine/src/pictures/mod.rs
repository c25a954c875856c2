//! Turns pictures into features. They are decoded and resized on the host's cores, and then encoded
//! slice by slice between the decoder's steps.

mod cache;
mod queue;
mod queued;
mod request;

pub use self::queue::{PictureLimits, PictureQueue, reserved_pixel_bytes};
pub use self::request::{FeatureHandle, FeatureRequest};
