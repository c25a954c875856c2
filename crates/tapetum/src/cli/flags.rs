//! The flags that the commands share.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use clap::Args;
use tapetum_engine::{EngineOptions, PictureOptions, PromptLimits};
use tapetum_kernels::cpu::{Cpu, InstructionSet};
use tapetum_kernels::{Choice, Device};
use tapetum_models::checkpoint::{Checkpoint, HubOptions, Settings, read_text};
use tapetum_models::{LayoutOptions, ModelSpec, SpecOverrides};

use super::values::{self, Context, PictureLimit, Precision};

#[derive(Args, Clone)]
#[command(next_help_heading = "Model files")]
pub struct FileFlags {
    /// A branch, tag or commit on the hub
    #[arg(long)]
    revision: Option<String>,
    /// The hub's cache [default: HF_HUB_CACHE, or hub/ in HF_HOME]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,
    /// For gated and private models [default: HF_TOKEN]
    #[arg(long, value_name = "TOKEN", num_args = 0..=1)]
    hf_token: Option<Option<String>>,
    /// Another checkpoint to take the tokenizer from
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// With `mistral`, tekken.json is read and prompts are built as mistral-common builds them
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = ["auto", "hf", "slow", "mistral"])]
    tokenizer_mode: String,
    /// A Jinja template, or a file that holds one, in place of the checkpoint's
    #[arg(long, value_name = "TEMPLATE")]
    chat_template: Option<String>,
    /// Where sampling defaults come from: `auto` (the checkpoint), `vllm` (none), or a folder
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    generation_config: String,
}

impl FileFlags {
    pub fn read_spec(&self, model: &str) -> Result<ModelSpec> {
        let hub = HubOptions {
            revision: self.revision.clone(),
            cache: self.download_dir.clone(),
            token: self.hf_token.clone().flatten(),
        };
        let unpinned = HubOptions {
            revision: None,
            ..hub.clone()
        };
        let chat_template = match &self.chat_template {
            Some(path) if Path::new(path).is_file() => Some(read_text(Path::new(path))?),
            Some(text) if !text.contains('{') => {
                bail!("--chat-template {text:?} is neither a file nor a Jinja template")
            }
            text => text.clone(),
        };
        let generation = match self.generation_config.as_str() {
            "auto" => None,
            "vllm" => Some(Settings::empty("--generation-config")),
            folder => {
                let settings = Checkpoint::open(folder, &unpinned)?
                    .optional_settings("generation_config.json")?;
                Some(settings.with_context(|| {
                    format!("--generation-config {folder} has no generation_config.json")
                })?)
            }
        };
        let tokenizer = self
            .tokenizer
            .as_ref()
            .map(|name| Checkpoint::open(name, &unpinned))
            .transpose()?;
        let overrides = SpecOverrides {
            tokenizer,
            tekken: self.tokenizer_mode == "mistral",
            chat_template,
            generation,
        };
        ModelSpec::read(Checkpoint::open(model, &hub)?, overrides)
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Pictures")]
pub struct PictureFlags {
    /// Give each picture its largest layout within this many tokens
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    max_image_tokens: Option<usize>,
    /// Shrink pictures when the prompt would not fit otherwise
    #[arg(long)]
    fit_images: bool,
    /// The image processor's size settings, such as {"max_pixels": 1003520}
    #[arg(long, value_name = "JSON", value_parser = values::layout_options)]
    mm_processor_kwargs: Option<LayoutOptions>,
    /// The most pictures in a prompt [default: 999]
    #[arg(long, value_name = "COUNT", value_parser = values::picture_limit)]
    limit_mm_per_prompt: Option<PictureLimit>,
    /// The most pixels in a picture, by its header
    #[arg(long, value_name = "PIXELS", value_parser = values::count, default_value_t = PromptLimits::default().picture_pixels as usize)]
    max_image_pixels: usize,
}

impl PictureFlags {
    pub fn options(&self) -> PictureOptions {
        let layout = self.mm_processor_kwargs.clone().unwrap_or_default();
        PictureOptions {
            layout,
            max_tokens: self.max_image_tokens,
            fit: self.fit_images,
        }
    }

    pub fn limits(&self) -> PromptLimits {
        let defaults = PromptLimits::default();
        let pictures = self
            .limit_mm_per_prompt
            .and_then(|limit| limit.0)
            .unwrap_or(defaults.pictures);
        PromptLimits {
            pictures,
            picture_pixels: self.max_image_pixels as u64,
            ..defaults
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Engine")]
pub struct EngineFlags {
    /// The type of the weights and the KV cache: auto, bfloat16, float16 or float32
    #[arg(long, default_value = "auto", value_parser = values::precision)]
    dtype: Precision,
    /// int8, int4 or fp8, made at load. A quantized checkpoint needs no flag
    #[arg(long, value_name = "METHOD", value_parser = values::quantization)]
    quantization: Option<String>,
    /// Tokens of a prompt and its answer together [default: the model's]
    #[arg(long, value_name = "TOKENS", value_parser = values::context, allow_negative_numbers = true)]
    max_model_len: Option<Context>,
    /// Tokens of a prompt alone
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    max_input_tokens: Option<usize>,
    /// Bytes of a prompt's text, checked before it is tokenized [default: what could fit the context, and at least 1M]
    #[arg(long, value_name = "BYTES", value_parser = values::count)]
    max_prompt_bytes: Option<usize>,
    /// The most tokens in one step [default: 512; 2048 on a GPU]
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    max_num_batched_tokens: Option<usize>,
    /// The most answers that run at once
    #[arg(long, value_name = "COUNT", value_parser = values::count, default_value_t = EngineOptions::default().sequences)]
    pub max_num_seqs: usize,
    /// The size of the KV cache [default: 4 GiB, or half of the free memory; on a GPU, all that is left]
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    max_batch_total_tokens: Option<usize>,
    /// The size of the cache of pictures' features [default: 512M, or less if memory is short]
    #[arg(long, value_name = "BYTES", value_parser = values::count)]
    feature_cache_bytes: Option<usize>,
    /// Reuse neither prompts' prefixes nor pictures' features
    #[arg(long)]
    no_enable_prefix_caching: bool,
    /// Do not guess tokens from the prompt; answers are the same either way
    #[arg(long)]
    no_speculation: bool,
    /// Draft tokens on a GPU too, where that can change the last bits of logits
    #[arg(long, conflicts_with = "no_speculation")]
    speculation: bool,
    #[command(flatten)]
    pub device: DeviceFlags,
}

impl EngineFlags {
    pub fn options(&self, pictures: &PictureFlags) -> EngineOptions {
        EngineOptions {
            dtype: self.dtype.0,
            context: self.max_model_len.and_then(|context| context.0),
            limits: PromptLimits {
                tokens: self.max_input_tokens,
                text_bytes: self.max_prompt_bytes,
                ..pictures.limits()
            },
            quantization: self.quantization.clone().filter(|method| method != "none"),
            gpu_memory_share: self
                .device
                .gpu_memory_utilization
                .unwrap_or(EngineOptions::default().gpu_memory_share),
            step_tokens: self.max_num_batched_tokens,
            sequences: self.max_num_seqs,
            cache_tokens: self.max_batch_total_tokens,
            feature_cache_bytes: self.feature_cache_bytes,
            caching: !self.no_enable_prefix_caching,
            speculation: (self.speculation || self.no_speculation).then_some(self.speculation),
            ..EngineOptions::default()
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// auto, cpu, cuda or cuda:N; auto takes a GPU if there is one
    #[arg(long, default_value = "auto", value_parser = values::device)]
    device: Choice,
    /// The cards to split the model among [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..=64))]
    tensor_parallel_size: Option<u8>,
    /// Split the model among all cards
    #[arg(long)]
    sharded: bool,
    /// The share of each card's memory that the model may take [default: 0.92]
    #[arg(long, value_name = "SHARE", value_parser = values::share)]
    gpu_memory_utilization: Option<f64>,
    /// Threads for the model, on a CPU [default: all cores]
    #[arg(long, value_parser = values::count)]
    threads: Option<usize>,
}

impl DeviceFlags {
    /// `threads` applies if the flag is not given.
    pub fn open(&self, threads: Option<usize>) -> Result<Device> {
        let cpu = || {
            let (cores, threads) = (
                std::thread::available_parallelism().map_or(1, usize::from),
                self.threads.or(threads),
            );
            if let Some(threads) = threads.filter(|&threads| threads > cores) {
                tracing::warn!(
                    "{threads} threads are more than the {cores} cores here, so {cores} are used"
                );
            }
            if self.gpu_memory_utilization.is_some() {
                tracing::warn!(
                    "--gpu-memory-utilization has no effect here: the model runs on the CPU"
                );
            }
            Cpu::new(
                InstructionSet::choose()?,
                threads.unwrap_or(cores).min(cores),
            )
        };
        let ranks = self
            .tensor_parallel_size
            .map(usize::from)
            .or((!self.sharded).then_some(1));
        let (device, reason) = Device::open(self.device, ranks, cpu)?;
        tracing::info!(
            "using the {}, as {reason}",
            if device.is_gpu() { "GPU" } else { "CPU" }
        );
        Ok(device)
    }
}
