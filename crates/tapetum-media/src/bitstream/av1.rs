//! Reads the headers of AV1's open bitstream units (the AV1 specification, 5.3).

use super::bits::Bits;
use crate::boxes::Reader;

const SEQUENCE_HEADER: usize = 1;
const FRAME_HEADER: usize = 3;
const FRAME: usize = 6;

/// Whether the sample's first frame is a keyframe that is shown at once.
pub fn is_keyframe(sample: &[u8]) -> bool {
    let mut reader = Reader(sample);
    while let Some((kind, payload)) = next_unit(&mut reader) {
        let bits = &mut Bits::new(payload);
        match kind {
            // After the profile comes a flag for still pictures, whose frames have no type.
            SEQUENCE_HEADER if bits.number(4).is_some_and(|start| start & 1 == 1) => return true,
            // It shows no earlier frame, has type 0, and is shown.
            FRAME_HEADER | FRAME => return bits.number(4) == Some(0b0001),
            _ => {}
        }
    }
    false
}

/// Returns a unit's kind and its payload.
fn next_unit<'a>(reader: &mut Reader<'a>) -> Option<(usize, &'a [u8])> {
    let header = reader.number(1)?;
    let has_extension = header & 4 != 0;
    let has_length = header & 2 != 0;
    reader.bytes(usize::from(has_extension))?;
    let length = if has_length {
        read_leb128(reader)?
    } else {
        reader.0.len()
    };
    Some((header >> 3 & 15, reader.bytes(length)?))
}

fn read_leb128(reader: &mut Reader<'_>) -> Option<usize> {
    let mut number = 0;
    for place in 0..8 {
        let byte = reader.number(1)?;
        number |= (byte & 0x7f) << (7 * place);
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}
