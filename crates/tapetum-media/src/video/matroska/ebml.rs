//! Reads the elements that a Matroska file is made of (RFC 8794).

use crate::boxes::Reader;

pub struct Header {
    pub id: usize,
    /// A recorder that cannot go back leaves the length of a segment or a cluster unknown.
    pub length: Option<usize>,
}

/// Reads a number whose leading zeros give its width. Returns it with the bit that ends those zeros,
/// and that bit alone.
fn marked_number(reader: &mut Reader<'_>) -> Option<(usize, usize)> {
    let width = reader.0.first()?.leading_zeros() as usize + 1;
    if width > 8 {
        return None;
    }
    Some((reader.number(width)?, 1 << (7 * width)))
}

pub fn variable_number(reader: &mut Reader<'_>) -> Option<usize> {
    marked_number(reader).map(|(number, marker)| number - marker)
}

pub fn header(reader: &mut Reader<'_>) -> Option<Header> {
    let (id, _) = marked_number(reader)?;
    let (number, marker) = marked_number(reader)?;
    let length = number - marker;
    // A length of all ones is unknown.
    Some(Header {
        id,
        length: (length != marker - 1).then_some(length),
    })
}

/// Lists the contents of the elements with this id, up to the first element that is cut short.
pub fn children(parent: &[u8], id: usize) -> impl Iterator<Item = &[u8]> {
    let mut reader = Reader(parent);
    std::iter::from_fn(move || {
        loop {
            let header = header(&mut reader)?;
            let contents = reader.bytes(header.length?)?;
            if header.id == id {
                return Some(contents);
            }
        }
    })
}

pub fn child(parent: &[u8], id: usize) -> Option<&[u8]> {
    children(parent, id).next()
}

pub fn unsigned(contents: &[u8]) -> Option<usize> {
    Reader(contents).number(contents.len())
}

pub fn unsigned_child(parent: &[u8], id: usize) -> Option<usize> {
    unsigned(child(parent, id)?)
}

pub fn float_child(parent: &[u8], id: usize) -> Option<f64> {
    let contents = child(parent, id)?;
    match contents.try_into() {
        Ok(four_bytes) => Some(f32::from_be_bytes(four_bytes).into()),
        Err(_) => Some(f64::from_be_bytes(contents.try_into().ok()?)),
    }
}
