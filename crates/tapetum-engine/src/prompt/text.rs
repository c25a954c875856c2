//! A prompt as one text, before its pictures are expanded and it is tokenized.

use tapetum_models::tokenizer::{BOUNDARY, Shield};
use tapetum_models::{Markers, ModelSpec};

use crate::error::Error;
use crate::input::Part;

pub struct PromptText {
    /// Each picture and clip stands in it as the family's placeholder for its kind.
    pub text: String,
    /// The pictures are in the order of their placeholders.
    pub pictures: Vec<Part>,
    pub clips: Vec<Part>,
    /// A chat has a shield, which keeps the special tokens typed in its messages as plain text.
    pub shield: Option<Shield>,
    pub add_special_tokens: bool,
}

impl PromptText {
    /// Joins the parts of a prompt that goes through no chat template.
    pub fn raw(spec: &ModelSpec, parts: &[Part], add_special_tokens: bool) -> Self {
        let mut text = String::new();
        let mut pictures = Vec::new();
        let mut clips = Vec::new();
        for part in parts {
            match part {
                Part::Text(part_text) => text += part_text,
                Part::Picture(_) | Part::Frame(_) => {
                    if let Some(vision) = spec.vision() {
                        text += &vision.markers().placeholder_of(pictures.len());
                    }
                    pictures.push(part.clone());
                }
                Part::Clip(_) => {
                    text += spec.clip_placeholder().unwrap_or_default();
                    clips.push(part.clone());
                }
            }
        }
        Self {
            text,
            pictures,
            clips,
            shield: None,
            add_special_tokens,
        }
    }

    /// Cuts the text at its placeholders, and puts each one's picture or clip in its place.
    pub fn parts(&self, spec: &ModelSpec, markers: &Markers) -> Result<Vec<Part>, Error> {
        let mut between_clips = vec![self.text.as_str()];
        // Without a clip, the placeholder is text like any other.
        if let Some(placeholder) = spec.clip_placeholder()
            && !self.clips.is_empty()
        {
            between_clips = self.text.split(placeholder).collect();
            check_count("video", between_clips.len() - 1, &self.clips, placeholder)?;
        }
        let mut parts = Vec::new();
        let mut picture_count = 0;
        for (clip_index, stretch) in between_clips.into_iter().enumerate() {
            let (texts, _) = markers.split(stretch);
            parts.push(Part::Text(texts[0].to_owned()));
            for &following in &texts[1..] {
                if let Some(picture) = self.pictures.get(picture_count) {
                    parts.extend([picture.clone(), Part::Text(following.to_owned())]);
                }
                picture_count += 1;
            }
            parts.extend(self.clips.get(clip_index).cloned());
        }
        check_count(
            "picture",
            picture_count,
            &self.pictures,
            &markers.placeholder,
        )?;
        Ok(parts)
    }

    /// Returns the text without the marks that only the tokenizer should see.
    pub fn readable(&self) -> String {
        match &self.shield {
            Some(shield) => shield.uncover(&self.text).replace(BOUNDARY, ""),
            None => self.text.clone(),
        }
    }
}

fn check_count(kind: &str, found: usize, media: &[Part], placeholder: &str) -> Result<(), Error> {
    if found == media.len() {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the prompt has {found} {kind} placeholder(s) for {} {kind}(s); this model's placeholder \
         is {placeholder}",
        media.len()
    )))
}
