//! Pictures in prompts: finding them in a text, and loading them.

use futures_util::{StreamExt, TryStreamExt, stream};
use tapetum_engine::{Attached, OwnSize, Part};
use tapetum_media::Picture;

use super::admission::Admission;
use super::error::{Error, Kind, Result};
use super::models::Served;

const FETCHES_AT_ONCE: usize = 16;
/// A text with this many pictures is refused for their number anyway, so the rest of it is not split.
pub const MAX_SPLITS: usize = 100_000;

#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// A URL of any kind, or bare base64.
    Url(&'a str),
    /// A file's content.
    Bytes(&'a [u8]),
}

/// A part of a prompt whose picture is not loaded yet.
#[derive(Clone, Copy)]
pub enum Piece<'a> {
    Text(&'a str),
    Picture { source: Source<'a>, size: OwnSize },
}

impl<'a> Piece<'a> {
    pub fn picture(url: &'a str) -> Self {
        Self::Picture {
            source: Source::Url(url),
            size: OwnSize::default(),
        }
    }

    /// `None` for a picture.
    pub fn text(&self) -> Option<&'a str> {
        match *self {
            Self::Text(text) => Some(text),
            Self::Picture { .. } => None,
        }
    }
}

/// Splits text at TGI's `![](source)`.
pub fn split_markdown(mut text: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    while let Some((before, (source, after))) = text
        .split_once("![](")
        .and_then(|(before, rest)| Some((before, rest.split_once(')')?)))
    {
        pieces.extend([Piece::Text(before), Piece::picture(source)]);
        text = after;
        if pieces.len() > 2 * MAX_SPLITS {
            break;
        }
    }
    pieces.push(Piece::Text(text));
    pieces.retain(|piece| !matches!(piece, Piece::Text("")));
    pieces
}

/// Splits a raw prompt at `![](source)` and, if pictures are attached, at the placeholders that stand for them: the
/// family's own or `<image>` for the next one, and `[img-N]` for the Nth from 0.
pub fn split_raw<'a>(
    text: &'a str,
    attached: &[&'a str],
    model: &Served,
) -> Result<Vec<Piece<'a>>> {
    model.engine.prompts().check_picture_count(attached.len())?;
    let markers = model.spec().vision().map(|vision| vision.markers());
    let own = markers.map_or("<image>", |markers| &markers.placeholder);
    let placeholder = |rest: &str| -> Option<(usize, Option<usize>)> {
        let digits = rest
            .strip_prefix("[img-")
            .and_then(|rest| rest.get(..rest.bytes().take(8).position(|byte| byte == b']')?));
        let numbered = digits
            .and_then(|digits| Some((digits.len() + "[img-]".len(), Some(digits.parse().ok()?))));
        // One that is closed at once is a mistyped placeholder of MiniCPM-V's.
        let is_closed = |rest: &str| {
            rest.as_bytes()
                .windows(8)
                .take(8)
                .any(|next| next == b"</image>")
        };
        let general = || {
            rest.strip_prefix("<image>")
                .filter(|rest| !is_closed(rest))
                .map(|_| ("<image>".len(), None))
        };
        numbered.or_else(|| markers?.read(rest)).or_else(general)
    };
    let (mut pieces, mut order, mut found) = (Vec::new(), Vec::new(), 0);
    for piece in split_markdown(text) {
        let (Piece::Text(mut text), false) = (piece, attached.is_empty()) else {
            pieces.push(piece);
            continue;
        };
        while let Some((start, (length, number))) = text
            .char_indices()
            .find_map(|(start, _)| Some((start, placeholder(&text[start..])?)))
        {
            // Those that are too many are only counted.
            if found < attached.len() {
                let index = number.unwrap_or(found);
                order.push(index);
                pieces.extend([
                    Piece::Text(&text[..start]),
                    Piece::picture(attached.get(index).unwrap_or(&"")),
                ]);
            }
            (text, found) = (&text[start + length..], found + 1);
        }
        pieces.push(Piece::Text(text));
    }
    order.sort_unstable();
    let count = attached.len();
    if found != count || !order.into_iter().eq(0..count) {
        let message = format!(
            "the prompt has {found} picture placeholder(s) for {count} picture(s), and needs one for each; this model's placeholder is {own}"
        );
        return Err(Error::invalid(message));
    }
    Ok(pieces)
}

/// The bytes that an `attachment:N` URL stands for, or else the source itself.
fn resolve<'a>(admission: &'a Admission, source: Source<'a>) -> Source<'a> {
    let Source::Url(url) = source else {
        return source;
    };
    let number = url
        .strip_prefix("attachment:")
        .and_then(|number| number.parse::<usize>().ok());
    number
        .and_then(|number| admission.attachments.0.get(number))
        .map_or(source, |bytes| Source::Bytes(bytes))
}

fn picture_error(index: usize, error: tapetum_media::Error) -> Error {
    let kind = match error {
        tapetum_media::Error::Unfetchable(_) => Kind::Unfetchable,
        tapetum_media::Error::NoRoom => Kind::Overloaded,
        _ => Kind::Invalid,
    };
    Error {
        kind,
        ..tapetum_engine::Error::picture(index, error).into()
    }
}

async fn read_all(
    admission: &Admission,
    sources: &[Source<'_>],
    max_pixels: u64,
) -> Result<Vec<Picture>> {
    let service = &admission.service;
    let has_urls = sources
        .iter()
        .any(|source| matches!(source, Source::Url(_)));
    let _turn = match &service.backlog {
        Some(backlog) if has_urls => backlog.turn(&admission.lease).await,
        _ => None,
    };
    let read = async |(index, source): (usize, &Source<'_>)| {
        let bytes = match *source {
            Source::Bytes(bytes) => Ok(bytes.to_vec()),
            Source::Url(url) => service.fetcher.read(url, &admission.lease.fetched).await,
        };
        bytes
            .and_then(|bytes| Picture::new(bytes, max_pixels))
            .map_err(|error| picture_error(index, error))
    };
    stream::iter(sources.iter().enumerate())
        .map(read)
        .buffered(FETCHES_AT_ONCE)
        .try_collect()
        .await
}

/// Loads the pictures of one prompt, side by side. `groups` are its messages, or its one raw text.
pub fn load(
    admission: &Admission,
    model: &Served,
    groups: &[&[Piece<'_>]],
) -> Result<Vec<Vec<Part>>> {
    let mut sources = Vec::new();
    for piece in groups.iter().copied().flatten() {
        if let Piece::Picture { source, .. } = *piece {
            sources.push(resolve(admission, source));
        }
    }
    let prompts = model.engine.prompts();
    prompts.check_picture_count(sources.len())?;
    let mut pictures = admission
        .while_awaited(read_all(
            admission,
            &sources,
            prompts.limits().picture_pixels,
        ))?
        .into_iter();
    let mut part = |piece: &Piece<'_>| match *piece {
        Piece::Text(text) => Some(Part::Text(text.to_owned())),
        Piece::Picture { size, .. } => pictures
            .next()
            .map(|picture| Part::Picture(Attached { picture, size })),
    };
    Ok(groups
        .iter()
        .map(|pieces| pieces.iter().filter_map(&mut part).collect())
        .collect())
}
