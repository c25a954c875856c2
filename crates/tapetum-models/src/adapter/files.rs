//! An adapter's folder or repository, and the base model that it names.

use anyhow::{Context, Result, bail};

use super::config::AdapterConfig;
use crate::checkpoint::{Checkpoint, TensorFiles};
use crate::template::ChatTemplate;

const CONFIG_FILE: &str = "adapter_config.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const WEIGHTS_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

pub struct AdapterFiles {
    /// It is `None` for an adapter that was named as the model itself.
    pub name: Option<String>,
    pub checkpoint: Checkpoint,
    pub(super) config: AdapterConfig,
}

impl AdapterFiles {
    /// Reads only its settings, so that an adapter which cannot be applied is refused before any download.
    pub fn read(name: Option<String>, checkpoint: Checkpoint) -> Result<Self> {
        let read_config = || {
            let settings = checkpoint.optional_settings(CONFIG_FILE)?;
            AdapterConfig::read(&settings.with_context(|| format!("it has no {CONFIG_FILE}"))?)
        };
        let config = read_config().with_context(|| cannot_use(&checkpoint))?;
        Ok(Self {
            name,
            checkpoint,
            config,
        })
    }

    /// Returns the model that a checkpoint stands for and, if the checkpoint is an adapter, that too.
    pub(crate) fn split_from_base(checkpoint: Checkpoint) -> Result<(Checkpoint, Option<Self>)> {
        // Asking for this file first lets the error for a wrong name speak of it.
        let has_config = checkpoint.file("config.json")?.is_some();
        if checkpoint.file(CONFIG_FILE)?.is_none() {
            refuse_stray_weights(&checkpoint)?;
            return Ok((checkpoint, None));
        }
        let adapter = Self::read(None, checkpoint)?;
        let own = &adapter.checkpoint;
        // As in `transformers`, a folder that has a whole model beside the adapter is its own base.
        if has_config && own.holds_weights("model")? {
            return Ok((own.open_another(own.name(), None)?, Some(adapter)));
        }
        let advice = "name the base as the model, and the adapter with --lora-modules";
        let Some(name) = &adapter.config.base else {
            bail!(
                "{} is an adapter whose {CONFIG_FILE} has no base_model_name_or_path; {advice}",
                own.name()
            );
        };
        let base = own.open_another(name, adapter.config.base_revision.clone());
        let base = base.with_context(|| {
            format!(
                "the base of the adapter {} is not found; {advice}",
                own.name()
            )
        })?;
        if base.file("config.json")?.is_none() && base.file(CONFIG_FILE)?.is_some() {
            bail!(
                "the base of the adapter {} is itself an adapter: {name}",
                own.name()
            );
        }
        Ok((base, Some(adapter)))
    }

    /// Reads the header of its weights, which are downloaded if need be.
    pub(crate) fn tensors(&self) -> Result<TensorFiles> {
        for name in WEIGHTS_FILES {
            if let Some(path) = self.checkpoint.file(name)? {
                return TensorFiles::open_one(name, &path);
            }
        }
        bail!("{} has no {}", self.checkpoint.describe(), WEIGHTS_FILES[0])
    }

    /// Trainers save the template that they used, but all of a model's adapters share the `served` one.
    pub(crate) fn warn_of_other_template(&self, served: Option<&ChatTemplate>) -> Result<()> {
        if let Some(own) = self.checkpoint.text(TEMPLATE_FILE)?
            && !served.is_some_and(|served| served.mentions(own.trim()))
        {
            tracing::warn!(
                "the adapter {} has a {TEMPLATE_FILE} of its own, which is not used; if it was trained \
                 with that, give it as --chat-template",
                self.checkpoint.name()
            );
        }
        Ok(())
    }

    /// What an error about this adapter starts with.
    pub(crate) fn cannot_use(&self) -> String {
        cannot_use(&self.checkpoint)
    }
}

fn cannot_use(checkpoint: &Checkpoint) -> String {
    format!("the adapter {} cannot be used", checkpoint.name())
}

/// Weights that lie beside a model without their settings cannot be applied, and to leave them out gives another model.
fn refuse_stray_weights(checkpoint: &Checkpoint) -> Result<()> {
    // On the hub, each further name would cost a request, and a file that is found is downloaded.
    if !checkpoint.is_folder() {
        return Ok(());
    }
    for file in WEIGHTS_FILES {
        if checkpoint.file(file)?.is_some() {
            bail!(
                "{} holds a PEFT adapter ({file}) without its {CONFIG_FILE}; add that file or, if the \
                 weights include the adapter already, remove this one",
                checkpoint.name()
            );
        }
    }
    Ok(())
}
