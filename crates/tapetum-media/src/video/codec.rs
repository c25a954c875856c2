//! The video codecs that are read, and what their headers tell without decoding.

use serde::{Deserialize, Serialize};

use crate::bitstream::header::{Format, Keyframe};
use crate::bitstream::nal::{Configuration, Units};
use crate::bitstream::{av1, h264, h265, vp9};
use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Codec {
    H264,
    H265,
    Vp9,
    Av1,
}

/// Refuses a sound file by the name that it gives its codec.
pub fn unread_codec(name: &str) -> Error {
    let name: String = name.trim().escape_default().take(40).collect();
    Error::UnsupportedVideo(format!("a video in the codec {name}"))
}

/// A codec with its configuration record.
pub struct Stream<'a> {
    codec: Codec,
    /// Only H.264 and H.265 have this.
    configuration: Option<Configuration<'a>>,
}

impl<'a> Stream<'a> {
    pub fn new(codec: Codec, record: &'a [u8]) -> Result<Self, Error> {
        let cut_short = || Error::Damaged("its codec's configuration is incomplete".into());
        let configuration = match codec {
            Codec::H264 => Some(Configuration::from_avcc(record).ok_or_else(cut_short)?),
            Codec::H265 => Some(Configuration::from_hvcc(record).ok_or_else(cut_short)?),
            Codec::Vp9 | Codec::Av1 => None,
        };
        Ok(Self {
            codec,
            configuration,
        })
    }

    /// Returns `None` if the sample is damaged, or the codec has no NAL units.
    pub fn units<'s>(&self, sample: &'s [u8]) -> Option<Units<'s>> {
        Units::new(sample, self.configuration.as_ref()?.length_width)
    }

    /// The parameter sets that the configuration record holds.
    pub fn recorded_sets(&self) -> &[&'a [u8]] {
        let configuration = self.configuration.as_ref();
        configuration.map_or(&[], |configuration| &configuration.parameter_sets)
    }

    /// The parameter sets that a sample holds.
    pub fn sets_in<'s>(&self, sample: &'s [u8]) -> impl Iterator<Item = &'s [u8]> + use<'s> {
        let is_parameter_set = match self.codec {
            Codec::H264 => h264::is_parameter_set,
            _ => h265::is_parameter_set,
        };
        let units = self.units(sample).into_iter().flatten();
        units.filter(move |unit| is_parameter_set(unit))
    }

    /// Containers also mark frames at which a picture only begins to be refreshed, so a mark is
    /// checked with this.
    pub fn keyframe(&self, sample: &[u8]) -> Option<Keyframe> {
        match self.codec {
            Codec::H264 => h264::keyframe(self.units(sample)?),
            Codec::H265 => h265::keyframe(self.units(sample)?),
            Codec::Vp9 => vp9::format(sample).map(|_| Keyframe::Closed),
            Codec::Av1 => av1::is_keyframe(sample).then_some(Keyframe::Closed),
        }
    }

    /// Whether a sample that is marked as a keyframe, and is none, may still be sound.
    pub fn is_frame(&self, sample: &[u8]) -> bool {
        match self.codec {
            Codec::H264 | Codec::H265 => self.units(sample).is_some_and(|units| units.count() > 0),
            Codec::Vp9 => vp9::is_frame(sample),
            Codec::Av1 => false,
        }
    }

    /// Whether the sample is sound, and yet gives no frame. Android's recorders write samples that
    /// hold only parameter sets or the end of the stream.
    pub fn is_hidden(&self, sample: &[u8]) -> bool {
        if sample.is_empty() {
            return true;
        }
        let is_slice = match self.codec {
            Codec::H264 => h264::is_slice,
            Codec::H265 => h265::is_slice,
            Codec::Vp9 => return vp9::is_hidden(sample),
            Codec::Av1 => return false,
        };
        let mut units = self.units(sample).into_iter().flatten().peekable();
        units.peek().is_some() && !units.any(is_slice)
    }

    /// Reads a keyframe's format. That of AV1 is left to the container and the decoder.
    pub fn format(&self, keyframe: &[u8]) -> Option<Format> {
        let recorded = self.recorded_sets().iter().copied();
        let mut sets = self.sets_in(keyframe).chain(recorded);
        match self.codec {
            Codec::H264 => sets.find_map(h264::format),
            Codec::H265 => Some(sets.find_map(h265::SequenceParameters::read)?.format),
            Codec::Vp9 => vp9::format(keyframe),
            Codec::Av1 => None,
        }
    }
}
