//! A TIFF's decompressed samples, and how they are packed.

use tiff::tags::Tag;

use crate::decode::failure::{damaged, unsupported};
use crate::decode::ifd::Directory;
use crate::error::Error;
use crate::size::Size;

/// CMYK with alpha has five, and an editor may add a few masks.
const MAX_CHANNELS: usize = 16;
/// Floats run from 0 for black to 1 for white, and filters overshoot that a little. Larger ones
/// follow no standard.
const FLOAT_RANGE: std::ops::RangeInclusive<f32> = -0.5..=1.5;

#[derive(Clone, Copy)]
pub struct Layout {
    pub size: Size,
    pub channels: usize,
    /// A sample has 1, 2, 4, 8 or 16 bits for an unsigned integer, or 32 for a float.
    pub bits: usize,
    /// Whether each channel is stored apart from the others.
    pub is_planar: bool,
}

impl Layout {
    pub fn read(page: Directory<'_>) -> Result<Self, Error> {
        let side = |tag| {
            page.number(tag)
                .filter(|side| (1..=u32::MAX as usize).contains(side))
        };
        let (Some(width), Some(height)) = (side(Tag::ImageWidth), side(Tag::ImageLength)) else {
            return Err(damaged("it has no size"));
        };
        let channels = page.number(Tag::SamplesPerPixel).unwrap_or(1);
        if !(1..=MAX_CHANNELS).contains(&channels) {
            return Err(unsupported(format!("a TIFF with {channels} channels")));
        }
        let bits = page.number(Tag::BitsPerSample).unwrap_or(1);
        let mut depths = page.numbers(Tag::BitsPerSample).take(channels);
        if depths.any(|depth| depth != bits) {
            return Err(unsupported("a TIFF whose channels differ in depth"));
        }
        check_sample_format(page, bits)?;
        Ok(Self {
            size: Size::new(width, height),
            channels,
            bits,
            is_planar: channels > 1 && page.number(Tag::PlanarConfiguration) == Some(2),
        })
    }

    pub fn planes(&self) -> usize {
        if self.is_planar { self.channels } else { 1 }
    }

    /// The bytes in a row of one plane. Each row starts on a byte.
    pub fn row_bytes(&self) -> usize {
        (self.size.width * self.channels / self.planes() * self.bits).div_ceil(8)
    }

    pub fn plane_bytes(&self) -> usize {
        self.size.height * self.row_bytes()
    }
}

fn check_sample_format(page: Directory<'_>, bits: usize) -> Result<(), Error> {
    const UNSIGNED: usize = 1;
    const SIGNED: usize = 2;
    const FLOAT: usize = 3;
    let kind = match page.number(Tag::SampleFormat).unwrap_or(UNSIGNED) {
        UNSIGNED if matches!(bits, 1 | 2 | 4 | 8 | 16) => return Ok(()),
        FLOAT if bits == 32 => return Ok(()),
        UNSIGNED => "integer",
        SIGNED => "signed",
        FLOAT => "floating-point",
        _ => "complex or untyped",
    };
    Err(unsupported(format!(
        "a TIFF with {bits}-bit {kind} samples"
    )))
}

pub struct Samples {
    pub layout: Layout,
    /// The samples are in this machine's byte order.
    bytes: Vec<u8>,
}

impl Samples {
    pub fn new(layout: Layout, bytes: Vec<u8>) -> Self {
        Self { layout, bytes }
    }

    /// Refuses floats whose brightness is not known.
    pub fn check_range(&self) -> Result<(), Error> {
        if self.layout.bits != 32 {
            return Ok(());
        }
        let (words, _) = self.bytes.as_chunks();
        let mut floats = words.iter().map(|&word| f32::from_ne_bytes(word));
        if floats.any(|value| !value.is_nan() && !FLOAT_RANGE.contains(&value)) {
            return Err(unsupported(
                "a TIFF with floating-point samples outside the range from 0 to 1",
            ));
        }
        Ok(())
    }

    /// Reads one channel of one row. Floats are scaled to 16 bits.
    pub fn read_row(&self, y: usize, channel: usize, values: &mut [u16]) {
        let Layout {
            channels,
            bits,
            is_planar,
            ..
        } = self.layout;
        let plane_start = if is_planar {
            channel * self.layout.plane_bytes()
        } else {
            0
        };
        let row = &self.bytes[plane_start + y * self.layout.row_bytes()..];
        let first = if is_planar { 0 } else { channel };
        let step = if is_planar { 1 } else { channels };
        for (x, value) in values.iter_mut().enumerate() {
            let index = first + x * step;
            *value = match bits {
                8 => row[index].into(),
                16 => u16::from_ne_bytes(row.as_chunks().0[index]),
                32 => (f32::from_ne_bytes(row.as_chunks().0[index]) * 65535.0).round() as u16,
                _ => {
                    // Small samples are packed from the high bits of each byte down.
                    let first_bit = index * bits;
                    let shift = 8 - bits - first_bit % 8;
                    u16::from(row[first_bit / 8] >> shift) & ((1 << bits) - 1)
                }
            };
        }
    }

    /// The largest sample in the first `channels` channels.
    pub fn largest(&self, channels: usize) -> u16 {
        let mut values = vec![0; self.layout.size.width];
        let mut largest = 0;
        for y in 0..self.layout.size.height {
            for channel in 0..channels {
                self.read_row(y, channel, &mut values);
                largest = values.iter().copied().fold(largest, u16::max);
            }
        }
        largest
    }
}
