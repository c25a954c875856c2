//! The image file directories (IFDs) that TIFF files and EXIF blocks are made of.
//!
//! The `tiff` crate gives a file's tags only if it can decode the first picture, and does not say
//! where a tag lies.

use tiff::tags::{Tag, Type};

/// Bytes that take the place of a file's own.
pub struct Patch {
    pub start: usize,
    pub bytes: Vec<u8>,
}

/// A TIFF file or an EXIF block.
#[derive(Clone, Copy)]
pub struct Container<'a> {
    pub bytes: &'a [u8],
    is_little_endian: bool,
    /// The width of an offset: 4 bytes, or 8 in BigTIFF.
    offset_bytes: usize,
}

impl<'a> Container<'a> {
    pub fn open(bytes: &'a [u8]) -> Option<Self> {
        let offset_bytes = match bytes.get(..4)? {
            b"II*\0" | b"MM\0*" => 4,
            b"II+\0" | b"MM\0+" => 8,
            _ => return None,
        };
        Some(Self {
            bytes,
            is_little_endian: bytes[0] == b'I',
            offset_bytes,
        })
    }

    fn number(self, start: usize, width: usize) -> Option<usize> {
        let bytes = self.bytes.get(start..)?.get(..width)?.iter();
        let append = |number: usize, byte: &u8| number << 8 | usize::from(*byte);
        Some(if self.is_little_endian {
            bytes.rfold(0, append)
        } else {
            bytes.fold(0, append)
        })
    }

    fn patch(self, start: usize, width: usize, number: usize) -> Patch {
        let mut bytes = (number as u64).to_le_bytes()[..width].to_vec();
        if !self.is_little_endian {
            bytes.reverse();
        }
        Patch { start, bytes }
    }

    pub fn first(self) -> Option<Directory<'a>> {
        // The header is as wide as an offset, and the first offset follows it.
        self.directory(self.number(self.offset_bytes, self.offset_bytes)?)
    }

    pub fn directory(self, start: usize) -> Option<Directory<'a>> {
        let count_bytes = if self.offset_bytes == 4 { 2 } else { 8 };
        // There are no more tags than this, which bounds the cost of a search.
        let count = self
            .number(start, count_bytes)
            .filter(|&count| count <= usize::from(u16::MAX))?;
        Some(Directory {
            container: self,
            start,
            entries_start: start + count_bytes,
            count,
        })
    }
}

/// A list of tags with their values.
#[derive(Clone, Copy)]
pub struct Directory<'a> {
    pub container: Container<'a>,
    pub start: usize,
    entries_start: usize,
    count: usize,
}

/// Where a tag's values lie. All of them are inside the file.
#[derive(Clone, Copy, Default)]
struct Values {
    start: usize,
    /// The bytes in one value.
    width: usize,
    count: usize,
    is_rational: bool,
}

impl Values {
    /// Lists where each value starts.
    fn starts(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |index| self.start + index * self.width)
    }
}

impl<'a> Directory<'a> {
    /// An entry holds a tag, a type, a count, and either the values or their offset.
    fn entry_start(self, index: usize) -> usize {
        self.entries_start + index * (4 + 2 * self.container.offset_bytes)
    }

    pub fn byte_count(self) -> usize {
        self.entry_start(self.count) - self.start
    }

    pub fn is_cut_short(self) -> bool {
        self.entry_start(self.count) > self.container.bytes.len()
    }

    /// Where the next directory starts, if there is one.
    pub fn next_start(self) -> Option<usize> {
        self.container
            .number(self.entry_start(self.count), self.container.offset_bytes)
            .filter(|&start| start != 0)
    }

    fn values(self, tag: Tag) -> Option<Values> {
        let file = self.container;
        let mut entries = (0..self.count).map(|index| self.entry_start(index));
        let entry = entries.find(|&entry| file.number(entry, 2) == Some(tag.to_u16().into()))?;
        let kind = file.number(entry + 2, 2)?;
        let value_type = Type::from_u16(kind as u16)?;
        let width = match value_type {
            Type::BYTE | Type::ASCII | Type::SBYTE | Type::UNDEFINED => 1,
            Type::SHORT | Type::SSHORT => 2,
            Type::LONG | Type::SLONG | Type::IFD => 4,
            Type::RATIONAL | Type::LONG8 | Type::SLONG8 | Type::IFD8 => 8,
            _ => return None,
        };
        let count = file.number(entry + 4, file.offset_bytes)?;
        let length = count.checked_mul(width)?;
        let field = entry + 4 + file.offset_bytes;
        let start = if length <= file.offset_bytes {
            field
        } else {
            file.number(field, file.offset_bytes)?
        };
        if start.checked_add(length)? > file.bytes.len() {
            return None;
        }
        Some(Values {
            start,
            width,
            count,
            is_rational: value_type == Type::RATIONAL,
        })
    }

    pub fn has(self, tag: Tag) -> bool {
        self.values(tag).is_some()
    }

    /// Lists a tag's values. There are none if the tag is absent.
    pub fn numbers(self, tag: Tag) -> impl Iterator<Item = usize> + 'a {
        let values = self.values(tag).unwrap_or_default();
        let read = move |start| self.container.number(start, values.width);
        values.starts().filter_map(read)
    }

    pub fn number(self, tag: Tag) -> Option<usize> {
        self.numbers(tag).next()
    }

    /// Lists the values of a tag that should hold fractions, though some writers give it whole
    /// numbers.
    pub fn fractions(self, tag: Tag) -> impl Iterator<Item = f64> + 'a {
        let file = self.container;
        let values = self.values(tag).unwrap_or_default();
        values.starts().filter_map(move |start| {
            if !values.is_rational {
                return Some(file.number(start, values.width)? as f64);
            }
            let numerator = file.number(start, 4)?;
            let denominator = file.number(start + 4, 4)?;
            Some(numerator as f64 / denominator as f64)
        })
    }

    pub fn bytes(self, tag: Tag) -> Option<&'a [u8]> {
        let values = self.values(tag)?;
        Some(&self.container.bytes[values.start..][..values.width * values.count])
    }

    /// Lists the patches that make this directory the file's first, and change those of the given
    /// tags that it has.
    pub fn patches(self, changes: &[(Tag, usize)]) -> Vec<Patch> {
        let file = self.container;
        let mut patches = vec![file.patch(file.offset_bytes, file.offset_bytes, self.start)];
        for &(tag, number) in changes {
            if let Some(values) = self.values(tag).filter(|values| values.count > 0) {
                patches.push(file.patch(values.start, values.width, number));
            }
        }
        patches
    }
}
