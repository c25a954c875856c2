//! Video in Qwen2-VL and its successors: neighbouring frames share their patches, and so their tokens.

use anyhow::Result;
use tapetum_media::{Filter, Size};

use crate::checkpoint::Settings;
use crate::layout::GridPositions;
use crate::options::{MAX_PIXELS, MIN_PIXELS};
use crate::video::{
    Amount, SampledClip, Sampling, Timeline, Video, equal_steps, linspace, read_filter,
    resize_frame,
};
use crate::vision::{PixelSettings, ShortSide, SmartResize, TowerConfig};
use crate::{Layout, LayoutOptions};

const OPENING: &str = "<|vision_start|>";
const CLOSING: &str = "<|vision_end|>";

/// How a model is told when each group of frames is shown.
#[derive(Clone, Copy, PartialEq)]
pub enum Clock {
    /// In Qwen2-VL, each group is one position later on the axis of time.
    Groups,
    /// In Qwen2.5-VL, that axis has this many positions a second.
    Seconds(f32),
    /// From Qwen3-VL on, each group is placed like a picture, after its time in words.
    Text,
}

pub struct QwenVideo {
    slot: u32,
    clock: Clock,
    sampling: Sampling,
    group_frames: usize,
    filter: Filter,
    /// With [`Clock::Text`], its bounds are on the area of all the frames together. Otherwise they are on one frame's.
    resize: SmartResize,
    /// This is `max_video_tokens`, if the checkpoint sets `cap_pixels_per_frame`.
    token_cap: Option<usize>,
}

impl QwenVideo {
    /// `capacity` is the most tokens in a tile that the tower's workspace holds.
    pub fn read(
        video: &Settings,
        tower: &TowerConfig,
        capacity: usize,
        clock: Clock,
        slot: u32,
    ) -> Result<Self> {
        let group_frames = tower.frames.unwrap_or(1);
        video.require("patch_size", tower.patch)?;
        video.require("merge_size", tower.order.merge)?;
        video.require("temporal_patch_size", group_frames)?;

        let mut pixels = PixelSettings::clip(Filter::Bicubic);
        let mut resize = SmartResize {
            token_side: tower.token_side(),
            min_pixels: 128 * 28 * 28,
            max_pixels: 768 * 28 * 28,
            frames: 1,
            short_side: ShortSide::Rounded,
            capacity,
        };
        let mut token_cap = 128_000;
        if clock == Clock::Text {
            pixels = PixelSettings::symmetric(Filter::Bicubic);
            resize.min_pixels = 128 * 32 * 32;
            resize.max_pixels = 768 * 32 * 32;
            resize.short_side = ShortSide::EnlargedAndTruncated;
            token_cap = 768;
        }
        let token_cap = video.count_or("max_video_tokens", token_cap)?;
        let sampling = Sampling {
            min_frames: 4,
            ..Sampling::DEFAULT
        };
        Ok(Self {
            slot,
            clock,
            sampling: sampling.read(video)?,
            group_frames,
            filter: read_filter(video, pixels, &tower.pixels)?,
            resize: SmartResize {
                capacity,
                ..resize.read(video)?
            },
            token_cap: video
                .or("cap_pixels_per_frame", false)?
                .then_some(token_cap),
        })
    }

    /// Qwen2-VL's processor takes whole groups, each frame from the start of its stretch of the clip.
    fn whole_groups(&self, timeline: Timeline, mut sampling: Sampling) -> Vec<usize> {
        let group = self.group_frames;
        // A number of frames is rounded to the nearest whole group, unless a lower ceiling applies.
        if let Amount::Frames(frames) = sampling.amount
            && frames <= sampling.max_frames
        {
            let rounded = (frames as f64 / group as f64).round_ties_even() as usize * group;
            sampling.amount = Amount::Frames(rounded);
            sampling.max_frames = rounded;
        }
        let count = sampling.count(timeline) / group * group;
        equal_steps(timeline.frame_count, count.max(1))
    }

    /// Returns the bounds on the area for a clip of `frames` frames.
    fn bounds(&self, frames: usize, options: &LayoutOptions) -> SmartResize {
        let mut resize = self.resize;
        resize.min_pixels = options.clip_shortest_edge().unwrap_or(resize.min_pixels);
        resize.max_pixels = options.clip_longest_edge().unwrap_or(resize.max_pixels);
        let max_frame_pixels = options.count(MAX_PIXELS);
        if self.clock == Clock::Text {
            resize.frames = frames.next_multiple_of(self.group_frames);
            // A bound that is meant for one picture must not raise that of a whole clip.
            if let Some(pixels) = max_frame_pixels {
                resize.max_pixels = resize.max_pixels.min(pixels * resize.frames);
            }
        } else {
            resize.max_pixels = max_frame_pixels.unwrap_or(resize.max_pixels);
        }
        if let Some(pixels) = options.count(MIN_PIXELS) {
            resize.min_pixels = pixels * resize.frames;
        }
        if let Some(tokens) = self.token_cap {
            resize.max_pixels = self.capped_area(resize, frames, tokens);
        }
        resize
    }

    /// Follows `cap_pixels_per_frame`. `tokens` is for one frame with [`Clock::Text`], and otherwise for the clip.
    fn capped_area(&self, resize: SmartResize, frames: usize, tokens: usize) -> usize {
        let pixels = tokens * resize.token_side.pow(2);
        let least = (resize.min_pixels as f64 * 1.05) as usize;
        if self.clock == Clock::Text {
            return pixels.min(resize.max_pixels / frames).max(least) * frames;
        }
        let share = (pixels as f64 * 0.9) as usize * self.group_frames / frames;
        share.min(resize.max_pixels).max(least)
    }

    /// Returns how many positions later than the first group a group is. The reference computes this in f32.
    fn time_offset(&self, clip: &SampledClip, group: usize) -> Option<usize> {
        match self.clock {
            _ if group == 0 => None,
            Clock::Text => None,
            Clock::Groups => Some(group),
            Clock::Seconds(positions) => {
                let seconds = (self.group_frames as f64 / clip.rate) as f32;
                Some((group as f32 * (positions * seconds)) as usize)
            }
        }
    }
}

impl Video for QwenVideo {
    fn placeholder(&self) -> &'static str {
        "<|vision_start|><|video_pad|><|vision_end|>"
    }

    fn slot(&self) -> u32 {
        self.slot
    }

    fn sampling(&self) -> Sampling {
        self.sampling
    }

    fn frame_indices(&self, timeline: Timeline, sampling: Sampling) -> Vec<usize> {
        if self.clock != Clock::Text {
            return self.whole_groups(timeline, sampling);
        }
        let count = match sampling.amount {
            // A clip that has fewer frames has them repeated.
            Amount::Frames(frames) => frames.min(sampling.max_frames),
            Amount::PerSecond(_) => sampling.count(timeline),
        };
        let places = linspace(0, timeline.frame_count - 1, count);
        places.map(|at| at.round_ties_even() as usize).collect()
    }

    fn group_frames(&self) -> usize {
        self.group_frames
    }

    fn layouts(&self, clip: &SampledClip, options: &LayoutOptions) -> Vec<Layout> {
        let resize = self.bounds(clip.times.len(), options);
        let grid = resize.token_grid(clip.size, options.side_limit);
        let side = resize.token_side;
        let scale = resize_frame(
            Size::new(grid.width * side, grid.height * side),
            self.filter,
        );
        let has_timestamps = self.clock == Clock::Text;
        let groups = clip.times.chunks(self.group_frames);
        let last_group = groups.len() - 1;

        let mut layouts = Vec::new();
        for (group, times) in groups.enumerate() {
            let mut layout = Layout::new(clip.size);
            if has_timestamps {
                let middle = (times[0] + times[times.len() - 1]) / 2.0;
                layout.text(format!("<{middle:.1} seconds>"));
            }
            if has_timestamps || group == 0 {
                layout.text(OPENING);
            }
            let tile = layout.tile(Layout::ORIGINAL, scale);
            layout.slots(tile, 0..grid.width * grid.height);
            if has_timestamps || group == last_group {
                layout.text(CLOSING);
            }
            layout.positions = Some(GridPositions {
                grid,
                time_offset: self.time_offset(clip, group),
            });
            layouts.push(layout);
        }
        layouts
    }
}
