//! What a PNG file's chunks say. The decoder sees only those before the pixels, and editors often
//! append theirs.

use std::borrow::Cow;
use std::io::Read;

use flate2::Crc;
use flate2::read::ZlibDecoder;

use super::metadata::{Metadata, Resolution};

const SIGNATURE_BYTES: usize = 8;
/// A chunk's length, kind and checksum take four bytes each.
const CHUNK_FRAME_BYTES: usize = 12;
/// Compressed text could otherwise inflate to gigabytes. An orientation comes early in it.
const MAX_TEXT_BYTES: u64 = 1 << 20;
const METRES_PER_INCH: f64 = 0.0254;

struct Chunk<'a> {
    kind: &'a [u8],
    contents: &'a [u8],
}

fn chunks(bytes: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
    let mut rest = bytes.get(SIGNATURE_BYTES..).unwrap_or_default();
    let all = std::iter::from_fn(move || {
        let length = u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?);
        let kind = rest.split_off(..4)?;
        let contents = rest.split_off(..length as usize)?;
        let _checksum = rest.split_off(..4)?;
        Some(Chunk { kind, contents })
    });
    all.take_while(|chunk| chunk.kind != b"IEND")
}

/// Closes a file that stops before its end chunk. If pixels are missing too, the decoder says so.
pub fn with_end(bytes: &[u8]) -> Cow<'_, [u8]> {
    let chunk_bytes = chunks(bytes).map(|chunk| CHUNK_FRAME_BYTES + chunk.contents.len());
    let (whole, rest) = bytes.split_at(SIGNATURE_BYTES + chunk_bytes.sum::<usize>());
    if rest.get(4..8) == Some(b"IEND") {
        return bytes.into();
    }
    let mut file = whole.to_vec();
    if let Some((&length, rest)) = rest.split_first_chunk()
        && let Some(pixels) = rest.strip_prefix(b"IDAT")
    {
        let length = pixels.len().min(u32::from_be_bytes(length) as usize);
        append_chunk(&mut file, b"IDAT", &pixels[..length]);
    }
    append_chunk(&mut file, b"IEND", &[]);
    file.into()
}

fn append_chunk(file: &mut Vec<u8>, kind: &[u8], contents: &[u8]) {
    let mut checksum = Crc::new();
    checksum.update(kind);
    checksum.update(contents);
    file.extend((contents.len() as u32).to_be_bytes());
    file.extend(kind);
    file.extend(contents);
    file.extend(checksum.sum().to_be_bytes());
}

pub fn rare_variant(bytes: &[u8]) -> Option<&'static str> {
    let first = chunks(bytes).next()?;
    (first.kind == b"CgBI").then_some("a PNG in Apple's CgBI variant")
}

pub fn metadata(bytes: &[u8]) -> Metadata<'_> {
    let last = |kind: &[u8]| {
        chunks(bytes)
            .filter(|chunk| chunk.kind == kind)
            .last()
            .map(|chunk| chunk.contents)
    };
    let exif = match last(b"eXIf") {
        Some(block) => Some(Cow::Borrowed(block)),
        None => exif_in_text(bytes),
    };
    Metadata {
        exif,
        xmp: text(bytes, b"XML:com.adobe.xmp\0"),
        dots_per_inch: last(b"pHYs").and_then(dots_per_inch),
    }
}

/// Programs that are older than the `eXIf` chunk keep EXIF in a text, as it is or in hexadecimal.
fn exif_in_text(bytes: &[u8]) -> Option<Cow<'_, [u8]>> {
    if let Some(block) = text(bytes, b"exif\0") {
        return Some(block);
    }
    let profile = text(bytes, b"Raw profile type exif\0")?;
    Some(raw_profile(&profile).into())
}

fn dots_per_inch(fields: &[u8]) -> Option<Resolution> {
    const METRES: u8 = 1;
    let (&[across, down], [METRES]) = fields.as_chunks() else {
        return None;
    };
    let [across, down] =
        [across, down].map(|dots| f64::from(u32::from_be_bytes(dots)) * METRES_PER_INCH);
    Some(Resolution { across, down })
}

/// Returns the last text under a keyword, which is given with the zero that ends it.
fn text<'a>(bytes: &'a [u8], keyword: &[u8]) -> Option<Cow<'a, [u8]>> {
    let is_wanted = |chunk: &Chunk<'_>| {
        matches!(chunk.kind, b"tEXt" | b"zTXt" | b"iTXt") && chunk.contents.starts_with(keyword)
    };
    let chunk = chunks(bytes).filter(is_wanted).last()?;
    let fields = &chunk.contents[keyword.len()..];
    let compressed = match (chunk.kind, fields) {
        (b"tEXt", _) => return Some(fields.into()),
        (b"zTXt", [_method, compressed @ ..]) => compressed,
        (_, [is_compressed, _method, rest @ ..]) => {
            // A language and a translated keyword come first.
            let text = rest.splitn(3, |&byte| byte == 0).nth(2)?;
            if *is_compressed == 0 {
                return Some(text.into());
            }
            text
        }
        _ => return None,
    };
    let mut text = Vec::new();
    ZlibDecoder::new(compressed)
        .take(MAX_TEXT_BYTES)
        .read_to_end(&mut text)
        .ok()?;
    Some(text.into())
}

/// ImageMagick and GIMP write an empty line, a name and a length, and then lines of hexadecimal
/// digits.
fn raw_profile(text: &[u8]) -> Vec<u8> {
    let lines = text
        .splitn(4, |&byte| byte == b'\n')
        .nth(3)
        .unwrap_or_default();
    let mut digits = lines
        .iter()
        .filter_map(|&byte| char::from(byte).to_digit(16));
    let mut bytes = Vec::new();
    while let Some(high) = digits.next()
        && let Some(low) = digits.next()
    {
        bytes.push((16 * high + low) as u8);
    }
    bytes
}
