//! What a model is and what it can do, as far as its small files tell.

use anyhow::Result;
use tapetum_models::ModelSpec;
use tapetum_models::chat::{ChatFormat, FormatOverrides};

#[derive(Clone)]
pub struct Profile {
    /// As config.json has it.
    pub model_type: String,
    /// The method of quantization, or else the type of the stored weights. It may be empty.
    pub storage: String,
    pub context: usize,
    /// The length of a hidden state.
    pub width: usize,
    /// Whether it reads pictures.
    pub sees: bool,
    /// Whether it has a chat template.
    pub chats: bool,
    pub reasons: bool,
    /// Whether it gives embeddings or scores in place of answers.
    pub pools: bool,
    pub embeds: bool,
}

impl Profile {
    /// `context` is the most that the model is served with, if that is limited.
    pub(super) fn read(
        spec: &ModelSpec,
        context: Option<usize>,
        formats: FormatOverrides,
    ) -> Result<Self> {
        let config = spec.checkpoint.settings("config.json")?;
        let method = config.section("quantization_config");
        let storages = [
            method.value("quant_method"),
            config.value("dtype"),
            config.value("torch_dtype"),
        ];
        let storage = storages.into_iter().find_map(|name| name?.as_str());
        let decoder = spec.decoder();
        Ok(Self {
            model_type: config.or("model_type", "unknown".to_owned())?,
            storage: storage.unwrap_or_default().to_owned(),
            context: decoder.context.min(context.unwrap_or(usize::MAX)),
            width: decoder.width(),
            sees: spec.vision().is_some(),
            chats: spec.template.is_some(),
            reasons: ChatFormat::of(spec, formats).reasoning.is_some(),
            pools: spec.pooling.is_some(),
            embeds: spec
                .pooling
                .as_ref()
                .is_some_and(|pooling| !pooling.is_reranker()),
        })
    }
}
