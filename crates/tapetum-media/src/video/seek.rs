//! Plans which samples to decode for a list of frames. It sees only numbers.

use std::ops::Range;

use super::index::Shown;

/// A frame that is decoded before its turn is held, if it is among this many that come next. No codec
/// reorders more.
const LOOKAHEAD: usize = 16;

/// The work for one frame.
#[derive(Debug, PartialEq)]
pub struct Step {
    /// Whether a new decoder starts, at the first of `samples`.
    pub restarts: bool,
    /// The samples to decode. There are none if the frame is held already.
    pub samples: Range<u32>,
    /// Those of them whose frames are held.
    pub wanted: Vec<u32>,
}

/// Follows what the decoder has been given.
#[derive(Default)]
pub struct Seeker {
    /// The samples since it was started.
    decoded: Range<u32>,
    held: Vec<u32>,
}

impl Seeker {
    /// Whether a frame has been decoded before its turn, and waits for it.
    pub fn holds_frames(&self) -> bool {
        !self.held.is_empty()
    }

    /// Plans the first of `frames`, which are all that are still to come.
    pub fn step(&mut self, frames: &[Shown]) -> Step {
        let frame = frames[0];
        let mut step = Step {
            restarts: false,
            samples: 0..0,
            wanted: Vec::new(),
        };
        if !self.held.contains(&frame.sample) {
            let is_ahead = self.decoded.end <= frame.sample;
            step.restarts = !(is_ahead && self.decoded.contains(&frame.keyframe));
            if step.restarts {
                self.decoded = frame.keyframe..frame.keyframe;
            }
            step.samples = self.decoded.end..frame.sample + 1;
            self.decoded.end = step.samples.end;
            for later in frames.iter().take(1 + LOOKAHEAD) {
                let has_its_references = later.keyframe >= self.decoded.start;
                let is_new = !self.held.contains(&later.sample);
                if step.samples.contains(&later.sample) && has_its_references && is_new {
                    self.held.push(later.sample);
                    step.wanted.push(later.sample);
                }
            }
        }
        self.held.retain(|&sample| sample != frame.sample);
        step
    }
}

/// How many samples go to the decoder for these frames.
pub fn sample_count(frames: &[Shown]) -> u64 {
    let mut seeker = Seeker::default();
    let steps = (0..frames.len()).map(|done| seeker.step(&frames[done..]));
    steps.map(|step| step.samples.len() as u64).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The samples have a keyframe every 100.
    fn count(samples: impl IntoIterator<Item = u32>) -> u64 {
        let frames = samples.into_iter().map(|sample| Shown {
            sample,
            keyframe: sample / 100 * 100,
            time: 0,
        });
        sample_count(&frames.collect::<Vec<_>>())
    }

    #[test]
    fn decoding_starts_at_the_keyframe_before_each_frame() {
        assert_eq!(count([0, 5_009, 9_000]), 1 + 10 + 1);
    }

    #[test]
    fn frames_of_one_group_share_their_decoding() {
        assert_eq!(count([110, 120, 130]), 31);
    }

    #[test]
    fn reordered_frames_are_decoded_once() {
        assert_eq!(count([0, 3, 2, 4, 1, 7, 6, 8, 5]), 9);
    }

    #[test]
    fn frames_in_reverse_are_not_all_held() {
        let mut seeker = Seeker::default();
        let frames = (0..100).rev().map(|sample| Shown {
            sample,
            keyframe: 0,
            time: 0,
        });
        let step = seeker.step(&frames.collect::<Vec<_>>());
        assert_eq!(step.wanted.len(), 1 + LOOKAHEAD);
    }
}
