//! Chooses a clip's frames from its header alone.

use anyhow::Result;
use tapetum_media::{Clip, Size};

use crate::checkpoint::Settings;
use crate::options::{
    DO_SAMPLE_FRAMES, FPS, LayoutOptions, MAX_FRAMES, MIN_FRAMES, NUM_FRAMES, VideoOptions,
};

/// A clip as the processors of `transformers` see it: frame `i` is shown at `i / frame_rate` seconds.
#[derive(Clone, Copy, Debug)]
pub struct Timeline {
    pub frame_count: usize,
    pub frame_rate: f64,
    /// In seconds.
    pub duration: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    PerSecond(f64),
    Frames(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    pub amount: Amount,
    /// A rate gives at least this many frames, if the clip has them.
    pub min_frames: usize,
    pub max_frames: usize,
}

impl Sampling {
    /// This applies where a checkpoint names no sampling. The ceiling is that of Qwen's processors.
    pub const DEFAULT: Self = Self {
        amount: Amount::PerSecond(2.0),
        min_frames: 1,
        max_frames: 768,
    };

    /// Reads what the checkpoint gives, with `self` as the defaults.
    pub fn read(mut self, video: &Settings) -> Result<Self> {
        if video.has("num_frames") {
            self.amount = Amount::Frames(video.count("num_frames")?);
        } else if let Some(fps) = video.optional("fps")? {
            self.amount = Amount::PerSecond(fps);
        }
        self.min_frames = video.count_or("min_frames", self.min_frames)?;
        let max_frames = video.count_or("max_frames", self.max_frames)?;
        self.max_frames = max_frames.min(VideoOptions::MAX_FRAMES);
        Ok(self)
    }

    fn overridden_by(mut self, options: &LayoutOptions) -> Self {
        let num_frames = options.count(NUM_FRAMES);
        if let Some(frames) = num_frames {
            self.amount = Amount::Frames(frames);
        }
        // Beside a rate, a number of frames is only a ceiling.
        if let Some(fps) = options.rate(FPS) {
            self.amount = Amount::PerSecond(fps);
        }
        self.min_frames = options.count(MIN_FRAMES).unwrap_or(self.min_frames);
        self.max_frames = asked_ceiling(options).unwrap_or(self.max_frames);
        self
    }

    /// Returns the number of frames that most processors take. It is at least 1, and no more than the clip has.
    pub fn count(self, timeline: Timeline) -> usize {
        let wanted = match self.amount {
            Amount::Frames(frames) => frames,
            Amount::PerSecond(fps) => {
                let frames = timeline.frame_count as f64 / timeline.frame_rate * fps;
                self.min_frames.max(frames as usize)
            }
        };
        wanted.min(self.max_frames).min(timeline.frame_count).max(1)
    }
}

fn asked_ceiling(options: &LayoutOptions) -> Option<usize> {
    let ceilings = [options.count(NUM_FRAMES), options.count(MAX_FRAMES)];
    ceilings.into_iter().flatten().min()
}

/// Cuts `total` frames into `count` equal stretches, and returns the first frame of each.
pub fn equal_steps(total: usize, count: usize) -> Vec<usize> {
    (0..count).map(|step| step * total / count).collect()
}

/// Returns `count` evenly spaced numbers from `first` to `last`, rounded as NumPy's `linspace` rounds them.
pub fn linspace(first: usize, last: usize, count: usize) -> impl Iterator<Item = f64> {
    let step = (last - first) as f64 / (count.max(2) - 1) as f64;
    (0..count).map(move |index| {
        if index > 0 && index + 1 == count {
            last as f64
        } else {
            index as f64 * step + first as f64
        }
    })
}

/// The frames of a clip that a model is shown.
#[derive(Clone, Debug)]
pub struct SampledClip {
    pub size: Size,
    /// The clip's own index of each frame, in ascending order. There is at least one.
    pub indices: Vec<usize>,
    /// The time of each frame, in seconds.
    pub times: Vec<f64>,
    /// The whole clip's length, in seconds.
    pub duration: f64,
    /// How many frames were taken for each second.
    pub rate: f64,
}

impl SampledClip {
    /// Samples a clip for a family that has no rule of its own.
    pub(crate) fn evenly(clip: &Clip, options: &LayoutOptions) -> Self {
        Self::new(clip, options, Sampling::DEFAULT, |timeline, sampling| {
            equal_steps(timeline.frame_count, sampling.count(timeline))
        })
    }

    /// `defaults` is the checkpoint's sampling, and `choose` is the family's rule.
    pub(crate) fn new(
        clip: &Clip,
        options: &LayoutOptions,
        defaults: Sampling,
        choose: impl Fn(Timeline, Sampling) -> Vec<usize>,
    ) -> Self {
        let timeline = Timeline {
            frame_count: clip.frame_count(),
            frame_rate: clip.frame_rate(),
            duration: clip.duration(),
        };
        let indices: Vec<usize>;
        let times: Vec<f64>;
        let samples = options.flag(DO_SAMPLE_FRAMES).unwrap_or(!clip.is_sampled());
        if !samples {
            let ceiling = asked_ceiling(options).unwrap_or(VideoOptions::MAX_FRAMES);
            indices = equal_steps(timeline.frame_count, timeline.frame_count.min(ceiling));
            times = indices.iter().map(|&index| clip.time_of(index)).collect();
        } else {
            let nominal = choose(timeline, defaults.overridden_by(options));
            let time_of = |&index: &usize| index as f64 / timeline.frame_rate;
            times = nominal.iter().map(time_of).collect();
            indices = frames_on_screen(nominal, timeline, |index| clip.time_of(index));
        }
        Self {
            size: clip.size(),
            rate: indices.len() as f64 / timeline.frame_count as f64 * timeline.frame_rate,
            duration: timeline.duration,
            indices,
            times,
        }
    }
}

/// The processors assume a constant frame rate. Where that would misdate a chosen frame by more than one frame's
/// period, as in a screen recording, this takes the frames that are really shown at the times that the model is told.
fn frames_on_screen(
    nominal: Vec<usize>,
    timeline: Timeline,
    time_of: impl Fn(usize) -> f64,
) -> Vec<usize> {
    // Containers round times, usually to milliseconds.
    const SLACK_SECONDS: f64 = 1e-3;
    let stated_time = |index: usize| index as f64 / timeline.frame_rate;
    let drift = |index: usize| (time_of(index) - stated_time(index)).abs();
    let period = timeline.frame_rate.recip();
    if nominal.iter().all(|&index| drift(index) <= period) {
        return nominal;
    }
    let times: Vec<f64> = (0..timeline.frame_count).map(time_of).collect();
    let on_screen = |index: usize| {
        let begun = times.partition_point(|&time| time <= stated_time(index) + SLACK_SECONDS);
        begun.saturating_sub(1)
    };
    nominal.into_iter().map(on_screen).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_rate_gives_the_frames_that_are_shown_at_the_stated_times() {
        // Five frames in the first half second, one that stays until 4 s, and then four more.
        let times = [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 4.0, 4.25, 4.5, 4.75];
        let timeline = Timeline {
            frame_count: 10,
            frame_rate: 2.0,
            duration: 5.0,
        };
        let nominal = vec![0, 2, 4, 6, 8];
        let varied = frames_on_screen(nominal.clone(), timeline, |index| times[index]);
        assert_eq!(varied, [0, 5, 5, 5, 6]);
        let jittered = |index: usize| index as f64 / 2.0 + 0.01;
        assert_eq!(
            frames_on_screen(nominal.clone(), timeline, jittered),
            nominal
        );
    }
}
