//! The ways in which a TIFF's samples may be compressed, and the names of those that are not read.

use tiff::tags::Tag;

use crate::decode::failure::unsupported;
use crate::decode::ifd::Directory;
use crate::error::Error;

#[derive(Clone, Copy, PartialEq)]
pub enum FaxCoding {
    RunLengths,
    Group3,
    Group4,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    Fax(FaxCoding),
    Lzw,
    Jpeg,
    /// This is no compression, deflate or PackBits.
    Other,
}

impl Compression {
    pub fn read(page: Directory<'_>) -> Result<Self, Error> {
        let number = page.number(Tag::Compression).unwrap_or(1);
        let name = match number {
            1 | 8 | 32773 | 32946 => return Ok(Self::Other),
            2 => return Ok(Self::Fax(FaxCoding::RunLengths)),
            3 => return Ok(Self::Fax(FaxCoding::Group3)),
            4 => return Ok(Self::Fax(FaxCoding::Group4)),
            5 => return Ok(Self::Lzw),
            7 => return Ok(Self::Jpeg),
            6 => "old-style JPEG",
            9 | 10 | 34661 => "JBIG",
            32771 => "word-aligned CCITT",
            33003 | 33005 | 34712 => "JPEG 2000",
            34676 | 34677 => "LogLuv",
            34887 => "LERC",
            34925 => "LZMA",
            34926 | 50000 => "Zstandard",
            34927 | 50001 => "WebP",
            50002 | 52546 => "JPEG XL",
            _ => return Err(unsupported(format!("a TIFF with compression {number}"))),
        };
        Err(unsupported(format!("a TIFF with {name} compression")))
    }
}
