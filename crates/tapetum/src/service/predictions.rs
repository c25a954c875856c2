//! Gathers the texts that an answer is likely to copy. The engine drafts tokens from them, and the model never sees them.

use std::sync::Arc;

use tapetum_engine::{MAX_PREDICTION_BYTES, PredictedText, Prompt};

use super::admission::Admission;
use super::error::Result;

/// A request's own prediction.
pub struct Predictions {
    /// It has one text or none.
    own: Vec<String>,
    /// The prompts that have no text layers share this.
    shared: Option<Arc<PredictedText>>,
}

impl Predictions {
    pub fn new(own: Option<String>) -> Self {
        let cut = |text: String| text[..text.floor_char_boundary(MAX_PREDICTION_BYTES)].to_owned();
        let own: Vec<String> = own.into_iter().map(cut).collect();
        Self {
            shared: (!own.is_empty()).then(|| Arc::new(PredictedText::new(&own))),
            own,
        }
    }

    /// Gives the request's own prediction, and then the text layer of each page. Blocks while those are read.
    pub fn gather(
        &self,
        admission: &Admission,
        prompt: &Prompt,
    ) -> Result<Option<Arc<PredictedText>>> {
        let mut layers = Vec::new();
        let mut bytes: usize = self.own.iter().map(String::len).sum();
        for (picture, _) in prompt.pictures() {
            if bytes >= MAX_PREDICTION_BYTES {
                break;
            }
            admission.check_caller()?;
            if let Some(text) = picture.text_layer() {
                bytes += text.len();
                layers.push(text);
            }
        }
        if layers.is_empty() {
            return Ok(self.shared.clone());
        }
        let texts = [self.own.clone(), layers].concat();
        Ok(Some(Arc::new(PredictedText::new(&texts))))
    }
}
