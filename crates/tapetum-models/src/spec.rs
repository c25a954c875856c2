//! Everything about a model but its weights: enough to build and count prompts.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Map;
use tapetum_media::Clip;

use crate::checkpoint::{Checkpoint, Scheme, Settings};
use crate::families::{self, Family, Slot};
use crate::pooling::{
    PairTemplate, Placeholders, PoolingOverrides, PoolingSpec, lists_modules, writes_any_role,
};
use crate::template::ChatTemplate;
use crate::tokenizer::{self, BOUNDARY, Tokenizer};
use crate::video::{SampledClip, Video, VideoForm};
use crate::{
    AdapterFiles, DecoderConfig, GenerationDefaults, LayoutOptions, Vision, end_tokens,
    hidden_tokens,
};

const SHOWS_NO_PAIR: &str =
    "a reranker's template must show the messages whose roles are `query` and `document`";

/// What the user gives in place of the checkpoint's own files.
#[derive(Default)]
pub struct SpecOverrides {
    pub tokenizer: Option<Checkpoint>,
    /// Use `tekken.json` and the prompt format of `mistral-common`, even where there is a `tokenizer.json`.
    pub tekken: bool,
    pub chat_template: Option<String>,
    /// It replaces the sampling defaults. The end tokens stay the checkpoint's.
    pub generation: Option<Settings>,
    pub pooling: PoolingOverrides,
}

pub struct ModelSpec {
    pub checkpoint: Checkpoint,
    /// The adapters that are loaded with it. If one was named as the model, `checkpoint` is its base.
    pub adapters: Vec<Arc<AdapterFiles>>,
    pub overrides: SpecOverrides,
    pub(crate) family: Family,
    pub(crate) scheme: Scheme,
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    pub defaults: GenerationDefaults,
    /// It is `None` for a model that generates.
    pub pooling: Option<PoolingSpec>,
    /// The token that fills each of a picture's slots. A text model has `u32::MAX`, which is no token.
    pub slot: u32,
    /// The tokens that end an answer.
    pub end_tokens: Vec<u32>,
    hidden_tokens: OnceLock<HashSet<u32>>,
}

impl ModelSpec {
    /// Reads only the small files, the settings first, so that a model we cannot run is refused at once.
    pub fn read(checkpoint: Checkpoint, overrides: SpecOverrides) -> Result<Self> {
        let (checkpoint, adapter) = AdapterFiles::split_from_base(checkpoint)?;
        let (mut family, config) = families::read(&checkpoint)?;
        let scheme = Scheme::read(&checkpoint, &config)?;

        let tokenizer_files = overrides.tokenizer.as_ref().unwrap_or(&checkpoint);
        let is_tekken = overrides.tekken || has_only_tekken(tokenizer_files)?;
        let tokenizer = read_tokenizer(tokenizer_files, &family, is_tekken)?;
        let slot = match &family.vision {
            Some(vision) => find_slot(vision.markers().slot, &tokenizer, &checkpoint)?,
            None => u32::MAX,
        };

        let generation = checkpoint.settings("generation_config.json")?;
        let defaults =
            GenerationDefaults::read(overrides.generation.as_ref().unwrap_or(&generation))?;
        // sentence-transformers saves its own files with an adapter, whose base may not pool at all.
        let pooling_files = match &adapter {
            Some(adapter) if lists_modules(&adapter.checkpoint)? => &adapter.checkpoint,
            _ => &checkpoint,
        };
        let mut pooling = PoolingSpec::read(
            pooling_files,
            &config,
            &overrides.pooling,
            &tokenizer,
            &family.decoder,
        )?;
        if let Some(pooling) = &mut pooling {
            adapt_to_pooling(&mut family, pooling, &overrides);
        }
        let source = template_source(&checkpoint, &overrides, &family, is_tekken)?;
        if let Some(pooling) = &mut pooling
            && pooling.is_reranker()
        {
            let source = source.as_deref();
            pooling.pairs = choose_pair_template(pooling, source, &overrides, &family, &tokenizer)?;
        }
        let end_tokens =
            end_tokens::read(&generation, &config, &family, &tokenizer, source.as_deref())?;
        let template = match &source {
            Some(source) => Some(compile_template(source, &tokenizer)?),
            None if is_tekken => Some(ChatTemplate::mistral(&tokenizer)),
            None => None,
        };
        Ok(Self {
            checkpoint,
            adapters: adapter.into_iter().map(Arc::new).collect(),
            overrides,
            family,
            scheme,
            tokenizer,
            template,
            defaults,
            pooling,
            slot,
            end_tokens,
            hidden_tokens: OnceLock::new(),
        })
    }

    pub fn compile_template(&self, source: &str) -> Result<ChatTemplate> {
        compile_template(source, &self.tokenizer)
    }

    /// Compiles a template for a reranker's prompts.
    pub fn compile_pair_template(&self, source: &str) -> Result<PairTemplate> {
        let template = self.compile_template(source)?;
        PairTemplate::of_jinja(template, placeholders(&self.family)).context(SHOWS_NO_PAIR)
    }

    pub fn decoder(&self) -> &DecoderConfig {
        &self.family.decoder
    }

    /// Whether an answer's text leaves this token out, unless the request says otherwise.
    pub fn hides(&self, token: u32) -> bool {
        if !self.tokenizer.is_special(token) {
            return false;
        }
        if token == self.slot || self.end_tokens.contains(&token) {
            return true;
        }
        let find = || hidden_tokens::find(&self.family, &self.tokenizer, self.template.as_ref());
        self.hidden_tokens.get_or_init(find).contains(&token)
    }

    pub fn calls_in_tags(&self) -> bool {
        self.family.calls_in_tags
    }

    pub fn locates_in_pixels(&self) -> bool {
        self.family.locates_in_pixels
    }

    pub fn writes_bos(&self) -> bool {
        self.family.writes_bos
    }

    /// Returns `None` for a model that reads only text.
    pub fn vision(&self) -> Option<&dyn Vision> {
        self.family.vision.as_deref()
    }

    /// Returns `None` if the family has no form of its own for video, and takes a clip's frames as pictures.
    pub fn video(&self) -> Option<&dyn Video> {
        match &self.family.video {
            VideoForm::Own(video) => Some(&**video),
            VideoForm::Pictures | VideoForm::Unusable(_) => None,
        }
    }

    /// What a chat template writes for a clip, if the family has a form of its own for video.
    pub fn clip_placeholder(&self) -> Option<&str> {
        self.video().map(|video| video.placeholder())
    }

    /// Chooses the frames that the model is shown. It fails if the checkpoint's video settings cannot be used.
    pub fn sample(&self, clip: &Clip, options: &LayoutOptions) -> Result<SampledClip> {
        match &self.family.video {
            VideoForm::Pictures => Ok(SampledClip::evenly(clip, options)),
            VideoForm::Own(video) => {
                let choose = |timeline, sampling| video.frame_indices(timeline, sampling);
                Ok(SampledClip::new(clip, options, video.sampling(), choose))
            }
            VideoForm::Unusable(problem) => {
                bail!("{} cannot read video: {problem}", self.checkpoint.name())
            }
        }
    }
}

/// A pooling model has no use for the head over the vocabulary, which its checkpoint may have or lack.
fn adapt_to_pooling(family: &mut Family, pooling: &mut PoolingSpec, overrides: &SpecOverrides) {
    family.decoder.head = pooling.head.clone();
    family.decoder.draft = None;
    let unused = ["lm_head.", "score.weight"];
    family.names.ignored.extend(unused.map(str::to_owned));
    if let Some(source) = pooling.prompts.template.take() {
        family.own_template = Some(source);
    }
    // The user's template decides the whole prompt, as it does in vLLM.
    if overrides.chat_template.is_some() {
        pooling.prompts.default_instruction = None;
    }
}

fn placeholders(family: &Family) -> Placeholders {
    let vision = family.vision.as_ref();
    Placeholders {
        markers: vision.map(|vision| vision.markers().clone()),
        clip: match &family.video {
            VideoForm::Own(video) => Some(video.placeholder().to_owned()),
            VideoForm::Pictures | VideoForm::Unusable(_) => None,
        },
    }
}

/// A reranker's checkpoint may have only the chat template of the model that it was trained from.
fn choose_pair_template(
    pooling: &PoolingSpec,
    source: Option<&str>,
    overrides: &SpecOverrides,
    family: &Family,
    tokenizer: &Tokenizer,
) -> Result<Option<PairTemplate>> {
    if let Some(source) = source {
        let template = compile_template(source, tokenizer)?;
        let is_named = overrides.chat_template.is_some() || pooling.prompts.uses_template;
        if (is_named || !writes_any_role(&template))
            && let Some(pairs) = PairTemplate::of_jinja(template, placeholders(family))
        {
            return Ok(Some(pairs));
        }
    }
    ensure!(
        overrides.chat_template.is_none(),
        "--chat-template is refused: {SHOWS_NO_PAIR}"
    );
    Ok(match family.pair_format {
        Some(format) if pooling.answers_with(format.answers, tokenizer) => {
            Some(PairTemplate::of_format(format, placeholders(family)))
        }
        _ => None,
    })
}

fn has_only_tekken(files: &Checkpoint) -> Result<bool> {
    Ok(files.file("tokenizer.json")?.is_none() && files.file("tekken.json")?.is_some())
}

fn read_tokenizer(files: &Checkpoint, family: &Family, is_tekken: bool) -> Result<Tokenizer> {
    let tokenizer = if is_tekken {
        tokenizer::read_tekken(files)?
    } else {
        tokenizer::read(files, family.obeys_tokenizer_class)?
    };
    tokenizer::check_added_tokens(&tokenizer, files, family.decoder.vocabulary)?;
    let template_has_boundary = family
        .template
        .is_some_and(|template| template.contains(BOUNDARY));
    if is_tekken || template_has_boundary {
        return Ok(tokenizer.splitting_at_boundaries());
    }
    Ok(tokenizer)
}

/// A slot's token must be an added token, so that it is matched whole in a prompt's text.
fn find_slot(slot: Slot, tokenizer: &Tokenizer, checkpoint: &Checkpoint) -> Result<u32> {
    let token = match slot {
        Slot::Id(id) => tokenizer
            .added_token(tokenizer.name(id))
            .filter(|&found| found == id),
        Slot::Name(name) => tokenizer.added_token(name),
    };
    token.with_context(|| {
        format!(
            "the picture token of {} is {slot}, which is not one of its tokenizer's added tokens",
            checkpoint.name()
        )
    })
}

/// Returns the first Jinja template among the user's, the family's own, the files' and the family's fallback.
fn template_source(
    checkpoint: &Checkpoint,
    overrides: &SpecOverrides,
    family: &Family,
    is_tekken: bool,
) -> Result<Option<String>> {
    if let Some(source) = overrides
        .chat_template
        .as_ref()
        .or(family.own_template.as_ref())
    {
        return Ok(Some(source.clone()));
    }
    // The prompt format of `mistral-common` comes before any template in the files.
    if !is_tekken {
        for files in std::iter::once(checkpoint).chain(&overrides.tokenizer) {
            if let Some(source) = ChatTemplate::source(files)? {
                return Ok(Some(source));
            }
        }
    }
    Ok(family.template.map(str::to_owned))
}

fn compile_template(source: &str, tokenizer: &Tokenizer) -> Result<ChatTemplate> {
    let mut constants = Map::new();
    for (role, token) in tokenizer.roles() {
        constants.insert(role.clone(), token.as_str().into());
    }
    ChatTemplate::new(source, constants)
}
