//! Decides whether a checkpoint pools, and how.

use anyhow::{Context, Result, bail, ensure};

use super::modules::{Modules, PoolingMode, PromptSettings};
use super::overrides::{Conversion, PoolingOverrides, Runner};
use super::pairs::PairTemplate;
use crate::checkpoint::{Checkpoint, Settings};
use crate::decoder::{DecoderConfig, HeadKind};
use crate::tokenizer::Tokenizer;

pub struct PoolingSpec {
    pub(crate) head: HeadKind,
    pub mode: PoolingMode,
    /// Whether, unless a request says otherwise, an embedding has unit length and a score goes through a sigmoid.
    pub use_activation: bool,
    /// How many of an embedding's first values are kept, unless a request says otherwise.
    pub dimensions: Option<usize>,
    /// If it is not empty, these are the only lengths for which the model was trained.
    pub allowed_dimensions: Vec<usize>,
    pub prompts: PromptSettings,
    /// A reranker that has none reads the query and the document back to back, as in vLLM.
    pub pairs: Option<PairTemplate>,
}

/// All that the decision is made from.
struct Sources<'a> {
    config: &'a Settings,
    overrides: &'a PoolingOverrides,
    pooler: Settings,
    modules: Modules,
}

fn names_classifier(config: &Settings) -> Result<bool> {
    let names: Vec<String> = config.or("architectures", Vec::new())?;
    let is_classifier = |name: &String| name.ends_with("ForSequenceClassification");
    Ok(names.iter().any(is_classifier))
}

impl Sources<'_> {
    fn has_classifier_architecture(&self) -> Result<bool> {
        let settings = self.overrides.source_of("architectures", self.config)?;
        let is_classifier = names_classifier(&settings)?;
        if !is_classifier && settings.value("architectures") != self.config.value("architectures") {
            return Err(settings.unsupported("architectures"));
        }
        Ok(is_classifier)
    }

    /// Returns `None` if nothing says what the model gives.
    fn conversion(&self) -> Result<Option<Conversion>> {
        let of_pooler = match self.pooler.optional::<String>("task")?.as_deref() {
            None => None,
            Some("embed") => Some(Conversion::Embed),
            Some("classify" | "score") => Some(Conversion::Classify),
            Some(_) => return Err(self.pooler.unsupported("task")),
        };
        let is_classifier = self.has_classifier_architecture()?
            || self.overrides.config.contains_key("classifier_from_token")
            || self.modules.score_tokens.is_some();
        let of_checkpoint = if is_classifier {
            Some(Conversion::Classify)
        } else if self.modules.pooling.is_some() {
            Some(Conversion::Embed)
        } else {
            None
        };
        Ok(self.overrides.conversion.or(of_pooler).or(of_checkpoint))
    }

    /// Reads vLLM's `classifier_from_token`, which names the tokens as the vocabulary spells them.
    fn named_tokens(&self, tokenizer: &Tokenizer, vocabulary: usize) -> Result<Option<Vec<u32>>> {
        const KEY: &str = "classifier_from_token";
        let settings = self.overrides.source_of(KEY, self.config)?;
        let Some(names) = settings.optional::<Vec<String>>(KEY)? else {
            return Ok(None);
        };
        let method = match names.len() {
            1 => "no_post_processing",
            2 => "from_2_way_softmax",
            _ => return Err(settings.unsupported(KEY)),
        };
        let method_source = self.overrides.source_of("method", self.config)?;
        method_source.require("method", method.to_owned())?;
        let find = |name: &String| {
            let token = (0..vocabulary as u32).find(|&token| tokenizer.name(token) == name);
            token.with_context(|| {
                let key = settings.name(KEY);
                format!("{key} has {name:?}, which is not one of the tokenizer's tokens")
            })
        };
        names.iter().map(find).collect::<Result<_>>().map(Some)
    }

    fn classifier(&self, tokenizer: &Tokenizer, decoder: &DecoderConfig) -> Result<HeadKind> {
        let rows = decoder.vocabulary - decoder.added_vocabulary;
        let named = self.named_tokens(tokenizer, rows)?;
        if let Some(tokens) = named.or_else(|| self.modules.score_tokens.clone()) {
            if let Some(token) = tokens.iter().find(|&&token| token as usize >= rows) {
                bail!(
                    "the LogitScore module has token id {token}, but this model's are below {rows}"
                );
            }
            return Ok(HeadKind::Tokens(tokens));
        }
        ensure!(
            names_classifier(self.config)?,
            "the checkpoint does not say how a score is made; name its two answers, as in --hf-overrides \
             '{{\"classifier_from_token\": [\"no\", \"yes\"]}}'"
        );
        let labels = self.config.section("id2label").keys().count();
        ensure!(
            labels <= 1,
            "{} has {labels} labels, but tapetum implements only a classifier that gives one score",
            self.config.name("id2label")
        );
        Ok(HeadKind::Score)
    }

    fn mode(&self) -> Result<PoolingMode> {
        for key in ["seq_pooling_type", "pooling_type"] {
            let Some(name) = self.pooler.optional::<String>(key)? else {
                continue;
            };
            return match name.to_uppercase().as_str() {
                "LAST" => Ok(PoolingMode::Last),
                "MEAN" => Ok(PoolingMode::Mean),
                _ => Err(self.pooler.unsupported(key)),
            };
        }
        let module = self.modules.pooling.as_ref();
        module.map_or(Ok(PoolingMode::Last), PoolingMode::of_module)
    }

    /// A reranker's `activation_fn` is not read, since its publisher's code and vLLM both give a probability.
    fn use_activation(&self, conversion: Conversion) -> Result<bool> {
        let asked = self.pooler.optional("use_activation")?;
        if conversion == Conversion::Classify {
            return Ok(asked.unwrap_or(true));
        }
        let of_checkpoint = self.modules.normalizes || self.modules.pooling.is_none();
        let asked = asked.or(self.pooler.optional("normalize")?);
        Ok(asked.unwrap_or(of_checkpoint))
    }

    fn dimensions(&self, width: usize) -> Result<Option<usize>> {
        if !self.pooler.has("dimensions") {
            return Ok(self.modules.dimensions.map(|kept| kept.min(width)));
        }
        let dimensions = self.pooler.count("dimensions")?;
        ensure!(
            dimensions <= width,
            "{} is {dimensions}, but this model's embeddings have {width}",
            self.pooler.name("dimensions")
        );
        Ok(Some(dimensions))
    }
}

impl PoolingSpec {
    /// Returns `None` for a model that generates. `pairs` is left for the caller, who has the templates.
    pub(crate) fn read(
        checkpoint: &Checkpoint,
        config: &Settings,
        overrides: &PoolingOverrides,
        tokenizer: &Tokenizer,
        decoder: &DecoderConfig,
    ) -> Result<Option<Self>> {
        if overrides.runner == Some(Runner::Generate) {
            return Ok(None);
        }
        let sources = Sources {
            config,
            overrides,
            pooler: overrides.pooler()?,
            modules: Modules::read(checkpoint)?.unwrap_or_default(),
        };
        let is_asked_for = overrides.runner.is_some() || !overrides.pooler.is_empty();
        let conversion = match sources.conversion()? {
            Some(conversion) => conversion,
            None if is_asked_for => Conversion::Embed,
            None => return Ok(None),
        };
        // Some embedding models are decoders that have been trained to attend both ways.
        config.require("is_causal", true)?;
        config.section("text_config").require("is_causal", true)?;

        let lengths = overrides.source_of("matryoshka_dimensions", config)?;
        Ok(Some(Self {
            head: match conversion {
                Conversion::Embed => HeadKind::States,
                Conversion::Classify => sources.classifier(tokenizer, decoder)?,
            },
            mode: sources.mode()?,
            use_activation: sources.use_activation(conversion)?,
            dimensions: sources.dimensions(decoder.width())?,
            allowed_dimensions: lengths.or("matryoshka_dimensions", Vec::new())?,
            prompts: sources.modules.prompts,
            pairs: None,
        }))
    }

    /// Whether it scores a query and a document together. Otherwise it gives embeddings.
    pub fn is_reranker(&self) -> bool {
        self.head != HeadKind::States
    }

    /// Whether its score comes from the logits of the tokens with these names.
    pub(crate) fn answers_with(&self, names: [&str; 2], tokenizer: &Tokenizer) -> bool {
        let HeadKind::Tokens(tokens) = &self.head else {
            return false;
        };
        tokens.iter().map(|&token| tokenizer.name(token)).eq(names)
    }
}
