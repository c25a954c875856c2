//! Reads the formats that the `image` crate decodes: JPEG, PNG, WebP, GIF, BMP, ICO and PNM.

use std::borrow::Cow;
use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};

use super::failure::{damaged, unsupported};
use super::header::Header;
use super::levels::{flatten, is_wholly_transparent};
use super::metadata::Metadata;
use super::{ico, jpeg, png, unread, webp};
use crate::error::Error;
use crate::size::Size;

pub struct CommonFile<'a> {
    bytes: &'a [u8],
    format: ImageFormat,
    decoder: Box<dyn ImageDecoder + 'a>,
}

impl<'a> CommonFile<'a> {
    /// `max_allocation` bounds what the decoder may allocate, in bytes.
    pub fn open(bytes: &'a [u8], max_allocation: usize) -> Result<Self, Error> {
        let format = match image::guess_format(bytes) {
            Ok(ImageFormat::Pnm) if !is_pnm(bytes) => return Err(unread::refusal(bytes)),
            Ok(format) if format.reading_enabled() => format,
            _ => return Err(unread::refusal(bytes)),
        };
        let (file_format, file) = match format {
            ImageFormat::Ico => ico::largest_picture(bytes)?,
            ImageFormat::Jpeg => (format, jpeg::with_end(bytes)),
            ImageFormat::Png => (format, png::with_end(bytes)),
            ImageFormat::WebP => (format, webp::without_stale_flags(bytes)),
            _ => (format, Cow::Borrowed(bytes)),
        };
        let mut limits = Limits::default();
        limits.max_alloc = Some(max_allocation as u64);
        let mut reader = ImageReader::with_format(Cursor::new(file), file_format);
        reader.limits(limits);
        let decoder = reader
            .into_decoder()
            .map_err(|error| refusal(bytes, format, error))?;
        Ok(Self {
            bytes,
            format,
            decoder: Box::new(decoder),
        })
    }

    pub fn header(&self) -> Header {
        let metadata = match self.format {
            ImageFormat::Jpeg => jpeg::metadata(self.bytes),
            ImageFormat::Png => png::metadata(self.bytes),
            ImageFormat::WebP => webp::metadata(self.bytes),
            _ => Metadata::default(),
        };
        let (width, height) = self.decoder.dimensions();
        Header {
            stored: Size::new(width as usize, height as usize),
            // Browsers ignore the resolution of these formats, so junk goes unnoticed there. Only a
            // converted fax keeps its own.
            resolution: metadata
                .dots_per_inch
                .filter(|resolution| resolution.is_of_a_fax()),
            orientation: metadata.orientation(),
        }
    }

    /// An animated WebP is held as a frame and a canvas of four bytes a pixel each, and as the
    /// result.
    pub fn animation_bytes_a_pixel(&self) -> Option<u64> {
        if self.format != ImageFormat::WebP || !webp::is_animated(self.bytes) {
            return None;
        }
        Some(4 + 4 + u64::from(self.decoder.color_type().bytes_per_pixel()))
    }

    pub fn decode(self, background: [u8; 3]) -> Result<RgbImage, Error> {
        if self.format == ImageFormat::Jpeg {
            jpeg::check_complete(self.bytes)?;
        }
        let image = DynamicImage::from_decoder(self.decoder)
            .map_err(|error| refusal(self.bytes, self.format, error))?;
        // Many writers of BMP declare an alpha channel and leave it zero, which browsers show as
        // opaque.
        if self.format == ImageFormat::Bmp && is_wholly_transparent(&image) {
            return Ok(image.into_rgb8());
        }
        Ok(flatten(image, background))
    }
}

/// A text may start as a PNM file does, with a word such as P2P. A file goes on with its width, a
/// comment, or a keyword of PAM.
fn is_pnm(bytes: &[u8]) -> bool {
    let [_, kind, space, rest @ ..] = bytes else {
        return false;
    };
    let goes_on =
        |&next: &u8| next.is_ascii_digit() || next == b'#' || *kind == b'7' && *space == b'\n';
    space.is_ascii_whitespace() && rest.trim_ascii_start().first().is_some_and(goes_on)
}

/// Tells a variant that the `image` crate does not read from a file that is damaged.
fn refusal(bytes: &[u8], format: ImageFormat, error: ImageError) -> Error {
    let rare_variant = match format {
        ImageFormat::Jpeg => jpeg::rare_variant(bytes),
        ImageFormat::Png => png::rare_variant(bytes),
        _ => None,
    };
    if let Some(name) = rare_variant {
        return unsupported(name);
    }
    let format = format!("{format:?}").to_uppercase();
    match error {
        ImageError::Unsupported(error) => unsupported(format!("a rare kind of {format} ({error})")),
        ImageError::Limits(_) => unsupported(format!(
            "a {format} that needs far more memory than its size calls for"
        )),
        other => damaged(other),
    }
}
