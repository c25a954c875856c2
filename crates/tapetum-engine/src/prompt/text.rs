//! A prompt as one text, before its pictures are expanded and it is tokenized.

use tapetum_models::ModelSpec;
use tapetum_models::tokenizer::{BOUNDARY, Shield};

use crate::input::{Attached, Part};

pub struct PromptText {
    /// Each picture stands in it as the family's placeholder.
    pub text: String,
    /// The pictures are in the order of their placeholders.
    pub pictures: Vec<Attached>,
    /// A chat has a shield, which keeps the special tokens typed in its messages as plain text.
    pub shield: Option<Shield>,
    pub add_special_tokens: bool,
}

impl PromptText {
    /// Joins the parts of a prompt that goes through no chat template.
    pub fn raw(spec: &ModelSpec, parts: &[Part], add_special_tokens: bool) -> Self {
        let mut text = String::new();
        let mut pictures = Vec::new();
        for part in parts {
            match part {
                Part::Text(part_text) => text += part_text,
                Part::Picture(picture) => {
                    if let Some(vision) = spec.vision() {
                        text += &vision.markers().placeholder_of(pictures.len());
                    }
                    pictures.push(picture.clone());
                }
            }
        }
        Self {
            text,
            pictures,
            shield: None,
            add_special_tokens,
        }
    }

    /// Returns the text without the marks that only the tokenizer should see.
    pub fn readable(&self) -> String {
        match &self.shield {
            Some(shield) => shield.uncover(&self.text).replace(BOUNDARY, ""),
            None => self.text.clone(),
        }
    }
}
