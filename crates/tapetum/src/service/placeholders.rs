//! Finds the places of media in a text.

use tapetum_models::{Markers, ModelSpec};

use super::error::{Error, Result};
use super::input::{Piece, SentAs, Source};

/// A text with this many pictures is refused for their number anyway, so the rest of it is not split.
pub const MAX_SPLITS: usize = 100_000;
/// The placeholders that every family takes, beside its own.
const GENERAL: &str = "<image>";
const GENERAL_VIDEO: &str = "<video>";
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
    /// The medium that it names, counted from 0. `None` means the next one.
    index: Option<usize>,
}

/// Reads LocalAI's `[img-N]` or `[vid-N]` from the start of a text. `opening` is what stands before the number.
fn numbered(text: &str, opening: &str) -> Option<Placeholder> {
    let rest = text.strip_prefix(opening)?;
    let mut next_bytes = rest.bytes().take(LOOKAHEAD_BYTES);
    let digits = &rest[..next_bytes.position(|byte| byte == b']')?];
    Some(Placeholder {
        length: opening.len() + digits.len() + "]".len(),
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

/// The placeholders of one kind of medium.
enum Placeholders<'a> {
    Pictures(Option<&'a Markers>),
    /// With the family's own, if it has a form for video.
    Videos(Option<&'a str>),
}

impl Placeholders<'_> {
    fn sent_as(&self) -> SentAs {
        match self {
            Self::Pictures(_) => SentAs::Picture,
            Self::Videos(_) => SentAs::Video,
        }
    }

    /// The one that an error shows.
    fn usual(&self) -> &str {
        match self {
            Self::Pictures(markers) => markers.map_or(GENERAL, |markers| &markers.placeholder),
            Self::Videos(own) => own.unwrap_or(GENERAL_VIDEO),
        }
    }

    /// Reads one from the start of a text.
    fn read(&self, text: &str) -> Option<Placeholder> {
        match self {
            Self::Pictures(markers) => {
                let own = || {
                    let (length, index) = (*markers)?.read(text)?;
                    Some(Placeholder { length, index })
                };
                numbered(text, "[img-")
                    .or_else(own)
                    .or_else(|| general(text))
            }
            Self::Videos(_) => numbered(text, "[vid-").or_else(|| {
                let mut spellings = [self.usual(), GENERAL_VIDEO].into_iter();
                let length = spellings.find(|&word| text.starts_with(word))?.len();
                Some(Placeholder {
                    length,
                    index: None,
                })
            }),
        }
    }

    /// The first in a text, and the offset at which it starts.
    fn find(&self, text: &str) -> Option<(usize, Placeholder)> {
        let mut starts = text.char_indices().map(|(start, _)| start);
        starts.find_map(|start| Some((start, self.read(&text[start..])?)))
    }

    /// Puts each attached medium in the place of its placeholder. With none attached, the texts stay as they are.
    fn fill(&self, unfilled: Vec<Piece>, attached: Vec<Source>) -> Result<Vec<Piece>> {
        if attached.is_empty() {
            return Ok(unfilled);
        }
        let mut unplaced: Vec<Option<Source>> = attached.into_iter().map(Some).collect();
        let mut pieces = Vec::new();
        let mut found = 0;
        for piece in unfilled {
            let Some(mut rest) = piece.text() else {
                pieces.push(piece);
                continue;
            };
            while let Some((start, placeholder)) = self.find(rest) {
                // A placeholder that has no medium of its own is only counted.
                let index = placeholder.index.unwrap_or(found);
                if let Some(source) = unplaced.get_mut(index).and_then(Option::take) {
                    pieces.push(Piece::Text(rest[..start].to_owned()));
                    pieces.push(Piece::medium(self.sent_as(), source));
                }
                rest = &rest[start + placeholder.length..];
                found += 1;
            }
            pieces.push(Piece::Text(rest.to_owned()));
        }
        let count = unplaced.len();
        if found != count || unplaced.iter().any(Option::is_some) {
            let noun = self.sent_as().noun();
            return Err(Error::invalid(format!(
                "the prompt has {found} {noun} placeholder(s) for {count} {noun}(s), and needs one for each; this \
                 model's placeholder is {}",
                self.usual()
            )));
        }
        Ok(pieces)
    }
}

/// Splits a raw prompt at `![](source)`, and at the placeholders of the media that are attached: the family's own,
/// `<image>` or `<video>` for the next one, and `[img-N]` or `[vid-N]` for the Nth from 0.
pub fn split_raw(
    text: &str,
    pictures: Vec<Source>,
    videos: Vec<Source>,
    spec: &ModelSpec,
) -> Result<Vec<Piece>> {
    place_media(split_markdown(text), pictures, videos, spec)
}

/// Splits texts at those placeholders alone.
pub fn place_media(
    pieces: Vec<Piece>,
    pictures: Vec<Source>,
    videos: Vec<Source>,
    spec: &ModelSpec,
) -> Result<Vec<Piece>> {
    let markers = spec.vision().map(|vision| vision.markers());
    let pieces = Placeholders::Videos(spec.clip_placeholder()).fill(pieces, videos)?;
    Placeholders::Pictures(markers).fill(pieces, pictures)
}
