//! The boxes of an AVIF file (ISO 23008-12), as far as they describe its primary picture.

const ALPHA_URN: &[u8] = b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha";

/// Big-endian fields, read from the front. `None` means that the file ends too soon.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, bytes: usize) -> Option<usize> {
        self.bytes(bytes)?
            .iter()
            .try_fold(0_usize, |number, &byte| {
                Some(number.checked_mul(256)? + usize::from(byte))
            })
    }

    /// The version and the flags of a full box.
    fn version(&mut self) -> Option<(usize, usize)> {
        Some((self.number(1)?, self.number(3)?))
    }
}

/// Each box's type and contents.
fn boxes(bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut reader = Reader(bytes);
    std::iter::from_fn(move || {
        let (size, kind) = (reader.number(4)?, reader.bytes(4)?);
        let length = match size {
            0 => reader.0.len(),
            1 => reader.number(8)?.checked_sub(16)?,
            _ => size.checked_sub(8)?,
        };
        Some((kind, reader.bytes(length)?))
    })
}

fn child<'a>(bytes: &'a [u8], wanted: &[u8]) -> Option<&'a [u8]> {
    boxes(bytes)
        .find(|(kind, _)| *kind == wanted)
        .map(|(_, contents)| contents)
}

/// Whether the file has only tracks, as a video does.
pub fn is_bare_sequence(file: &[u8]) -> bool {
    child(file, b"meta").is_none() && child(file, b"moov").is_some()
}

pub struct Heif<'a> {
    file: &'a [u8],
    meta: &'a [u8],
    pub primary: usize,
}

impl<'a> Heif<'a> {
    pub fn open(file: &'a [u8]) -> Option<Self> {
        let meta = child(file, b"meta")?.get(4..)?;
        let mut reader = Reader(child(meta, b"pitm")?);
        let (version, _) = reader.version()?;
        Some(Self {
            file,
            meta,
            primary: reader.number(if version == 0 { 2 } else { 4 })?,
        })
    }

    /// An item's properties by type, in the order in which they apply.
    pub fn properties(&self, item: usize) -> Option<Vec<(&'a [u8], &'a [u8])>> {
        let container = child(self.meta, b"iprp")?;
        let all: Vec<_> = boxes(child(container, b"ipco")?).take(1 << 15).collect();
        let mut reader = Reader(child(container, b"ipma")?);
        let (version, flags) = reader.version()?;
        let index_bytes = 1 + flags % 2;
        for _ in 0..reader.number(4)? {
            let (id, count) = (
                reader.number(if version == 0 { 2 } else { 4 })?,
                reader.number(1)?,
            );
            let mut indices = Reader(reader.bytes(count * index_bytes)?);
            if id == item {
                // The top bit marks a property as essential, and indices count from 1.
                let indices = std::iter::from_fn(|| {
                    Some(indices.number(index_bytes)? % (1 << (8 * index_bytes - 1)))
                });
                return Some(
                    indices
                        .filter_map(|index| all.get(index.checked_sub(1)?).copied())
                        .collect(),
                );
            }
        }
        None
    }

    pub fn property(&self, item: usize, wanted: &[u8], prefix: &[u8]) -> Option<&'a [u8]> {
        self.properties(item)?
            .into_iter()
            .find_map(|(kind, contents)| contents.strip_prefix(prefix).filter(|_| kind == wanted))
    }

    /// Width and height.
    pub fn size(&self, item: usize) -> Option<(usize, usize)> {
        let mut reader = Reader(self.property(item, b"ispe", &[0; 4])?);
        Some((reader.number(4)?, reader.number(4)?))
    }

    /// Pairs of an item and one that it refers to.
    pub fn references(&self, wanted: &[u8]) -> Vec<(usize, usize)> {
        let Some((&[version, ..], list)) =
            child(self.meta, b"iref").and_then(<[u8]>::split_first_chunk::<4>)
        else {
            return Vec::new();
        };
        let (id_bytes, mut pairs) = (if version == 0 { 2 } else { 4 }, Vec::new());
        for (_, contents) in boxes(list).filter(|(kind, _)| *kind == wanted) {
            let mut reader = Reader(contents);
            if let (Some(from), Some(count)) = (reader.number(id_bytes), reader.number(2)) {
                pairs.extend((0..count).map_while(|_| Some((from, reader.number(id_bytes)?))));
            }
        }
        pairs
    }

    pub fn alpha(&self) -> Option<usize> {
        let auxiliaries = self
            .references(b"auxl")
            .into_iter()
            .filter(|&(_, to)| to == self.primary)
            .take(8);
        auxiliaries.map(|(from, _)| from).find(|&item| {
            self.property(item, b"auxC", &[0; 4])
                .is_some_and(|urn| urn.starts_with(ALPHA_URN))
        })
    }

    pub fn data(&self, item: usize) -> Option<Vec<u8>> {
        let mut reader = Reader(child(self.meta, b"iloc")?);
        let ((version, _), sizes) = (reader.version()?, reader.number(2)?);
        let [offset_bytes, length_bytes, base_bytes, index_bytes] =
            [12, 8, 4, 0].map(|shift| sizes >> shift & 15);
        let (id_bytes, index_bytes) = (
            if version < 2 { 2 } else { 4 },
            if version == 0 { 0 } else { index_bytes },
        );
        for _ in 0..reader.number(id_bytes)? {
            let (id, method) = (
                reader.number(id_bytes)?,
                reader.number(if version == 0 { 0 } else { 2 })? & 15,
            );
            let (_data_reference, base, count) = (
                reader.number(2)?,
                reader.number(base_bytes)?,
                reader.number(2)?,
            );
            let mut extents =
                Reader(reader.bytes(count * (index_bytes + offset_bytes + length_bytes))?);
            if id != item {
                continue;
            }
            let (source, mut data) = (
                if method == 0 {
                    self.file
                } else {
                    child(self.meta, b"idat")?
                },
                Vec::new(),
            );
            for _ in 0..count {
                let (_index, offset, length) = (
                    extents.number(index_bytes)?,
                    extents.number(offset_bytes)?,
                    extents.number(length_bytes)?,
                );
                let rest = source.get(base.checked_add(offset)?..)?;
                data.extend(if length == 0 {
                    rest
                } else {
                    rest.get(..length)?
                });
                // Extents that overlap could multiply the file's size.
                self.file.get(..data.len())?;
            }
            return Some(data);
        }
        None
    }
}
