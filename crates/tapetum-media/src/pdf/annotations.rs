//! Reads a page's annotations, among which are the fields of a form.

use hayro::hayro_syntax::object::{Array, Dict, Name, Object, Stream};
use hayro::hayro_syntax::page::Page;

const HIDDEN_FLAG: u32 = 1 << 1;
const NO_VIEW_FLAG: u32 = 1 << 5;
/// This ends a chain of parents that loops.
const MAX_FIELD_DEPTH: usize = 32;
/// The characters of PDFDocEncoding from 0x80 to 0xa0. Its others are those of Latin-1.
const UPPER_CHARACTERS: &str = "•†‡…—–ƒ⁄‹›−‰„“”‘’‚™ﬁﬂŁŒŠŸŽıłœšž\u{fffd}€";

/// Lists the annotations that are shown on a screen.
pub fn shown<'a>(page: &Page<'a>) -> Vec<Dict<'a>> {
    let Some(all) = page.raw().get::<Array<'a>>("Annots") else {
        return Vec::new();
    };
    let is_shown = |annotation: &Dict<'a>| {
        annotation.get::<u32>("F").unwrap_or(0) & (HIDDEN_FLAG | NO_VIEW_FLAG) == 0
    };
    all.filter_iter().filter(is_shown).collect()
}

/// Gives the form that draws an annotation in its present state.
pub fn appearance<'a>(annotation: &Dict<'a>) -> Option<Stream<'a>> {
    match annotation.get::<Dict<'a>>("AP")?.get::<Object<'a>>("N")? {
        Object::Stream(form) => Some(form),
        Object::Dict(states) => states.get(annotation.get::<Name<'a>>("AS")?),
        _ => None,
    }
}

/// Gives an entry of a form's field, which it may inherit from its parents.
pub fn inherited<'a>(field: &Dict<'a>, key: &str) -> Option<Object<'a>> {
    let ancestors = std::iter::successors(Some(field.clone()), |field| field.get("Parent"));
    ancestors
        .take(MAX_FIELD_DEPTH)
        .find_map(|field| field.get(key))
}

/// Decodes a text string. A list of them, as in a field with several choices, gives a line for each.
pub fn text(value: Object<'_>) -> Option<String> {
    match value {
        Object::String(string) => Some(decode(string.as_bytes())),
        Object::Stream(stream) => Some(decode(&stream.decoded_data().ok()?)),
        Object::Array(values) => {
            let lines: Vec<String> = values.filter_iter().filter_map(text).collect();
            Some(lines.join("\n"))
        }
        _ => None,
    }
}

fn decode(bytes: &[u8]) -> String {
    match bytes {
        [0xfe, 0xff, rest @ ..] => {
            let units: Vec<u16> = rest
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(u16::from_be_bytes)
                .collect();
            String::from_utf16_lossy(&units)
        }
        [0xef, 0xbb, 0xbf, rest @ ..] => String::from_utf8_lossy(rest).into(),
        _ => {
            let upper = |byte: u8| UPPER_CHARACTERS.chars().nth(byte.checked_sub(0x80)?.into());
            bytes
                .iter()
                .map(|&byte| upper(byte).unwrap_or(byte.into()))
                .collect()
        }
    }
}
