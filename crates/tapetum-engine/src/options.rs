//! How an engine is set up.

use tapetum_kernels::DType;

use crate::adapters::AdapterOptions;
use crate::prompt::PromptLimits;

#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// By default, the data type follows that of the weights.
    pub dtype: Option<DType>,
    /// This names the checkpoint's own quantization, or one to apply to its weights as they load.
    pub quantization: Option<String>,
    /// The most tokens in a prompt and its answer together. By default, it is the model's own, or
    /// as many as the KV cache holds.
    pub context: Option<usize>,
    pub limits: PromptLimits,
    /// The bytes that the model may take, if that is less than what is free.
    pub memory: Option<usize>,
    /// The share of each card's whole memory that may be used.
    pub gpu_memory_share: f64,
    /// The bytes that the bodies of waiting requests may take.
    pub request_bytes: usize,
    /// The most tokens in one step. By default, it suits the device.
    pub step_tokens: Option<usize>,
    /// The most sequences that run at once.
    pub sequences: usize,
    /// The KV cache's size. By default, it follows from the free memory.
    pub cache_tokens: Option<usize>,
    pub feature_cache_bytes: Option<usize>,
    /// Whether the prefix cache and the feature cache are on.
    pub caching: bool,
    /// Whether each prompt comes only once, so that the caches would only grow. No prefix is then
    /// kept, and by default the features only of the latest tiles, among which blank ones recur.
    pub is_single_pass: bool,
    /// By default, speculation is on wherever speculative tokens cannot change an answer.
    pub speculation: Option<bool>,
    pub adapters: AdapterOptions,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            dtype: None,
            quantization: None,
            context: None,
            limits: PromptLimits::default(),
            memory: None,
            gpu_memory_share: 0.92,
            request_bytes: 0,
            step_tokens: None,
            sequences: 256,
            cache_tokens: None,
            feature_cache_bytes: None,
            caching: true,
            is_single_pass: false,
            speculation: None,
            adapters: AdapterOptions::default(),
        }
    }
}
