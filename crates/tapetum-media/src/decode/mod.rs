//! From a file's bytes to the pixels that a viewer shows: upright, square, 8-bit RGB, with transparency on white.

mod avif;
mod contain;
mod heif;
mod ifd;
mod jpeg;
mod levels;
mod metadata;
mod png;
mod tiff;
mod unread;
mod webp;

use std::borrow::Cow;
use std::io::Cursor;
use std::panic::{UnwindSafe, catch_unwind};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};

use self::contain::contained;
use self::ifd::Container;
use self::levels::{flatten, is_wholly_transparent};
use self::metadata::{Metadata, Resolution};
use self::tiff::Tiff;
use crate::{Error, Filter, Reframe, Rgb, Size};

/// A colour profile is compressed, and could otherwise inflate to gigabytes.
const METADATA_BYTES: usize = 32 << 20;
/// While it is decoded, a pixel is held in its file's form, such as four samples of 16 bits, and as RGB.
pub const USUAL_BYTES_A_PIXEL: u64 = 8 + 3;

/// A library's message, on one line and of a bounded length.
fn brief(message: impl ToString) -> String {
    message
        .to_string()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(200)
        .collect()
}

fn damaged(error: impl ToString) -> Error {
    Error::Damaged(brief(error))
}

/// For a sound file of a kind that is not read. `name` follows "is".
fn unsupported(name: impl ToString) -> Error {
    Error::Unsupported(brief(name))
}

fn decoder_failed() -> Error {
    damaged("its decoder failed")
}

/// Tells a variant that the `image` crate does not read from a file that is damaged.
fn refusal(bytes: &[u8], format: ImageFormat, error: ImageError) -> Error {
    let rare_variant = match format {
        ImageFormat::Jpeg => jpeg::rare_variant(bytes),
        ImageFormat::Png => png::rare_variant(bytes),
        _ => None,
    };
    let format = format!("{format:?}").to_uppercase();
    match error {
        _ if let Some(name) = rare_variant => unsupported(name),
        ImageError::Unsupported(error) => unsupported(format!("a rare kind of {format} ({error})")),
        ImageError::Limits(_) => unsupported(format!(
            "a {format} that needs far more memory than its size calls for"
        )),
        other => damaged(other),
    }
}

struct Header {
    /// As the pixels lie in the file.
    stored: Size,
    /// Where it counts for the picture's shape.
    resolution: Option<Resolution>,
    orientation: Orientation,
}

impl Header {
    /// With square pixels, but not yet upright.
    fn squared(&self) -> Size {
        self.resolution
            .map_or(self.stored, |resolution| resolution.squared(self.stored))
    }

    fn shown(&self) -> Size {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let size = self.squared();
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
                Size::new(size.height, size.width)
            }
            _ => size,
        }
    }
}

enum File<'a> {
    Avif,
    Tiff(Tiff<'a>),
    Other(ImageFormat, Box<dyn ImageDecoder + 'a>),
}

/// `room` bounds what a decoder may allocate, in bytes.
fn open(bytes: &[u8], room: usize) -> Result<(File<'_>, Header), Error> {
    let brands = bytes
        .get(4..bytes.len().min(64))
        .and_then(|start| start.strip_prefix(b"ftyp"))
        .unwrap_or_default();
    if brands
        .chunks(4)
        .any(|brand| brand == b"avif" || brand == b"avis")
    {
        return Ok((File::Avif, avif::header(bytes)?));
    }
    if let Some(container) = Container::open(bytes) {
        let tiff = Tiff::open(container)?;
        let header = tiff.header();
        return Ok((File::Tiff(tiff), header));
    }
    let format = image::guess_format(bytes)
        .ok()
        .filter(ImageFormat::reading_enabled)
        .ok_or_else(|| unread::refusal(bytes))?;
    let file = if format == ImageFormat::WebP {
        webp::without_stale_flags(bytes)
    } else {
        Cow::Borrowed(bytes)
    };
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(room as u64);
    reader.limits(limits);
    let decoder = reader
        .into_decoder()
        .map_err(|error| refusal(bytes, format, error))?;
    let metadata = match format {
        ImageFormat::Jpeg => jpeg::metadata(bytes),
        ImageFormat::Png => png::metadata(bytes),
        ImageFormat::WebP => webp::metadata(bytes),
        _ => Metadata::default(),
    };
    let (width, height) = decoder.dimensions();
    let header = Header {
        stored: Size::new(width as usize, height as usize),
        // Browsers ignore the resolution of these formats, so junk goes unnoticed there. A converted fax keeps its own.
        resolution: metadata
            .dots_per_inch
            .filter(|resolution| resolution.is_of_a_fax()),
        orientation: metadata.orientation(),
    };
    Ok((File::Other(format, Box::new(decoder)), header))
}

/// A panic in a decoder is one more way for a file to be damaged.
fn guarded<T>(read: impl FnOnce() -> Result<T, Error> + UnwindSafe) -> Result<T, Error> {
    catch_unwind(read).unwrap_or_else(|_| Err(decoder_failed()))
}

/// The size as it is shown, and the most bytes that a pixel takes while it is decoded.
pub fn measure(bytes: &[u8]) -> Result<(Size, u64), Error> {
    guarded(|| {
        let (file, header) = open(bytes, METADATA_BYTES + bytes.len())?;
        let bytes_a_pixel = match file {
            File::Tiff(tiff) => tiff.bytes_a_pixel(),
            // An animation is held as a frame, a canvas and the result.
            File::Other(ImageFormat::WebP, decoder) if webp::is_animated(bytes) => {
                8 + u64::from(decoder.color_type().bytes_per_pixel())
            }
            _ => 0,
        };
        Ok((header.shown(), bytes_a_pixel.max(USUAL_BYTES_A_PIXEL)))
    })
}

pub fn pixels(bytes: &[u8], size: Size) -> Result<Rgb, Error> {
    guarded(|| {
        // Four channels of 32 bits, and as much again for the decoder's own copy.
        let (file, header) = open(bytes, METADATA_BYTES + bytes.len() + 32 * size.pixels())?;
        let stored = match file {
            File::Avif => {
                let bytes = bytes.to_vec();
                let image = contained(move || avif::decode(&bytes, header.stored));
                flatten(image.unwrap_or_else(|| Err(decoder_failed()))?)
            }
            File::Tiff(tiff) => tiff.decode()?,
            File::Other(format, decoder) => {
                if format == ImageFormat::Jpeg {
                    jpeg::check_complete(bytes)?;
                }
                let image = DynamicImage::from_decoder(decoder)
                    .map_err(|error| refusal(bytes, format, error))?;
                // Many writers of BMP declare an alpha channel and leave it zero, which browsers show as opaque.
                if format == ImageFormat::Bmp && is_wholly_transparent(&image) {
                    image.into_rgb8()
                } else {
                    flatten(image)
                }
            }
        };
        // Stretching and turning make copies, so they come when the pixels are smallest.
        let mut image = DynamicImage::from(stretch(stored, &header));
        image.apply_orientation(header.orientation);
        Ok(into_rgb(image.into_rgb8()))
    })
}

fn into_rgb(image: RgbImage) -> Rgb {
    Rgb::new(
        Size::new(image.width() as usize, image.height() as usize),
        image.into_raw(),
    )
}

fn stretch(image: RgbImage, header: &Header) -> RgbImage {
    let size = header.squared();
    if size == header.stored {
        return image;
    }
    let stretched = into_rgb(image).reframe(&Reframe::resize(size, Filter::Bicubic));
    RgbImage::from_raw(
        size.width as u32,
        size.height as u32,
        stretched.values().to_vec(),
    )
    .expect("it has that size")
}
