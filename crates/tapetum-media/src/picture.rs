//! A picture as it was sent. Its size is known from its header; its pixels are decoded only when
//! needed.

use std::sync::Arc;

use crate::decode;
use crate::error::{Error, MAX_SIDE};
use crate::rgb::Rgb;
use crate::size::Size;

/// Models scale small pictures up, as far as 4,096 pixels a side rounded up to whole tiles.
const LEAST_CANVAS_PIXELS: u64 = 24_000_000;

#[derive(Clone)]
pub struct Picture {
    bytes: Arc<Vec<u8>>,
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
        Ok(Self {
            hash: blake3::hash(&bytes),
            bytes: Arc::new(bytes),
            size,
        })
    }

    /// The size at which a viewer shows it, upright and with square pixels.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The hash of the file's bytes.
    pub fn hash(&self) -> blake3::Hash {
        self.hash
    }

    pub fn decode(&self) -> Result<Rgb, Error> {
        let pixels = decode::pixels(&self.bytes, self.size)?;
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
