//! Decodes a picture in a child process, for the formats whose decoders are young or cannot be
//! unwound.

use image::{DynamicImage, RgbImage};

use super::failure::decoder_failed;
use super::levels::flatten;
use crate::child::{Child, Job, Lane, Limits, Parent};
use crate::error::Error;
use crate::size::Size;

const SECONDS: u64 = 10;
/// A picture gets a further second for each so many of its pixels.
const PIXELS_A_SECOND: u64 = 1_000_000;

/// Has a child run `job`, which must call [`serve`]. The picture may take `bytes_a_pixel`.
pub fn decode(
    job: &Job,
    bytes: &[u8],
    stored: Size,
    bytes_a_pixel: u64,
    background: [u8; 3],
) -> Result<RgbImage, Error> {
    let pixels = stored.pixels() as u64;
    let limits = Limits {
        seconds: SECONDS + pixels / PIXELS_A_SECOND,
        bytes: Lane::Decoding.bytes() + bytes.len() as u64 + pixels * bytes_a_pixel,
    };
    let mut child = Child::start(job, Lane::Decoding, limits)?;
    child.send(&background, bytes)?;
    let ((width, height), values) = child.receive()?;
    let image = RgbImage::from_raw(width, height, values);
    image
        .filter(|image| image.len() == 3 * width as usize * height as usize)
        .ok_or_else(decoder_failed)
}

/// This is the child's side.
pub fn serve(
    parent: &mut Parent,
    decoder: fn(&[u8]) -> Result<DynamicImage, Error>,
) -> Result<(), Error> {
    let (background, bytes) = parent.receive()?;
    let image = flatten(decoder(&bytes)?, background);
    parent.send(&image.dimensions(), &image)
}
