//! The Llama, Mistral and Qwen decoders on their own.

use anyhow::Result;

use super::family::{Family, Registration};
use crate::DecoderConfig;
use crate::checkpoint::{Checkpoint, Settings, TensorNames};

pub const REGISTRATION: Registration = Registration {
    model_types: &["llama", "mistral", "qwen2", "qwen3"],
    options: &[],
    read,
};

fn read(_: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder = DecoderConfig::read(config, "llama")?;
    let names = TensorNames::new(&[("model.", "")]);
    Ok(Family {
        obeys_tokenizer_class: config.get::<String>("model_type")? != "mistral",
        ..Family::text(decoder, names)
    })
}
