//! Reads the entry that describes a Matroska file's video track.

use image::metadata::Orientation;

use super::ebml::{child, children, float_child, unsigned_child};
use crate::bitstream::colour::ColourDescription;
use crate::error::Error;
use crate::orientation::Transform;
use crate::size::Size;
use crate::video::codec::{Codec, unread_codec};
use crate::video::track::Description;

const TRACK_ENTRY: usize = 0xae;
const TRACK_NUMBER: usize = 0xd7;
const TRACK_TYPE: usize = 0x83;
const DEFAULT_DURATION: usize = 0x23_e383;
const CODEC_ID: usize = 0x86;
const CODEC_PRIVATE: usize = 0x63a2;
const CONTENT_ENCODINGS: usize = 0x6d80;
const VIDEO: usize = 0xe0;
const PIXEL_WIDTH: usize = 0xb0;
const PIXEL_HEIGHT: usize = 0xba;
const COLOUR: usize = 0x55b0;
const MATRIX_COEFFICIENTS: usize = 0x55b1;
const RANGE: usize = 0x55b9;
const PROJECTION: usize = 0x7670;
const POSE_YAW: usize = 0x7673;
const POSE_ROLL: usize = 0x7675;

pub struct VideoEntry {
    /// The number by which blocks name the track.
    pub number: usize,
    pub description: Description,
    /// How long a frame usually lasts.
    pub frame_nanoseconds: Option<usize>,
    pub orientation: Orientation,
}

impl VideoEntry {
    /// Finds the first video track in the element `Tracks`.
    pub fn find(tracks: &[u8]) -> Result<Self, Error> {
        const VIDEO_TYPE: usize = 1;
        let entry = children(tracks, TRACK_ENTRY)
            .find(|entry| unsigned_child(entry, TRACK_TYPE) == Some(VIDEO_TYPE))
            .ok_or(Error::NoVideoTrack)?;
        if child(entry, CONTENT_ENCODINGS).is_some() {
            let name = "a video whose track is encrypted or compressed again";
            return Err(Error::UnsupportedVideo(name.into()));
        }
        let video = child(entry, VIDEO).unwrap_or_default();
        let side = |id| unsigned_child(video, id).unwrap_or(0);
        Ok(Self {
            number: unsigned_child(entry, TRACK_NUMBER).unwrap_or(0),
            description: Description {
                codec: codec(entry)?,
                configuration: child(entry, CODEC_PRIVATE).unwrap_or_default().to_vec(),
                size: Size::new(side(PIXEL_WIDTH), side(PIXEL_HEIGHT)),
                colours: colours(child(video, COLOUR).unwrap_or_default()),
            },
            frame_nanoseconds: unsigned_child(entry, DEFAULT_DURATION),
            orientation: orientation(child(video, PROJECTION).unwrap_or_default()),
        })
    }
}

fn codec(entry: &[u8]) -> Result<Codec, Error> {
    let id = String::from_utf8_lossy(child(entry, CODEC_ID).unwrap_or_default());
    match id.trim_end_matches('\0').trim_start_matches("V_") {
        "MPEG4/ISO/AVC" => Ok(Codec::H264),
        "MPEGH/ISO/HEVC" => Ok(Codec::H265),
        "VP9" => Ok(Codec::Vp9),
        "AV1" => Ok(Codec::Av1),
        other => Err(unread_codec(other)),
    }
}

fn colours(colour: &[u8]) -> ColourDescription {
    const FULL_RANGE: usize = 2;
    let matrix = unsigned_child(colour, MATRIX_COEFFICIENTS).and_then(|n| n.try_into().ok());
    ColourDescription {
        matrix: matrix.unwrap_or(ColourDescription::UNSPECIFIED.matrix),
        is_full_range: unsigned_child(colour, RANGE) == Some(FULL_RANGE),
    }
}

/// Half a turn of yaw mirrors the picture, and the roll then turns it anticlockwise.
fn orientation(projection: &[u8]) -> Orientation {
    let quarter_turns = |id| {
        let degrees = float_child(projection, id).unwrap_or(0.0);
        ((degrees / 90.0).round() as i64).rem_euclid(4) as usize
    };
    let mut transform = Transform::IDENTITY;
    if quarter_turns(POSE_YAW) == 2 {
        transform = transform.mirrored();
    }
    transform
        .turned(quarter_turns(POSE_ROLL))
        .nearest_orientation()
}
