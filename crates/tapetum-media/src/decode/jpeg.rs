//! What a JPEG file's segments say, beyond what its decoder reports.

use std::borrow::Cow;

use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::failure::damaged;
use super::metadata::{EXIF_PREFIX, Metadata, Resolution};
use crate::error::Error;

const BASELINE_FRAME: u8 = 0xc0;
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

/// The decoder paints the rest of a file that is cut short grey, and a model would describe that.
/// Some cameras only leave out the end marker. A strict pass tells the two apart, unless later
/// scans may be missing as a whole.
pub fn check_complete(bytes: &[u8]) -> Result<(), Error> {
    if segments(bytes).any(|(marker, _)| marker == END_OF_IMAGE) {
        return Ok(());
    }
    if has_one_scan(bytes) && decodes_strictly(bytes) {
        return Ok(());
    }
    Err(damaged("the JPEG data has no end"))
}

/// Whether the file is a baseline JPEG whose first scan has all its components.
fn has_one_scan(bytes: &[u8]) -> bool {
    let frame = header_segments(bytes).find(|&(marker, _)| marker == BASELINE_FRAME);
    let first_scan = segments(bytes).find(|&(marker, _)| marker == START_OF_SCAN);
    let components = frame.and_then(|(_, fields)| fields.get(5));
    let scanned_components = first_scan.and_then(|(_, fields)| fields.first());
    components.is_some() && components == scanned_components
}

/// Whether the file is flawless once it is given its end marker.
fn decodes_strictly(bytes: &[u8]) -> bool {
    let options = DecoderOptions::default()
        .set_strict_mode(true)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX);
    let closed = [bytes, &[0xff, END_OF_IMAGE]].concat();
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(closed), options);
    decoder.decode().is_ok()
}
