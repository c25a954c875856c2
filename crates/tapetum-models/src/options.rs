//! The image and video processors' options that a request may set, under the names that `transformers` gives them.
//!
//! Those that several families share are declared here. A family declares any other in its own file.

use std::collections::BTreeMap;
use std::fmt;

/// One key of `mm_processor_kwargs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessorOption {
    /// A dot separates an object's key from a key inside it, as in `size.longest_edge`.
    pub name: &'static str,
    pub kind: OptionKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionKind {
    Flag,
    /// A whole number from 1 to `max`.
    Count {
        max: usize,
    },
    /// A number of frames a second, above 0 and up to `max`.
    Rate {
        max: usize,
    },
}

impl ProcessorOption {
    pub(crate) const fn flag(name: &'static str) -> Self {
        Self {
            name,
            kind: OptionKind::Flag,
        }
    }

    /// A length or an area, in pixels.
    pub(crate) const fn size(name: &'static str) -> Self {
        let max = LayoutOptions::MAX_SIZE;
        Self {
            name,
            kind: OptionKind::Count { max },
        }
    }

    /// A number of tokens in one tile.
    pub(crate) const fn tokens(name: &'static str) -> Self {
        Self {
            name,
            kind: OptionKind::Count { max: 1 << 16 },
        }
    }

    const fn frames(name: &'static str) -> Self {
        let max = VideoOptions::MAX_FRAMES;
        Self {
            name,
            kind: OptionKind::Count { max },
        }
    }

    /// The most tiles that a picture is cut into.
    pub(crate) const fn tiles(name: &'static str) -> Self {
        Self {
            name,
            kind: OptionKind::Count { max: 256 },
        }
    }
}

pub const LONGEST_EDGE: ProcessorOption = ProcessorOption::size("size.longest_edge");
pub const SHORTEST_EDGE: ProcessorOption = ProcessorOption::size("size.shortest_edge");
pub const MIN_PIXELS: ProcessorOption = ProcessorOption::size("min_pixels");
pub const MAX_PIXELS: ProcessorOption = ProcessorOption::size("max_pixels");
pub const DO_IMAGE_SPLITTING: ProcessorOption = ProcessorOption::flag("do_image_splitting");
pub const FPS: ProcessorOption = ProcessorOption {
    name: "fps",
    kind: OptionKind::Rate {
        max: VideoOptions::MAX_FPS as usize,
    },
};
pub const NUM_FRAMES: ProcessorOption = ProcessorOption::frames("num_frames");
pub const MIN_FRAMES: ProcessorOption = ProcessorOption::frames("min_frames");
pub const MAX_FRAMES: ProcessorOption = ProcessorOption::frames("max_frames");
pub const DO_SAMPLE_FRAMES: ProcessorOption = ProcessorOption::flag("do_sample_frames");
/// For a clip, these two come before [`LONGEST_EDGE`] and [`SHORTEST_EDGE`].
pub const CLIP_LONGEST_EDGE: ProcessorOption =
    ProcessorOption::size("videos_kwargs.size.longest_edge");
pub const CLIP_SHORTEST_EDGE: ProcessorOption =
    ProcessorOption::size("videos_kwargs.size.shortest_edge");

/// Any family may read these without listing them.
pub const SHARED_OPTIONS: &[ProcessorOption] = &[
    LONGEST_EDGE,
    SHORTEST_EDGE,
    MIN_PIXELS,
    MAX_PIXELS,
    DO_IMAGE_SPLITTING,
    FPS,
    NUM_FRAMES,
    MIN_FRAMES,
    MAX_FRAMES,
    DO_SAMPLE_FRAMES,
    CLIP_LONGEST_EDGE,
    CLIP_SHORTEST_EDGE,
];

/// Which of a clip's frames a model is shown. What is not set is left to the checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct VideoOptions {
    pub fps: Option<f64>,
    /// Beside `fps`, this is only a ceiling.
    pub num_frames: Option<usize>,
    pub max_frames: Option<usize>,
}

impl VideoOptions {
    pub const MAX_FPS: f64 = 1000.0;
    /// The most frames that are taken from one clip.
    pub const MAX_FRAMES: usize = 4096;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OptionValue {
    Flag(bool),
    Count(usize),
    Rate(f64),
}

impl fmt::Display for OptionValue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => flag.fmt(formatter),
            Self::Count(count) => count.fmt(formatter),
            Self::Rate(rate) => rate.fmt(formatter),
        }
    }
}

/// The options that a request has set. A family reads those that it knows, and falls back on its checkpoint's settings.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LayoutOptions {
    values: BTreeMap<&'static str, OptionValue>,
    /// The longest side, in pixels, that the model should see. A family goes as near as its layouts allow.
    pub side_limit: Option<usize>,
}

impl LayoutOptions {
    /// The largest length or area that an option may give, in pixels.
    pub const MAX_SIZE: usize = 1 << 30;

    /// The options that are set, by their dotted names.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, OptionValue)> {
        self.values.iter().map(|(&name, &value)| (name, value))
    }

    /// Applies one picture's own bounds on its area. `None` keeps the bound that is set.
    pub fn with_pixel_bounds(
        mut self,
        min_pixels: Option<usize>,
        max_pixels: Option<usize>,
    ) -> Self {
        if let Some(pixels) = min_pixels {
            self.insert(MIN_PIXELS, OptionValue::Count(pixels));
        }
        if let Some(pixels) = max_pixels {
            self.insert(MAX_PIXELS, OptionValue::Count(pixels));
        }
        self
    }

    /// Sets what `video` sets, and keeps the rest.
    pub fn with_video(mut self, video: VideoOptions) -> Self {
        if video.fps.is_some() || video.num_frames.is_some() {
            self.forget_amount_of_frames();
        }
        if let Some(fps) = video.fps {
            self.insert(FPS, OptionValue::Rate(fps));
        }
        for (option, frames) in [
            (NUM_FRAMES, video.num_frames),
            (MAX_FRAMES, video.max_frames),
        ] {
            if let Some(frames) = frames {
                let frames = frames.clamp(1, VideoOptions::MAX_FRAMES);
                self.insert(option, OptionValue::Count(frames));
            }
        }
        self
    }

    /// `fps` and `num_frames` answer one question, so a request that sets either overrides both of the server's.
    pub(crate) fn forget_amount_of_frames(&mut self) {
        for option in [FPS, NUM_FRAMES, DO_SAMPLE_FRAMES] {
            self.values.remove(option.name);
        }
    }

    pub fn with_side_limit(self, side_limit: Option<usize>) -> Self {
        Self { side_limit, ..self }
    }

    pub(crate) fn insert(&mut self, option: ProcessorOption, value: OptionValue) {
        self.values.insert(option.name, value);
    }

    pub(crate) fn flag(&self, option: ProcessorOption) -> Option<bool> {
        match self.values.get(option.name)? {
            OptionValue::Flag(flag) => Some(*flag),
            _ => None,
        }
    }

    pub(crate) fn count(&self, option: ProcessorOption) -> Option<usize> {
        match self.values.get(option.name)? {
            OptionValue::Count(count) => Some(*count),
            _ => None,
        }
    }

    pub(crate) fn clip_longest_edge(&self) -> Option<usize> {
        self.count(CLIP_LONGEST_EDGE).or(self.count(LONGEST_EDGE))
    }

    pub(crate) fn clip_shortest_edge(&self) -> Option<usize> {
        self.count(CLIP_SHORTEST_EDGE).or(self.count(SHORTEST_EDGE))
    }

    pub(crate) fn rate(&self, option: ProcessorOption) -> Option<f64> {
        match self.values.get(option.name)? {
            OptionValue::Rate(rate) => Some(*rate),
            _ => None,
        }
    }

    /// Returns `side`, or the side limit if that is less.
    pub(crate) fn limit(&self, side: usize) -> usize {
        side.min(self.side_limit.unwrap_or(side))
    }

    /// Returns `count`, or fewer if that many square tiles of `side` would have more area than the side limit's square.
    pub(crate) fn limit_tiles(&self, count: usize, side: usize) -> usize {
        match self.side_limit {
            Some(limit) => (limit * limit / (side * side)).clamp(1, count),
            None => count,
        }
    }
}
