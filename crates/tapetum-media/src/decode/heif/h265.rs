//! Decodes the H.265 frame of a HEIC's item.
//!
//! `rust_h265` reads no grey frames, which is what alpha is, so those go to `heic-rs`. That one
//! misreads 4:4:4 and 4:2:2 in version 0.1.4.

use rust_h265::{DecodeError, DecodeLimits, Decoder, PixelData};

use super::frame::{Frame, Plane, Samples, Subsampling, Upsampling};
use crate::bitstream::colour::ColourDescription;
use crate::bitstream::h265::{self, SequenceParameters};
use crate::bitstream::nal::{Configuration, Units, has_hole};
use crate::decode::failure::{damaged, unsupported};
use crate::error::Error;
use crate::size::Size;

/// This is what libheif does, which Pillow uses.
const UPSAMPLING: Upsampling = Upsampling::Nearest;

fn incomplete() -> Error {
    damaged("its H.265 data are incomplete")
}

fn unread_feature(feature: &str) -> Error {
    unsupported(format!("a HEIC of a rare kind ({feature})"))
}

/// `record` is the contents of the item's box `hvcC`.
pub fn decode(record: &[u8], data: &[u8]) -> Result<Frame, Error> {
    let configuration = Configuration::from_hvcc(record).ok_or_else(incomplete)?;
    let units = Units::new(data, configuration.length_width).ok_or_else(incomplete)?;
    let recorded = configuration.parameter_sets.into_iter();
    let (sets, slices): (Vec<&[u8]>, Vec<&[u8]>) = recorded
        .chain(units)
        .filter(|unit| h265::is_parameter_set(unit) || h265::is_slice(unit))
        .partition(|unit| h265::is_parameter_set(unit));
    if slices.iter().any(|slice| has_hole(slice)) {
        return Err(incomplete());
    }
    let parameters = sets.iter().find_map(|set| SequenceParameters::read(set));
    let parameters = parameters.ok_or_else(incomplete)?;
    let colours = parameters.format.colours;
    match parameters.chroma_format {
        h265::GREY => decode_grey(&sets, &slices, colours),
        h265::CHROMA_422 => Err(unread_feature("4:2:2 chroma")),
        _ => decode_colour(&[sets, slices].concat(), colours),
    }
}

fn decode_grey(
    sets: &[&[u8]],
    slices: &[&[u8]],
    colours: ColourDescription,
) -> Result<Frame, Error> {
    let frame = heic_rs::hevc::decode_still(sets, slices).map_err(|error| match error {
        heic_rs::Error::Unsupported(feature) => unread_feature(feature),
        error => damaged(error),
    })?;
    Ok(Frame {
        size: Size::new(frame.width as usize, frame.height as usize),
        luma: Plane {
            samples: Samples::Words(frame.y),
            stride: frame.y_stride as usize,
        },
        chroma: None,
        subsampling: Subsampling::default(),
        upsampling: UPSAMPLING,
        bit_depth: frame.bit_depth.into(),
        colours,
    })
}

fn decode_colour(units: &[&[u8]], colours: ColourDescription) -> Result<Frame, Error> {
    // A photo may be larger than any video, and the child process has its own limit.
    let mut decoder = Decoder::with_limits(DecodeLimits {
        max_picture_pixels: u64::MAX,
        max_picture_memory_bytes: u64::MAX,
    });
    let mut decoded = None;
    for unit in units {
        let unit = rust_h265::parse_nal(unit).ok_or_else(incomplete)?;
        let finished = decoder.decode_nal(&unit).map_err(|error| match error {
            DecodeError::Unsupported(feature) => unread_feature(feature),
            error => damaged(error),
        })?;
        decoded = decoded.or(finished);
    }
    let frame = decoded.or_else(|| decoder.flush()).ok_or_else(incomplete)?;

    let size = Size::new(frame.width as usize, frame.height as usize);
    let is_subsampled = frame.chroma_format_idc as usize != h265::CHROMA_444;
    let chroma_width = size.width >> usize::from(is_subsampled);
    let plane = |pixels, stride| Plane {
        samples: Samples::Words(match pixels {
            PixelData::U8(bytes) => bytes.into_iter().map(u16::from).collect(),
            PixelData::U16(words) => words,
        }),
        stride,
    };
    Ok(Frame {
        size,
        luma: plane(frame.y, size.width),
        chroma: Some([frame.u, frame.v].map(|pixels| plane(pixels, chroma_width))),
        subsampling: Subsampling {
            across: is_subsampled,
            down: is_subsampled,
        },
        upsampling: UPSAMPLING,
        bit_depth: frame.bit_depth.into(),
        colours,
    })
}
