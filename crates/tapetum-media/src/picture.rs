//! A picture as it was sent. Its size is known from its header; its pixels are decoded only when
//! needed.

use std::sync::Arc;

use crate::decode;
use crate::error::{Error, MAX_SIDE};
use crate::rgb::Rgb;
use crate::size::Size;

/// Models scale small pictures up, as far as 4,096 pixels a side rounded up to whole tiles.
const LEAST_CANVAS_PIXELS: u64 = 24_000_000;

enum Content {
    File(Vec<u8>),
    Pixels(Rgb),
}

#[derive(Clone)]
pub struct Picture {
    content: Arc<Content>,
    size: Size,
    hash: blake3::Hash,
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
        let (size, bytes_a_pixel) = decode::measure(&bytes)?;
        Self::check_size(size, bytes_a_pixel, max_pixels)?;
        Ok(Self {
            hash: blake3::hash(&bytes),
            content: Arc::new(Content::File(bytes)),
            size,
        })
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
            hash: hasher.finalize(),
            content: Arc::new(Content::Pixels(pixels)),
            size,
        })
    }

    fn check_size(size: Size, bytes_a_pixel: u64, max_pixels: u64) -> Result<(), Error> {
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

    /// The hash of the file's bytes, or of the pixels and their width.
    pub fn hash(&self) -> blake3::Hash {
        self.hash
    }

    pub fn decode(&self) -> Result<Rgb, Error> {
        let pixels = match &*self.content {
            Content::File(bytes) => decode::pixels(bytes, self.size)?,
            Content::Pixels(pixels) => pixels.clone(),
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
