//! Finds out from a file's bytes whether it is a picture, a document or a video.

use crate::document::Document;
use crate::error::Error;
use crate::picture::Picture;
use crate::video::{self, Clip};
use crate::{decode, pdf};

#[derive(Clone, Debug)]
pub enum Medium {
    Picture(Picture),
    Document(Document),
    Clip(Clip),
}

impl Medium {
    /// Reads the file's headers, and decodes no pixels. It blocks, since a PDF is read by a child
    /// process.
    pub fn open(bytes: Vec<u8>, max_pixels: u64) -> Result<Self, Error> {
        if video::is_video(&bytes) {
            return Clip::open(bytes, max_pixels).map(Self::Clip);
        }
        if Self::is_document(&bytes) {
            return Document::from_pdf(bytes, max_pixels).map(Self::Document);
        }
        let directories = decode::tiff_pages(&bytes)?;
        if directories.len() > 1 {
            let document = Document::from_tiff(bytes, directories, max_pixels);
            return Ok(Self::Document(document));
        }
        Picture::new(bytes, max_pixels).map(Self::Picture)
    }

    /// Whether a file starts as a PDF does. Its first kilobyte is enough to tell.
    pub fn is_document(start: &[u8]) -> bool {
        // A picture's metadata may quote a PDF's header.
        pdf::has_header(start) && image::guess_format(start).is_err()
    }
}
