//! Gemma 4.

use anyhow::Result;

use super::family::{Family, Registration};
use crate::DecoderConfig;
use crate::checkpoint::{Checkpoint, Settings, TensorNames};

pub const REGISTRATION: Registration = Registration {
    model_types: &["gemma4_text"],
    options: &[],
    read,
};

fn read(_: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder = DecoderConfig::gemma4(config)?;
    let names = TensorNames::new(&[("model.", "")]).ignoring(decoder.unused_key_tensors());
    Ok(Family::text(decoder, names))
}
