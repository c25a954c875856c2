//! Tells whether bytes are several files, one after the other, as `cat *.png` writes them. A decoder would read
//! the first and ignore the rest.
//!
//! Only a picture that begins exactly where the first file ends counts, since files have trailers of many other kinds.
//! A TIFF has no such end.

use tapetum_media::{Medium, Picture};

const PNG_SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
const MATROSKA_START: &[u8] = b"\x1a\x45\xdf\xa3";
const JPEG_START: &[u8] = b"\xff\xd8";

const JPEG_END: u8 = 0xd9;
const APP0: u8 = 0xe0;
const APP1: u8 = 0xe1;
const APP2: u8 = 0xe2;
const APP15: u8 = 0xef;
const COMMENT: u8 = 0xfe;

pub fn has_second_file(bytes: &[u8]) -> bool {
    if Medium::is_document(bytes) {
        return has_second_pdf(bytes);
    }
    if bytes.starts_with(MATROSKA_START) {
        return has_second_matroska(bytes);
    }
    let Some(rest) = after_first_file(bytes) else {
        return false;
    };
    // A motion photo is a JPEG with a clip behind it, which is no second file.
    is_picture(rest) || is_type_box(bytes) && is_type_box(rest)
}

/// What follows each place at which `marker` stands.
fn after_each<'a>(bytes: &'a [u8], marker: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    (0..bytes.len()).filter_map(move |start| bytes[start..].strip_prefix(marker))
}

/// One PDF has an end marker for each time that it was saved, but only one header.
fn has_second_pdf(bytes: &[u8]) -> bool {
    after_each(bytes, b"%%EOF").any(|rest| rest.trim_ascii_start().starts_with(b"%PDF-"))
}

/// A recorder leaves a WebM file's length unknown, so the next file is found by its header, which names its type.
fn has_second_matroska(bytes: &[u8]) -> bool {
    const HEADER_BYTES: usize = 48;
    after_each(&bytes[1..], MATROSKA_START).any(|rest| {
        let header = &rest[..rest.len().min(HEADER_BYTES)];
        let names = |kind: &[u8]| header.windows(kind.len()).any(|word| word == kind);
        names(b"webm") || names(b"matroska")
    })
}

fn is_picture(bytes: &[u8]) -> bool {
    Picture::new(bytes.to_vec(), u64::MAX).is_ok()
}

/// Returns `None` if the file's end cannot be told.
fn after_first_file(bytes: &[u8]) -> Option<&[u8]> {
    if let Some(chunks) = bytes.strip_prefix(PNG_SIGNATURE) {
        after_png(chunks)
    } else if bytes.starts_with(JPEG_START) {
        after_jpeg_file(bytes)
    } else if bytes.starts_with(b"GIF") {
        after_gif(bytes)
    } else if let Some(rest) = bytes.strip_prefix(b"RIFF") {
        // A WebP file's length counts from the end of its own field.
        let (length, contents) = rest.split_first_chunk()?;
        contents.get(u32::from_le_bytes(*length) as usize..)
    } else if let Some(rest) = bytes.strip_prefix(b"BM") {
        // Some writers leave a BMP file's length zero.
        match u32::from_le_bytes(*rest.first_chunk()?) {
            0 => None,
            length => bytes.get(length as usize..),
        }
    } else if is_type_box(bytes) {
        after_boxes(bytes)
    } else {
        None
    }
}

/// A chunk is the length of its contents, its type, the contents and a checksum.
fn after_png(mut chunks: &[u8]) -> Option<&[u8]> {
    const CHECKSUM_BYTES: usize = 4;
    loop {
        let (length, rest) = chunks.split_first_chunk()?;
        let (kind, rest) = rest.split_first_chunk::<4>()?;
        chunks = rest.get(u32::from_be_bytes(*length) as usize + CHECKSUM_BYTES..)?;
        if kind == b"IEND" {
            return Some(chunks);
        }
    }
}

fn is_type_box(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(b"ftyp")
}

/// An AVIF, HEIC or MP4 file is a row of boxes, each of which begins with its length. It has no last one, so it ends where the next
/// file's first box comes, or what is no box.
fn after_boxes(mut boxes: &[u8]) -> Option<&[u8]> {
    const HEADER_BYTES: usize = 8;
    loop {
        let length = u32::from_be_bytes(*boxes.first_chunk()?) as usize;
        // The lengths 0 and 1 stand for the rest of the file, and for a length of 64 bits.
        if length < HEADER_BYTES {
            return None;
        }
        let Some(rest) = boxes.get(length..) else {
            return Some(boxes);
        };
        if is_type_box(rest) {
            return Some(rest);
        }
        boxes = rest;
    }
}

fn after_gif(bytes: &[u8]) -> Option<&[u8]> {
    const SCREEN_FLAGS_OFFSET: usize = 10;
    const HEADER_BYTES: usize = 13;
    const EXTENSION: u8 = 0x21;
    const FRAME: u8 = 0x2c;
    const TRAILER: u8 = 0x3b;

    let screen_flags = *bytes.get(SCREEN_FLAGS_OFFSET)?;
    let mut rest = bytes.get(HEADER_BYTES + gif_palette_bytes(screen_flags)..)?;
    loop {
        rest = match rest {
            [TRAILER, after @ ..] => return Some(after),
            [EXTENSION, _label, blocks @ ..] => after_gif_blocks(blocks)?,
            // A frame has four numbers of 16 bits, flags, a palette, one byte for its code size, and its data.
            [FRAME, _, _, _, _, _, _, _, _, flags, after @ ..] => {
                after_gif_blocks(after.get(gif_palette_bytes(*flags) + 1..)?)?
            }
            _ => return None,
        };
    }
}

/// The top bit says that there is a palette, and the lowest three give its number of colours.
fn gif_palette_bytes(flags: u8) -> usize {
    if flags & 0x80 == 0 {
        return 0;
    }
    let colours = 2 << (flags & 7);
    3 * colours
}

/// Each block begins with its length, and an empty one is the last.
fn after_gif_blocks(mut blocks: &[u8]) -> Option<&[u8]> {
    loop {
        let (&length, rest) = blocks.split_first()?;
        blocks = rest.get(usize::from(length)..)?;
        if length == 0 {
            return Some(blocks);
        }
    }
}

/// Cameras and phones append previews, gain maps and depth maps to a photo, which are JPEG images too and part of its
/// file.
fn after_jpeg_file(bytes: &[u8]) -> Option<&[u8]> {
    let photo = JpegImage::read(bytes)?;
    if photo.has_container {
        return None;
    }
    let mut rest = photo.after;
    for _ in 1..photo.images_in_file {
        rest = JpegImage::read(rest)?.after;
    }
    // A preview that only a maker's notes point to goes straight to its tables, where a file has a header or a comment.
    match rest.strip_prefix(JPEG_START) {
        Some([0xff, APP0..=APP15 | COMMENT, ..]) | None => Some(rest),
        Some(_) => None,
    }
}

struct JpegImage<'a> {
    /// The bytes after its end marker.
    after: &'a [u8],
    /// How many images its Multi-Picture Format index lists, itself included.
    images_in_file: u32,
    /// Whether its XMP lists appended items in Google's way, which are not counted here.
    has_container: bool,
}

impl<'a> JpegImage<'a> {
    /// The contents of segments are stepped over, since a thumbnail in them has an end marker of its own.
    fn read(mut rest: &'a [u8]) -> Option<Self> {
        let mut images_in_file = 1;
        let mut has_container = false;
        loop {
            let marker_start = rest.iter().position(|&byte| byte == 0xff)?;
            rest = &rest[marker_start + 1..];
            match *rest {
                [JPEG_END, ref after @ ..] => {
                    return Some(Self {
                        after,
                        images_in_file,
                        has_container,
                    });
                }
                // These markers have a length, which counts its own two bytes.
                [marker @ (0xc0..=0xcf | 0xda..=0xfe), high, low, ..] => {
                    let length = usize::from(u16::from_be_bytes([high, low]));
                    let contents = rest.get(3..1 + length)?;
                    rest = &rest[1 + length..];
                    if marker == APP1 {
                        has_container |= after_text(contents, b"Container:Directory").is_some();
                    } else if marker == APP2 && contents.starts_with(b"MPF\0") {
                        images_in_file = listed_images(contents).unwrap_or(images_in_file);
                    }
                }
                _ => {}
            }
        }
    }
}

/// Reads `NumberOfImages` from a Multi-Picture Format index. It is a TIFF entry with the tag 0xb001, the type 4 and the
/// count 1, in either byte order.
fn listed_images(index: &[u8]) -> Option<u32> {
    if let Some(value) = after_text(index, b"\xb0\x01\0\x04\0\0\0\x01") {
        return Some(u32::from_be_bytes(*value.first_chunk()?));
    }
    let value = after_text(index, b"\x01\xb0\x04\0\x01\0\0\0")?;
    Some(u32::from_le_bytes(*value.first_chunk()?))
}

/// The bytes after the first occurrence of `text`.
fn after_text<'a>(bytes: &'a [u8], text: &[u8]) -> Option<&'a [u8]> {
    let mut windows = bytes.windows(text.len());
    let start = windows.position(|window| window == text)?;
    Some(&bytes[start + text.len()..])
}
