//! Reads the headers of H.264's NAL units (ITU-T H.264, 7.3).

use rust_h264::nal::{NalUnit, parse_avcc, parse_sps_info};

use super::bits::Bits;
use super::colour::ColourDescription;
use super::header::{Format, Keyframe};
use crate::size::Size;

const SLICE: u8 = 1;
const IDR_SLICE: u8 = 5;
const SEQUENCE_PARAMETER_SET: u8 = 7;
const PICTURE_PARAMETER_SET: u8 = 8;

fn kind(unit: &[u8]) -> Option<u8> {
    Some(unit.first()? & 31)
}

pub fn is_parameter_set(unit: &[u8]) -> bool {
    matches!(
        kind(unit),
        Some(SEQUENCE_PARAMETER_SET | PICTURE_PARAMETER_SET)
    )
}

pub fn is_slice(unit: &[u8]) -> bool {
    matches!(kind(unit), Some(SLICE | IDR_SLICE))
}

/// Whether the unit is a slice of a frame to which no other refers.
pub fn is_disposable(unit: &[u8]) -> bool {
    kind(unit) == Some(SLICE) && unit[0] & 0x60 == 0
}

/// Judges a frame by its first slice.
pub fn keyframe<'a>(mut units: impl Iterator<Item = &'a [u8]>) -> Option<Keyframe> {
    const INTRA: usize = 2;
    let slice = units.find(|unit| is_slice(unit))?;
    if kind(slice) == Some(IDR_SLICE) {
        return Some(Keyframe::Closed);
    }
    let mut bits = Bits::new(&slice[1..]);
    let _first_macroblock = bits.golomb()?;
    (bits.golomb()? % 5 == INTRA).then_some(Keyframe::Open)
}

/// Hands a unit to `read` in the form of `rust_h264`, which parses only units that follow a length.
pub fn with_parsed<T>(unit: &[u8], read: impl FnOnce(&NalUnit<'_>) -> T) -> Option<T> {
    let length = u32::try_from(unit.len()).ok()?.to_be_bytes();
    let framed = [&length, unit].concat();
    parse_avcc(&framed, length.len()).first().map(read)
}

/// Returns `None` unless the unit is a sound sequence parameter set.
pub fn format(unit: &[u8]) -> Option<Format> {
    if kind(unit)? != SEQUENCE_PARAMETER_SET {
        return None;
    }
    let set = with_parsed(unit, parse_sps_info)?.ok()?;
    Some(Format {
        size: Size::new(set.width as usize, set.height as usize),
        colours: ColourDescription {
            matrix: set.matrix.into(),
            is_full_range: set.full_range,
        },
    })
}
