//! What a WebP file's chunks say, beyond what its decoder reports.

use std::borrow::Cow;

use super::metadata::Metadata;

const HEADER_BYTES: usize = 12;
/// Where the flags lie in a file of the extended format.
const FLAGS_OFFSET: usize = 20;
const ANIMATION_FLAG: u8 = 0x02;
const XMP_FLAG: u8 = 0x04;
const EXIF_FLAG: u8 = 0x08;
const ALPHA_FLAG: u8 = 0x10;

fn chunk<'a>(bytes: &'a [u8], wanted: &[u8]) -> Option<&'a [u8]> {
    let mut rest = bytes.get(HEADER_BYTES..)?;
    loop {
        let kind = rest.split_off(..4)?;
        let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?) as usize;
        if kind == wanted {
            return rest.get(..length);
        }
        rest = rest.get(length.next_multiple_of(2)..)?;
    }
}

fn has_flag(bytes: &[u8], flag: u8) -> bool {
    let Some(flags) = bytes.get(FLAGS_OFFSET) else {
        return false;
    };
    let is_extended = bytes[HEADER_BYTES..].starts_with(b"VP8X");
    is_extended && flags & flag != 0
}

pub fn is_animated(bytes: &[u8]) -> bool {
    has_flag(bytes, ANIMATION_FLAG)
}

/// As in libwebp, a chunk counts only if its flag is set.
pub fn metadata(bytes: &[u8]) -> Metadata<'_> {
    let flagged = |kind, flag| {
        if !has_flag(bytes, flag) {
            return None;
        }
        chunk(bytes, kind).map(Cow::Borrowed)
    };
    Metadata {
        exif: flagged(b"EXIF", EXIF_FLAG),
        xmp: flagged(b"XMP ", XMP_FLAG),
        dots_per_inch: None,
    }
}

/// Tools that strip a chunk often leave its flag set. Viewers show such a file, but the decoder
/// refuses it.
pub fn without_stale_flags(bytes: &[u8]) -> Cow<'_, [u8]> {
    let mut flags = vec![(b"EXIF", EXIF_FLAG), (b"XMP ", XMP_FLAG)];
    // Only a still, lossy picture keeps its alpha in a chunk of its own.
    if chunk(bytes, b"VP8 ").is_some() {
        flags.push((b"ALPH", ALPHA_FLAG));
    }
    let mut file = Cow::Borrowed(bytes);
    for (kind, flag) in flags {
        if has_flag(bytes, flag) && chunk(bytes, kind).is_none() {
            file.to_mut()[FLAGS_OFFSET] &= !flag;
        }
    }
    file
}
