//! Loads the pictures of a prompt.

use futures_util::{StreamExt, TryStreamExt, stream};
use tapetum_engine::{Attached, Part};
use tapetum_media::Picture;

use super::admission::Admission;
use super::error::{Error, Kind, Result};
use super::input::{Piece, Source};
use super::models::Served;

/// How many of one request's pictures are fetched side by side.
const MAX_CONCURRENT_FETCHES: usize = 16;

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

async fn read(
    admission: &Admission,
    source: Source,
    max_pixels: u64,
) -> Result<Picture, tapetum_media::Error> {
    let fetcher = &admission.service.fetcher;
    let bytes = match source {
        Source::Picture(picture) => return Ok(picture),
        Source::Bytes(bytes) => bytes,
        Source::Url(url) => fetcher.read(&url, &admission.lease.fetched).await?,
    };
    Picture::new(bytes, max_pixels)
}

async fn read_all(
    admission: &Admission,
    sources: Vec<Source>,
    max_pixels: u64,
) -> Result<Vec<Picture>> {
    let has_urls = sources
        .iter()
        .any(|source| matches!(source, Source::Url(_)));
    let _permit = match &admission.service.backlog {
        Some(backlog) if has_urls => backlog.wait_for_room(&admission.lease).await,
        _ => None,
    };
    let read_numbered = async |(index, source): (usize, Source)| {
        let picture = read(admission, source, max_pixels).await;
        picture.map_err(|error| picture_error(index, error))
    };
    stream::iter(sources.into_iter().enumerate())
        .map(read_numbered)
        .buffered(MAX_CONCURRENT_FETCHES)
        .try_collect()
        .await
}

/// Blocks until all the pictures are loaded. `groups` are a prompt's messages, or its one raw text.
pub fn load(
    admission: &Admission,
    model: &Served,
    mut groups: Vec<Vec<Piece>>,
) -> Result<Vec<Vec<Part>>> {
    let mut sources = Vec::new();
    for piece in groups.iter_mut().flatten() {
        if let Piece::Picture { source, .. } = piece {
            sources.push(std::mem::replace(source, Source::Bytes(Vec::new())));
        }
    }
    let prompts = model.engine.prompts();
    prompts.check_picture_count(sources.len())?;
    let reading = read_all(admission, sources, prompts.limits().picture_pixels);
    let mut pictures = admission.block_on(reading)?.into_iter();

    let mut to_part = |piece: Piece| match piece {
        Piece::Text(text) => Some(Part::Text(text)),
        Piece::Picture { size, .. } => {
            let picture = pictures.next()?;
            Some(Part::Picture(Attached { picture, size }))
        }
    };
    let to_parts = |pieces: Vec<Piece>| pieces.into_iter().filter_map(&mut to_part).collect();
    Ok(groups.into_iter().map(to_parts).collect())
}
