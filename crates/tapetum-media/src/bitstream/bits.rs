//! Reads the fields of a codec's header, which are not aligned to bytes.

/// This reads from the most significant bit on. `None` means that the bytes end too soon.
pub struct Bits<'a> {
    bytes: &'a [u8],
    /// How many bits have been read.
    position: usize,
}

impl<'a> Bits<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn flag(&mut self) -> Option<bool> {
        let byte = self.bytes.get(self.position / 8)?;
        let mask = 0x80 >> (self.position % 8);
        self.position += 1;
        Some(byte & mask != 0)
    }

    /// Reads a number that is `width` bits wide, at most 32.
    pub fn number(&mut self, width: usize) -> Option<usize> {
        (0..width).try_fold(0, |number, _| Some(2 * number + usize::from(self.flag()?)))
    }

    /// The next read fails if this has passed the end.
    pub fn skip(&mut self, width: usize) {
        self.position += width;
    }

    /// Reads an unsigned Exp-Golomb code, which H.264 and H.265 call `ue(v)`.
    pub fn golomb(&mut self) -> Option<usize> {
        for zeros in 0..32 {
            if self.flag()? {
                return Some((1 << zeros) - 1 + self.number(zeros)?);
            }
        }
        None
    }

    /// Passes over Exp-Golomb codes. Signed ones have the same form.
    pub fn skip_golombs(&mut self, count: usize) -> Option<()> {
        for _ in 0..count {
            self.golomb()?;
        }
        Some(())
    }
}
