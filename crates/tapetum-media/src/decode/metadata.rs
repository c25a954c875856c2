//! What a file's metadata says about how its pixels are shown: which way up, and in what shape.

use std::borrow::Cow;

use image::metadata::Orientation;
use tiff::tags::Tag;

use super::ifd::Container;
use crate::size::Size;

pub const EXIF_PREFIX: &[u8] = b"Exif\0\0";
/// A fax's pixels are up to about twice as long as they are wide. Resolutions much further apart
/// are junk.
const MAX_PIXEL_ASPECT: f64 = 4.5;
/// Resolutions closer than this differ only by rounding.
const MIN_PIXEL_ASPECT: f64 = 1.01;

#[derive(Default)]
pub struct Metadata<'a> {
    pub exif: Option<Cow<'a, [u8]>>,
    pub xmp: Option<Cow<'a, [u8]>>,
    pub dots_per_inch: Option<Resolution>,
}

impl Metadata<'_> {
    /// As in Pillow's `exif_transpose`, XMP counts only where EXIF has no orientation. A broken
    /// block is passed over, since a viewer still shows the picture.
    pub fn orientation(&self) -> Orientation {
        let from_exif = self.exif.as_deref().and_then(exif_orientation);
        let from_xmp = || self.xmp.as_deref().and_then(xmp_orientation);
        orientation(from_exif.or_else(from_xmp))
    }
}

/// Converts from EXIF's numbering, in which other numbers than 2 to 8 change nothing.
pub fn orientation(number: Option<usize>) -> Orientation {
    number
        .and_then(|number| Orientation::from_exif(number.try_into().ok()?))
        .unwrap_or(Orientation::NoTransforms)
}

pub fn exif_orientation(mut block: &[u8]) -> Option<usize> {
    // The prefix belongs to JPEG, but writers carry it over to other formats, and some double it.
    while let Some(rest) = block.strip_prefix(EXIF_PREFIX) {
        block = rest;
    }
    Container::open(block)?.first()?.number(Tag::Orientation)
}

/// XMP gives the orientation as an attribute or as an element.
pub fn xmp_orientation(packet: &[u8]) -> Option<usize> {
    const NAME: &[u8] = b"tiff:Orientation";
    (0..packet.len()).find_map(|start| match packet[start..].strip_prefix(NAME)? {
        [b'=', b'"' | b'\'', digit, ..] | [b'>', digit, ..] if digit.is_ascii_digit() => {
            Some((digit - b'0').into())
        }
        _ => None,
    })
}

/// Pixels to a unit of length, along the axes as they are stored.
#[derive(Clone, Copy)]
pub struct Resolution {
    pub across: f64,
    pub down: f64,
}

impl Resolution {
    /// Whether these, taken as dots per inch, are near those of a fax (ITU-T T.4).
    pub fn is_of_a_fax(self) -> bool {
        let is_near = |dots: f64, standard: f64| (dots / standard - 1.0).abs() < 0.03;
        // A fax has about 202 dots an inch along a line, and one of three densities of lines.
        let is_fax = |line, feed| {
            is_near(line, 202.0) && [99.0, 198.0, 396.0].iter().any(|&rows| is_near(feed, rows))
        };
        is_fax(self.across, self.down) || is_fax(self.down, self.across)
    }

    /// The size at which the pixels are square. The coarser axis is stretched, so that no detail is
    /// lost.
    pub fn squared(self, stored: Size) -> Size {
        let stretched = |side: usize, factor: f64| {
            let applies = (MIN_PIXEL_ASPECT..=MAX_PIXEL_ASPECT).contains(&factor);
            if applies {
                (side as f64 * factor).round() as usize
            } else {
                side
            }
        };
        Size::new(
            stretched(stored.width, self.down / self.across),
            stretched(stored.height, self.across / self.down),
        )
    }
}
