//! What a container says about its video track.

use std::ops::Range;

use image::metadata::Orientation;

use super::codec::Codec;
use crate::bitstream::colour::ColourDescription;
use crate::error::Error;
use crate::size::Size;

/// This is nine hours at 30 frames a second. It bounds a clip's index to some 60 MB.
pub const MAX_FRAMES: usize = 1_000_000;

pub fn too_many_frames() -> Error {
    Error::TooMuchVideo(format!("has more than {MAX_FRAMES} frames"))
}

/// How a run of samples is coded. A file that was joined from several recordings has one for each.
pub struct Description {
    pub codec: Codec,
    /// The codec's configuration record, which may be empty.
    pub configuration: Vec<u8>,
    pub size: Size,
    pub colours: ColourDescription,
}

/// One coded frame.
pub struct Sample {
    /// Where it lies in the file.
    pub bytes: Range<usize>,
    /// When it is shown, in the track's ticks.
    pub time: i64,
    /// An index into the track's descriptions.
    pub description: u16,
    pub is_marked_as_keyframe: bool,
}

/// A stretch of the track that is played. Its fields are in the track's ticks.
pub struct Edit {
    /// The samples' times that it covers.
    pub times: Range<i64>,
    /// When it starts to play.
    pub start: i64,
}

pub struct Track {
    pub descriptions: Vec<Description>,
    /// These are in the order of decoding.
    pub samples: Vec<Sample>,
    pub ticks_a_second: f64,
    /// Without any, the whole track is played.
    pub edits: Vec<Edit>,
    /// The average over all samples, where the container gives it.
    pub frame_rate: Option<f64>,
    pub orientation: Orientation,
}

/// Collects a track's samples, and checks them against the file and the limit.
pub struct Samples {
    pub list: Vec<Sample>,
    file_length: usize,
    /// The bytes of the file that no sample has claimed.
    unclaimed: usize,
}

impl Samples {
    pub fn new(file: &[u8]) -> Self {
        Self {
            list: Vec::new(),
            file_length: file.len(),
            unclaimed: file.len(),
        }
    }

    pub fn push(&mut self, sample: Sample) -> Result<(), Error> {
        if self.list.len() == MAX_FRAMES {
            return Err(too_many_frames());
        }
        let number = self.list.len() + 1;
        if sample.bytes.end > self.file_length {
            let cause = format!("frame {number} lies past the end of the file");
            return Err(Error::Damaged(cause));
        }
        // Samples that overlap or are empty could make a small file cost as much as a large one.
        let Some(unclaimed) = self.unclaimed.checked_sub(sample.bytes.len().max(1)) else {
            return Err(Error::Damaged("its frames are larger than the file".into()));
        };
        self.unclaimed = unclaimed;
        self.list.push(sample);
        Ok(())
    }
}
