//! The flags that the commands share. The comment on a field is its line in `--help`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
use tapetum_engine::{EngineOptions, PictureOptions, PromptLimits};
use tapetum_kernels::cpu::{Cpu, InstructionSet};
use tapetum_kernels::{Choice, Device};
use tapetum_models::checkpoint::{Checkpoint, HubOptions, Settings, read_text};
use tapetum_models::{LayoutOptions, ModelSpec, SpecOverrides};

use super::group::flags;
use super::pooling::PoolingFlags;
use super::suggestion::with_suggestion;
use super::values::{self, ContextLength, MediaLimits, Precision};
use crate::fields::MediaIoKwargs;
use crate::service::MediaOptions;

flags! {
    #[derive(Clone)]
    #[command(next_help_heading = "Model files")]
    pub struct FileFlags {
        /// A branch, tag or commit on the hub
        #[arg(long)]
        revision: Option<String> => values::text(),
        /// The hub's cache [default: HF_HUB_CACHE, or hub/ in HF_HOME]
        #[arg(long, value_name = "FOLDER")]
        download_dir: Option<PathBuf> => values::path(),
        /// For gated and private models [default: HF_TOKEN]
        #[arg(long, value_name = "TOKEN", num_args = 0..=1)]
        hf_token: Option<String> => values::text(),
        /// Another checkpoint to take the tokenizer from
        #[arg(long, value_name = "MODEL")]
        tokenizer: Option<String> => values::text(),
        /// A branch, tag or commit to take the tokenizer from [default: --revision, for the model's own]
        #[arg(long, value_name = "REVISION")]
        tokenizer_revision: Option<String> => values::text(),
        /// With `mistral`, tekken.json is read and prompts are built as mistral-common builds them
        #[arg(long, value_name = "MODE", default_value = "auto")]
        tokenizer_mode: String => PossibleValuesParser::new(["auto", "hf", "slow", "mistral"]),
        /// A Jinja template, or a file that holds one, in place of the checkpoint's
        #[arg(long, value_name = "TEMPLATE")]
        chat_template: Option<String> => values::text(),
        /// Where sampling defaults come from: `auto` (the checkpoint), `vllm` (none), or a folder
        #[arg(long, value_name = "SOURCE", default_value = "auto")]
        generation_config: String => values::text(),
    }
    groups {
        pooling: PoolingFlags,
    }
}

impl FileFlags {
    pub fn read_spec(&self, model: &str) -> Result<ModelSpec> {
        let overrides = SpecOverrides {
            chat_template: self.read_chat_template()?,
            generation: self.read_generation_config()?,
            tokenizer: self.open_tokenizer(model)?,
            tekken: self.tokenizer_mode == "mistral",
            pooling: self.pooling.overrides()?,
        };
        self.open(model, self.revision.clone())
            .and_then(|checkpoint| ModelSpec::read(checkpoint, overrides))
            .map_err(|error| with_suggestion(error, model, &self.hub_options().cache_root()))
    }

    pub fn hub_options(&self) -> HubOptions {
        HubOptions {
            revision: self.revision.clone(),
            cache: self.download_dir.clone(),
            token: self.hf_token.clone(),
        }
    }

    pub fn at_revision(&self, revision: &str) -> Self {
        Self {
            revision: Some(revision.to_owned()),
            ..self.clone()
        }
    }

    /// `--revision` applies to the model alone, so each checkpoint is given its own.
    fn open(&self, name: &str, revision: Option<String>) -> Result<Checkpoint> {
        let hub = HubOptions {
            revision,
            ..self.hub_options()
        };
        Checkpoint::open(name, &hub)
    }

    fn read_chat_template(&self) -> Result<Option<String>> {
        let Some(template) = &self.chat_template else {
            return Ok(None);
        };
        let path = Path::new(template);
        if path.is_file() {
            return read_text(path).map(Some);
        }
        if !template.contains('{') {
            bail!("--chat-template {template:?} is neither a file nor a Jinja template");
        }
        Ok(Some(template.clone()))
    }

    /// Returns `None` if the checkpoint's own file applies.
    fn read_generation_config(&self) -> Result<Option<Settings>> {
        match self.generation_config.as_str() {
            "auto" => Ok(None),
            "vllm" => Ok(Some(Settings::empty("--generation-config"))),
            folder => {
                let settings = self
                    .open(folder, None)?
                    .optional_settings("generation_config.json")?
                    .with_context(|| {
                        format!("--generation-config {folder} has no generation_config.json")
                    })?;
                Ok(Some(settings))
            }
        }
    }

    /// Returns `None` if the tokenizer comes with the model's other files.
    fn open_tokenizer(&self, model: &str) -> Result<Option<Checkpoint>> {
        if self.tokenizer.is_none() && self.tokenizer_revision.is_none() {
            return Ok(None);
        }
        let name = self.tokenizer.as_deref().unwrap_or(model);
        self.open(name, self.tokenizer_revision.clone()).map(Some)
    }
}

flags! {
    #[derive(Clone)]
    #[command(next_help_heading = "Pictures")]
    pub struct PictureFlags {
        /// Give each picture its largest layout within this many tokens
        #[arg(long, value_name = "TOKENS")]
        max_image_tokens: Option<usize> => values::count,
        /// Shrink pictures when the prompt would not fit otherwise
        #[arg(long)]
        fit_images: bool => values::boolean(),
        /// The image processor's size settings, such as {"max_pixels": 1003520}
        #[arg(long, value_name = "JSON")]
        mm_processor_kwargs: Option<LayoutOptions> => values::layout_options,
        /// How files are read, such as {"pdf": {"pages": "2-4", "dpi": 144}, "video": {"fps": 1}}
        #[arg(long, value_name = "JSON")]
        media_io_kwargs: Option<MediaIoKwargs> => values::media_io_kwargs,
        /// The most pictures and clips in a prompt, such as {"image": 4, "video": 1} [default: 999 of each]
        #[arg(long, value_name = "COUNT")]
        limit_mm_per_prompt: Option<MediaLimits> => values::media_limits,
        /// Take no pictures, documents or clips
        #[arg(long)]
        language_model_only: bool => values::boolean(),
        /// The most pixels in a picture, by its header
        #[arg(long, value_name = "PIXELS", default_value_t = PromptLimits::default().picture_pixels as usize)]
        max_image_pixels: usize => values::count,
    }
}

impl PictureFlags {
    pub fn options(&self) -> MediaOptions {
        let pictures = PictureOptions {
            layout: self.mm_processor_kwargs.clone().unwrap_or_default(),
            max_tokens: self.max_image_tokens,
            fit: self.fit_images,
        };
        let mut options = MediaOptions {
            pictures,
            ..MediaOptions::default()
        };
        if let Some(kwargs) = &self.media_io_kwargs {
            kwargs.apply_to(&mut options);
        }
        options
    }

    pub fn limits(&self) -> PromptLimits {
        let defaults = PromptLimits::default();
        let most = if self.language_model_only {
            MediaLimits {
                pictures: Some(0),
                clips: Some(0),
            }
        } else {
            self.limit_mm_per_prompt.unwrap_or_default()
        };
        PromptLimits {
            pictures: most.pictures.unwrap_or(defaults.pictures),
            clips: most.clips.unwrap_or(defaults.clips),
            picture_pixels: self.max_image_pixels as u64,
            ..defaults
        }
    }
}

flags! {
    #[derive(Clone)]
    #[command(next_help_heading = "Engine")]
    pub struct EngineFlags {
        /// The type of the weights and the KV cache: auto, bfloat16, float16 or float32
        #[arg(long, default_value = "auto")]
        dtype: Precision => values::precision,
        /// int8, int4 or fp8, made at load. A quantized checkpoint needs no flag
        #[arg(long, value_name = "METHOD")]
        quantization: Option<String> => values::quantization,
        /// Tokens of a prompt and its answer together [default: the model's]
        #[arg(long, value_name = "TOKENS", allow_negative_numbers = true)]
        max_model_len: Option<ContextLength> => values::context_length,
        /// Tokens of a prompt alone
        #[arg(long, value_name = "TOKENS")]
        max_input_tokens: Option<usize> => values::count,
        /// Bytes of a prompt's text, checked before it is tokenized [default: what could fit the context, and at least 1M]
        #[arg(long, value_name = "BYTES")]
        max_prompt_bytes: Option<usize> => values::count,
        /// The most tokens in one step [default: 512; 2048 on a GPU]
        #[arg(long, value_name = "TOKENS")]
        max_num_batched_tokens: Option<usize> => values::count,
        /// The most answers that run at once
        #[arg(long, value_name = "COUNT", default_value_t = EngineOptions::default().sequences)]
        pub max_num_seqs: usize => values::count,
        /// The size of the KV cache [default: 4 GiB, or half of the free memory; on a GPU, all that is left]
        #[arg(long, value_name = "TOKENS")]
        max_batch_total_tokens: Option<usize> => values::count,
        /// The size of the cache of pictures' features [default: 512M, or less if memory is short]
        #[arg(long, value_name = "BYTES")]
        feature_cache_bytes: Option<usize> => values::count,
        /// Reuse neither prompts' prefixes nor pictures' features
        #[arg(long)]
        no_enable_prefix_caching: bool => values::boolean(),
        /// Do not guess tokens from the prompt; answers are the same either way
        #[arg(long)]
        no_speculation: bool => values::boolean(),
        /// Draft tokens on a GPU too, where that can change the last bits of logits
        #[arg(long, conflicts_with = "no_speculation")]
        speculation: bool => values::boolean(),
    }
    groups {
        pub device: DeviceFlags,
    }
}

impl EngineFlags {
    pub fn options(&self, pictures: &PictureFlags) -> EngineOptions {
        let defaults = EngineOptions::default();
        let gpu_memory_share = self.device.gpu_memory_utilization;
        EngineOptions {
            dtype: self.dtype.0,
            context: self.max_model_len.and_then(|context| context.0),
            limits: PromptLimits {
                tokens: self.max_input_tokens,
                text_bytes: self.max_prompt_bytes,
                ..pictures.limits()
            },
            quantization: self.quantization.clone().filter(|method| method != "none"),
            gpu_memory_share: gpu_memory_share.unwrap_or(defaults.gpu_memory_share),
            step_tokens: self.max_num_batched_tokens,
            sequences: self.max_num_seqs,
            cache_tokens: self.max_batch_total_tokens,
            feature_cache_bytes: self.feature_cache_bytes,
            caching: !self.no_enable_prefix_caching,
            speculation: self.speculation_choice(),
            ..defaults
        }
    }

    /// Returns `None` if the choice is left to the device.
    fn speculation_choice(&self) -> Option<bool> {
        if self.speculation {
            Some(true)
        } else if self.no_speculation {
            Some(false)
        } else {
            None
        }
    }
}

flags! {
    #[derive(Clone)]
    #[command(next_help_heading = "Device")]
    pub struct DeviceFlags {
        /// auto, cpu, cuda or cuda:N; auto takes a GPU if there is one
        #[arg(long, default_value = "auto")]
        device: Choice => values::device,
        /// The cards to split the model among [default: 1]
        #[arg(long, value_name = "COUNT")]
        tensor_parallel_size: Option<u8> => value_parser!(u8).range(1..=64),
        /// Split the model among all cards
        #[arg(long)]
        sharded: bool => values::boolean(),
        /// The share of each card's memory that the model may take [default: 0.92]
        #[arg(long, value_name = "SHARE")]
        gpu_memory_utilization: Option<f64> => values::share,
        /// Threads for the model, on a CPU [default: all cores]
        #[arg(long)]
        threads: Option<usize> => values::count,
    }
}

impl DeviceFlags {
    /// `default_threads` applies if `--threads` is not given.
    pub fn open(&self, default_threads: Option<usize>) -> Result<Device> {
        let open_cpu = || self.open_cpu(default_threads);
        let (device, reason) = Device::open(self.device, self.ranks(), open_cpu)?;
        let kind = if device.is_gpu() { "GPU" } else { "CPU" };
        tracing::info!("using the {kind}, as {reason}");
        Ok(device)
    }

    /// Returns `None` for one rank on every card.
    fn ranks(&self) -> Option<usize> {
        match self.tensor_parallel_size {
            Some(ranks) => Some(ranks.into()),
            None if self.sharded => None,
            None => Some(1),
        }
    }

    fn open_cpu(&self, default_threads: Option<usize>) -> Result<Cpu, tapetum_kernels::Error> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = self.threads.or(default_threads).unwrap_or(cores);
        if threads > cores {
            tracing::warn!(
                "{threads} threads are more than the {cores} cores here, so {cores} are used"
            );
        }
        if self.gpu_memory_utilization.is_some() {
            tracing::warn!(
                "--gpu-memory-utilization has no effect here: the model runs on the CPU"
            );
        }
        Cpu::new(InstructionSet::choose()?, threads.min(cores))
    }
}
