//! Reads TIFF. The `tiff` crate only decompresses samples here, since it misreads or refuses much
//! of what they can mean.

mod colour;
mod compression;
mod decompress;
mod fax;
mod file;
mod pages;
mod patched;
mod samples;

use image::RgbImage;

use self::compression::Compression;
use self::decompress::decompress;
pub use self::file::Tiff;
pub use self::pages::pages;
use self::samples::Samples;
use crate::error::Error;

pub fn decode(tiff: &Tiff<'_>, background: [u8; 3]) -> Result<RgbImage, Error> {
    // Listing the strips or tiles also checks them, which every compression needs.
    let chunks = tiff.chunks()?;
    let bytes = match tiff.compression {
        Compression::Fax(coding) => fax::decode(tiff, coding, &chunks)?,
        _ => decompress(tiff)?,
    };
    tiff.colours
        .render(&Samples::new(tiff.layout, bytes), background)
}
