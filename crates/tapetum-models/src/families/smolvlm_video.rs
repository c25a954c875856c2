//! Video in SmolVLM2: a sentence about the clip, and then each frame as one tile after its time.

use anyhow::Result;
use serde_json::json;
use tapetum_media::{Filter, Size};

use super::idefics3_parts::{MAX_EDGE, WRAPPER, with_long_side};
use crate::checkpoint::Settings;
use crate::video::{
    Amount, SampledClip, Sampling, Timeline, Video, clock_time, linspace, read_filter, resize_frame,
};
use crate::vision::PixelSettings;
use crate::{Layout, LayoutOptions};

/// The processor leaves out this much at each end of a long clip.
const SKIPPED_SECONDS: f64 = 1.0;

pub struct SmolVlmVideo {
    slot: u32,
    sampling: Sampling,
    filter: Filter,
    /// A frame is scaled to this longer side before it is stretched to a tile.
    longest_edge: usize,
    /// A tile's side, in pixels.
    tile: usize,
    tile_tokens: usize,
}

impl SmolVlmVideo {
    /// The arguments after the first are those of pictures.
    pub fn read(
        video: Settings,
        pixels: &PixelSettings,
        tile: usize,
        tile_tokens: usize,
        slot: u32,
    ) -> Result<Self> {
        let nested = video.section("video_sampling");
        // The processor takes `size`, which is that of pictures in the published files, before `video_size`.
        let nested_edge = nested
            .section("video_size")
            .count_or("longest_edge", 1456)?;
        let longest_edge = video
            .section("size")
            .count_or("longest_edge", nested_edge)?;
        let tile_size = video.section("max_image_size");
        let tile_size = tile_size.with_defaults(json!({"longest_edge": 364}));
        tile_size.require("longest_edge", tile)?;

        // Here `num_frames` is a ceiling.
        let mut sampling = Sampling::DEFAULT.read(&video.clone().without("num_frames"))?;
        sampling.max_frames = video.count_or("num_frames", sampling.max_frames)?;
        Ok(Self {
            slot,
            sampling: sampling.read(&nested)?,
            filter: read_filter(&video, PixelSettings::symmetric(Filter::Lanczos), pixels)?,
            longest_edge,
            tile,
            tile_tokens,
        })
    }
}

impl Video for SmolVlmVideo {
    fn placeholder(&self) -> &'static str {
        "<video>"
    }

    fn slot(&self) -> u32 {
        self.slot
    }

    fn sampling(&self) -> Sampling {
        self.sampling
    }

    fn frame_indices(&self, timeline: Timeline, sampling: Sampling) -> Vec<usize> {
        let wanted = match sampling.amount {
            Amount::PerSecond(fps) => (fps * timeline.duration).round_ties_even() as usize,
            Amount::Frames(frames) => frames,
        };
        let fps = match (sampling.amount, self.sampling.amount) {
            (Amount::PerSecond(fps), _) | (_, Amount::PerSecond(fps)) => fps,
            _ => 1.0,
        };
        let mut first = 0;
        let mut last = timeline.frame_count - 1;
        // The reference multiplies by the rate here, where it means to divide.
        if timeline.duration - 2.0 * SKIPPED_SECONDS > sampling.max_frames as f64 * fps {
            let skipped = SKIPPED_SECONDS * timeline.frame_rate;
            let end = last.min((timeline.frame_count as f64 - skipped) as usize);
            if (skipped as usize) < end {
                first = skipped as usize;
                last = end;
            }
        }
        let places = linspace(first, last, wanted.clamp(1, sampling.max_frames));
        let mut indices: Vec<usize> = places.map(|at| at as usize).collect();
        indices.dedup();
        indices
    }

    fn layouts(&self, clip: &SampledClip, options: &LayoutOptions) -> Vec<Layout> {
        let longest_edge = options.clip_longest_edge().unwrap_or(self.longest_edge);
        let even = |side: usize| side.next_multiple_of(2);
        let scaled = with_long_side(clip.size, longest_edge.min(MAX_EDGE), even);
        let mut layouts = Vec::new();
        for (index, &seconds) in clip.times.iter().enumerate() {
            let mut layout = Layout::new(clip.size);
            if index == 0 {
                layout.text(introduction(clip));
            }
            let time = clock_time(seconds);
            layout.text(format!("\nFrame from {time}:{WRAPPER}<global-img>"));
            let canvas = layout.step(Layout::ORIGINAL, resize_frame(scaled, self.filter));
            let tile = layout.tile(canvas, resize_frame(Size::square(self.tile), self.filter));
            layout.slots(tile, 0..self.tile_tokens);
            layout.text(WRAPPER);
            if index + 1 == clip.times.len() {
                layout.text("\n\n");
            }
            layouts.push(layout);
        }
        layouts
    }
}

/// The models were trained with this sentence.
fn introduction(clip: &SampledClip) -> String {
    let frames = in_words(clip.times.len());
    let length = as_timedelta(clip.duration as u64);
    format!(
        "You are provided the following series of {frames} frames from a {length} [H:MM:SS] video.\n"
    )
}

/// Writes a length as Python prints a `timedelta`.
fn as_timedelta(seconds: u64) -> String {
    let days = match seconds / 86_400 {
        0 => String::new(),
        1 => "1 day, ".to_owned(),
        days => format!("{days} days, "),
    };
    let hours = seconds / 3600 % 24;
    format!("{days}{hours}:{:02}:{:02}", seconds / 60 % 60, seconds % 60)
}

/// Spells a number below a million as `num2words` does.
fn in_words(number: usize) -> String {
    #[rustfmt::skip]
    const SMALL: [&str; 20] = [
        "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
        "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
    ];
    const TENS: [&str; 8] = [
        "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety",
    ];
    let (head, rest) = match number {
        0..20 => return SMALL[number].to_owned(),
        20..100 => (TENS[number / 10 - 2].to_owned(), number % 10),
        100..1000 => (format!("{} hundred", SMALL[number / 100]), number % 100),
        _ => (
            format!("{} thousand", in_words(number / 1000)),
            number % 1000,
        ),
    };
    let joint = match rest {
        0 => return head,
        _ if number < 100 => "-",
        1..100 => " and ",
        _ => ", ",
    };
    format!("{head}{joint}{}", in_words(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_lengths_are_written_as_the_processor_writes_them() {
        let expected = [
            (13, "thirteen"),
            (40, "forty"),
            (64, "sixty-four"),
            (300, "three hundred"),
            (768, "seven hundred and sixty-eight"),
            (4096, "four thousand and ninety-six"),
            (1101, "one thousand, one hundred and one"),
        ];
        for (number, words) in expected {
            assert_eq!(in_words(number), words);
        }
        assert_eq!(as_timedelta(3725), "1:02:05");
        assert_eq!(as_timedelta(90_000), "1 day, 1:00:00");
    }
}
