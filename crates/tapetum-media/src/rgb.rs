//! A picture's decoded pixels.

use crate::error::Error;
use crate::size::Size;

/// Rows of interleaved 8-bit red, green and blue.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Rgb {
    size: Size,
    values: Vec<u8>,
}

impl Rgb {
    pub fn new(size: Size, values: Vec<u8>) -> Self {
        assert_eq!(values.len(), size.pixels() * 3);
        Self { size, values }
    }

    /// Takes the pixels that a child process has sent, whose number is not to be trusted.
    pub(crate) fn from_child(size: Size, values: Vec<u8>) -> Result<Self, Error> {
        if values.len() != size.pixels() * 3 {
            return Err(Error::Damaged(format!("it does not hold {size} pixels")));
        }
        Ok(Self { size, values })
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn values(&self) -> &[u8] {
        &self.values
    }

    pub fn row(&self, y: usize) -> &[u8] {
        &self.values[y * self.size.width * 3..][..self.size.width * 3]
    }
}
