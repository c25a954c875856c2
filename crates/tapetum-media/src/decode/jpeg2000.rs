//! Reads JPEG 2000, in a JP2 file or as a bare codestream.

use hayro_jpeg2000::{DecodeSettings, DecoderContext, Image};
use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer};

use super::failure::{damaged, decoder_failed, unsupported};
use super::header::Header;
use super::levels::from_cmyk;
use crate::error::Error;
use crate::size::Size;

const JP2_SIGNATURE: &[u8] = b"\0\0\0\x0cjP  ";
const CODESTREAM_SIGNATURE: &[u8] = b"\xff\x4f\xff\x51";
const START_OF_TILE: &[u8] = b"\xff\x90\0\x0a";
const END_OF_CODESTREAM: &[u8] = b"\xff\xd9";
/// The decoder holds a sample as a float three times: as a coefficient, while it is transformed,
/// and as the result.
const BYTES_A_SAMPLE: u64 = 12;

pub fn is_jpeg_2000(bytes: &[u8]) -> bool {
    bytes.starts_with(JP2_SIGNATURE) || bytes.starts_with(CODESTREAM_SIGNATURE)
}

fn open(bytes: &[u8]) -> Result<Image<'_>, Error> {
    Image::new(bytes, &DecodeSettings::default()).map_err(damaged)
}

/// Also gives the most bytes that a pixel takes while it is decoded.
pub fn header(bytes: &[u8]) -> Result<(Header, u64), Error> {
    let image = open(bytes)?;
    let channels = u64::from(image.color_space().num_channels()) + u64::from(image.has_alpha());
    if channels > 4 {
        return Err(unsupported(format!("a JPEG 2000 with {channels} channels")));
    }
    let header = Header {
        stored: Size::new(image.width() as usize, image.height() as usize),
        resolution: None,
        orientation: Orientation::NoTransforms,
    };
    Ok((header, channels * BYTES_A_SAMPLE))
}

/// Whether the end marker follows the last tile. Neither marker can occur in coded data.
pub fn is_complete(bytes: &[u8]) -> bool {
    let last = |marker: &[u8]| {
        bytes
            .windows(marker.len())
            .rposition(|window| window == marker)
    };
    last(END_OF_CODESTREAM) > last(START_OF_TILE)
}

pub fn decode(bytes: &[u8]) -> Result<DynamicImage, Error> {
    // The decoder shows a file that is cut short blurred, or with tiles left out.
    if !is_complete(bytes) {
        return Err(damaged("the JPEG 2000 data has no end"));
    }
    let image = open(bytes)?;
    let mut context = DecoderContext::default();
    let decoded = image.decode(&mut context).map_err(damaged)?;
    let width = image.width();
    let height = image.height();
    if let [grey] = decoded.components()
        && let bits @ 9..=16 = grey.bit_depth()
    {
        let widen = |sample: &f32| (sample.round() * f32::from(1_u16 << (16 - bits))) as u16;
        let samples = grey.samples().iter().map(widen).collect();
        let grey = ImageBuffer::from_raw(width, height, samples).ok_or_else(decoder_failed)?;
        return Ok(DynamicImage::ImageLuma16(grey));
    }
    let samples = decoded.data_u8().map_err(|_| decoder_failed())?;
    // A bare codestream names no colours, and Pillow takes its fourth channel for alpha.
    let is_cmyk = image.color_space().num_channels() == 4 && bytes.starts_with(JP2_SIGNATURE);
    let pixels = match decoded.components().len() {
        1 => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageLuma8),
        2 => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageLumaA8),
        3 => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageRgb8),
        4 if is_cmyk => {
            let values = samples
                .as_chunks()
                .0
                .iter()
                .copied()
                .flat_map(from_cmyk)
                .collect();
            ImageBuffer::from_raw(width, height, values).map(DynamicImage::ImageRgb8)
        }
        4 => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageRgba8),
        _ => None,
    };
    pixels.ok_or_else(decoder_failed)
}
