//! Reads an MP4 track's sample descriptions, which name its codec.

use super::tables::incomplete;
use crate::bitstream::colour::ColourDescription;
use crate::boxes::{IsoBox, Reader, boxes, child};
use crate::error::Error;
use crate::size::Size;
use crate::video::codec::{Codec, unread_codec};
use crate::video::track::Description;

/// FFmpeg has the same limit.
const MAX_DESCRIPTIONS: usize = 1024;
/// In a description, the size starts at this byte, and the boxes at that.
const SIZE_OFFSET: usize = 24;
const BOXES_OFFSET: usize = 78;

pub fn read_all(table: &[u8]) -> Result<Vec<Description>, Error> {
    // The entries follow a version, flags and their count.
    let entries = child(table, b"stsd").and_then(|list| list.get(8..));
    let entries = boxes(entries.ok_or_else(incomplete)?);
    entries.take(MAX_DESCRIPTIONS).map(read).collect()
}

fn read(entry: IsoBox<'_>) -> Result<Description, Error> {
    let (codec, record_kind) = match entry.kind {
        b"avc1" | b"avc3" => (Codec::H264, b"avcC"),
        b"hvc1" | b"hev1" => (Codec::H265, b"hvcC"),
        b"vp09" => (Codec::Vp9, b"vpcC"),
        b"av01" => (Codec::Av1, b"av1C"),
        b"encv" | b"drmi" => return Err(Error::UnsupportedVideo("an encrypted video".into())),
        other => return Err(unread_codec(&codec_name(other))),
    };
    let inner = entry.contents.get(BOXES_OFFSET..).ok_or_else(incomplete)?;
    let mut reader = Reader(&entry.contents[SIZE_OFFSET..]);
    let mut side = || reader.number(2).ok_or_else(incomplete);
    let colours = boxes(inner)
        .filter(|found| found.kind == b"colr")
        .find_map(|found| ColourDescription::from_colr(found.contents));
    Ok(Description {
        codec,
        configuration: child(inner, record_kind).unwrap_or_default().to_vec(),
        size: Size::new(side()?, side()?),
        colours: colours.unwrap_or(ColourDescription::UNSPECIFIED),
    })
}

fn codec_name(kind: &[u8]) -> String {
    let name = match kind {
        [b'a', b'p', b'c' | b'4' | b'r', _] => "ProRes",
        b"mp4v" => "MPEG-4 Part 2",
        b"vp08" => "VP8",
        b"jpeg" | b"mjpa" | b"mjpb" => "Motion JPEG",
        b"s263" | b"h263" => "H.263",
        b"vvc1" | b"vvi1" => "H.266",
        b"dvh1" | b"dvhe" | b"dva1" | b"dvav" => "Dolby Vision",
        b"AVdn" | b"AVdh" => "DNxHD",
        _ => return String::from_utf8_lossy(kind).into_owned(),
    };
    name.into()
}
