//! Reads a file with a few of its bytes changed. A copy for each page would cost a long scan dearly.

use std::io::{self, Cursor, Read, Seek, SeekFrom};

use crate::decode::ifd::Patch;

pub struct PatchedFile<'a> {
    original: Cursor<&'a [u8]>,
    patches: Vec<Patch>,
    /// Whether the bits of each byte are given in reverse order.
    pub is_reversed: bool,
}

impl<'a> PatchedFile<'a> {
    pub fn new(bytes: &'a [u8], patches: Vec<Patch>) -> Self {
        Self {
            original: Cursor::new(bytes),
            patches,
            is_reversed: false,
        }
    }
}

impl Read for PatchedFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.original.position() as usize;
        let count = self.original.read(buffer)?;
        for patch in &self.patches {
            for (place, &byte) in (patch.start..).zip(&patch.bytes) {
                if (start..start + count).contains(&place) {
                    buffer[place - start] = byte;
                }
            }
        }
        if self.is_reversed {
            for byte in &mut buffer[..count] {
                *byte = byte.reverse_bits();
            }
        }
        Ok(count)
    }
}

impl Seek for PatchedFile<'_> {
    fn seek(&mut self, place: SeekFrom) -> io::Result<u64> {
        self.original.seek(place)
    }
}
