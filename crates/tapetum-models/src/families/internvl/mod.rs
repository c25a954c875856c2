//! InternVL 2 to 3.5 and NVLM-D, in their publishers' layout and in that of `transformers`.

mod chat;
mod hf;
mod vision;

use anyhow::Result;

use super::family::{Family, Registration};
use crate::checkpoint::{Checkpoint, Settings};

pub const REGISTRATION: Registration = Registration {
    model_types: &["internvl", "internvl_chat", "NVLM_D"],
    options: &[chat::MAX_DYNAMIC_PATCH, hf::MAX_PATCHES],
    read,
};

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    if config.get::<String>("model_type")? == "internvl" {
        hf::read(checkpoint, config)
    } else {
        chat::read(config)
    }
}
