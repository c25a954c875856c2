//! From a file's bytes to the pixels that a viewer shows: upright, 8-bit RGB, with transparency on white.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use crate::{Error, Rgb, Size};

fn damaged(error: impl ToString) -> Error {
    Error::Damaged(error.to_string().split_whitespace().collect::<Vec<_>>().join(" ").chars().take(200).collect())
}

/// Names what people send in place of a picture that we read.
fn unread_format(bytes: &[u8]) -> Error {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(512)]).to_ascii_lowercase();
    Error::Unsupported(match bytes {
        [] => return Error::Empty,
        [_, _, _, _, b'f', b't', b'y', b'p', brand @ ..] => match brand {
            [b'a', b'v', b'i', ..] => "AVIF",
            [b'h', b'e', ..] | [b'm', b'i' | b's', b'f', b'1', ..] => "HEIC",
            _ => "a video",
        },
        [0x1a, 0x45, 0xdf, 0xa3, ..] | [b'R', b'I', b'F', b'F', _, _, _, _, b'A', b'V', b'I', ..] => "a video",
        [0xff, 0x0a, ..] | [0, 0, 0, 0x0c, b'J', b'X', b'L', ..] => "JPEG XL",
        [b'%', b'P', b'D', b'F', ..] => "a PDF",
        _ if start.contains("<html") || start.contains("<!doctype html") => "a web page",
        _ if start.contains("<svg") => "SVG",
        _ => return Error::Unknown,
    })
}

fn open(bytes: &[u8]) -> Result<(impl ImageDecoder, Orientation), Error> {
    let format =
        image::guess_format(bytes).ok().filter(|format| format.reading_enabled() && *format != ImageFormat::Avif);
    let reader = ImageReader::with_format(Cursor::new(bytes), format.ok_or_else(|| unread_format(bytes))?);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    // A viewer shows a picture whose EXIF block is broken.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

pub fn size(bytes: &[u8]) -> Result<Size, Error> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (decoder, orientation) = open(bytes)?;
    let (width, height) = (decoder.dimensions().0 as usize, decoder.dimensions().1 as usize);
    let turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    Ok(if turned { Size::new(height, width) } else { Size::new(width, height) })
}

pub fn pixels(bytes: &[u8]) -> Result<Rgb, Error> {
    let (decoder, orientation) = open(bytes)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    let size = Size::new(image.width() as usize, image.height() as usize);
    let color = image.color();
    let values = if color.bytes_per_pixel() > color.channel_count() {
        // Pillow keeps the high byte of deeper samples.
        image.into_rgba16().pixels().flat_map(|pixel| on_white(pixel.0.map(|value| (value >> 8) as u8))).collect()
    } else if color.has_alpha() {
        image.into_rgba8().pixels().flat_map(|pixel| on_white(pixel.0)).collect()
    } else {
        image.into_rgb8().into_raw()
    };
    Ok(Rgb::new(size, values))
}

/// Rounds to nearest, which gives the values of Pillow's `alpha_composite`.
fn on_white([red, green, blue, alpha]: [u8; 4]) -> [u8; 3] {
    let alpha = u32::from(alpha);
    [red, green, blue].map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
}
