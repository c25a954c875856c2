//! How an engine is set up.

use tapetum_kernels::DType;

use crate::prompt::PromptLimits;

#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// Unset, it follows the weights.
    pub dtype: Option<DType>,
    /// The checkpoint's own method, or what to make of an ordinary one.
    pub quantization: Option<String>,
    /// Tokens of a prompt and its answer together. Unset, it is the model's own, or as many as the KV cache holds.
    pub context: Option<usize>,
    pub limits: PromptLimits,
    /// Bytes that the model may take, if that is less than what is free.
    pub memory: Option<usize>,
    /// Of each card's whole memory.
    pub gpu_memory_share: f64,
    /// What the bodies of waiting requests may take.
    pub request_bytes: usize,
    pub step_tokens: Option<usize>,
    pub sequences: usize,
    /// The KV cache's size.
    pub cache_tokens: Option<usize>,
    pub feature_cache_bytes: Option<usize>,
    /// Turns on both the prefix cache and the feature cache.
    pub caching: bool,
    /// Unset, it is on wherever speculative tokens cannot change an answer.
    pub speculation: Option<bool>,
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
            speculation: None,
        }
    }
}
