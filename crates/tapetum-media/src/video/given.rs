//! A clip whose frames come as pictures.

use crate::error::Error;
use crate::picture::Picture;

/// `transformers` takes this rate where none is given.
const DEFAULT_FPS: f64 = 24.0;

/// What is known of the video that some frames were taken from, under vLLM's names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClipMetadata {
    /// The frame rate of that video.
    pub fps: Option<f64>,
    /// Each frame's place in it.
    pub frames_indices: Option<Vec<usize>>,
    pub total_num_frames: Option<usize>,
    /// Its length in seconds.
    pub duration: Option<f64>,
    /// Whether to choose among the frames, as among a file's. By default all are taken.
    pub do_sample_frames: Option<bool>,
}

pub struct GivenFrames {
    /// There is at least one, and all have the same size.
    pub frames: Vec<Picture>,
    /// Each frame's time in seconds.
    pub times: Vec<f64>,
    pub duration: f64,
    pub frame_rate: f64,
    pub is_sampled: bool,
}

impl GivenFrames {
    pub fn new(frames: Vec<Picture>, metadata: ClipMetadata) -> Result<Self, Error> {
        check_sizes(&frames)?;
        check_positive("fps", metadata.fps)?;
        check_positive("duration", metadata.duration)?;
        let count = frames.len();
        let indices = metadata.frames_indices;
        let indices = indices.unwrap_or_else(|| (0..count).collect());
        if indices.len() != count || !indices.is_sorted() {
            let cause = format!("has {count} frames, so frames_indices needs as many, in order");
            return Err(Error::BadFrames(cause));
        }
        let least_total = indices[count - 1].saturating_add(1);
        let total = metadata.total_num_frames.unwrap_or(0).max(least_total);
        let implied_fps = metadata.duration.map(|seconds| total as f64 / seconds);
        let fps = metadata.fps.or(implied_fps).unwrap_or(DEFAULT_FPS);
        let duration = metadata.duration.unwrap_or(total as f64 / fps);
        Ok(Self {
            frames,
            times: indices.iter().map(|&index| index as f64 / fps).collect(),
            duration,
            frame_rate: if count == total {
                fps
            } else {
                count as f64 / duration
            },
            is_sampled: metadata.do_sample_frames != Some(true),
        })
    }

    pub fn hash(&self) -> blake3::Hash {
        // The key keeps these hashes apart from those of files.
        let mut hasher = blake3::Hasher::new_derive_key("tapetum frames of a clip");
        hasher.update(&[self.is_sampled.into()]);
        hasher.update(&self.duration.to_le_bytes());
        hasher.update(&self.frame_rate.to_le_bytes());
        for (frame, time) in self.frames.iter().zip(&self.times) {
            hasher.update(frame.hash().as_bytes());
            hasher.update(&time.to_le_bytes());
        }
        hasher.finalize()
    }
}

fn check_sizes(frames: &[Picture]) -> Result<(), Error> {
    let first = frames.first().ok_or(Error::Empty)?.size();
    match frames.iter().find(|frame| frame.size() != first) {
        None => Ok(()),
        Some(other) => Err(Error::BadFrames(format!(
            "has frames of {first} and of {}; all must have the same size",
            other.size()
        ))),
    }
}

/// The bounds keep every time and rate finite.
fn check_positive(name: &str, value: Option<f64>) -> Result<(), Error> {
    match value {
        Some(value) if !(1e-6..=1e9).contains(&value) => Err(Error::BadFrames(format!(
            "has {value:?} for {name}, which must be between 0.000001 and 1000000000"
        ))),
        _ => Ok(()),
    }
}
