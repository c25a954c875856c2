//! TIFF. The `tiff` crate only decompresses samples here, since it misreads or refuses much of what they can mean.

mod colour;
mod decompress;
mod fax;
mod pages;
mod samples;

use std::ops::Range;

use image::RgbImage;
use tiff::tags::Tag;

use self::colour::Colours;
use self::decompress::decompress;
use self::samples::{Layout, Samples};
use super::ifd::{Container, Directory};
use super::metadata::{Resolution, orientation, xmp_orientation};
use super::{Header, damaged, unsupported};
use crate::{Error, Size};

const XMP: Tag = Tag::Unknown(700);
const IMAGE_DEPTH: Tag = Tag::Unknown(32997);
/// A picture may be much smaller than its one tile, but a tile's padding costs as much work as its pixels.
const PADDING_PIXELS: usize = 2048 * 2048;

#[derive(Clone, Copy, PartialEq)]
enum Compression {
    Fax(fax::Coding),
    Lzw,
    Jpeg,
    /// None, deflate or PackBits.
    Other,
}

impl Compression {
    fn read(page: Directory<'_>) -> Result<Self, Error> {
        let number = page.number(Tag::Compression).unwrap_or(1);
        let name = match number {
            1 | 8 | 32773 | 32946 => return Ok(Self::Other),
            2 => return Ok(Self::Fax(fax::Coding::RunLengths)),
            3 => return Ok(Self::Fax(fax::Coding::Group3)),
            4 => return Ok(Self::Fax(fax::Coding::Group4)),
            5 => return Ok(Self::Lzw),
            7 => return Ok(Self::Jpeg),
            6 => "old-style JPEG",
            9 | 10 | 34661 => "JBIG",
            32771 => "word-aligned CCITT",
            33003 | 33005 | 34712 => "JPEG 2000",
            34676 | 34677 => "LogLuv",
            34887 => "LERC",
            34925 => "LZMA",
            34926 | 50000 => "Zstandard",
            34927 | 50001 => "WebP",
            50002 | 52546 => "JPEG XL",
            _ => return Err(unsupported(format!("a TIFF with compression {number}"))),
        };
        Err(unsupported(format!("a TIFF with {name} compression")))
    }
}

pub struct Tiff<'a> {
    page: Directory<'a>,
    compression: Compression,
    layout: Layout,
    colours: Colours,
    /// The size of a strip or a tile.
    chunk: Size,
}

impl<'a> Tiff<'a> {
    pub fn open(file: Container<'a>) -> Result<Self, Error> {
        let page = pages::only_page(file)?;
        if page.number(IMAGE_DEPTH).is_some_and(|slices| slices > 1) {
            return Err(Error::SeveralPages);
        }
        let compression = Compression::read(page)?;
        let layout = Layout::read(page)?;
        let colours = Colours::read(page, &layout, compression)?;
        let size = layout.size;
        let chunk = match page.number(Tag::TileWidth) {
            Some(width) => Size::new(width, page.number(Tag::TileLength).unwrap_or(0)),
            None => Size::new(
                size.width,
                page.number(Tag::RowsPerStrip)
                    .unwrap_or(usize::MAX)
                    .min(size.height),
            ),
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

    /// The samples are held beside a copy of the file and one tile, and then beside the RGB pixels.
    pub fn bytes_a_pixel(&self) -> u64 {
        let samples = (self.layout.channels * self.layout.bits).div_ceil(8);
        let tile_pixels = if self.is_tiled() {
            self.chunk.width.saturating_mul(self.chunk.height)
        } else {
            0
        };
        let tile =
            samples.saturating_mul(tile_pixels) / self.layout.size.pixels().max(PADDING_PIXELS);
        (samples + (samples + tile).max(3)) as u64
    }

    fn is_tiled(&self) -> bool {
        self.page.has(Tag::TileWidth)
    }

    /// The picture's size, rounded up to whole strips or tiles.
    fn covered(&self) -> Size {
        let round_up = |side: usize, chunk: usize| side.div_ceil(chunk).saturating_mul(chunk);
        let size = self.layout.size;
        Size::new(
            round_up(size.width, self.chunk.width),
            round_up(size.height, self.chunk.height),
        )
    }

    pub fn decode(&self) -> Result<RgbImage, Error> {
        let chunks = self.chunks()?;
        let bytes = match self.compression {
            Compression::Fax(coding) => fax::decode(self, coding, &chunks)?,
            _ => decompress(self)?,
        };
        self.colours.render(&Samples::new(self.layout, bytes))
    }

    /// Where each strip or tile lies in the file.
    fn chunks(&self) -> Result<Vec<Range<usize>>, Error> {
        let size = self.layout.size;
        let covered = self.covered();
        if covered.width.saturating_mul(covered.height) > 4 * (size.pixels() + PADDING_PIXELS) {
            return Err(unsupported(
                "a TIFF whose tiles are far larger than its picture",
            ));
        }
        let [offsets, lengths] = if self.is_tiled() {
            [Tag::TileOffsets, Tag::TileByteCounts]
        } else {
            [Tag::StripOffsets, Tag::StripByteCounts]
        };
        let count = size.width.div_ceil(self.chunk.width)
            * size.height.div_ceil(self.chunk.height)
            * self.layout.planes();
        let is_plain_lzw = self.compression == Compression::Lzw && !self.is_reversed();
        let mut chunks = Vec::new();
        for (offset, length) in self
            .page
            .numbers(offsets)
            .zip(self.page.numbers(lengths))
            .take(count)
        {
            let chunk = offset..offset.saturating_add(length);
            match self.page.container.bytes.get(chunk.clone()) {
                None => break,
                Some([]) => return Err(unsupported("a sparse TIFF")),
                // Today's LZW starts with a clear code whose high bit comes first.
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

    /// Whether the bits of each stored byte are in reverse order. As in libtiff, JPEG data never is.
    fn is_reversed(&self) -> bool {
        self.page.number(Tag::FillOrder) == Some(2) && self.compression != Compression::Jpeg
    }
}
