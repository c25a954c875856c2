//! Tells a video's container from its first bytes.

use super::track::Track;
use super::{matroska, mp4};
use crate::boxes::is_heif;
use crate::error::Error;

enum Container {
    /// MP4, MOV, 3GP and their kin.
    Mp4,
    Matroska,
    /// This names one that is not read.
    Unread(&'static str),
}

fn container(file: &[u8]) -> Option<Container> {
    let name = match file {
        [_, _, _, _, b'f', b't', b'y', b'p', brand @ ..] => {
            let is_canon_raw = brand.starts_with(b"crx ");
            return (!is_heif(file) && !is_canon_raw).then_some(Container::Mp4);
        }
        // Early QuickTime files have no box that names their type.
        [0..8, _, _, _, rest @ ..] if mp4::starts_old_movie(rest) => return Some(Container::Mp4),
        [0x1a, 0x45, 0xdf, 0xa3, ..] => return Some(Container::Matroska),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'A', b'V', b'I', ..] => "an AVI video",
        [b'F', b'L', b'V', 1, ..] => "a Flash video (FLV)",
        [b'O', b'g', b'g', b'S', ..] => "an Ogg file",
        [b'D', b'K', b'I', b'F', ..] => "an IVF video",
        [0x30, 0x26, 0xb2, 0x75, ..] => "a Windows Media file (WMV)",
        [0x06, 0x0e, 0x2b, 0x34, ..] => "an MXF video",
        [0, 0, 1, 0xba | 0xb3, ..] => "an MPEG-1 or MPEG-2 video",
        [0, 0, 0, 1, 0x67 | 0x27 | 0x09 | 0x40 | 0x46, ..] => {
            "an H.264 or H.265 stream without a container"
        }
        _ if is_transport_stream(file) => "an MPEG transport stream (TS, MTS)",
        _ => return None,
    };
    Some(Container::Unread(name))
}

/// Each packet starts with the same byte. Camcorders put four bytes of time before each.
fn is_transport_stream(file: &[u8]) -> bool {
    let has_packets = |start: usize, length: usize| {
        (0..5).all(|packet| file.get(start + packet * length) == Some(&0x47))
    };
    // The pixels of a grey picture could have that value too.
    (has_packets(0, 188) || has_packets(4, 192)) && image::guess_format(file).is_err()
}

/// This is also true for containers that are then refused by name.
pub fn is_video(file: &[u8]) -> bool {
    container(file).is_some()
}

pub fn read_track(file: &[u8]) -> Result<Track, Error> {
    match container(file).ok_or(Error::Unknown)? {
        Container::Mp4 => mp4::read_track(file),
        Container::Matroska => matroska::read_track(file),
        Container::Unread(name) => Err(Error::UnsupportedVideo(name.into())),
    }
}
