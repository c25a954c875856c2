//! Finds the largest picture in a Windows icon. The `image` crate would take the deepest one, and
//! refuses one that is a PNG without alpha.

use std::borrow::Cow;

use image::ImageFormat;

use super::failure::damaged;
use crate::error::Error;

const HEADER_BYTES: usize = 6;
const ENTRY_BYTES: usize = 16;
/// An entry ends with the place of its picture, in four bytes.
const OFFSET_FIELD: usize = 12;
const HEADER_OF_ONE: [u8; HEADER_BYTES] = [0, 0, 1, 0, 1, 0];

/// Gives the picture as a file of its own: a PNG, or an icon with one entry.
pub fn largest_picture(bytes: &[u8]) -> Result<(ImageFormat, Cow<'_, [u8]>), Error> {
    let (entry, picture) = largest_entry(bytes).ok_or_else(|| damaged("its picture is missing"))?;
    if picture.starts_with(b"\x89PNG") {
        return Ok((ImageFormat::Png, picture.into()));
    }
    let offset = ((HEADER_BYTES + ENTRY_BYTES) as u32).to_le_bytes();
    let icon = [&HEADER_OF_ONE, &entry[..OFFSET_FIELD], &offset, picture].concat();
    Ok((ImageFormat::Ico, icon.into()))
}

fn largest_entry(bytes: &[u8]) -> Option<(&[u8; ENTRY_BYTES], &[u8])> {
    let (&[.., count_low, count_high], rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    let count = u16::from_le_bytes([count_low, count_high]);
    let (entries, _) = rest.as_chunks::<ENTRY_BYTES>();
    let area_and_depth = |&&[width, height, _, _, _, _, bits, ..]: &&[u8; ENTRY_BYTES]| {
        // A side of 256 or more is written as zero.
        let side = |side: u8| if side == 0 { 256 } else { u32::from(side) };
        (side(width) * side(height), bits)
    };
    let entry = entries
        .get(..count.into())?
        .iter()
        .max_by_key(area_and_depth)?;
    let offset = u32::from_le_bytes(*entry.last_chunk()?);
    Some((entry, bytes.get(offset as usize..)?))
}
