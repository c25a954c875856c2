//! Names what people send in place of a picture that we read.

use image::ImageFormat;

use super::failure::unsupported;
use crate::error::Error;

pub fn refusal(bytes: &[u8]) -> Error {
    if bytes.is_empty() {
        return Error::Empty;
    }
    name(bytes).map_or(Error::Unknown, unsupported)
}

fn name(bytes: &[u8]) -> Option<&'static str> {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(512)]).to_ascii_lowercase();
    Some(match bytes {
        [_, _, _, _, b'f', b't', b'y', b'p', brand @ ..] => match brand {
            [b'c', b'r', b'x', ..] => "a camera's raw file",
            _ => "a video",
        },
        [0x1a, 0x45, 0xdf, 0xa3, ..]
        | [b'R', b'I', b'F', b'F', _, _, _, _, b'A', b'V', b'I', ..] => "a video",
        [0xff, 0x0a, ..] | [0, 0, 0, 0x0c, b'J', b'X', b'L', ..] => "JPEG XL",
        [b'I', b'I', 0xbc, ..] => "JPEG XR",
        [b'%', b'P', b'D', b'F', ..] => "a PDF in place of one picture",
        [b'8', b'B', b'P', b'S', ..] => "a Photoshop document",
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => "a compressed archive",
        _ if bytes.get(128..132) == Some(b"DICM") => "DICOM",
        _ if start.contains("<html") || start.contains("<!doctype html") => "a web page",
        _ if start.contains("<svg") => "SVG",
        _ => match image::guess_format(bytes).ok()? {
            ImageFormat::OpenExr => "OpenEXR",
            ImageFormat::Hdr => "Radiance HDR",
            ImageFormat::Dds => "a DDS texture",
            ImageFormat::Qoi => "QOI",
            _ => return None,
        },
    })
}
