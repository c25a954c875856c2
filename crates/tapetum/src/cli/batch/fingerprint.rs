//! What decides an answer. Fingerprints are stored in records, so a change to how one is made would refuse, or redo,
//! the output of every earlier release.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tapetum_media::{ClipMetadata, PdfOptions};

use super::digest::Digest;
use crate::service::{Models, Settings};

pub const PAGES_SETTING: &str = "--media-io-kwargs.pdf.pages";

#[derive(Serialize, Deserialize)]
pub struct Fingerprint {
    /// The digest of a line's route and body. For a folder, the request is among the settings.
    pub request: Option<Digest>,
    /// The digest of each local file, or `None` for one that could not be read.
    pub pictures: Vec<Option<Digest>>,
    #[serde(rename = "job")]
    pub settings: AnswerSettings,
}

/// The settings that can change an answer, under the names of their flags. Those that are unset are left out, so that a
/// release may add a flag. Texts and files are stored as digests.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AnswerSettings(BTreeMap<String, String>);

impl AnswerSettings {
    /// The flags that `batch` shares with `serve`. Limits are left out, since they only refuse a request, and so are
    /// the device and the scheduler's settings, which change at most the rounding.
    pub fn of_service(service: &Settings, models: &Models) -> Self {
        let engine = models.options();
        let pictures = &service.media.pictures;
        let mut settings = Self::default();
        settings.set_optional("--dtype", engine.dtype);
        settings.set_optional("--quantization", engine.quantization.as_ref());
        settings.set_optional("--max-model-len", engine.context);
        settings.set_optional("--max-image-tokens", pictures.max_tokens);
        settings.set_optional("--seed", service.seed);
        let media = &service.media;
        settings.set_optional(PAGES_SETTING, media.pdf.pages.as_ref());
        let dpi = media.pdf.dpi.filter(|&dpi| dpi != PdfOptions::DEFAULT_DPI);
        settings.set_optional("--media-io-kwargs.pdf.dpi", dpi);
        let background = media.background.map(|colour| format!("{colour:?}"));
        settings.set_optional("--media-io-kwargs.image.rgba_background_color", background);
        if media.jpeg_frames != ClipMetadata::default() {
            settings.set(
                "--media-io-kwargs.video",
                format!("{:?}", media.jpeg_frames),
            );
        }
        if pictures.fit {
            settings.set("--fit-images", true);
            // Pictures are shrunk to fit this limit.
            settings.set_optional("--max-input-tokens", engine.limits.tokens);
        }
        for (name, value) in pictures.layout.iter() {
            settings.set(&format!("--mm-processor-kwargs.{name}"), value);
        }
        settings
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.0.insert(name.to_owned(), value.to_string());
    }

    pub fn set_optional(&mut self, name: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.set(name, value);
        }
    }

    pub fn set_digest(&mut self, name: &str, value: &Value) {
        self.set(name, String::from(Digest::of_json(value)));
    }

    pub fn unset(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// Says how each setting differs from the one in `earlier`.
    pub fn differences(&self, earlier: &Self) -> Vec<String> {
        let names: BTreeSet<&String> = self.0.keys().chain(earlier.0.keys()).collect();
        let mut differences = Vec::new();
        for name in names {
            let then = earlier.0.get(name).map_or("unset", String::as_str);
            let now = self.0.get(name).map_or("unset", String::as_str);
            if then == now {
                continue;
            }
            if Digest::is_digest(then) || Digest::is_digest(now) {
                differences.push(format!("the {name} differs"));
            } else {
                differences.push(format!("{name} was {then} and is now {now}"));
            }
        }
        differences
    }
}
