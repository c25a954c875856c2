//! Turns a file's bytes into the pixels that a viewer shows: upright, square, 8-bit RGB, with
//! transparency on white.

mod avif;
mod common;
mod contain;
mod failure;
mod header;
mod ifd;
mod jpeg;
mod levels;
mod metadata;
mod png;
mod tiff;
mod unread;
mod webp;

use std::panic::{UnwindSafe, catch_unwind};

use image::{DynamicImage, RgbImage};

use self::common::CommonFile;
use self::contain::contained;
use self::failure::decoder_failed;
use self::header::Header;
use self::ifd::Container;
use self::levels::flatten;
use self::tiff::Tiff;
use crate::error::Error;
use crate::reframe::Reframe;
use crate::resize::Filter;
use crate::rgb::Rgb;
use crate::size::Size;

/// A colour profile is compressed, and could inflate to gigabytes without this limit.
const MAX_METADATA_BYTES: usize = 32 << 20;
/// While it is decoded, a pixel is held in its file's form, such as four samples of 16 bits, and as
/// RGB.
pub const USUAL_BYTES_A_PIXEL: u64 = 8 + 3;
/// This allows for four channels of 32 bits, and as much again for the decoder's own copy.
const MAX_BYTES_A_PIXEL: usize = 32;

enum File<'a> {
    Avif,
    Tiff(Tiff<'a>),
    Common(CommonFile<'a>),
}

/// The file's decoder may allocate enough for its metadata and for `pixel_count` pixels.
fn open(bytes: &[u8], pixel_count: usize) -> Result<(File<'_>, Header), Error> {
    if avif::is_avif(bytes) {
        return Ok((File::Avif, avif::header(bytes)?));
    }
    if let Some(container) = Container::open(bytes) {
        let tiff = Tiff::open(container)?;
        let header = tiff.header();
        return Ok((File::Tiff(tiff), header));
    }
    let max_allocation = MAX_METADATA_BYTES + bytes.len() + MAX_BYTES_A_PIXEL * pixel_count;
    let file = CommonFile::open(bytes, max_allocation)?;
    let header = file.header();
    Ok((File::Common(file), header))
}

/// A panic in a decoder is one more way for a file to be damaged.
fn guarded<T>(read: impl FnOnce() -> Result<T, Error> + UnwindSafe) -> Result<T, Error> {
    catch_unwind(read).unwrap_or_else(|_| Err(decoder_failed()))
}

/// Returns the size at which a picture is shown, and the most bytes that a pixel takes while it is
/// decoded.
pub fn measure(bytes: &[u8]) -> Result<(Size, u64), Error> {
    guarded(|| {
        let (file, header) = open(bytes, 0)?;
        let bytes_a_pixel = match file {
            File::Avif => USUAL_BYTES_A_PIXEL,
            File::Tiff(tiff) => tiff.bytes_a_pixel(),
            File::Common(file) => file
                .animation_bytes_a_pixel()
                .unwrap_or(USUAL_BYTES_A_PIXEL),
        };
        Ok((header.shown(), bytes_a_pixel.max(USUAL_BYTES_A_PIXEL)))
    })
}

/// Decodes a picture. `size` is what [`measure`] has given for it.
pub fn pixels(bytes: &[u8], size: Size) -> Result<Rgb, Error> {
    guarded(|| {
        let (file, header) = open(bytes, size.pixels())?;
        let stored = match file {
            File::Avif => decode_avif(bytes.to_vec(), header.stored)?,
            File::Tiff(tiff) => tiff::decode(&tiff)?,
            File::Common(file) => file.decode()?,
        };
        // Stretching and turning make copies, so they come when the pixels are smallest.
        let mut image = DynamicImage::from(stretch(stored, &header));
        image.apply_orientation(header.orientation);
        Ok(into_rgb(image.into_rgb8()))
    })
}

fn decode_avif(bytes: Vec<u8>, stored: Size) -> Result<RgbImage, Error> {
    let outcome = contained(move || avif::decode(&bytes, stored));
    let image = outcome.unwrap_or_else(|| Err(decoder_failed()))?;
    Ok(flatten(image))
}

fn into_rgb(image: RgbImage) -> Rgb {
    let size = Size::new(image.width() as usize, image.height() as usize);
    Rgb::new(size, image.into_raw())
}

/// Makes the pixels square.
fn stretch(image: RgbImage, header: &Header) -> RgbImage {
    let size = header.squared();
    if size == header.stored {
        return image;
    }
    let stretched = into_rgb(image).reframe(&Reframe::resize(size, Filter::Bicubic));
    let values = stretched.values().to_vec();
    RgbImage::from_raw(size.width as u32, size.height as u32, values).expect("it has that size")
}
