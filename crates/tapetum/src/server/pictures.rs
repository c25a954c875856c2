//! Pictures in requests: where they stand in the text, loading them, and their size settings.

use futures_util::future::OptionFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tapetum_engine::{Attached, Input, OwnSize, Part, PictureOptions, Prompt};
use tapetum_media::Picture;
use tapetum_models::LayoutOptions;

use super::call::Call;
use super::error::{ApiError, ApiResult, Kind};
use super::models::Served;
use super::{Dialect, Field, unsupported};

const FETCHES_AT_ONCE: usize = 16;
const MAX_TILES: usize = 256;
/// A text with this many pictures is refused for their number anyway, so the rest of it is not split.
const MAX_SPLITS: usize = 100_000;

/// A part of a prompt whose picture is not loaded yet.
#[derive(Clone, Copy)]
pub enum Piece<'a> {
    Text(&'a str),
    Picture { source: &'a str, size: OwnSize },
}

impl<'a> Piece<'a> {
    pub fn picture(source: &'a str) -> Self {
        Self::Picture { source, size: OwnSize::default() }
    }
}

/// Splits text at TGI's `![](source)`.
pub fn split_markdown(mut text: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    while let Some((before, (source, after))) =
        text.split_once("![](").and_then(|(before, rest)| Some((before, rest.split_once(')')?)))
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

/// TGI's dialect splits every text of a conversation, so their pictures are limited together, before that is done.
pub fn check_markdown(conversation: &Field<'_>, dialect: Dialect) -> ApiResult<()> {
    fn count(value: &Value) -> usize {
        match value {
            Value::String(text) => text.matches("![](").count(),
            Value::Array(items) => items.iter().map(count).sum(),
            Value::Object(entries) => entries.values().map(count).sum(),
            _ => 0,
        }
    }
    if dialect == Dialect::Tgi && count(conversation.value) > MAX_SPLITS {
        return Err(conversation.error(format!("has more than {MAX_SPLITS} pictures; send fewer")));
    }
    Ok(())
}

/// Splits a raw prompt at `![](source)` and, if pictures are attached, at the placeholders that stand for them: the
/// family's own or `<image>` for the next one, and `[img-N]` for the Nth from 0.
pub fn split_raw<'a>(text: &'a str, attached: &[&'a str], model: &Served) -> ApiResult<Vec<Piece<'a>>> {
    model.engine.prompts().check_picture_count(attached.len())?;
    let markers = model.spec().vision().map(|vision| vision.markers());
    let own = markers.map_or("<image>", |markers| &markers.placeholder);
    let placeholder = |rest: &str| -> Option<(usize, Option<usize>)> {
        let digits =
            rest.strip_prefix("[img-").and_then(|rest| rest.get(..rest.bytes().take(8).position(|byte| byte == b']')?));
        let numbered = digits.and_then(|digits| Some((digits.len() + "[img-]".len(), Some(digits.parse().ok()?))));
        // One that is closed at once is a mistyped placeholder of MiniCPM-V's.
        let is_closed = |rest: &str| rest.as_bytes().windows(8).take(8).any(|next| next == b"</image>");
        let general = || rest.strip_prefix("<image>").filter(|rest| !is_closed(rest)).map(|_| ("<image>".len(), None));
        numbered.or_else(|| markers?.read(rest)).or_else(general)
    };
    let (mut pieces, mut order, mut found) = (Vec::new(), Vec::new(), 0);
    for piece in split_markdown(text) {
        let (Piece::Text(mut text), false) = (piece, attached.is_empty()) else {
            pieces.push(piece);
            continue;
        };
        while let Some((start, (length, number))) =
            text.char_indices().find_map(|(start, _)| Some((start, placeholder(&text[start..])?)))
        {
            // Those that are too many are only counted.
            if found < attached.len() {
                let index = number.unwrap_or(found);
                order.push(index);
                pieces.extend([Piece::Text(&text[..start]), Piece::picture(attached.get(index).unwrap_or(&""))]);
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
        return Err(ApiError::invalid(message));
    }
    Ok(pieces)
}

/// Loads the pictures of one prompt, side by side. `groups` are its messages, or its one raw text.
pub fn load(call: &Call, model: &Served, groups: &[Vec<Piece<'_>>]) -> ApiResult<Vec<Vec<Part>>> {
    let sources: Vec<&str> = groups
        .iter()
        .flatten()
        .filter_map(|piece| if let Piece::Picture { source, .. } = piece { Some(*source) } else { None })
        .collect();
    model.engine.prompts().check_picture_count(sources.len())?;
    let max_pixels = model.engine.prompts().limits().picture_pixels;
    let load = async |(index, source): (usize, &str)| {
        let attached =
            source.strip_prefix("attachment:").and_then(|number| call.attachments.0.get(number.parse::<usize>().ok()?));
        let bytes = match attached {
            Some(bytes) => Ok(bytes.clone()),
            None => call.app.fetcher.read(source, &call.lease.fetched).await,
        };
        bytes.and_then(|bytes| Picture::new(bytes, max_pixels)).map_err(|error| {
            let kind = match error {
                tapetum_media::Error::Unfetchable(_) => Kind::Unfetchable,
                tapetum_media::Error::NoRoom => Kind::Overloaded,
                _ => Kind::Invalid,
            };
            ApiError { kind, ..tapetum_engine::Error::picture(index, error).into() }
        })
    };
    let all = async {
        let fetches = sources.iter().any(|source| !source.starts_with("attachment:"));
        let _turn =
            OptionFuture::from(call.app.backlog.as_ref().filter(|_| fetches).map(|backlog| backlog.turn(&call.lease)))
                .await;
        stream::iter(sources.into_iter().enumerate())
            .map(load)
            .buffered(FETCHES_AT_ONCE)
            .try_collect::<Vec<Picture>>()
            .await
    };
    let mut pictures = call.while_awaited(all)?.into_iter();
    let mut part = |piece: &Piece<'_>| match *piece {
        Piece::Text(text) => Some(Part::Text(text.to_owned())),
        Piece::Picture { size, .. } => pictures.next().map(|picture| Part::Picture(Attached { picture, size })),
    };
    Ok(groups.iter().map(|pieces| pieces.iter().filter_map(&mut part).collect()).collect())
}

/// A prompt that runs as written, with no chat template.
pub fn raw_prompt(
    call: &Call,
    model: &Served,
    pieces: Vec<Piece<'_>>,
    add_special_tokens: bool,
    options: &PictureOptions,
) -> ApiResult<Prompt> {
    let parts = load(call, model, &[pieces])?.concat();
    Ok(model.engine.prompts().build(&Input::Raw { parts, add_special_tokens }, options)?)
}

/// `mm_processor_kwargs`, on top of `base`.
pub fn read_layout_options(kwargs: &Field<'_>, base: LayoutOptions) -> ApiResult<LayoutOptions> {
    const KNOWN: [&str; 7] =
        ["size", "min_pixels", "max_pixels", "do_image_splitting", "max_dynamic_patch", "max_slice_nums", "num_crops"];
    let size = kwargs.get("size");
    for (field, known) in [(kwargs, &KNOWN[..]), (&size, &["longest_edge", "shortest_edge"])] {
        if let Some((key, _)) = field
            .object()?
            .into_iter()
            .flatten()
            .find(|(key, value)| !known.contains(&key.as_str()) && !value.is_null())
        {
            let key: String = key.chars().take(60).collect();
            return Err(field
                .get(&key)
                .error(format!("is not implemented for any family here; there are: {}", known.join(", "))));
        }
    }
    let number = |field: Field<'_>| field.count(1..=1 << 30);
    Ok(LayoutOptions {
        longest_edge: number(size.get("longest_edge"))?.or(base.longest_edge),
        shortest_edge: number(size.get("shortest_edge"))?.or(base.shortest_edge),
        min_pixels: number(kwargs.get("min_pixels"))?.or(base.min_pixels),
        max_pixels: number(kwargs.get("max_pixels"))?.or(base.max_pixels),
        do_image_splitting: kwargs.get("do_image_splitting").boolean()?.or(base.do_image_splitting),
        max_dynamic_patch: kwargs.get("max_dynamic_patch").count(1..=MAX_TILES)?.or(base.max_dynamic_patch),
        max_slice_nums: kwargs.get("max_slice_nums").count(1..=MAX_TILES)?.or(base.max_slice_nums),
        num_crops: kwargs.get("num_crops").count(1..=MAX_TILES)?.or(base.num_crops),
        ..base
    })
}

/// A request's own settings, on top of the server's.
pub fn read_options(call: &Call, fields: &Field<'_>) -> ApiResult<PictureOptions> {
    let base = &call.app.settings.pictures;
    unsupported::check_media_io(&fields.get("media_io_kwargs"))?;
    Ok(PictureOptions {
        layout: read_layout_options(&fields.get("mm_processor_kwargs"), base.layout.clone())?,
        max_tokens: fields.get("max_image_tokens").count(1..=usize::MAX)?.or(base.max_tokens),
        fit: base.fit,
    })
}
