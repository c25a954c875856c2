//! Decodes the CCITT codings of a TIFF, of which the `tiff` crate reads only group 4.

use std::ops::Range;

use hayro_ccitt::{DecodeSettings, EncodingMode};
use tiff::tags::Tag;

use super::compression::FaxCoding;
use super::file::Tiff;
use crate::decode::failure::{damaged, unsupported};
use crate::error::Error;
use crate::size::Size;

const T4_OPTIONS: Tag = Tag::Unknown(292);
const T6_OPTIONS: Tag = Tag::Unknown(293);
const TWO_DIMENSIONAL: usize = 0b01;
const UNCOMPRESSED_MODE: usize = 0b10;

/// Returns rows of one bit a pixel, set where the code says black.
pub fn decode(
    tiff: &Tiff<'_>,
    coding: FaxCoding,
    chunks: &[Range<usize>],
) -> Result<Vec<u8>, Error> {
    let file = tiff.page.container.bytes;
    let size = tiff.layout.size;
    if tiff.layout.bits != 1 || tiff.layout.channels != 1 {
        return Err(damaged(
            "it is coded as a fax, but has more than one bit a pixel",
        ));
    }
    // Chunks that overlap could make a small file cost any amount of work. Blank tiles may share
    // their few bytes.
    if chunks.iter().map(Range::len).sum::<usize>() > file.len() + size.pixels() / 8 {
        return Err(damaged("its strips overlap"));
    }
    let options_tag = match coding {
        FaxCoding::Group4 => T6_OPTIONS,
        FaxCoding::Group3 | FaxCoding::RunLengths => T4_OPTIONS,
    };
    let options = tiff.page.number(options_tag).unwrap_or(0);
    let is_reversed = tiff.is_reversed();
    let chunks_across = size.width.div_ceil(tiff.chunk.width);
    let mut bits = vec![0; tiff.layout.plane_bytes()];
    for (index, chunk) in chunks.iter().enumerate() {
        let top = index / chunks_across * tiff.chunk.height;
        let left = index % chunks_across * tiff.chunk.width;
        let shown = Size::new(
            tiff.chunk.width.min(size.width - left),
            tiff.chunk.height.min(size.height - top),
        );
        let settings = decode_settings(coding, options, tiff.chunk.width, shown.height);
        let mut code = file[chunk.clone()].to_vec();
        if is_reversed {
            for byte in &mut code {
                *byte = byte.reverse_bits();
            }
        }
        let row_bytes = tiff.layout.row_bytes();
        let rows = bits[top * row_bytes..][..shown.height * row_bytes].chunks_exact_mut(row_bytes);
        let mut window = Window {
            rows,
            columns: left..left + shown.width,
        };
        hayro_ccitt::decode(&code, &mut window, &settings).map_err(|error| {
            match options & UNCOMPRESSED_MODE {
                0 => damaged(format!("{error:?}")),
                _ => unsupported("a fax in uncompressed mode"),
            }
        })?;
        if window.rows.len() > 0 {
            return Err(damaged("it has fewer rows than it declares"));
        }
    }
    Ok(bits)
}

/// `options` are the bits of the coding's own tag.
fn decode_settings(
    coding: FaxCoding,
    options: usize,
    columns: usize,
    rows: usize,
) -> DecodeSettings {
    DecodeSettings {
        columns: columns as u32,
        rows: rows as u32,
        end_of_block: false,
        end_of_line: coding == FaxCoding::Group3,
        rows_are_byte_aligned: coding == FaxCoding::RunLengths,
        encoding: match coding {
            FaxCoding::Group4 => EncodingMode::Group4,
            FaxCoding::Group3 if options & TWO_DIMENSIONAL != 0 => EncodingMode::Group3_2D,
            _ => EncodingMode::Group3_1D,
        },
        strict: false,
        cancel: None,
    }
}

/// The part of the page that one strip or tile has yet to fill.
struct Window<'a> {
    rows: std::slice::ChunksExactMut<'a, u8>,
    columns: Range<usize>,
}

impl hayro_ccitt::Decoder for Window<'_> {
    /// `changes` are the columns at which the colour flips, from white at first.
    fn push_row(&mut self, changes: &[u32]) {
        let Some(row) = self.rows.next() else { return };
        let column = |change: &u32| (self.columns.start + *change as usize).min(self.columns.end);
        for black_run in changes.chunks(2) {
            let start = column(&black_run[0]);
            let end = black_run.get(1).map_or(self.columns.end, column);
            for x in start..end {
                row[x / 8] |= 0x80 >> (x % 8);
            }
        }
    }
}
