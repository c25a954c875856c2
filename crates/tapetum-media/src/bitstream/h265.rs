//! Reads the headers of H.265's NAL units (ITU-T H.265, 7.3). Neither of our decoders for it tells
//! the colour description, which lies at the end of the sequence parameter set.

use super::bits::Bits;
use super::colour::ColourDescription;
use super::header::{Format, Keyframe};
use crate::size::Size;

const FIRST_BLA_SLICE: u8 = 16;
const IDR_SLICES: [u8; 2] = [19, 20];
const CRA_SLICE: u8 = 21;
const VIDEO_PARAMETER_SET: u8 = 32;
const SEQUENCE_PARAMETER_SET: u8 = 33;
const PICTURE_PARAMETER_SET: u8 = 34;
/// These are values of `chroma_format`.
pub const GREY: usize = 0;
pub const CHROMA_420: usize = 1;
pub const CHROMA_422: usize = 2;
pub const CHROMA_444: usize = 3;
/// A frame has at most this many references.
const MAX_REFERENCES: usize = 16;

/// Returns `None` for the layers above the first, which hold alpha or a second eye's view.
pub fn kind(unit: &[u8]) -> Option<u8> {
    let &[first, second, ..] = unit else {
        return None;
    };
    let is_base_layer = first & 1 == 0 && second >> 3 == 0;
    is_base_layer.then_some(first >> 1 & 63)
}

pub fn is_parameter_set(unit: &[u8]) -> bool {
    matches!(
        kind(unit),
        Some(VIDEO_PARAMETER_SET..=PICTURE_PARAMETER_SET)
    )
}

pub fn is_slice(unit: &[u8]) -> bool {
    kind(unit).is_some_and(|kind| kind < VIDEO_PARAMETER_SET)
}

/// Judges a frame by its first slice.
pub fn keyframe<'a>(mut units: impl Iterator<Item = &'a [u8]>) -> Option<Keyframe> {
    match kind(units.find(|unit| is_slice(unit))?)? {
        kind if IDR_SLICES.contains(&kind) => Some(Keyframe::Closed),
        FIRST_BLA_SLICE..=CRA_SLICE => Some(Keyframe::Open),
        _ => None,
    }
}

pub struct SequenceParameters {
    pub format: Format,
    pub chroma_format: usize,
    /// Whether chroma samples lie on the first row of luma, and not between two rows.
    pub has_chroma_at_top: bool,
    /// The number of the highest temporal sub-layer, from 0.
    top_sub_layer: usize,
}

impl SequenceParameters {
    /// Returns `None` unless the unit is a sound sequence parameter set.
    pub fn read(unit: &[u8]) -> Option<Self> {
        if kind(unit)? != SEQUENCE_PARAMETER_SET {
            return None;
        }
        let payload = rust_h265::parse_nal(unit)?.rbsp;
        let bits = &mut Bits::new(&payload);
        let _video_parameter_set = bits.number(4)?;
        let top_sub_layer = bits.number(3)?;
        let _is_nested = bits.flag()?;
        skip_profiles(bits, top_sub_layer)?;
        let _id = bits.golomb()?;
        let chroma_format = bits.golomb()?;
        let mut parameters = Self {
            format: Format {
                size: read_size(bits, chroma_format)?,
                colours: ColourDescription::UNSPECIFIED,
            },
            chroma_format,
            has_chroma_at_top: false,
            top_sub_layer,
        };
        skip_coding_tools(bits, top_sub_layer)?;
        let has_usability_information = bits.flag()?;
        if has_usability_information {
            parameters.read_usability_information(bits)?;
        }
        Some(parameters)
    }

    /// Whether the unit is a slice of a frame to which no other refers.
    pub fn is_disposable(&self, unit: &[u8]) -> bool {
        // Slices of the even kinds are no references within their own sub-layer.
        let is_even = matches!(kind(unit), Some(0 | 2 | 4 | 6 | 8));
        is_even && usize::from(unit[1] & 7) == self.top_sub_layer + 1
    }

    fn read_usability_information(&mut self, bits: &mut Bits<'_>) -> Option<()> {
        const EXPLICIT_ASPECT_RATIO: usize = 255;
        let has_aspect_ratio = bits.flag()?;
        if has_aspect_ratio && bits.number(8)? == EXPLICIT_ASPECT_RATIO {
            bits.skip(32);
        }
        let has_overscan = bits.flag()?;
        bits.skip(usize::from(has_overscan));
        let has_signal_type = bits.flag()?;
        if has_signal_type {
            let _video_format = bits.number(3)?;
            self.format.colours.is_full_range = bits.flag()?;
            let has_colour_description = bits.flag()?;
            if has_colour_description {
                let _primaries_and_transfer = bits.number(16)?;
                self.format.colours.matrix = bits.number(8)? as u16;
            }
        }
        let has_chroma_location = bits.flag()?;
        self.has_chroma_at_top = has_chroma_location && matches!(bits.golomb()?, 2 | 3);
        Some(())
    }
}

/// Passes over `profile_tier_level`.
fn skip_profiles(bits: &mut Bits<'_>, top_sub_layer: usize) -> Option<()> {
    const PROFILE_BITS: usize = 88;
    const LEVEL_BITS: usize = 8;
    bits.skip(PROFILE_BITS + LEVEL_BITS);
    let mut sub_layer_bits = 0;
    for _ in 0..top_sub_layer {
        sub_layer_bits += PROFILE_BITS * bits.number(1)?;
        sub_layer_bits += LEVEL_BITS * bits.number(1)?;
    }
    if top_sub_layer > 0 {
        // The flags are padded to those of eight sub-layers.
        bits.skip(2 * (8 - top_sub_layer) + sub_layer_bits);
    }
    Some(())
}

/// Returns the size of the conformance window.
fn read_size(bits: &mut Bits<'_>, chroma_format: usize) -> Option<Size> {
    // The window is measured in chroma samples, which have this size.
    let unit = match chroma_format {
        CHROMA_420 => Size::new(2, 2),
        CHROMA_422 => Size::new(2, 1),
        CHROMA_444 => {
            let _has_separate_planes = bits.flag()?;
            Size::square(1)
        }
        _ => Size::square(1),
    };
    let mut size = Size::new(bits.golomb()?, bits.golomb()?);
    let has_window = bits.flag()?;
    if has_window {
        let left_and_right = bits.golomb()? + bits.golomb()?;
        let top_and_bottom = bits.golomb()? + bits.golomb()?;
        size.width = size.width.checked_sub(unit.width * left_and_right)?;
        size.height = size.height.checked_sub(unit.height * top_and_bottom)?;
    }
    Some(size)
}

/// Passes over all that lies between the size and the usability information.
fn skip_coding_tools(bits: &mut Bits<'_>, top_sub_layer: usize) -> Option<()> {
    // The depths of luma and chroma.
    bits.skip_golombs(2)?;
    let order_count_bits = bits.golomb()? + 4;
    let has_limits_for_each_sub_layer = bits.flag()?;
    if has_limits_for_each_sub_layer {
        bits.skip_golombs(3 * top_sub_layer)?;
    }
    // The buffer's three limits, and six sizes and depths of blocks.
    bits.skip_golombs(3 + 6)?;
    let uses_scaling_lists = bits.flag()?;
    if uses_scaling_lists && bits.flag()? {
        skip_scaling_lists(bits)?;
    }
    // The flags for asymmetric partitions and for sample adaptive offsets.
    bits.skip(2);
    let uses_pcm = bits.flag()?;
    if uses_pcm {
        bits.skip(8);
        bits.skip_golombs(2)?;
        bits.skip(1);
    }
    skip_reference_sets(bits)?;
    let has_long_term_references = bits.flag()?;
    if has_long_term_references {
        let count = bits.golomb()?.min(2 * MAX_REFERENCES);
        bits.skip(count * (order_count_bits + 1));
    }
    // The flags for temporal motion vectors and for strong intra smoothing.
    bits.skip(2);
    Some(())
}

fn skip_scaling_lists(bits: &mut Bits<'_>) -> Option<()> {
    // For each size of block, these are its lists and the codes in one that is spelled out.
    for (list_count, code_count) in [(6, 16), (6, 64), (6, 65), (2, 65)] {
        for _ in 0..list_count {
            let is_spelled_out = bits.flag()?;
            bits.skip_golombs(if is_spelled_out { code_count } else { 1 })?;
        }
    }
    Some(())
}

/// Passes over the short-term reference sets. The length of each may depend on the one before it.
fn skip_reference_sets(bits: &mut Bits<'_>) -> Option<()> {
    // A set lists how far each reference is from the frame, in the order of its flags: first the
    // earlier frames and then the later ones, each from the nearest on.
    let mut set: Vec<i64> = Vec::new();
    for index in 0..bits.golomb()? {
        let is_predicted = index > 0 && bits.flag()?;
        set = if is_predicted {
            read_predicted_set(bits, &set)?
        } else {
            read_explicit_set(bits)?
        };
        if set.len() > MAX_REFERENCES {
            return None;
        }
    }
    Some(())
}

fn read_explicit_set(bits: &mut Bits<'_>) -> Option<Vec<i64>> {
    let mut set = Vec::new();
    for (sign, count) in [(-1, bits.golomb()?), (1, bits.golomb()?)] {
        if count > MAX_REFERENCES {
            return None;
        }
        let mut distance = 0;
        for _ in 0..count {
            distance += bits.golomb()? as i64 + 1;
            let _is_used = bits.flag()?;
            set.push(sign * distance);
        }
    }
    Some(set)
}

fn read_predicted_set(bits: &mut Bits<'_>, previous: &[i64]) -> Option<Vec<i64>> {
    let sign = if bits.flag()? { -1 } else { 1 };
    let shift = sign * (bits.golomb()? as i64 + 1);
    let mut set = Vec::new();
    // The last candidate is the frame to which the previous set belongs.
    for distance in previous.iter().chain([&0]) {
        let is_used = bits.flag()?;
        let is_kept = is_used || bits.flag()?;
        if is_kept && distance + shift != 0 {
            set.push(distance + shift);
        }
    }
    set.sort_by_key(|&distance| (distance > 0, distance.abs()));
    Some(set)
}
