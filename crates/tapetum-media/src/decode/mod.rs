//! Turns a file's bytes into the pixels that a viewer shows: upright, square, 8-bit RGB, with
//! transparency on a background.

mod common;
pub mod failure;
pub mod header;
mod heif;
mod ico;
mod ifd;
mod isolated;
mod jpeg;
mod jpeg2000;
mod levels;
mod metadata;
mod png;
mod tiff;
mod unread;
mod webp;

use std::panic::{UnwindSafe, catch_unwind};

use image::{DynamicImage, RgbImage};

use self::common::CommonFile;
use self::failure::{damaged, decoder_failed};
use self::header::Header;
use self::ifd::Container;
pub use self::levels::WHITE;
use self::tiff::Tiff;
use crate::boxes::is_heif;
use crate::child::Job;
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

/// The AV1 decoder is Rust behind a C interface, where a panic would end the process.
pub static HEIF_JOB: Job = Job {
    name: "heif",
    run: |parent| isolated::serve(parent, heif::decode),
};

pub static JPEG_2000_JOB: Job = Job {
    name: "jp2",
    run: |parent| isolated::serve(parent, jpeg2000::decode),
};

enum File<'a> {
    Heif,
    Jpeg2000 { bytes_a_pixel: u64 },
    Tiff(Tiff<'a>),
    Common(CommonFile<'a>),
}

/// The file's decoder may allocate enough for its metadata and for `pixel_count` pixels.
fn open(
    bytes: &[u8],
    directory: Option<usize>,
    pixel_count: usize,
) -> Result<(File<'_>, Header), Error> {
    if is_heif(bytes) {
        return Ok((File::Heif, heif::header(bytes)?));
    }
    if jpeg2000::is_jpeg_2000(bytes) {
        let (header, bytes_a_pixel) = jpeg2000::header(bytes)?;
        return Ok((File::Jpeg2000 { bytes_a_pixel }, header));
    }
    if let Some(container) = Container::open(bytes) {
        let page = match directory {
            Some(start) => container
                .directory(start)
                .ok_or_else(|| damaged("a directory is missing"))?,
            None => match tiff::pages(container)?[..] {
                [page] => page,
                _ => return Err(Error::SeveralPages),
            },
        };
        let tiff = Tiff::open(page)?;
        let header = tiff.header();
        return Ok((File::Tiff(tiff), header));
    }
    let max_allocation = MAX_METADATA_BYTES + bytes.len() + MAX_BYTES_A_PIXEL * pixel_count;
    let file = CommonFile::open(bytes, max_allocation)?;
    let header = file.header();
    Ok((File::Common(file), header))
}

/// Whether a child process decodes the file.
pub fn is_isolated(bytes: &[u8]) -> bool {
    is_heif(bytes) || jpeg2000::is_jpeg_2000(bytes)
}

/// A panic in a decoder is one more way for a file to be damaged.
fn guarded<T>(read: impl FnOnce() -> Result<T, Error> + UnwindSafe) -> Result<T, Error> {
    catch_unwind(read).unwrap_or_else(|_| Err(decoder_failed()))
}

/// Lists where the directory of each page of a TIFF starts. Any other file has none.
pub fn tiff_pages(bytes: &[u8]) -> Result<Vec<usize>, Error> {
    let Some(container) = Container::open(bytes) else {
        return Ok(Vec::new());
    };
    guarded(|| {
        Ok(tiff::pages(container)?
            .iter()
            .map(|page| page.start)
            .collect())
    })
}

/// Whether a JPEG or a JPEG 2000 has all its data.
pub fn is_whole_jpeg(bytes: &[u8]) -> bool {
    if jpeg2000::is_jpeg_2000(bytes) {
        return jpeg2000::is_complete(bytes);
    }
    jpeg::check_complete(bytes).is_ok()
}

/// Returns the size at which a picture is shown, and the most bytes that a pixel takes while it is
/// decoded. `directory` chooses one of the [`tiff_pages`].
pub fn measure(bytes: &[u8], directory: Option<usize>) -> Result<(Size, u64), Error> {
    guarded(|| {
        let (file, header) = open(bytes, directory, 0)?;
        let bytes_a_pixel = match file {
            File::Heif => USUAL_BYTES_A_PIXEL,
            File::Jpeg2000 { bytes_a_pixel } => bytes_a_pixel,
            File::Tiff(tiff) => tiff.bytes_a_pixel(),
            File::Common(file) => file
                .animation_bytes_a_pixel()
                .unwrap_or(USUAL_BYTES_A_PIXEL),
        };
        Ok((header.shown(), bytes_a_pixel.max(USUAL_BYTES_A_PIXEL)))
    })
}

/// Decodes a picture. `size` is what [`measure`] has given for it.
pub fn pixels(
    bytes: &[u8],
    directory: Option<usize>,
    size: Size,
    background: [u8; 3],
) -> Result<Rgb, Error> {
    guarded(|| {
        let (file, header) = open(bytes, directory, size.pixels())?;
        let stored = match file {
            File::Heif => isolated::decode(
                &HEIF_JOB,
                bytes,
                header.stored,
                USUAL_BYTES_A_PIXEL,
                background,
            )?,
            File::Jpeg2000 { bytes_a_pixel } => isolated::decode(
                &JPEG_2000_JOB,
                bytes,
                header.stored,
                bytes_a_pixel,
                background,
            )?,
            File::Tiff(tiff) => tiff::decode(&tiff, background)?,
            File::Common(file) => file.decode(background)?,
        };
        // Stretching and turning make copies, so they come when the pixels are smallest.
        let mut image = DynamicImage::from(stretch(stored, &header));
        image.apply_orientation(header.orientation);
        Ok(into_rgb(image.into_rgb8()))
    })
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
