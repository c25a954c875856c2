//! Which special tokens an answer's text leaves out.
//!
//! A tokenizer marks two kinds of token as special. Some frame a conversation or a picture, and mean nothing to a reader.
//! Others are what the model was trained to write, such as a bounding box's marks or a document's markup. No file says
//! which is which, so a token is hidden only if it is known to be of the first kind.

use std::collections::HashSet;

use tapetum_media::Size;

use crate::{LayoutOptions, ModelSpec, Piece};

/// Parts of the names of tokens that fill a vocabulary, frame other media, or belong to a chat format that is not in use.
const FRAMING_WORDS: [&str; 17] = [
    "<unk>",
    "|unk|",
    "pad>",
    "pad|",
    "mask",
    "reserved",
    "unused",
    "placeholder",
    "special",
    "extra_",
    "endoftext",
    "|im_",
    "<row_",
    "vision",
    "image",
    "video",
    "audio",
];

/// All that the chat template and a large picture put into a prompt.
fn framing_text(spec: &ModelSpec) -> String {
    let mut text = spec
        .template
        .as_ref()
        .and_then(|template| template.example())
        .unwrap_or_default();
    if let Some(vision) = spec.vision() {
        text += &vision.markers().placeholder;
        for piece in vision
            .layout(Size::new(2000, 1500), 0, &LayoutOptions::default())
            .pieces
        {
            if let Piece::Text(part) = piece {
                text += &part;
            }
        }
    }
    text
}

pub fn find(spec: &ModelSpec) -> HashSet<u32> {
    let tokenizer = &spec.tokenizer;
    let framing = framing_text(spec);
    let is_framing = |name: &str| {
        let lower = name.to_lowercase();
        framing.contains(name)
            || tokenizer.roles().values().any(|role| role == name)
            || FRAMING_WORDS.iter().any(|word| lower.contains(word))
    };
    let is_hidden = |&token: &u32| {
        spec.end_tokens.contains(&token) || token == spec.slot || is_framing(tokenizer.name(token))
    };
    let vocabulary = 0..spec.decoder().vocabulary as u32;
    vocabulary
        .filter(|&token| tokenizer.is_special(token))
        .filter(is_hidden)
        .collect()
}
