//! Reads the start of a VP9 frame's uncompressed header (the VP9 specification, 6.2).

use super::bits::Bits;
use super::colour::ColourDescription;
use super::header::Format;
use crate::size::Size;

struct FrameStart {
    profile: usize,
    is_keyframe: bool,
    is_shown: bool,
}

impl FrameStart {
    fn read(bits: &mut Bits<'_>) -> Option<Self> {
        const FRAME_MARKER: usize = 2;
        if bits.number(2)? != FRAME_MARKER {
            return None;
        }
        let profile = bits.number(1)? + 2 * bits.number(1)?;
        bits.skip(usize::from(profile == 3));
        let shows_earlier_frame = bits.flag()?;
        Some(Self {
            profile,
            is_keyframe: !shows_earlier_frame && !bits.flag()?,
            is_shown: shows_earlier_frame || bits.flag()?,
        })
    }
}

pub fn is_frame(sample: &[u8]) -> bool {
    FrameStart::read(&mut Bits::new(sample)).is_some()
}

/// Whether a sample is only a reference for others. Most encoders pack such a frame with a shown
/// one into a superframe, whose last byte has a marker.
pub fn is_hidden(sample: &[u8]) -> bool {
    let is_superframe = sample.last().is_some_and(|last| last & 0xe0 == 0xc0);
    let start = FrameStart::read(&mut Bits::new(sample));
    !is_superframe && start.is_some_and(|start| !start.is_shown)
}

/// Returns `None` unless the sample starts with a keyframe.
pub fn format(sample: &[u8]) -> Option<Format> {
    const SYNC_CODE: usize = 0x49_8342;
    const RGB: usize = 7;
    /// These are H.273's numbers for VP9's colour spaces.
    const MATRICES: [u16; 8] = [2, 5, 1, 6, 7, 9, 2, 0];

    let bits = &mut Bits::new(sample);
    let start = FrameStart::read(bits)?;
    let _is_error_resilient = bits.flag()?;
    if !start.is_keyframe || bits.number(24)? != SYNC_CODE {
        return None;
    }
    // The upper two profiles state their depth, and the odd ones their subsampling.
    bits.skip(usize::from(start.profile >= 2));
    let colour_space = bits.number(3)?;
    let is_full_range = colour_space == RGB || bits.flag()?;
    if start.profile % 2 == 1 {
        bits.skip(if colour_space == RGB { 1 } else { 3 });
    }
    Some(Format {
        size: Size::new(bits.number(16)? + 1, bits.number(16)? + 1),
        colours: ColourDescription {
            matrix: MATRICES[colour_space],
            is_full_range,
        },
    })
}
