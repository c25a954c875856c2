//! What a JPEG file's segments say, beyond what its decoder reports.

use std::borrow::Cow;

use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::failure::damaged;
use super::metadata::{EXIF_PREFIX, Metadata, Resolution};
use crate::error::Error;

const BASELINE_FRAME: u8 = 0xc0;
const EXTENDED_FRAME: u8 = 0xc1;
const PROGRESSIVE_FRAME: u8 = 0xc2;
const FIRST_RESTART: u8 = 0xd0;
const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;
const APP0: u8 = 0xe0;
const APP1: u8 = 0xe1;
const XMP_PREFIX: &[u8] = b"http://ns.adobe.com/xap/1.0/\0";

/// Lists each segment's marker and contents. Contents are stepped over, since a thumbnail in them
/// has markers of its own.
fn segments(mut rest: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        loop {
            let marker_prefix = rest.iter().position(|&byte| byte == 0xff)?;
            rest = &rest[marker_prefix + 1..];
            match *rest {
                [END_OF_IMAGE, ..] => return Some((END_OF_IMAGE, &rest[..0])),
                [marker @ (0xc0..=0xcf | 0xda..=0xfe), high, low, ..] => {
                    // The length counts its own two bytes, but not the marker.
                    let length = usize::from(u16::from_be_bytes([high, low]));
                    let segment = rest.split_off(..1 + length)?;
                    return Some((marker, segment.get(3..).unwrap_or_default()));
                }
                _ => {}
            }
        }
    })
}

fn header_segments(bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    segments(bytes).take_while(|&(marker, _)| marker != START_OF_SCAN)
}

pub fn metadata(bytes: &[u8]) -> Metadata<'_> {
    let mut metadata = Metadata::default();
    for (marker, contents) in header_segments(bytes) {
        match marker {
            APP1 if let Some(block) = contents.strip_prefix(EXIF_PREFIX) => {
                // A later block continues the first, so the first one's directory decides, as in
                // Pillow and browsers.
                metadata.exif.get_or_insert_default().to_mut().extend(block);
            }
            APP1 if let Some(packet) = contents.strip_prefix(XMP_PREFIX) => {
                metadata.xmp = Some(Cow::Borrowed(packet));
            }
            APP0 if let Some(resolution) = jfif_dots_per_inch(contents) => {
                metadata.dots_per_inch = Some(resolution);
            }
            _ => {}
        }
    }
    metadata
}

fn jfif_dots_per_inch(contents: &[u8]) -> Option<Resolution> {
    const INCHES: u8 = 1;
    const CENTIMETRES: u8 = 2;
    let fields = contents.strip_prefix(b"JFIF\0")?;
    let &[_major, _minor, unit, x_high, x_low, y_high, y_low, ..] = fields else {
        return None;
    };
    let units_per_inch = match unit {
        INCHES => 1.0,
        CENTIMETRES => 2.54,
        _ => return None,
    };
    Some(Resolution {
        across: f64::from(u16::from_be_bytes([x_high, x_low])) * units_per_inch,
        down: f64::from(u16::from_be_bytes([y_high, y_low])) * units_per_inch,
    })
}

/// Names the coding process, if it is one that the decoder reads in part or not at all.
pub fn rare_variant(bytes: &[u8]) -> Option<&'static str> {
    // A frame's marker names the process. Its fields are the depth, the height, the width, and the
    // components with their count.
    header_segments(bytes).find_map(|segment| match segment {
        (0xc0..=0xc2, [12, ..]) => Some("a 12-bit JPEG"),
        (0xc0..=0xc2, [_, _, _, _, _, _, components @ ..]) if is_sampled_in_thirds(components) => {
            Some("a JPEG whose colour is subsampled by 3")
        }
        (0xc3, _) => Some("a lossless JPEG"),
        (0xc5..=0xc7 | 0xcd..=0xcf | 0xde, _) => Some("a hierarchical JPEG"),
        (0xc9..=0xcb, _) => Some("an arithmetic-coded JPEG"),
        (0xf7, _) => Some("JPEG-LS"),
        _ => None,
    })
}

/// Each component has an identifier, its two sampling factors in one byte, and the number of a
/// table.
fn is_sampled_in_thirds(components: &[u8]) -> bool {
    components
        .as_chunks()
        .0
        .iter()
        .any(|[_, factors, _]| factors >> 4 == 3 || factors & 15 == 3)
}

fn has_end(bytes: &[u8]) -> bool {
    segments(bytes).any(|(marker, _)| marker == END_OF_IMAGE)
}

/// Gives the file its end marker, which some cameras leave out.
pub fn with_end(bytes: &[u8]) -> Cow<'_, [u8]> {
    // The usual file is not searched, since that takes a pass over all its data.
    if bytes.ends_with(&[0xff, END_OF_IMAGE]) || has_end(bytes) {
        return bytes.into();
    }
    [bytes, &[0xff, END_OF_IMAGE]].concat().into()
}

/// The decoder paints the rest of a file that is cut short grey, and a model would describe that.
pub fn check_complete(bytes: &[u8]) -> Result<(), Error> {
    if has_end(bytes) || has_all_scans(bytes) && last_scan_is_whole(bytes) {
        return Ok(());
    }
    Err(damaged("the JPEG data has no end"))
}

/// Whether scans have begun that give each component all its 64 coefficients, to the last bit.
fn has_all_scans(bytes: &[u8]) -> bool {
    let is_frame = |&(marker, _): &(u8, &[u8])| {
        matches!(marker, BASELINE_FRAME | EXTENDED_FRAME | PROGRESSIVE_FRAME)
    };
    let Some((process, [_, _, _, _, _, _, components @ ..])) =
        header_segments(bytes).find(is_frame)
    else {
        return false;
    };
    // There is a bit for each coefficient of each component's identifier.
    let mut finished = [0_u64; 256];
    for segment in segments(bytes) {
        // A scan names its components with their tables, a range of coefficients, and their bits.
        let (START_OF_SCAN, &[_, ref scanned @ .., first, last, bits]) = segment else {
            continue;
        };
        let has_last_bit = bits & 15 == 0;
        let coefficients = match process {
            PROGRESSIVE_FRAME if has_last_bit => {
                (first..=last.min(63)).map(|index| 1 << index).sum()
            }
            PROGRESSIVE_FRAME => 0,
            _ => u64::MAX,
        };
        for &[identifier, _tables] in scanned.as_chunks().0 {
            finished[usize::from(identifier)] |= coefficients;
        }
    }
    let mut components = components.as_chunks().0.iter();
    components.all(|&[identifier, _, _]| finished[usize::from(identifier)] == u64::MAX)
}

/// A scan does not say how long it is, and strict decoding does not notice every gap. It is whole
/// if the pixels also do not depend on what follows it.
fn last_scan_is_whole(bytes: &[u8]) -> bool {
    let data = bytes.strip_suffix(&[0xff]).unwrap_or(bytes);
    let pixels = |sequel: &[u8], is_strict: bool| {
        let options = DecoderOptions::default()
            .set_strict_mode(is_strict)
            .set_max_width(usize::MAX)
            .set_max_height(usize::MAX);
        let closed = [data, sequel, &[0xff, END_OF_IMAGE]].concat();
        let pixels = JpegDecoder::new_with_options(ZCursor::new(closed), options).decode();
        pixels.ok().map(|pixels| blake3::hash(&pixels))
    };
    // The data may have stopped where the decoder looks for a restart marker.
    let noise: &[u8] = &[0xad; 64];
    let sequel = [noise, &[0xff, FIRST_RESTART], noise].concat();
    pixels(&[], true).is_some_and(|alone| pixels(&sequel, false) == Some(alone))
}
