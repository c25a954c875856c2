//! A request for an embedding or a score, and its result as Python gets it.

use pyo3::prelude::*;
use serde_json::Value;
use tapetum::internal::{
    self, Admission, Item, Pairs, PictureFields, Piece, Pooling, PoolingFields, Result, Served,
    Source, Within, read_content, read_fields,
};

use crate::request::{Prompt, Request, attach};

/// Takes a text or a dict of parts out of the fields, and puts the attachments in their places.
fn take_content(
    fields: &mut Value,
    key: &str,
    attachments: &mut [Option<Source>],
) -> Result<Vec<Piece>> {
    let mut pieces = read_content(fields[key].take()).within(key)?;
    attach(&mut pieces, attachments);
    Ok(pieces)
}

fn into_item(mut request: Request, model: &Served) -> Result<Item> {
    let has_media = !request.pictures.is_empty() || !request.videos.is_empty();
    let text = match request.prompt {
        Prompt::InFields => {
            let mut attachments: Vec<_> = request.pictures.into_iter().map(Some).collect();
            return take_content(&mut request.fields, "input", &mut attachments).map(Item::Content);
        }
        Prompt::Tokens(tokens) if !has_media => return Ok(Item::Tokens(tokens)),
        Prompt::Tokens(tokens) => model.detokenize(&tokens)?,
        Prompt::Text(text) => text,
    };
    Item::with_media(text, request.pictures, request.videos, model.spec())
}

/// Checks the fields, and blocks until the engine has the request. One with a `query` asks for a score.
pub fn submit(mut request: Request, admission: &Admission) -> Result<Pooling> {
    let model = request.model(admission)?;
    let mut options = PoolingFields::read(&request.fields)?.into_options()?;
    let media = read_fields::<PictureFields>(&request.fields)?;
    let media = media.options(&admission.service.settings.media)?;
    if request.fields.get("query").is_some() {
        let mut attachments: Vec<_> = request.pictures.into_iter().map(Some).collect();
        let fields = &mut request.fields;
        let pairs = Pairs {
            queries: vec![take_content(fields, "query", &mut attachments)?],
            documents: vec![take_content(fields, "document", &mut attachments)?],
        };
        return admission.score(&model, pairs, &media, &options);
    }
    // Tokens that become text again, for their placeholders, have their special tokens already.
    if matches!(request.prompt, Prompt::Tokens(_)) {
        options.add_special_tokens = Some(false);
    }
    let item = into_item(request, &model)?;
    admission.embed(&model, vec![item], &media, &options)
}

#[derive(Clone)]
#[pyclass(frozen, get_all, skip_from_py_object, module = "tapetum._native")]
pub struct Pooled {
    values: Vec<f32>,
    token_ids: Vec<u32>,
    cached_tokens: usize,
    images_shrunk_to_tokens: Option<usize>,
    videos_cut_to_frames: Option<usize>,
}

impl Pooled {
    pub fn of(pooled: &internal::Pooled) -> Self {
        let prompts = || pooled.prompts.iter();
        Self {
            values: pooled.outputs.concat(),
            token_ids: prompts()
                .flat_map(|prompt| prompt.tokens())
                .copied()
                .collect(),
            cached_tokens: pooled.cached_tokens,
            images_shrunk_to_tokens: prompts().filter_map(|prompt| prompt.shrunk_to()).min(),
            videos_cut_to_frames: prompts().filter_map(|prompt| prompt.frames_to_fit()).min(),
        }
    }
}
