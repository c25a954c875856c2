//! Works out which frames a video file shows, when, and where decoding starts for each.

use super::codec::Stream;
use super::container;
use super::track::{Description, MAX_FRAMES, Track, too_many_frames};
use crate::bitstream::header::Keyframe;
use crate::error::Error;
use crate::size::Size;

/// FFmpeg takes this rate for a file that gives no way to tell.
const FALLBACK_FRAME_RATE: f64 = 25.0;

/// A frame that a player shows.
#[derive(Clone, Copy)]
pub struct Shown {
    pub sample: u32,
    /// The keyframe at which decoding must start for it.
    pub keyframe: u32,
    /// When it is shown, in the track's ticks.
    pub time: i64,
}

pub struct VideoFile {
    bytes: Vec<u8>,
    pub track: Track,
    /// These are in the order of playing, and there is at least one.
    pub shown: Vec<Shown>,
    /// The size of the first frame, before it is turned upright.
    pub stored_size: Size,
    pub frame_rate: f64,
}

impl VideoFile {
    pub fn open(bytes: Vec<u8>) -> Result<Self, Error> {
        let mut track = container::read_track(&bytes)?;
        track.samples.shrink_to_fit();
        let shown = apply_edits(decodable_frames(&bytes, &track)?, &track)?;
        let Some(first) = shown.first() else {
            return Err(Error::Damaged("it has no frame that can be shown".into()));
        };
        let keyframe = &track.samples[first.keyframe as usize];
        let description = &track.descriptions[usize::from(keyframe.description)];
        let format = stream(description)?.format(&bytes[keyframe.bytes.clone()]);
        Ok(Self {
            stored_size: format.map_or(description.size, |format| format.size),
            frame_rate: frame_rate(&shown, &track),
            bytes,
            track,
            shown,
        })
    }

    pub fn data(&self, sample: u32) -> &[u8] {
        &self.bytes[self.track.samples[sample as usize].bytes.clone()]
    }

    pub fn description(&self, sample: u32) -> &Description {
        &self.track.descriptions[usize::from(self.track.samples[sample as usize].description)]
    }

    /// The seconds from the first frame to this one.
    pub fn time_of(&self, index: usize) -> f64 {
        self.shown[index].time.abs_diff(self.shown[0].time) as f64 / self.track.ticks_a_second
    }

    pub fn byte_count(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.track.samples) + size_of_val(&*self.shown)
    }
}

pub fn stream(description: &Description) -> Result<Stream<'_>, Error> {
    Stream::new(description.codec, &description.configuration)
}

/// Lists the samples that give a frame, in the order of their times. Like FFmpeg, it leaves out those
/// whose references were cut off with the start of the stream.
fn decodable_frames(file: &[u8], track: &Track) -> Result<Vec<Shown>, Error> {
    let streams = track.descriptions.iter().map(stream);
    let streams: Vec<Stream<'_>> = streams.collect::<Result<_, _>>()?;
    let mut frames = Vec::with_capacity(track.samples.len());
    let mut latest: Option<u32> = None;
    let mut previous = None;
    // Frames that are shown before this time may refer to what came before the latest keyframe.
    let mut open_until = i64::MIN;
    for (sample, number) in track.samples.iter().zip(0..) {
        let stream = &streams[usize::from(sample.description)];
        let data = &file[sample.bytes.clone()];
        // Some writers mark no keyframe at all.
        let may_be_keyframe = sample.is_marked_as_keyframe || number == 0;
        if may_be_keyframe && let Some(kind) = stream.keyframe(data) {
            previous = latest.replace(number);
            open_until = match kind {
                Keyframe::Open => sample.time,
                Keyframe::Closed => i64::MIN,
            };
        } else if number == 0 && sample.is_marked_as_keyframe && !stream.is_frame(data) {
            return Err(Error::Damaged("its first frame has no header".into()));
        }
        let is_leading = sample.time < open_until;
        let keyframe = if is_leading { previous } else { latest };
        if let Some(keyframe) = keyframe
            && !stream.is_hidden(data)
        {
            frames.push(Shown {
                sample: number,
                keyframe,
                time: sample.time,
            });
        }
    }
    frames.sort_by_key(|frame| frame.time);
    Ok(frames)
}

fn apply_edits(frames: Vec<Shown>, track: &Track) -> Result<Vec<Shown>, Error> {
    if track.edits.is_empty() {
        return Ok(frames);
    }
    let count_before = |time| frames.partition_point(|frame| frame.time < time);
    let mut shown = Vec::new();
    for edit in &track.edits {
        let covered = &frames[count_before(edit.times.start)..count_before(edit.times.end)];
        if shown.len() + covered.len() > MAX_FRAMES {
            return Err(too_many_frames());
        }
        shown.extend(covered.iter().map(|frame| Shown {
            time: edit.start.saturating_add(frame.time - edit.times.start),
            ..*frame
        }));
    }
    Ok(shown)
}

/// The container's rate counts unless frames were left out, which may have had another.
fn frame_rate(shown: &[Shown], track: &Track) -> f64 {
    let span = shown[shown.len() - 1].time.abs_diff(shown[0].time);
    match track.frame_rate {
        Some(stated) if shown.len() == track.samples.len() || span == 0 => stated,
        None if span == 0 => FALLBACK_FRAME_RATE,
        _ => (shown.len() - 1) as f64 * track.ticks_a_second / span as f64,
    }
}
