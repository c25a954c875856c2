//! A picture as it was sent. Its size is known from its header; its pixels are decoded only when needed.

use std::sync::Arc;

use crate::{Error, Rgb, Size, decode};

/// JPEG's own limit. It bounds the resampling tables of a picture that is one pixel thin.
pub const MAX_SIDE: usize = 65_535;

#[derive(Clone)]
pub struct Picture {
    bytes: Arc<Vec<u8>>,
    size: Size,
    hash: blake3::Hash,
}

impl Picture {
    pub fn new(bytes: Vec<u8>, max_pixels: u64) -> Result<Self, Error> {
        let size = decode::size(&bytes)?;
        if size.width.max(size.height) > MAX_SIDE || size.pixels() as u64 > max_pixels {
            return Err(Error::TooLarge { size, limit: max_pixels });
        }
        if size.pixels() == 0 {
            return Err(Error::Empty);
        }
        Ok(Self { hash: blake3::hash(&bytes), bytes: Arc::new(bytes), size })
    }

    /// As a viewer shows it, after EXIF orientation.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Of the encoded bytes.
    pub fn hash(&self) -> blake3::Hash {
        self.hash
    }

    pub fn decode(&self) -> Result<Rgb, Error> {
        let pixels = decode::pixels(&self.bytes, self.size)?;
        if pixels.size() != self.size {
            return Err(Error::Damaged(format!("its header says {}, but it holds {}", self.size, pixels.size())));
        }
        Ok(pixels)
    }
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Picture({})", self.size)
    }
}
