//! Reads the boxes that an ISO base media file (ISO 14496-12) is made of.

/// This reads big-endian fields from the front. `None` means that the bytes end too soon.
pub struct Reader<'a>(pub &'a [u8]);

/// The first fields of a full box.
pub struct FullBoxHeader {
    pub version: usize,
    pub flags: usize,
}

impl FullBoxHeader {
    /// The bytes of a time or a duration in the box.
    pub fn time_width(&self) -> usize {
        if self.version == 0 { 4 } else { 8 }
    }
}

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// Reads a number that is `width` bytes wide. A field of no width is 0.
    pub fn number(&mut self, width: usize) -> Option<usize> {
        let mut number: usize = 0;
        for &byte in self.bytes(width)? {
            number = number.checked_mul(256)? + usize::from(byte);
        }
        Some(number)
    }

    /// Reads a number in two's complement that is 1 to 8 bytes wide.
    pub fn signed(&mut self, width: usize) -> Option<i64> {
        let unused_bits = 64 - 8 * width;
        Some((self.number(width)? as i64) << unused_bits >> unused_bits)
    }

    pub fn full_box_header(&mut self) -> Option<FullBoxHeader> {
        Some(FullBoxHeader {
            version: self.number(1)?,
            flags: self.number(3)?,
        })
    }
}

#[derive(Clone, Copy)]
pub struct IsoBox<'a> {
    /// Its type, in four letters.
    pub kind: &'a [u8],
    pub contents: &'a [u8],
}

/// Lists the boxes that follow one another in `bytes`, up to the first that is cut short.
pub fn boxes(bytes: &[u8]) -> impl Iterator<Item = IsoBox<'_>> {
    const REACHES_THE_END: usize = 0;
    const HAS_LONG_SIZE: usize = 1;
    let mut reader = Reader(bytes);
    std::iter::from_fn(move || {
        let size = reader.number(4)?;
        let kind = reader.bytes(4)?;
        // A size includes the box's header.
        let length = match size {
            REACHES_THE_END => reader.0.len(),
            HAS_LONG_SIZE => reader.number(8)?.checked_sub(16)?,
            _ => size.checked_sub(8)?,
        };
        let contents = reader.bytes(length)?;
        Some(IsoBox { kind, contents })
    })
}

/// Returns the contents of the first box of this kind.
pub fn child<'a>(bytes: &'a [u8], kind: &[u8]) -> Option<&'a [u8]> {
    let found = boxes(bytes).find(|candidate| candidate.kind == kind)?;
    Some(found.contents)
}

/// Whether the file's first box names a brand of HEIF, which AVIF and HEIC are. MP4 has other brands.
pub fn is_heif(file: &[u8]) -> bool {
    const BRANDS: [&[u8]; 7] = [
        b"mif1", b"msf1", b"heic", b"heix", b"hevc", b"avif", b"avis",
    ];
    const MAX_BRANDS: usize = 32;
    let [_, _, _, _, b'f', b't', b'y', b'p', rest @ ..] = file else {
        return false;
    };
    let brands = boxes(file).next().map_or(rest, |first| first.contents);
    let mut names = brands.chunks(4).take(MAX_BRANDS);
    names.any(|name| BRANDS.contains(&name))
}
