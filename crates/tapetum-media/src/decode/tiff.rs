//! The kinds of TIFF that the `image` crate does not read: faxes, palettes and YCbCr JPEG.

use std::io::Cursor;

use hayro_ccitt::{DecodeSettings, EncodingMode};
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, RgbImage};
use tiff::decoder::{Decoder, Limits};
use tiff::tags::{ByteOrder, Tag};

use super::{Header, damaged};
use crate::{Error, Size};

const BLACK_IS_ZERO: u8 = 1;
const PALETTE: u32 = 3;
const YCBCR: u32 = 6;

pub struct Tiff<'a> {
    bytes: &'a [u8],
    tags: Decoder<Cursor<&'a [u8]>>,
}

impl<'a> Tiff<'a> {
    /// `None` for any other file.
    pub fn open(bytes: &'a [u8]) -> Option<Self> {
        let mut tiff = Self { bytes, tags: Decoder::new(Cursor::new(bytes)).ok()? };
        (tiff.is_fax() || [PALETTE, YCBCR].contains(&tiff.number(Tag::PhotometricInterpretation, 0))).then_some(tiff)
    }

    fn number(&mut self, tag: Tag, default: u32) -> u32 {
        self.tags.find_tag_unsigned(tag).ok().flatten().unwrap_or(default)
    }

    fn is_fax(&mut self) -> bool {
        (2..=4).contains(&self.number(Tag::Compression, 1)) && self.number(Tag::TileWidth, 0) == 0
    }

    pub fn header(&mut self) -> Result<Header, Error> {
        let (width, height) = self.tags.dimensions().map_err(damaged)?;
        let orientation =
            Orientation::from_exif(self.number(Tag::Orientation, 1) as u8).unwrap_or(Orientation::NoTransforms);
        Ok(Header { stored: Size::new(width as usize, height as usize), orientation })
    }

    pub fn decode(&mut self, size: Size) -> Result<DynamicImage, Error> {
        let (width, height) = (size.width as u32, size.height as u32);
        let image = match self.number(Tag::PhotometricInterpretation, 0) {
            PALETTE => RgbImage::from_raw(width, height, self.palette(size)?).map(Into::into),
            YCBCR => {
                RgbImage::from_raw(width, height, samples(self.bytes)?.as_chunks().0.iter().flat_map(to_rgb).collect())
                    .map(Into::into)
            }
            _ => GrayImage::from_raw(width, height, self.fax(size)?).map(Into::into),
        };
        image.ok_or_else(|| damaged("it has fewer rows than it declares"))
    }

    fn fax(&mut self, size: Size) -> Result<Vec<u8>, Error> {
        const T4_OPTIONS: Tag = Tag::Unknown(292);
        let (compression, is_two_dimensional) = (self.number(Tag::Compression, 0), self.number(T4_OPTIONS, 0) % 2 == 1);
        let (reversed, strip_rows) =
            (self.number(Tag::FillOrder, 1) == 2, self.number(Tag::RowsPerStrip, u32::MAX) as usize);
        let paper = if self.number(Tag::PhotometricInterpretation, 0) == u32::from(BLACK_IS_ZERO) { 0 } else { 255 };
        let mut page = Page { size, paper, levels: Vec::new() };
        let [offsets, lengths] =
            [Tag::StripOffsets, Tag::StripByteCounts].map(|tag| self.tags.get_tag_u64_vec(tag).unwrap_or_default());
        let mut unread = self.bytes.len();
        for (offset, length) in offsets.into_iter().zip(lengths) {
            // Strips that overlap could make a small file cost any amount of work.
            let strip = self
                .bytes
                .get(offset as usize..)
                .and_then(|rest| rest.get(..length as usize))
                .filter(|strip| strip.len() <= unread);
            let strip: Vec<u8> = strip
                .ok_or_else(|| damaged("a strip is missing"))?
                .iter()
                .map(|&byte| if reversed { byte.reverse_bits() } else { byte })
                .collect();
            unread -= strip.len();
            let settings = DecodeSettings {
                columns: size.width as u32,
                rows: strip_rows.min(size.height - page.levels.len() / size.width) as u32,
                end_of_block: false,
                end_of_line: compression == 3,
                rows_are_byte_aligned: compression == 2,
                encoding: match compression {
                    4 => EncodingMode::Group4,
                    3 if is_two_dimensional => EncodingMode::Group3_2D,
                    _ => EncodingMode::Group3_1D,
                },
                strict: false,
                cancel: None,
            };
            hayro_ccitt::decode(&strip, &mut page, &settings).map_err(|error| damaged(format!("{error:?}")))?;
        }
        Ok(page.levels)
    }

    /// The library reads no palettes, so it is shown a copy of the file that calls the indices grey levels.
    fn palette(&mut self, size: Size) -> Result<Vec<u8>, Error> {
        let (colours, bits) =
            (self.tags.get_tag_u16_vec(Tag::ColorMap).map_err(damaged)?, self.number(Tag::BitsPerSample, 1) as usize);
        if ![1, 2, 4, 8].contains(&bits) || colours.len() != 3 << bits {
            return Err(damaged("its palette does not fit its depth"));
        }
        let (grey, entry) = match self.tags.byte_order() {
            ByteOrder::LittleEndian => ([BLACK_IS_ZERO, 0], [6, 1, 3, 0, 1, 0, 0, 0, 3, 0]),
            ByteOrder::BigEndian => ([0, BLACK_IS_ZERO], [1, 6, 0, 3, 0, 0, 0, 1, 0, 3]),
        };
        let (directory, mut copy) =
            (self.tags.ifd_pointer().map_or(0, |pointer| pointer.0 as usize), self.bytes.to_vec());
        let found = copy
            .get_mut(directory + 2..)
            .and_then(|entries| entries.chunks_exact_mut(12).find(|bytes| bytes.starts_with(&entry)));
        found.ok_or(Error::Unsupported("a BigTIFF with a palette"))?[8..10].copy_from_slice(&grey);

        let indices = samples(&copy)?;
        let colour = |row: &[u8], x: usize| {
            let index = usize::from(row[x * bits / 8]) >> (8 - bits - x * bits % 8) & ((1 << bits) - 1);
            [0, 1, 2].map(|channel| (colours[(channel << bits) + index] >> 8) as u8)
        };
        Ok(indices
            .chunks_exact((size.width * bits).div_ceil(8))
            .flat_map(|row| (0..size.width).flat_map(move |x| colour(row, x)))
            .collect())
    }
}

fn samples(bytes: &[u8]) -> Result<Vec<u8>, Error> {
    let mut limits = Limits::default();
    limits.decoding_buffer_size = 1 << 30;
    let mut decoded = Decoder::new(Cursor::new(bytes))
        .and_then(|decoder| decoder.with_limits(limits).read_image())
        .map_err(damaged)?;
    Ok(decoded.as_buffer(0).as_bytes().to_vec())
}

/// As JFIF defines it.
fn to_rgb(&[luma, blue, red]: &[u8; 3]) -> [u8; 3] {
    let (blue, red) = (f32::from(blue) - 128.0, f32::from(red) - 128.0);
    [1.402 * red, -0.344_136 * blue - 0.714_136 * red, 1.772 * blue]
        .map(|offset| (f32::from(luma) + offset).round() as u8)
}

struct Page {
    size: Size,
    /// The level of what the fax code calls white.
    paper: u8,
    levels: Vec<u8>,
}

impl hayro_ccitt::Decoder for Page {
    /// `changes` are the columns at which the colour flips, from white at first.
    fn push_row(&mut self, changes: &[u32]) {
        let start = self.levels.len();
        let ends = changes.iter().map(|&column| (column as usize).min(self.size.width)).chain([self.size.width]);
        for (end, level) in
            ends.zip([self.paper, !self.paper].into_iter().cycle()).filter(|_| start < self.size.pixels())
        {
            self.levels.resize(self.levels.len().max(start + end), level);
        }
    }
}
