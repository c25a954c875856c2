//! Video in Gemma 4: each frame is a small picture after its time.

use anyhow::Result;
use tapetum_media::Filter;

use super::gemma4_grid::{CLOSING, OPENING, TokenGrid};
use crate::checkpoint::Settings;
use crate::video::{
    Amount, SampledClip, Sampling, Timeline, Video, clock_time, equal_steps, read_filter,
    resize_frame,
};
use crate::vision::{PixelSettings, TowerConfig};
use crate::{Layout, LayoutOptions};

pub struct Gemma4Video {
    slot: u32,
    sampling: Sampling,
    filter: Filter,
    grid: TokenGrid,
}

impl Gemma4Video {
    pub fn read(video: &Settings, tower: &TowerConfig, slot: u32) -> Result<Self> {
        // The processor leaves levels from 0 to 1, as it does for pictures.
        let unscaled = PixelSettings::unit(Filter::Bicubic);
        let sampling = Sampling {
            amount: Amount::Frames(32),
            ..Sampling::DEFAULT
        };
        Ok(Self {
            slot,
            sampling: sampling.read(video)?,
            filter: read_filter(video, unscaled.clone(), &unscaled)?,
            grid: TokenGrid::read(video, tower, 70)?,
        })
    }
}

impl Video for Gemma4Video {
    fn placeholder(&self) -> &'static str {
        "<|video|>"
    }

    fn slot(&self) -> u32 {
        self.slot
    }

    fn sampling(&self) -> Sampling {
        self.sampling
    }

    fn frame_indices(&self, timeline: Timeline, sampling: Sampling) -> Vec<usize> {
        equal_steps(timeline.frame_count, sampling.count(timeline))
    }

    fn layouts(&self, clip: &SampledClip, options: &LayoutOptions) -> Vec<Layout> {
        let (resized, tokens) = self.grid.fit(clip.size, options);
        let mut layouts = Vec::new();
        for (index, &seconds) in clip.times.iter().enumerate() {
            let separator = if index == 0 { "" } else { " " };
            let mut layout = Layout::new(clip.size);
            layout.text(format!("{separator}{} {OPENING}", clock_time(seconds)));
            let tile = layout.tile(Layout::ORIGINAL, resize_frame(resized, self.filter));
            layout.slots(tile, 0..tokens);
            layout.text(CLOSING);
            layouts.push(layout);
        }
        layouts
    }
}
