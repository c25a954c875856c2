//! Finds the video track of a WebM or Matroska file (RFC 9559). It walks the blocks, since a
//! browser's recording has neither a duration nor cues.
//!
//! `matroska-demuxer` 0.8 cannot do this for us. It copies each frame and does not say where it lies,
//! reads no rotation and no keyframe of a block group, and can take a cut file for a whole one.

mod ebml;
mod entry;

use self::entry::VideoEntry;
use super::track::{Sample, Samples, Track};
use crate::boxes::Reader;
use crate::error::Error;

const EBML_HEADER: usize = 0x1a45_dfa3;
const SEGMENT: usize = 0x1853_8067;
const INFO: usize = 0x1549_a966;
const TIMESTAMP_SCALE: usize = 0x2a_d7b1;
const TRACKS: usize = 0x1654_ae6b;
const CLUSTER: usize = 0x1f43_b675;
const TIMESTAMP: usize = 0xe7;
const SIMPLE_BLOCK: usize = 0xa3;
const BLOCK_GROUP: usize = 0xa0;
const BLOCK: usize = 0xa1;
const REFERENCE_BLOCK: usize = 0xfb;

const NANOSECONDS: f64 = 1e9;

fn cut_short() -> Error {
    Error::Damaged("one of its Matroska elements is incomplete".into())
}

/// Returns the contents of the file's segment.
fn segment(file: &[u8]) -> Option<&[u8]> {
    let mut reader = Reader(file);
    loop {
        let header = ebml::header(&mut reader)?;
        let contents = reader.bytes(header.length.unwrap_or(reader.0.len()))?;
        if header.id == SEGMENT {
            return Some(contents);
        }
    }
}

/// Lists the ids and contents of a segment's elements. In place of a cluster come those inside it,
/// so that its length need not be known.
fn elements(segment: &[u8]) -> impl Iterator<Item = Result<(usize, &[u8]), Error>> {
    let mut reader = Reader(segment);
    std::iter::from_fn(move || {
        (!reader.0.is_empty()).then(|| next_element(&mut reader).ok_or_else(cut_short))
    })
}

fn next_element<'a>(reader: &mut Reader<'a>) -> Option<(usize, &'a [u8])> {
    let header = ebml::header(reader)?;
    if header.id == CLUSTER {
        let is_whole = header.length.is_none_or(|length| length <= reader.0.len());
        return is_whole.then_some((CLUSTER, &[]));
    }
    Some((header.id, reader.bytes(header.length?)?))
}

fn first_element(segment: &[u8], wanted: usize) -> Result<&[u8], Error> {
    for element in elements(segment) {
        let (id, contents) = element?;
        if id == wanted {
            return Ok(contents);
        }
    }
    Err(cut_short())
}

struct Block<'a> {
    track: usize,
    /// The ticks since its cluster's time.
    delay: i64,
    is_keyframe: bool,
    /// Whether it holds several frames, as only blocks of sound do in practice.
    is_laced: bool,
    data: &'a [u8],
}

impl<'a> Block<'a> {
    fn read(contents: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(contents);
        let track = ebml::variable_number(&mut reader)?;
        let delay = reader.signed(2)?;
        let flags = reader.number(1)?;
        Some(Self {
            track,
            delay,
            is_keyframe: flags & 0x80 != 0,
            is_laced: flags & 0x06 != 0,
            data: reader.0,
        })
    }

    fn from_group(group: &'a [u8]) -> Option<Self> {
        Some(Self {
            is_keyframe: ebml::child(group, REFERENCE_BLOCK).is_none(),
            ..Self::read(ebml::child(group, BLOCK)?)?
        })
    }
}

pub fn read_track(file: &[u8]) -> Result<Track, Error> {
    let segment = segment(file).ok_or_else(cut_short)?;
    let entry = VideoEntry::find(first_element(segment, TRACKS)?)?;
    let scale = ebml::unsigned_child(first_element(segment, INFO)?, TIMESTAMP_SCALE);
    let tick_nanoseconds = scale.filter(|&scale| scale > 0).unwrap_or(1_000_000) as f64;
    let samples = read_samples(file, segment, entry.number)?;
    let frame_nanoseconds = entry.frame_nanoseconds.unwrap_or(0) as f64;
    let is_steady = is_steady(&samples, frame_nanoseconds / tick_nanoseconds);
    Ok(Track {
        descriptions: vec![entry.description],
        samples,
        ticks_a_second: NANOSECONDS / tick_nanoseconds,
        edits: Vec::new(),
        frame_rate: is_steady.then(|| unround(NANOSECONDS / frame_nanoseconds)),
        orientation: entry.orientation,
    })
}

fn read_samples(file: &[u8], segment: &[u8], track: usize) -> Result<Vec<Sample>, Error> {
    let refuse = |name: &str| Err(Error::UnsupportedVideo(name.into()));
    let mut samples = Samples::new(file);
    let mut cluster_time = 0;
    for element in elements(segment) {
        let block = match element? {
            (SIMPLE_BLOCK, contents) => Block::read(contents),
            (BLOCK_GROUP, contents) => Block::from_group(contents),
            (TIMESTAMP, contents) => {
                cluster_time = ebml::unsigned(contents).ok_or_else(cut_short)? as i64;
                continue;
            }
            (EBML_HEADER, _) => return refuse("several recordings in one file"),
            _ => continue,
        };
        let block = block.ok_or_else(cut_short)?;
        if block.track != track {
            continue;
        }
        if block.is_laced {
            return refuse("a video with several frames in a block");
        }
        let start = block.data.as_ptr().addr() - file.as_ptr().addr();
        samples.push(Sample {
            bytes: start..start + block.data.len(),
            time: cluster_time.saturating_add(block.delay),
            description: 0,
            is_marked_as_keyframe: block.is_keyframe,
        })?;
    }
    Ok(samples.list)
}

/// Whether the frames last `frame_ticks` on average, but for the rounding of their times. A screen
/// recorder states a duration too, and then leaves out the frames in which nothing moves.
fn is_steady(samples: &[Sample], frame_ticks: f64) -> bool {
    let times = || samples.iter().map(|sample| sample.time);
    let (Some(first), Some(last)) = (times().min(), times().max()) else {
        return false;
    };
    let expected = (samples.len() - 1) as f64 * frame_ticks;
    frame_ticks > 0.0 && (last.abs_diff(first) as f64 - expected).abs() <= 1.5
}

/// A rate such as 30 or 30000/1001 is stored as whole nanoseconds a frame. This finds it again.
fn unround(rate: f64) -> f64 {
    [1.0, 1001.0]
        .into_iter()
        .map(|denominator| (rate * denominator).round() / denominator)
        .find(|candidate| (candidate / rate - 1.0).abs() < 1e-6)
        .unwrap_or(rate)
}
