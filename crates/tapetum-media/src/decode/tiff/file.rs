//! A page of a TIFF whose tags have been read and checked, and the places of its strips or tiles.

use std::ops::Range;

use tiff::tags::Tag;

use super::colour::Colours;
use super::compression::Compression;
use super::pages::STACK;
use super::samples::Layout;
use crate::decode::failure::{damaged, unsupported};
use crate::decode::header::Header;
use crate::decode::ifd::Directory;
use crate::decode::metadata::{Resolution, orientation, xmp_orientation};
use crate::error::Error;
use crate::size::Size;

const XMP: Tag = Tag::Unknown(700);
const IMAGE_DEPTH: Tag = Tag::Unknown(32997);
/// A picture may be much smaller than its one tile, but a tile's padding costs as much work as its
/// pixels.
const PADDING_PIXELS: usize = 2048 * 2048;

pub struct Tiff<'a> {
    pub page: Directory<'a>,
    pub compression: Compression,
    pub layout: Layout,
    pub colours: Colours,
    /// The size of a strip or a tile.
    pub chunk: Size,
}

impl<'a> Tiff<'a> {
    pub fn open(page: Directory<'a>) -> Result<Self, Error> {
        if page.number(IMAGE_DEPTH).is_some_and(|slices| slices > 1) {
            return Err(unsupported(STACK));
        }
        let compression = Compression::read(page)?;
        let layout = Layout::read(page)?;
        let colours = Colours::read(page, &layout, compression)?;
        let size = layout.size;
        let chunk = match page.number(Tag::TileWidth) {
            Some(width) => Size::new(width, page.number(Tag::TileLength).unwrap_or(0)),
            None => {
                let rows = page.number(Tag::RowsPerStrip).unwrap_or(size.height);
                Size::new(size.width, rows.min(size.height))
            }
        };
        if chunk.width == 0 || chunk.height == 0 {
            return Err(damaged("its strips or tiles are empty"));
        }
        Ok(Self {
            page,
            compression,
            layout,
            colours,
            chunk,
        })
    }

    pub fn header(&self) -> Header {
        let dots = |tag| self.page.fractions(tag).next();
        let resolution = dots(Tag::XResolution).zip(dots(Tag::YResolution));
        let turn = self
            .page
            .number(Tag::Orientation)
            .or_else(|| xmp_orientation(self.page.bytes(XMP)?));
        Header {
            stored: self.layout.size,
            resolution: resolution.map(|(across, down)| Resolution { across, down }),
            orientation: orientation(turn),
        }
    }

    /// Returns the most memory that a pixel takes. The samples are held beside the file's own
    /// and one tile, and then beside the RGB pixels.
    pub fn bytes_a_pixel(&self) -> u64 {
        let sample_bytes = (self.layout.channels * self.layout.bits).div_ceil(8);
        let tile_pixels = if self.is_tiled() {
            self.chunk.width.saturating_mul(self.chunk.height)
        } else {
            0
        };
        let picture_pixels = self.layout.size.pixels().max(PADDING_PIXELS);
        let tile_share = sample_bytes.saturating_mul(tile_pixels) / picture_pixels;
        let while_decompressing = 2 * sample_bytes + tile_share;
        let while_rendering = sample_bytes + 3;
        while_decompressing.max(while_rendering) as u64
    }

    pub fn is_tiled(&self) -> bool {
        self.page.has(Tag::TileWidth)
    }

    /// The picture's size, rounded up to whole strips or tiles.
    pub fn covered(&self) -> Size {
        let round_up = |side: usize, chunk: usize| side.div_ceil(chunk).saturating_mul(chunk);
        let size = self.layout.size;
        Size::new(
            round_up(size.width, self.chunk.width),
            round_up(size.height, self.chunk.height),
        )
    }

    /// Lists where each strip or tile lies in the file.
    pub fn chunks(&self) -> Result<Vec<Range<usize>>, Error> {
        let size = self.layout.size;
        let covered = self.covered();
        if covered.width.saturating_mul(covered.height) > 4 * (size.pixels() + PADDING_PIXELS) {
            return Err(unsupported(
                "a TIFF whose tiles are far larger than its picture",
            ));
        }
        let [offsets_tag, lengths_tag] = if self.is_tiled() {
            [Tag::TileOffsets, Tag::TileByteCounts]
        } else {
            [Tag::StripOffsets, Tag::StripByteCounts]
        };
        let count = size.width.div_ceil(self.chunk.width)
            * size.height.div_ceil(self.chunk.height)
            * self.layout.planes();
        let is_plain_lzw = self.compression == Compression::Lzw && !self.is_reversed();
        let mut chunks = Vec::new();
        let offsets = self.page.numbers(offsets_tag);
        let lengths = self.page.numbers(lengths_tag);
        for (offset, length) in offsets.zip(lengths).take(count) {
            let chunk = offset..offset.saturating_add(length);
            match self.page.container.bytes.get(chunk.clone()) {
                None => break,
                Some([]) => return Err(unsupported("a sparse TIFF")),
                // Standard LZW starts with a clear code whose high bit comes first.
                Some([0, second, ..]) if is_plain_lzw && second & 1 == 1 => {
                    return Err(unsupported("a TIFF with old-style LZW compression"));
                }
                Some(_) => chunks.push(chunk),
            }
        }
        if chunks.len() < count {
            return Err(damaged("a strip or a tile is missing"));
        }
        Ok(chunks)
    }

    /// Whether the bits of each stored byte are in reverse order. As in libtiff, JPEG data never
    /// is.
    pub fn is_reversed(&self) -> bool {
        self.page.number(Tag::FillOrder) == Some(2) && self.compression != Compression::Jpeg
    }
}
