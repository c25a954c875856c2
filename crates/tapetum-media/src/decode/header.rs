//! What is known of a picture before its pixels are decoded.

use image::metadata::Orientation;

use super::metadata::Resolution;
use crate::size::Size;

pub struct Header {
    /// The size of the pixels as they lie in the file.
    pub stored: Size,
    /// This is set only where the resolution counts for the picture's shape.
    pub resolution: Option<Resolution>,
    pub orientation: Orientation,
}

impl Header {
    /// The size with square pixels, but not yet upright.
    pub fn squared(&self) -> Size {
        self.resolution
            .map_or(self.stored, |resolution| resolution.squared(self.stored))
    }

    /// The size with square pixels, and upright.
    pub fn shown(&self) -> Size {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let size = self.squared();
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
                Size::new(size.height, size.width)
            }
            _ => size,
        }
    }
}
