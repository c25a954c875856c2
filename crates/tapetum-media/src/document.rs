//! A PDF, or a TIFF with several pages. Each page is a picture that is rendered when it is needed.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::error::Error;
use crate::page_ranges::PageRanges;
use crate::pdf::{self, Pdf};
use crate::picture::Picture;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PdfOptions {
    /// Without a choice, all pages are read. It also applies to a TIFF.
    pub pages: Option<PageRanges>,
    /// Without one, a page has [`Self::DEFAULT_DPI`], or less if it is huge.
    pub dpi: Option<f32>,
}

impl PdfOptions {
    pub const DEFAULT_DPI: f32 = pdf::DEFAULT_DPI;
    pub const DPI_RANGE: RangeInclusive<f32> = 1.0..=2400.0;
}

#[derive(Clone)]
enum Content {
    Pdf(Arc<Pdf>),
    Tiff {
        bytes: Arc<Vec<u8>>,
        /// Where each page's directory starts.
        directories: Arc<[usize]>,
    },
}

#[derive(Clone)]
pub struct Document {
    content: Content,
    hash: blake3::Hash,
    max_pixels: u64,
}

impl Document {
    pub(crate) fn from_pdf(bytes: Vec<u8>, max_pixels: u64) -> Result<Self, Error> {
        Ok(Self {
            hash: blake3::hash(&bytes),
            content: Content::Pdf(Arc::new(Pdf::open(bytes)?)),
            max_pixels,
        })
    }

    pub(crate) fn from_tiff(bytes: Vec<u8>, directories: Vec<usize>, max_pixels: u64) -> Self {
        Self {
            hash: blake3::hash(&bytes),
            content: Content::Tiff {
                bytes: Arc::new(bytes),
                directories: directories.into(),
            },
            max_pixels,
        }
    }

    pub fn page_count(&self) -> usize {
        match &self.content {
            Content::Pdf(pdf) => pdf.page_count(),
            Content::Tiff { directories, .. } => directories.len(),
        }
    }

    /// The hash of the file's bytes.
    pub fn hash(&self) -> blake3::Hash {
        self.hash
    }

    /// Lists the numbers, from 1, of the pages that the options choose.
    pub fn page_numbers(&self, options: &PdfOptions) -> Result<Vec<usize>, Error> {
        match &options.pages {
            Some(ranges) => ranges.numbers(self.page_count()),
            None => Ok((1..=self.page_count()).collect()),
        }
    }

    pub fn pages(&self, options: &PdfOptions) -> Result<Vec<Picture>, Error> {
        let numbers = self.page_numbers(options)?.into_iter();
        numbers.map(|number| self.page(number, options)).collect()
    }

    /// Gives a page by its number from 1. Its size and hash are known, but it is not rendered yet.
    pub fn page(&self, number: usize, options: &PdfOptions) -> Result<Picture, Error> {
        let page_count = self.page_count();
        if !(1..=page_count).contains(&number) {
            return Err(Error::NoSuchPage { number, page_count });
        }
        let picture = match &self.content {
            Content::Pdf(pdf) => pdf
                .page_size(number, options.dpi, self.max_pixels)
                .map(|size| Picture::of_pdf_page(pdf.clone(), self.hash, number, size)),
            Content::Tiff { bytes, directories } => Picture::of_tiff_page(
                bytes.clone(),
                self.hash,
                number,
                directories[number - 1],
                self.max_pixels,
            ),
        };
        picture.map_err(|error| error.on_page(number))
    }
}

impl std::fmt::Debug for Document {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Document({} pages)", self.page_count())
    }
}
