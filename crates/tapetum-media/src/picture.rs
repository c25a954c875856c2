//! A picture as it was sent. Its size is known from its header; its pixels are decoded only when
//! needed.

use std::sync::Arc;

use crate::decode::{self, WHITE};
use crate::error::{Error, MAX_SIDE};
use crate::pdf::Pdf;
use crate::rgb::Rgb;
use crate::size::Size;

/// Models scale small pictures up, as far as 4,096 pixels a side rounded up to whole tiles.
const LEAST_CANVAS_PIXELS: u64 = 24_000_000;

#[derive(Clone)]
enum Content {
    File {
        bytes: Arc<Vec<u8>>,
        /// Where its directory starts, if the picture is a page of a TIFF.
        directory: Option<usize>,
    },
    Pixels(Arc<Rgb>),
    PdfPage(Arc<Pdf>, usize),
}

#[derive(Clone)]
pub struct Picture {
    content: Content,
    size: Size,
    /// This does not cover the background.
    content_hash: blake3::Hash,
    page_number: Option<usize>,
    background: [u8; 3],
}

fn page_hash(document: blake3::Hash, number: usize, size: Size) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new_derive_key("tapetum page");
    hasher.update(document.as_bytes());
    for value in [number, size.width, size.height] {
        hasher.update(&value.to_le_bytes());
    }
    hasher.finalize()
}

impl Picture {
    pub const DEFAULT_MAX_PIXELS: u64 = 180_000_000;

    /// How large a picture may become while it is prepared, if its header may declare `max_pixels`.
    pub fn most_canvas_pixels(max_pixels: u64) -> u64 {
        max_pixels.max(LEAST_CANVAS_PIXELS)
    }

    /// The bytes to set aside for the pixels of one such picture.
    pub fn most_bytes(max_pixels: u64) -> u64 {
        Self::most_canvas_pixels(max_pixels).saturating_mul(decode::USUAL_BYTES_A_PIXEL)
    }

    /// Reads the file's header, and checks the size that it declares against the limits.
    pub fn new(bytes: Vec<u8>, max_pixels: u64) -> Result<Self, Error> {
        let (size, bytes_a_pixel) = decode::measure(&bytes, None)?;
        Self::check_size(size, bytes_a_pixel, max_pixels)?;
        Ok(Self {
            content_hash: blake3::hash(&bytes),
            content: Content::File {
                bytes: Arc::new(bytes),
                directory: None,
            },
            size,
            page_number: None,
            background: WHITE,
        })
    }

    pub(crate) fn of_tiff_page(
        bytes: Arc<Vec<u8>>,
        document: blake3::Hash,
        number: usize,
        directory: usize,
        max_pixels: u64,
    ) -> Result<Self, Error> {
        let directory = Some(directory);
        let (size, bytes_a_pixel) = decode::measure(&bytes, directory)?;
        Self::check_size(size, bytes_a_pixel, max_pixels)?;
        Ok(Self {
            content: Content::File { bytes, directory },
            size,
            content_hash: page_hash(document, number, size),
            page_number: Some(number),
            background: WHITE,
        })
    }

    pub(crate) fn of_pdf_page(
        pdf: Arc<Pdf>,
        document: blake3::Hash,
        number: usize,
        size: Size,
    ) -> Self {
        Self {
            content: Content::PdfPage(pdf, number),
            size,
            content_hash: page_hash(document, number, size),
            page_number: Some(number),
            background: WHITE,
        }
    }

    /// Sets the colour that shows through transparent pixels. A PDF's paper stays white.
    pub fn with_background(mut self, colour: [u8; 3]) -> Self {
        if matches!(self.content, Content::File { .. }) {
            self.background = colour;
        }
        self
    }

    /// Takes pixels that the caller has decoded. The limits on their size are those of a file.
    pub fn from_pixels(pixels: Rgb, max_pixels: u64) -> Result<Self, Error> {
        let size = pixels.size();
        Self::check_size(size, decode::USUAL_BYTES_A_PIXEL, max_pixels)?;
        // The key keeps these hashes apart from those of files.
        let mut hasher = blake3::Hasher::new_derive_key("tapetum RGB pixels");
        hasher.update(&size.width.to_le_bytes());
        hasher.update(pixels.values());
        Ok(Self {
            content_hash: hasher.finalize(),
            content: Content::Pixels(Arc::new(pixels)),
            size,
            page_number: None,
            background: WHITE,
        })
    }

    pub(crate) fn check_size(size: Size, bytes_a_pixel: u64, max_pixels: u64) -> Result<(), Error> {
        if size.width.max(size.height) > MAX_SIDE {
            return Err(Error::TooLong(size));
        }
        if size.pixels() as u64 > max_pixels {
            return Err(Error::TooLarge {
                size,
                limit: max_pixels,
            });
        }
        let limit = Self::most_bytes(max_pixels) / bytes_a_pixel;
        if size.pixels() as u64 > limit {
            return Err(Error::TooCostly { size, limit });
        }
        if size.pixels() == 0 {
            return Err(Error::Empty);
        }
        Ok(())
    }

    /// The size at which a viewer shows it, upright and with square pixels.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The hash of all that decides the pixels. For a file on white, it is that of its bytes.
    pub fn hash(&self) -> blake3::Hash {
        if self.background == WHITE {
            return self.content_hash;
        }
        let mut hasher = blake3::Hasher::new_derive_key("tapetum background");
        hasher.update(self.content_hash.as_bytes());
        hasher.update(&self.background);
        hasher.finalize()
    }

    /// The picture's place in its document, from 1.
    pub fn page_number(&self) -> Option<usize> {
        self.page_number
    }

    /// Whether decoding it has to wait for a child process.
    pub fn needs_child(&self) -> bool {
        match &self.content {
            Content::File { bytes, .. } => decode::is_isolated(bytes),
            Content::Pixels(_) => false,
            Content::PdfPage(..) => true,
        }
    }

    /// The text that a PDF's page holds, if it has some that can be read quickly. This blocks.
    pub fn text_layer(&self) -> Option<String> {
        match &self.content {
            Content::PdfPage(pdf, number) => pdf.text(*number),
            _ => None,
        }
    }

    pub fn decode(&self) -> Result<Rgb, Error> {
        self.decode_content()
            .map_err(|error| match self.page_number {
                Some(number) => error.on_page(number),
                None => error,
            })
    }

    fn decode_content(&self) -> Result<Rgb, Error> {
        let pixels = match &self.content {
            Content::File { bytes, directory } => {
                decode::pixels(bytes, *directory, self.size, self.background)?
            }
            Content::Pixels(pixels) => Rgb::clone(pixels),
            Content::PdfPage(pdf, number) => pdf.render(*number, self.size)?,
        };
        if pixels.size() != self.size {
            return Err(Error::Damaged(format!(
                "its header says {}, but it holds {}",
                self.size,
                pixels.size()
            )));
        }
        Ok(pixels)
    }
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Picture({})", self.size)
    }
}
