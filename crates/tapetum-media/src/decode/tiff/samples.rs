//! A TIFF's decompressed samples, and how they are packed.

use tiff::tags::Tag;

use crate::decode::ifd::Directory;
use crate::decode::{damaged, unsupported};
use crate::{Error, Size};

/// CMYK with alpha has five, and an editor may add a few masks.
const MAX_CHANNELS: usize = 16;
/// Floats run from 0 for black to 1 for white, and filters overshoot that a little. Larger ones follow no standard.
const FLOAT_RANGE: std::ops::RangeInclusive<f32> = -0.5..=1.5;

#[derive(Clone, Copy)]
pub struct Layout {
    pub size: Size,
    pub channels: usize,
    /// Of one sample: 1, 2, 4, 8 or 16 for an unsigned integer, or 32 for a float.
    pub bits: usize,
    /// Whether each channel is stored apart from the others.
    pub is_planar: bool,
}

impl Layout {
    pub fn read(page: Directory<'_>) -> Result<Self, Error> {
        const UNSIGNED: usize = 1;
        const SIGNED: usize = 2;
        const FLOAT: usize = 3;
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
        if page
            .numbers(Tag::BitsPerSample)
            .take(channels)
            .any(|other| other != bits)
        {
            return Err(unsupported("a TIFF whose channels differ in depth"));
        }
        let is_planar = channels > 1 && page.number(Tag::PlanarConfiguration) == Some(2);
        let kind = match (page.number(Tag::SampleFormat).unwrap_or(UNSIGNED), bits) {
            (UNSIGNED, 1 | 2 | 4 | 8 | 16) | (FLOAT, 32) => {
                return Ok(Self {
                    size: Size::new(width, height),
                    channels,
                    bits,
                    is_planar,
                });
            }
            (UNSIGNED, _) => "integer",
            (SIGNED, _) => "signed",
            (FLOAT, _) => "floating-point",
            _ => "complex or untyped",
        };
        Err(unsupported(format!(
            "a TIFF with {bits}-bit {kind} samples"
        )))
    }

    pub fn planes(&self) -> usize {
        if self.is_planar { self.channels } else { 1 }
    }

    /// Of one plane. Each row starts on a byte.
    pub fn row_bytes(&self) -> usize {
        (self.size.width * self.channels / self.planes() * self.bits).div_ceil(8)
    }

    pub fn plane_bytes(&self) -> usize {
        self.size.height * self.row_bytes()
    }
}

pub struct Samples {
    pub layout: Layout,
    /// In this machine's byte order.
    bytes: Vec<u8>,
}

impl Samples {
    pub fn new(layout: Layout, bytes: Vec<u8>) -> Self {
        Self { layout, bytes }
    }

    pub fn check_range(&self) -> Result<(), Error> {
        let mut floats = self
            .bytes
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f32::from_ne_bytes(bytes));
        if self.layout.bits == 32
            && floats.any(|value| !value.is_nan() && !FLOAT_RANGE.contains(&value))
        {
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
                    u16::from(row[index * bits / 8] >> (8 - bits - index * bits % 8))
                        & ((1 << bits) - 1)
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
