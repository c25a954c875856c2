//! What a family that has a form of its own for video has to provide.

use anyhow::Result;
use tapetum_media::{Arithmetic, Filter, Reframe, Size};

use super::sampling::{SampledClip, Sampling, Timeline};
use crate::{Layout, LayoutOptions};

/// How a family chooses a clip's frames and lays them out. The encoder is that of its pictures.
pub trait Video: Send + Sync {
    /// What a chat template writes for a clip. The pieces of all its layouts replace it.
    fn placeholder(&self) -> &'static str;

    /// The token that fills each of a clip's slots.
    fn slot(&self) -> u32;

    /// The checkpoint's own sampling, which a request may override.
    fn sampling(&self) -> Sampling;

    /// Returns at least one frame's index, in ascending order.
    fn frame_indices(&self, timeline: Timeline, sampling: Sampling) -> Vec<usize>;

    /// How many frames in a row are encoded together, as one group.
    fn group_frames(&self) -> usize {
        1
    }

    /// Returns a layout for each group. This is a pure function, defined for every size from 1x1 up.
    fn layouts(&self, clip: &SampledClip, options: &LayoutOptions) -> Vec<Layout>;
}

/// Video settings that cannot be used must not keep a model from reading pictures, so their error waits for a clip.
pub enum VideoForm {
    /// The frames are shown to the model as pictures.
    Pictures,
    Own(Box<dyn Video>),
    Unusable(String),
}

impl VideoForm {
    pub fn new(video: Result<impl Video + 'static>) -> Self {
        match video {
            Ok(video) => Self::Own(Box::new(video)),
            Err(error) => Self::Unusable(format!("{error:#}")),
        }
    }
}

/// The video processors of `transformers` have no Pillow backend.
pub fn resize_frame(to: Size, filter: Filter) -> Reframe {
    Reframe {
        arithmetic: Arithmetic::Torch,
        ..Reframe::resize(to, filter)
    }
}

/// Writes a time as minutes and whole seconds, such as `01:05`.
pub fn clock_time(seconds: f64) -> String {
    let whole = seconds as u64;
    format!("{:02}:{:02}", whole / 60, whole % 60)
}
