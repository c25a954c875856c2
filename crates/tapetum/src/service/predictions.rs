//! Gathers the texts that an answer is likely to copy. The engine drafts tokens from them, and the model never sees them.

use tapetum_engine::{MAX_PREDICTION_BYTES, Prompt};

use super::admission::Admission;
use super::error::Result;

/// Gives the request's own prediction, and then the text layer of each page. Blocks while those are read.
pub fn gather(admission: &Admission, own: Option<&str>, prompt: &Prompt) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    let mut bytes = 0;
    if let Some(text) = own {
        bytes = text.floor_char_boundary(MAX_PREDICTION_BYTES);
        texts.push(text[..bytes].to_owned());
    }
    for (picture, _) in prompt.pictures() {
        if bytes >= MAX_PREDICTION_BYTES {
            break;
        }
        admission.check_caller()?;
        if let Some(text) = picture.text_layer() {
            bytes += text.len();
            texts.push(text);
        }
    }
    Ok(texts)
}
