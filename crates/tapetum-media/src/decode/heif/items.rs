//! The items of an AVIF or HEIC file (ISO 23008-12), as far as they describe its primary picture.
//!
//! We tried `zenavif-parse` 0.6 in place of this, and it misreads grids, in which phones store
//! their photos. Where the last cells reach past the picture, it reports one column and a size of
//! 0x0. Where the alpha channel is a grid, it gives the grid's descriptor and no way to reach the
//! cells.

use crate::boxes::{IsoBox, Reader, boxes, child};
use crate::size::Size;

/// Either of these names marks an auxiliary picture as alpha, and not as depth or a map of gain.
const ALPHA_URNS: [&[u8]; 2] = [
    b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha",
    b"urn:mpeg:hevc:2015:auxid:1",
];
/// A property that is a full box starts with these bytes if it has version 0 and no flags.
const VERSION_0: &[u8] = &[0; 4];
/// An index into the properties has at most 15 bits.
const MAX_PROPERTIES: usize = 1 << 15;
/// The alpha channel is sought among this many auxiliary pictures.
const MAX_AUXILIARIES: usize = 8;

/// Whether the file has only tracks, as a video does.
pub fn is_bare_sequence(file: &[u8]) -> bool {
    child(file, b"meta").is_none() && child(file, b"moov").is_some()
}

/// Returns the bytes in an item's id, in the boxes `pitm`, `ipma` and `iref`.
fn id_width(version: usize) -> usize {
    if version == 0 { 2 } else { 4 }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Reference {
    pub from: usize,
    pub to: usize,
}

/// The bytes in each field of the box `iloc`, which says where the items' data lie.
struct LocationWidths {
    id: usize,
    method: usize,
    base: usize,
    extent_index: usize,
    extent_offset: usize,
    extent_length: usize,
}

impl LocationWidths {
    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let version = reader.full_box_header()?.version;
        let nibbles = reader.number(2)?;
        Some(Self {
            id: if version < 2 { 2 } else { 4 },
            method: if version == 0 { 0 } else { 2 },
            extent_offset: nibbles >> 12,
            extent_length: (nibbles >> 8) & 15,
            base: (nibbles >> 4) & 15,
            extent_index: if version == 0 { 0 } else { nibbles & 15 },
        })
    }

    fn extent(&self) -> usize {
        self.extent_index + self.extent_offset + self.extent_length
    }
}

/// A method returns `None` both when something is absent and when its box is cut short.
pub struct Heif<'a> {
    file: &'a [u8],
    /// The boxes inside the box `meta`.
    meta: &'a [u8],
    /// The id of the item that a viewer shows.
    pub primary: usize,
}

impl<'a> Heif<'a> {
    pub fn open(file: &'a [u8]) -> Option<Self> {
        let mut meta = Reader(child(file, b"meta")?);
        meta.full_box_header()?;
        let meta = meta.0;
        let mut reader = Reader(child(meta, b"pitm")?);
        let version = reader.full_box_header()?.version;
        let primary = reader.number(id_width(version))?;
        Some(Self {
            file,
            meta,
            primary,
        })
    }

    /// Lists an item's properties in the order in which they apply.
    pub fn properties(&self, item: usize) -> Option<Vec<IsoBox<'a>>> {
        let container = child(self.meta, b"iprp")?;
        let all = boxes(child(container, b"ipco")?);
        let all: Vec<IsoBox<'a>> = all.take(MAX_PROPERTIES).collect();

        let mut associations = Reader(child(container, b"ipma")?);
        let header = associations.full_box_header()?;
        let index_width = if header.flags & 1 == 0 { 1 } else { 2 };
        // The top bit of an index marks a property as essential.
        let index_mask = (1 << (8 * index_width - 1)) - 1;
        let item_count = associations.number(4)?;
        for _ in 0..item_count {
            let id = associations.number(id_width(header.version))?;
            let count = associations.number(1)?;
            let mut indices = Reader(associations.bytes(count * index_width)?);
            if id != item {
                continue;
            }
            let mut properties = Vec::new();
            while let Some(field) = indices.number(index_width) {
                // Indices count from 1, and 0 stands for no property.
                if let Some(index) = (field & index_mask).checked_sub(1) {
                    properties.extend(all.get(index));
                }
            }
            return Some(properties);
        }
        None
    }

    /// Finds an item's first property of this kind that starts with `prefix`, and returns the rest
    /// of it.
    pub fn property(&self, item: usize, kind: &[u8], prefix: &[u8]) -> Option<&'a [u8]> {
        let properties = self.properties(item)?.into_iter();
        properties
            .filter(|property| property.kind == kind)
            .find_map(|property| property.contents.strip_prefix(prefix))
    }

    pub fn size(&self, item: usize) -> Option<Size> {
        let mut reader = Reader(self.property(item, b"ispe", VERSION_0)?);
        Some(Size {
            width: reader.number(4)?,
            height: reader.number(4)?,
        })
    }

    /// Lists the references of one kind between items, in the order of the file.
    pub fn references(&self, kind: &[u8]) -> Vec<Reference> {
        let mut references = Vec::new();
        let mut list = Reader(child(self.meta, b"iref").unwrap_or_default());
        let Some(header) = list.full_box_header() else {
            return references;
        };
        let id_width = id_width(header.version);
        for entry in boxes(list.0).filter(|entry| entry.kind == kind) {
            let mut reader = Reader(entry.contents);
            let Some(from) = reader.number(id_width) else {
                continue;
            };
            let count = reader.number(2).unwrap_or(0);
            let targets = std::iter::from_fn(|| reader.number(id_width)).take(count);
            references.extend(targets.map(|to| Reference { from, to }));
        }
        references
    }

    /// Lists the items that have a reference of this kind to the primary one.
    pub fn referring_to_primary(&self, kind: &[u8]) -> Vec<usize> {
        let references = self.references(kind).into_iter();
        references
            .filter(|reference| reference.to == self.primary)
            .map(|reference| reference.from)
            .collect()
    }

    /// Finds the item that holds the primary picture's alpha channel.
    pub fn alpha(&self) -> Option<usize> {
        let auxiliaries = self.referring_to_primary(b"auxl").into_iter();
        auxiliaries.take(MAX_AUXILIARIES).find(|&item| {
            let urn = self.property(item, b"auxC", VERSION_0);
            urn.is_some_and(|urn| ALPHA_URNS.iter().any(|alpha| urn.starts_with(alpha)))
        })
    }

    /// Returns an item's bytes, which may lie in several extents.
    pub fn data(&self, item: usize) -> Option<Vec<u8>> {
        const IN_FILE: usize = 0;
        let mut reader = Reader(child(self.meta, b"iloc")?);
        let widths = LocationWidths::read(&mut reader)?;
        let item_count = reader.number(widths.id)?;
        for _ in 0..item_count {
            let id = reader.number(widths.id)?;
            let method = reader.number(widths.method)? & 15;
            let _data_reference = reader.number(2)?;
            let base = reader.number(widths.base)?;
            let extent_count = reader.number(2)?;
            let extents = Reader(reader.bytes(extent_count * widths.extent())?);
            if id == item {
                let source = match method {
                    IN_FILE => self.file,
                    _ => child(self.meta, b"idat")?,
                };
                return self.join_extents(source.get(base..)?, extents, extent_count, &widths);
            }
        }
        None
    }

    fn join_extents(
        &self,
        source: &[u8],
        mut extents: Reader<'_>,
        count: usize,
        widths: &LocationWidths,
    ) -> Option<Vec<u8>> {
        let mut data = Vec::new();
        for _ in 0..count {
            let _index = extents.number(widths.extent_index)?;
            let offset = extents.number(widths.extent_offset)?;
            let length = extents.number(widths.extent_length)?;
            let rest = source.get(offset..)?;
            // An extent with no length reaches the end.
            let extent = if length == 0 {
                rest
            } else {
                rest.get(..length)?
            };
            data.extend(extent);
            // Extents that overlap could multiply the file's size.
            if data.len() > self.file.len() {
                return None;
            }
        }
        Some(data)
    }
}
