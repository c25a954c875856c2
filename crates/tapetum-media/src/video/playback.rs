//! The parent's side of decoding a video: it feeds a child process, within limits of work and time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::index::{Shown, VideoFile, stream};
use super::job::{Command, JOB};
use super::seek::{self, Seeker};
use crate::child::{Child, Lane, Limits};
use crate::decode::USUAL_BYTES_A_PIXEL;
use crate::error::Error;

/// The CPU time that one sample may take.
const MAX_SECONDS_A_SAMPLE: u64 = 20;
/// The pixels of all the samples that are decoded. This is an hour of 720p at 30 frames a second.
const MAX_DECODED_PIXELS: u64 = 100_000_000_000;
/// A child gives its place to those who wait once it has worked this long and comes to a keyframe.
const TURN: Duration = Duration::from_secs(1);
/// How long it may work without coming to one. Time in which nobody asks for a frame does not count.
const MAX_TURN: Duration = Duration::from_mins(5);
/// No more than these parameter sets are carried over from the samples that are skipped.
const MAX_CARRIED_SETS: usize = 64;

pub struct Playback {
    file: Arc<VideoFile>,
    frames: Vec<Shown>,
    /// How many of the frames have been given.
    done: usize,
    seeker: Seeker,
    limits: Limits,
    child: Option<Child>,
    /// How long the child has worked.
    worked: Duration,
    carried: CarriedSets,
}

impl Playback {
    pub fn new(file: Arc<VideoFile>, frames: Vec<Shown>) -> Result<Self, Error> {
        let pixels = file.stored_size.pixels() as u64;
        let needed = seek::sample_count(&frames);
        let limit = MAX_DECODED_PIXELS / pixels;
        if needed > limit {
            return Err(Error::TooMuchVideo(format!(
                "needs {needed} frames decoded, over the limit of {limit} at its size"
            )));
        }
        let limits = Limits {
            seconds: MAX_SECONDS_A_SAMPLE,
            bytes: Lane::Decoding.bytes() + pixels * USUAL_BYTES_A_PIXEL,
        };
        Ok(Self {
            file,
            frames,
            done: 0,
            seeker: Seeker::default(),
            limits,
            child: None,
            worked: Duration::ZERO,
            carried: CarriedSets::default(),
        })
    }

    /// Returns the next frame's upright RGB values. It may wait for a place for its child.
    pub fn next_frame(&mut self) -> Result<Vec<u8>, Error> {
        let frames = &self.frames[self.done..];
        let show = Command::Show {
            sample: frames[0].sample,
            size: self.file.stored_size,
            orientation: self.file.track.orientation.to_exif(),
        };
        let child_holds_frames = self.seeker.holds_frames();
        let step = self.seeker.step(frames);
        self.done += 1;
        if step.restarts && !child_holds_frames && self.worked >= TURN {
            self.child = None;
            self.worked = Duration::ZERO;
        }
        let mut child = match self.child.take() {
            Some(child) => child,
            None => Child::start(&JOB, Lane::Decoding, self.limits)?,
        };

        let started = Instant::now();
        if step.restarts {
            self.restart(&mut child, step.samples.start)?;
        }
        for sample in step.samples {
            if self.worked + started.elapsed() > MAX_TURN {
                return Err(Error::TooMuchVideo(format!(
                    "takes more than {} seconds to decode from one keyframe",
                    MAX_TURN.as_secs()
                )));
            }
            let is_wanted = step.wanted.contains(&sample);
            let data = self.file.data(sample);
            if !data.is_empty() {
                child.send(&Command::Decode { sample, is_wanted }, data)?;
            }
        }
        child.send(&show, &[])?;
        let ((), values) = child.receive()?;
        self.worked += started.elapsed();
        self.child = Some(child);
        Ok(values)
    }

    fn restart(&mut self, child: &mut Child, keyframe: u32) -> Result<(), Error> {
        self.carried.advance(&self.file, keyframe)?;
        let description = self.file.description(keyframe);
        let start = Command::Start {
            codec: description.codec,
            colours: description.colours,
        };
        child.send(&start, &description.configuration)?;
        for set in &self.carried.sets {
            child.send(&Command::Configure, set)?;
        }
        Ok(())
    }
}

/// The parameter sets of the keyframes that were skipped. A stream that has them among its samples
/// need not repeat them at each keyframe.
#[derive(Default)]
struct CarriedSets {
    /// The latest is last.
    sets: Vec<Vec<u8>>,
    /// The description of the samples that they are for.
    description: u16,
    /// How many samples have been searched.
    searched: u32,
}

impl CarriedSets {
    fn advance(&mut self, file: &VideoFile, keyframe: u32) -> Result<(), Error> {
        let samples = &file.track.samples;
        let description = samples[keyframe as usize].description;
        if keyframe < self.searched {
            self.searched = 0;
        }
        if self.searched == 0 || description != self.description {
            self.sets.clear();
        }
        let stream = stream(file.description(keyframe))?;
        for number in self.searched..keyframe {
            let sample = &samples[number as usize];
            let may_have_sets = sample.is_marked_as_keyframe || number == 0;
            if may_have_sets && sample.description == description {
                stream
                    .sets_in(file.data(number))
                    .for_each(|set| self.add(set));
            }
        }
        self.description = description;
        self.searched = keyframe;
        Ok(())
    }

    fn add(&mut self, set: &[u8]) {
        self.sets.retain(|earlier| earlier != set);
        if self.sets.len() == MAX_CARRIED_SETS {
            self.sets.remove(0);
        }
        self.sets.push(set.to_vec());
    }
}
