//! A video clip. Its size, frames and times are known from its container; a frame is decoded only
//! when it is needed.

mod codec;
mod container;
mod decoders;
mod given;
mod index;
mod job;
mod matroska;
mod mp4;
mod playback;
mod seek;
mod track;
mod yuv;

use std::sync::Arc;

pub use self::container::is_video;
use self::decoders::MAX_FRAME_PIXELS;
pub use self::given::ClipMetadata;
use self::given::GivenFrames;
use self::index::VideoFile;
pub use self::job::JOB;
use self::playback::Playback;
use crate::decode::USUAL_BYTES_A_PIXEL;
use crate::decode::failure::decoder_failed;
use crate::decode::header::Header;
use crate::error::Error;
use crate::picture::Picture;
use crate::rgb::Rgb;
use crate::size::Size;

#[derive(Clone)]
enum Content {
    File(Arc<VideoFile>),
    Given(Arc<GivenFrames>),
}

/// It has at least one frame, and is cheap to clone.
#[derive(Clone)]
pub struct Clip {
    content: Content,
    size: Size,
    hash: blake3::Hash,
}

impl Clip {
    /// Reads the file's index, and checks the size of its frames against the limits.
    pub fn open(bytes: Vec<u8>, max_pixels: u64) -> Result<Self, Error> {
        let hash = blake3::hash(&bytes);
        // The header of H.264 is read by its decoder's library.
        let opened = std::panic::catch_unwind(|| VideoFile::open(bytes));
        let file = opened.map_err(|_| decoder_failed())??;
        let header = Header {
            stored: file.stored_size,
            resolution: None,
            orientation: file.track.orientation,
        };
        let size = header.shown();
        Picture::check_size(size, USUAL_BYTES_A_PIXEL, max_pixels)?;
        if size.pixels() as u64 > MAX_FRAME_PIXELS {
            return Err(Error::TooMuchVideo(format!(
                "has frames of {size}, over the limit of {MAX_FRAME_PIXELS} pixels"
            )));
        }
        Ok(Self {
            content: Content::File(Arc::new(file)),
            size,
            hash,
        })
    }

    /// Takes frames that the caller has decoded or chosen.
    pub fn from_frames(frames: Vec<Picture>, metadata: ClipMetadata) -> Result<Self, Error> {
        let given = GivenFrames::new(frames, metadata)?;
        Ok(Self {
            size: given.frames[0].size(),
            hash: given.hash(),
            content: Content::Given(Arc::new(given)),
        })
    }

    /// The size of every frame, upright.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The hash of the file's bytes, or of the frames and their times.
    pub fn hash(&self) -> blake3::Hash {
        self.hash
    }

    pub fn frame_count(&self) -> usize {
        match &self.content {
            Content::File(file) => file.shown.len(),
            Content::Given(given) => given.frames.len(),
        }
    }

    /// The average number of frames in a second.
    pub fn frame_rate(&self) -> f64 {
        match &self.content {
            Content::File(file) => file.frame_rate,
            Content::Given(given) => given.frame_rate,
        }
    }

    /// Its length in seconds.
    pub fn duration(&self) -> f64 {
        match &self.content {
            Content::File(file) => file.shown.len() as f64 / file.frame_rate,
            Content::Given(given) => given.duration,
        }
    }

    /// When a frame is shown, in seconds. A file's first frame is shown at 0.
    pub fn time_of(&self, index: usize) -> f64 {
        match &self.content {
            Content::File(file) => file.time_of(index),
            Content::Given(given) => given.times[index],
        }
    }

    /// Whether its sender has chosen the frames already, so that all are to be taken.
    pub fn is_sampled(&self) -> bool {
        matches!(&self.content, Content::Given(given) if given.is_sampled)
    }

    /// The bytes of its file and of the index of its frames. Given frames are not counted.
    pub fn byte_count(&self) -> usize {
        match &self.content {
            Content::File(file) => file.byte_count(),
            Content::Given(_) => 0,
        }
    }

    /// Decodes these frames as they are asked for. They may repeat, and cost least in ascending order.
    pub fn frames(&self, indices: &[usize]) -> Frames {
        Frames {
            clip: self.clone(),
            indices: Vec::from(indices).into_iter(),
            playback: None,
            repeated: None,
        }
    }
}

impl std::fmt::Debug for Clip {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Clip({}, {} frames)", self.size, self.frame_count())
    }
}

/// Some frames of a clip. For a file it holds a child process from the first frame until the last, and
/// it ends after an error.
pub struct Frames {
    clip: Clip,
    indices: std::vec::IntoIter<usize>,
    playback: Option<Playback>,
    /// The latest frame, if the next is the same.
    repeated: Option<Rgb>,
}

impl Frames {
    /// `index` has been taken from the indices already.
    fn decode(&mut self, index: usize) -> Result<Rgb, Error> {
        let file = match &self.clip.content {
            Content::File(file) => file,
            Content::Given(given) => return given.frames[index].decode(),
        };
        let playback = match &mut self.playback {
            Some(playback) => playback,
            None => {
                let mut indices = [&[index], self.indices.as_slice()].concat();
                indices.dedup();
                let frames = indices.iter().map(|&index| file.shown[index]).collect();
                self.playback.insert(Playback::new(file.clone(), frames)?)
            }
        };
        Rgb::from_child(self.clip.size, playback.next_frame()?)
    }
}

impl Iterator for Frames {
    type Item = Result<Rgb, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let index = self.indices.next()?;
        let frame = self.repeated.take().map_or_else(|| self.decode(index), Ok);
        match &frame {
            Ok(frame) if self.indices.as_slice().first() == Some(&index) => {
                self.repeated = Some(frame.clone());
            }
            Ok(_) => {}
            Err(_) => self.indices = Vec::new().into_iter(),
        }
        if self.indices.len() == 0 {
            self.playback = None;
        }
        Some(frame)
    }
}
