//! Has the `tiff` crate decompress a page's samples, and nothing more.

use tiff::decoder::{Decoder, Limits};
use tiff::tags::Tag;
use tiff::{TiffError, TiffResult};

use super::colour::BLACK_IS_ZERO;
use super::compression::Compression;
use super::file::Tiff;
use super::patched::PatchedFile;
use super::samples::Layout;
use crate::decode::failure::{damaged, unsupported};
use crate::error::Error;

/// The library leaves its JPEG decoder's limit at this default.
const MAX_JPEG_SIDE: usize = 16_384;

pub fn decompress(tiff: &Tiff<'_>) -> Result<Vec<u8>, Error> {
    if tiff.is_tiled() && !(tiff.chunk.width * tiff.layout.bits).is_multiple_of(8) {
        return Err(unsupported("a TIFF whose tiles do not end on a byte"));
    }
    if tiff.compression == Compression::Jpeg
        && tiff.chunk.width.max(tiff.chunk.height) > MAX_JPEG_SIDE
    {
        return Err(unsupported(format!(
            "a TIFF with JPEG strips of more than {MAX_JPEG_SIDE} pixels a side"
        )));
    }
    read(tiff).map_err(|error| match error {
        TiffError::UnsupportedError(feature) => {
            unsupported(format!("a rare kind of TIFF ({feature})"))
        }
        TiffError::LimitsExceeded => unsupported("a TIFF with very many strips or tiles"),
        other => damaged(other),
    })
}

fn read(tiff: &Tiff<'_>) -> TiffResult<Vec<u8>> {
    // The library is shown a version of the file that calls every sample grey, which it passes on
    // unchanged.
    let mut changes = vec![(Tag::PhotometricInterpretation, BLACK_IS_ZERO)];
    if tiff.is_tiled() {
        // It fails on tiles that reach past the picture, under LZW or in planes, so that version's
        // picture fills them.
        let covered = tiff.covered();
        changes.extend([
            (Tag::ImageWidth, covered.width),
            (Tag::ImageLength, covered.height),
        ]);
    }
    // The library needs no limits, since the sizes of the picture and of its chunks have been
    // checked.
    let file = PatchedFile::new(tiff.page.container.bytes, tiff.page.patches(&changes));
    let mut decoder = Decoder::new(file)?.with_limits(Limits::unlimited());
    // The tags have been read by now, so it does no harm that they are reversed too.
    decoder.inner().is_reversed = tiff.is_reversed();
    let mut bytes = vec![0; tiff.layout.planes() * tiff.layout.plane_bytes()];
    if tiff.is_tiled() {
        read_tiles(tiff, &mut decoder, &mut bytes)?;
    } else {
        decoder.read_image_bytes(&mut bytes)?;
    }
    Ok(bytes)
}

fn read_tiles(
    tiff: &Tiff<'_>,
    decoder: &mut Decoder<PatchedFile<'_>>,
    bytes: &mut [u8],
) -> TiffResult<()> {
    let row_bytes = tiff.layout.row_bytes();
    let tile_layout = Layout {
        size: tiff.chunk,
        ..tiff.layout
    };
    let tile_row_bytes = tile_layout.row_bytes();
    let mut tile = vec![0; tile_layout.plane_bytes()];
    let mut index = 0;
    for plane in bytes.chunks_exact_mut(tiff.layout.plane_bytes()) {
        for band in plane.chunks_mut(tiff.chunk.height * row_bytes) {
            for left in (0..row_bytes).step_by(tile_row_bytes) {
                decoder.read_chunk_bytes(index, &mut tile)?;
                index += 1;
                let shown_bytes = tile_row_bytes.min(row_bytes - left);
                let tile_rows = tile.chunks_exact(tile_row_bytes);
                for (row, tile_row) in band.chunks_exact_mut(row_bytes).zip(tile_rows) {
                    row[left..][..shown_bytes].copy_from_slice(&tile_row[..shown_bytes]);
                }
            }
        }
    }
    Ok(())
}
