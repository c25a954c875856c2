//! Finds the places of pictures in a text.

use tapetum_models::Markers;

use super::error::{Error, Result};
use super::input::{Piece, Source};

/// A text with this many pictures is refused for their number anyway, so the rest of it is not split.
pub const MAX_SPLITS: usize = 100_000;
/// The placeholder that every family takes, beside its own.
const GENERAL: &str = "<image>";
/// A number's closing bracket, or a closing tag, is looked for within this many bytes.
const LOOKAHEAD_BYTES: usize = 8;

/// Splits text at TGI's `![](source)`.
pub fn split_markdown(mut text: &str) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut pictures = 0;
    while pictures <= MAX_SPLITS
        && let Some((before, rest)) = text.split_once("![](")
        && let Some((source, after)) = rest.split_once(')')
    {
        if !before.is_empty() {
            pieces.push(Piece::Text(before.to_owned()));
        }
        pieces.push(Piece::picture(Source::Url(source.to_owned())));
        pictures += 1;
        text = after;
    }
    if !text.is_empty() {
        pieces.push(Piece::Text(text.to_owned()));
    }
    pieces
}

struct Placeholder {
    /// Its length in bytes.
    length: usize,
    /// The picture that it names, counted from 0. `None` means the next one.
    index: Option<usize>,
}

/// Reads LocalAI's `[img-N]` from the start of a text.
fn numbered(text: &str) -> Option<Placeholder> {
    let rest = text.strip_prefix("[img-")?;
    let mut next_bytes = rest.bytes().take(LOOKAHEAD_BYTES);
    let digits = &rest[..next_bytes.position(|byte| byte == b']')?];
    Some(Placeholder {
        length: "[img-]".len() + digits.len(),
        index: Some(digits.parse().ok()?),
    })
}

/// Reads `<image>` from the start of a text. One that is closed at once is a mistyped placeholder of MiniCPM-V's.
fn general(text: &str) -> Option<Placeholder> {
    const CLOSING: &[u8] = b"</image>";
    let rest = text.strip_prefix(GENERAL)?.as_bytes();
    let mut next_words = rest.windows(CLOSING.len()).take(LOOKAHEAD_BYTES);
    if next_words.any(|word| word == CLOSING) {
        return None;
    }
    Some(Placeholder {
        length: GENERAL.len(),
        index: None,
    })
}

/// The first placeholder in a text, and the offset at which it starts.
fn find_placeholder(text: &str, markers: Option<&Markers>) -> Option<(usize, Placeholder)> {
    let own = |text: &str| {
        let (length, index) = markers?.read(text)?;
        Some(Placeholder { length, index })
    };
    text.char_indices().find_map(|(start, _)| {
        let rest = &text[start..];
        let placeholder = numbered(rest).or_else(|| own(rest));
        Some((start, placeholder.or_else(|| general(rest))?))
    })
}

/// Splits a raw prompt at `![](source)` and, if pictures are attached, at the placeholders that stand for them: the
/// family's own or `<image>` for the next one, and `[img-N]` for the Nth from 0.
pub fn split_raw(
    text: &str,
    attached: Vec<Source>,
    markers: Option<&Markers>,
) -> Result<Vec<Piece>> {
    if attached.is_empty() {
        return Ok(split_markdown(text));
    }
    let mut unplaced: Vec<Option<Source>> = attached.into_iter().map(Some).collect();
    let mut pieces = Vec::new();
    let mut found = 0;
    for piece in split_markdown(text) {
        let Some(mut rest) = piece.text() else {
            pieces.push(piece);
            continue;
        };
        while let Some((start, placeholder)) = find_placeholder(rest, markers) {
            // A placeholder that has no picture of its own is only counted.
            let index = placeholder.index.unwrap_or(found);
            if let Some(source) = unplaced.get_mut(index).and_then(Option::take) {
                pieces.push(Piece::Text(rest[..start].to_owned()));
                pieces.push(Piece::picture(source));
            }
            rest = &rest[start + placeholder.length..];
            found += 1;
        }
        pieces.push(Piece::Text(rest.to_owned()));
    }
    let count = unplaced.len();
    if found != count || unplaced.iter().any(Option::is_some) {
        let own = markers.map_or(GENERAL, |markers| &markers.placeholder);
        return Err(Error::invalid(format!(
            "the prompt has {found} picture placeholder(s) for {count} picture(s), and needs one for each; this model's \
             placeholder is {own}"
        )));
    }
    Ok(pieces)
}
