//! What the families that read video share: their settings, the choice of frames, and the trait that each implements.

mod form;
mod sampling;
mod settings;

pub use self::form::Video;
pub(crate) use self::form::{VideoForm, clock_time, resize_frame};
pub use self::sampling::SampledClip;
pub(crate) use self::sampling::{Amount, Sampling, Timeline, equal_steps, linspace};
pub(crate) use self::settings::{read_filter, video_settings};
