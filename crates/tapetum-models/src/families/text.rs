//! The Llama, Mistral and Qwen decoders on their own.

use anyhow::Result;

use super::Family;
use crate::DecoderConfig;
use crate::checkpoint::{Checkpoint, Settings, TensorNames};

pub fn read(_: &Checkpoint, config: &Settings) -> Result<Family> {
    let family = Family::text(
        DecoderConfig::read(config, "llama")?,
        TensorNames::new(&[("model.", "")]),
    );
    Ok(Family {
        obeys_tokenizer_class: config.get::<String>("model_type")? != "mistral",
        ..family
    })
}
