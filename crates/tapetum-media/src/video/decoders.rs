//! Gives the four libraries that decode video one interface: a sample goes in, and its frame comes
//! out. They run only in a child process.

use re_rav1d::pixel::{ChromaLocation, YUVRange};
use re_rav1d::{PixelLayout, PlanarImageComponent};

use super::codec::{Codec, Stream};
use super::yuv::{Plane, Siting, Yuv};
use crate::bitstream::colour::ColourDescription;
use crate::bitstream::h265::SequenceParameters;
use crate::bitstream::header::Format;
use crate::bitstream::nal::{Units, has_hole};
use crate::bitstream::{h264, h265, vp9};
use crate::decode::failure::damaged;
use crate::error::Error;
use crate::size::Size;

/// This is the largest frame of H.264's, H.265's and AV1's highest levels, a little above 8K.
pub const MAX_FRAME_PIXELS: u64 = 35_651_584;

pub trait Decoder {
    /// Takes a parameter set from outside the samples that are decoded.
    fn configure(&mut self, _parameter_set: &[u8]) -> Result<(), Error> {
        Ok(())
    }

    /// Returns the sample's frame if it is wanted. One that is not may be skipped, unless others refer
    /// to it.
    fn decode(&mut self, sample: &[u8], is_wanted: bool) -> Result<Option<Yuv>, Error>;
}

/// `record` is the codec's configuration record.
pub fn start<'a>(codec: Codec, record: &'a [u8]) -> Result<Box<dyn Decoder + 'a>, Error> {
    let stream = Stream::new(codec, record)?;
    let sets = stream.recorded_sets().to_vec();
    let mut decoder: Box<dyn Decoder> = match codec {
        Codec::H264 => Box::new(H264 {
            stream,
            decoder: rust_h264::decoder::Decoder::new(),
            format: None,
        }),
        Codec::H265 => Box::new(H265 {
            stream,
            decoder: rust_h265::Decoder::new(),
            parameters: None,
        }),
        Codec::Vp9 => Box::new(Vp9 {
            decoder: rusty_vp9::Vp9Decoder::new(),
            colours: ColourDescription::UNSPECIFIED,
        }),
        Codec::Av1 => Box::new(Av1::new(record)?),
    };
    for set in sets {
        decoder.configure(set)?;
    }
    Ok(decoder)
}

/// Splits a sample into its units, and checks what can be told without decoding them.
fn units<'a>(
    stream: &Stream<'_>,
    sample: &'a [u8],
    is_slice: fn(&[u8]) -> bool,
) -> Result<Units<'a>, Error> {
    let Some(units) = stream.units(sample) else {
        return Err(damaged("a frame's parts do not add up to its length"));
    };
    let has_holes = units.clone().any(|unit| is_slice(unit) && has_hole(unit));
    if has_holes || units.clone().next().is_none() {
        return Err(damaged("a part of a frame is missing"));
    }
    Ok(units)
}

fn bad_header() -> Error {
    damaged("a frame has a bad header")
}

fn unread_feature(codec: &str, feature: &str) -> Error {
    Error::UnsupportedVideo(format!("an {codec} video of a rare kind ({feature})"))
}

struct H264<'a> {
    stream: Stream<'a>,
    decoder: rust_h264::decoder::Decoder,
    format: Option<Format>,
}

impl Decoder for H264<'_> {
    fn configure(&mut self, unit: &[u8]) -> Result<(), Error> {
        use rust_h264::error::DecodeError;
        self.format = h264::format(unit).or(self.format);
        let outcome = h264::with_parsed(unit, |unit| self.decoder.decode_nal(unit));
        match outcome.ok_or_else(bad_header)? {
            // A frame comes out here only if a sample holds a second one.
            Ok(_) => Ok(()),
            Err(DecodeError::Unsupported(feature)) => Err(unread_feature("H.264", feature)),
            Err(error) => Err(damaged(format!("H.264: {error}"))),
        }
    }

    fn decode(&mut self, sample: &[u8], is_wanted: bool) -> Result<Option<Yuv>, Error> {
        for unit in units(&self.stream, sample, h264::is_slice)? {
            if is_wanted || !h264::is_disposable(unit) {
                self.configure(unit)?;
            }
        }
        let (Some(frame), true) = (self.decoder.flush(), is_wanted) else {
            return Ok(None);
        };
        let format = self.format.ok_or_else(bad_header)?;
        let size = Size::new(frame.width as usize, frame.height as usize);
        if size == Size::new(format.size.width, format.size.height / 2) {
            return Err(unread_feature("H.264", "fields that are stored apart"));
        }
        let bit_depth = frame.bit_depth.into();
        Ok(Some(Yuv {
            size,
            chroma_size: Size::new(
                frame.chroma_width() as usize,
                frame.chroma_height() as usize,
            ),
            planes: [frame.y, frame.u, frame.v].map(|plane| Plane::from_bytes(plane, bit_depth)),
            bit_depth,
            colours: format.colours,
            siting_across: Siting::OnFirst,
            siting_down: Siting::Between,
        }))
    }
}

struct H265<'a> {
    stream: Stream<'a>,
    decoder: rust_h265::Decoder,
    parameters: Option<SequenceParameters>,
}

impl H265<'_> {
    fn feed(&mut self, unit: &[u8]) -> Result<Option<rust_h265::Frame>, Error> {
        use rust_h265::DecodeError;
        // Other layers are left out.
        if h265::kind(unit).is_none() {
            return Ok(None);
        }
        if let Some(parameters) = SequenceParameters::read(unit) {
            self.parameters = Some(parameters);
        }
        let unit = rust_h265::parse_nal(unit).ok_or_else(bad_header)?;
        self.decoder.decode_nal(&unit).map_err(|error| match error {
            DecodeError::Unsupported(feature) => unread_feature("H.265", feature),
            error => damaged(format!("H.265: {error}")),
        })
    }
}

impl Decoder for H265<'_> {
    fn configure(&mut self, unit: &[u8]) -> Result<(), Error> {
        self.feed(unit).map(drop)
    }

    fn decode(&mut self, sample: &[u8], is_wanted: bool) -> Result<Option<Yuv>, Error> {
        let mut frame = None;
        for unit in units(&self.stream, sample, h265::is_slice)? {
            let parameters = self.parameters.as_ref();
            if is_wanted || !parameters.is_some_and(|parameters| parameters.is_disposable(unit)) {
                frame = self.feed(unit)?.or(frame);
            }
        }
        let (Some(frame), true) = (self.decoder.flush().or(frame), is_wanted) else {
            return Ok(None);
        };
        let parameters = self.parameters.as_ref().ok_or_else(bad_header)?;
        let size = Size::new(frame.width as usize, frame.height as usize);
        let is_subsampled = frame.chroma_format_idc as usize != h265::CHROMA_444;
        Ok(Some(Yuv {
            size,
            chroma_size: chroma_size(size, is_subsampled, is_subsampled),
            planes: [frame.y, frame.u, frame.v].map(|plane| match plane {
                rust_h265::PixelData::U8(samples) => Plane::Bytes(samples),
                rust_h265::PixelData::U16(samples) => Plane::Words(samples),
            }),
            bit_depth: frame.bit_depth.into(),
            colours: parameters.format.colours,
            siting_across: Siting::OnFirst,
            siting_down: if parameters.has_chroma_at_top {
                Siting::OnFirst
            } else {
                Siting::Between
            },
        }))
    }
}

fn chroma_size(size: Size, is_narrow: bool, is_low: bool) -> Size {
    Size::new(
        size.width.div_ceil(1 + usize::from(is_narrow)),
        size.height.div_ceil(1 + usize::from(is_low)),
    )
}

struct Vp9 {
    decoder: rusty_vp9::Vp9Decoder,
    /// Those of the latest keyframe.
    colours: ColourDescription,
}

impl Decoder for Vp9 {
    fn decode(&mut self, sample: &[u8], is_wanted: bool) -> Result<Option<Yuv>, Error> {
        /// A superframe holds at most this many frames.
        const MAX_FRAMES: usize = 8;
        let failed = |error| damaged(format!("VP9: {error}"));
        if let Some(format) = vp9::format(sample) {
            self.colours = format.colours;
        }
        self.decoder.push(sample, None).map_err(failed)?;
        // The decoder asks for more both after a hidden frame and when it has none left.
        let mut shown = None;
        for _ in 0..MAX_FRAMES {
            match self.decoder.next_frame() {
                Ok(frame) => shown = Some(frame),
                Err(rusty_vp9::Error::Again) => {}
                Err(error) => return Err(failed(error)),
            }
        }
        let (Some(frame), true) = (shown, is_wanted) else {
            return Ok(None);
        };
        let size = Size::new(frame.width as usize, frame.height as usize);
        let bit_depth = frame.bit_depth as usize;
        let planes: [Vec<u8>; 3] = frame.planes.try_into().map_err(|_| bad_header())?;
        Ok(Some(Yuv {
            size,
            chroma_size: chroma_size(size, frame.subsampling_x == 1, frame.subsampling_y == 1),
            planes: planes.map(|plane| Plane::from_bytes(plane, bit_depth)),
            bit_depth,
            colours: self.colours,
            siting_across: Siting::Between,
            siting_down: Siting::Between,
        }))
    }
}

struct Av1 {
    decoder: re_rav1d::Decoder,
    /// The configuration record's sequence header, until it goes in with the first sample.
    sequence_header: Vec<u8>,
}

impl Av1 {
    fn new(record: &[u8]) -> Result<Self, Error> {
        let mut settings = re_rav1d::Settings::new();
        settings.set_n_threads(1);
        settings.set_max_frame_delay(1);
        settings.set_all_layers(false);
        settings.set_frame_size_limit(MAX_FRAME_PIXELS as u32);
        Ok(Self {
            decoder: re_rav1d::Decoder::with_settings(&settings).map_err(damaged)?,
            // It follows four bytes that repeat its main fields.
            sequence_header: record.get(4..).unwrap_or_default().to_vec(),
        })
    }
}

impl Decoder for Av1 {
    fn decode(&mut self, sample: &[u8], is_wanted: bool) -> Result<Option<Yuv>, Error> {
        let failed = |error| damaged(format!("AV1: {error}"));
        let mut data = std::mem::take(&mut self.sequence_header);
        data.extend(sample);
        self.decoder
            .send_data(data, None, None, None)
            .map_err(failed)?;
        let mut shown = None;
        loop {
            match self.decoder.get_picture() {
                Ok(picture) => shown = Some(picture),
                Err(error) if error.is_again() => break,
                Err(error) => return Err(failed(error)),
            }
        }
        Ok(match shown {
            Some(picture) if is_wanted => Some(av1_frame(&picture)),
            _ => None,
        })
    }
}

fn av1_frame(picture: &re_rav1d::Picture) -> Yuv {
    let size = Size::new(picture.width() as usize, picture.height() as usize);
    let layout = picture.pixel_layout();
    let is_narrow = matches!(layout, PixelLayout::I420 | PixelLayout::I422);
    let chroma_size = chroma_size(size, is_narrow, layout == PixelLayout::I420);
    let bit_depth = picture.bit_depth();
    let copy = |component, width: usize| {
        let padded = picture.plane(component);
        let rows = padded.chunks(picture.stride(component) as usize);
        let rows: Vec<&[u8]> = rows
            .map(|row| &row[..width * bit_depth.div_ceil(8)])
            .collect();
        Plane::from_bytes(rows.concat(), bit_depth)
    };
    let chroma = |component| match layout {
        PixelLayout::I400 => Plane::Words(vec![1 << (bit_depth - 1); size.pixels()]),
        _ => copy(component, chroma_size.width),
    };
    Yuv {
        size,
        chroma_size,
        planes: [
            copy(PlanarImageComponent::Y, size.width),
            chroma(PlanarImageComponent::U),
            chroma(PlanarImageComponent::V),
        ],
        bit_depth,
        colours: ColourDescription {
            matrix: picture.matrix_coefficients() as u16,
            is_full_range: picture.color_range() == YUVRange::Full,
        },
        siting_across: match picture.chroma_location() {
            ChromaLocation::Left => Siting::OnFirst,
            _ => Siting::Between,
        },
        siting_down: Siting::Between,
    }
}
