//! Which special tokens an answer's text leaves out.
//!
//! A tokenizer marks two kinds of token as special. Some frame a conversation or a picture, and mean nothing to a
//! reader. Others are what the model was trained to write, such as a bounding box's marks or a document's markup. No
//! file says which is which, so a token is hidden only if it is known to be of the first kind.

use std::collections::HashSet;

use tapetum_media::Size;

use crate::families::Family;
use crate::template::ChatTemplate;
use crate::tokenizer::Tokenizer;
use crate::{LayoutOptions, Piece};

/// A picture of this size is tiled, so its layout shows the tokens between tiles too.
const LARGE_PICTURE: Size = Size {
    width: 2000,
    height: 1500,
};

/// Parts of the names of tokens that fill a vocabulary, frame other media, or belong to a chat format that is not in
/// use.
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

/// Returns all the text that the chat template and a large picture put into a prompt.
fn framing_text(family: &Family, template: Option<&ChatTemplate>) -> String {
    let mut text = template.and_then(ChatTemplate::example).unwrap_or_default();
    if let Some(vision) = &family.vision {
        text += &vision.markers().placeholder;
        let layout = vision.layout(LARGE_PICTURE, 0, &LayoutOptions::default());
        for piece in layout.pieces {
            if let Piece::Text(part) = piece {
                text += &part;
            }
        }
    }
    text
}

/// Returns the special tokens that frame a conversation or a picture.
pub fn find(
    family: &Family,
    tokenizer: &Tokenizer,
    template: Option<&ChatTemplate>,
) -> HashSet<u32> {
    let framing = framing_text(family, template);
    let is_framing = |name: &str| {
        let lowercase = name.to_lowercase();
        framing.contains(name)
            || tokenizer.roles().values().any(|role| role == name)
            || FRAMING_WORDS.iter().any(|word| lowercase.contains(word))
    };
    let vocabulary = 0..family.decoder.vocabulary as u32;
    vocabulary
        .filter(|&token| tokenizer.is_special(token) && is_framing(tokenizer.name(token)))
        .collect()
}
