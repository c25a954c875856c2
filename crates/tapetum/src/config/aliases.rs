//! The flags of TGI and LocalAI, and the look-up of any other server's flag.
//!
//! To take another flag, add its name to its server's list. A flag that has the same name and meaning as one of ours
//! needs that only if it is TGI's, because that makes it a variable too.

use super::meaning::Meaning::{
    self, Address, Hostname, Idle, IdleSwitch, Keys, Only, Ours, Quantization, Refused,
    RefusedSwitch,
};
use super::meaning::{
    ALWAYS, Aliases, GRAPHS, NATIVE, ONE_PROCESS, SCHEDULING, SHUTDOWN, SPECULATION, TELEMETRY,
};
use super::vllm;

/// Each of these is also a variable, in capitals.
pub const TGI: &[Aliases] = &[
    ("model-id", Ours("model")),
    ("revision", Ours("revision")),
    ("hostname", Hostname),
    ("port", Ours("port")),
    ("max-total-tokens", Ours("max-model-len")),
    ("max-input-length", Ours("max-input-tokens")),
    ("max-input-tokens", Ours("max-input-tokens")),
    ("max-batch-prefill-tokens", Ours("max-num-batched-tokens")),
    ("max-batch-size", Ours("max-num-seqs")),
    ("max-batch-total-tokens", Ours("max-batch-total-tokens")),
    ("max-concurrent-requests", Ours("max-concurrent-requests")),
    ("max-best-of", Ours("max-best-of")),
    ("max-stop-sequences", Ours("max-stop-sequences")),
    ("max-top-n-tokens", Ours("max-logprobs")),
    ("max-client-batch-size", Ours("max-client-batch-size")),
    ("payload-limit", Ours("max-body-bytes")),
    ("disable-grammar-support", Ours("disable-grammar-support")),
    ("api-key", Ours("api-key")),
    ("cors-allow-origin", Ours("allowed-origins")),
    ("huggingface-hub-cache", Ours("download-dir")),
    ("weights-cache-override", Ours("download-dir")),
    ("json-output", Ours("json-output")),
    ("dtype", Ours("dtype")),
    ("quantize", Quantization),
    ("kv-cache-dtype", Only(vllm::KV_CACHE_TYPES)),
    ("tokenizer-config-path", Refused),
    ("sharded", Ours("sharded")),
    ("num-shard", Ours("tensor-parallel-size")),
    ("rope-scaling", Refused),
    ("rope-factor", Refused),
    ("lora-adapters", Ours("lora-adapters")),
    ("watermark-gamma", Refused),
    ("watermark-delta", Refused),
    ("ngrok", RefusedSwitch),
    ("ngrok-authtoken", Refused),
    ("ngrok-edge", Refused),
    ("cuda-memory-fraction", Ours("gpu-memory-utilization")),
    ("cuda-graphs", Idle(GRAPHS)),
    ("disable-custom-kernels", IdleSwitch(GRAPHS)),
    ("trust-remote-code", IdleSwitch(NATIVE)),
    ("enable-prefill-logprobs", IdleSwitch(ALWAYS)),
    ("speculate", Idle(SPECULATION)),
    ("validation-workers", Idle(SCHEDULING)),
    ("waiting-served-ratio", Idle(SCHEDULING)),
    ("max-waiting-tokens", Idle(SCHEDULING)),
    ("shard-uds-path", Idle(ONE_PROCESS)),
    ("master-addr", Idle(ONE_PROCESS)),
    ("master-port", Idle(ONE_PROCESS)),
    (
        "prometheus-port",
        Idle("/metrics is on the server's own port"),
    ),
    ("graceful-termination-timeout", Idle(SHUTDOWN)),
    ("otlp-endpoint", Idle(TELEMETRY)),
    ("otlp-service-name", Idle(TELEMETRY)),
    ("usage-stats", Idle(TELEMETRY)),
];

/// TGI reads no variable for these.
const TGI_FLAGS_ONLY: &[Aliases] = &[("env", IdleSwitch("the log names the device"))];

const LOCALAI: &[Aliases] = &[
    ("address", Address),
    ("models-config-file", Ours("config-file")),
    ("context-size", Ours("max-model-len")),
    ("api-keys", Keys),
    ("cors-allow-origins", Ours("allowed-origins")),
    (
        "cors",
        IdleSwitch("only the origins that --allowed-origins names may call"),
    ),
    ("f16", IdleSwitch("weights keep their 16 bits")),
    ("debug", IdleSwitch("--log-level sets the log")),
];

const TGI_SHORT: &[(&str, &str)] = &[("-p", "port")];

/// These flags are also variables, with or without `LOCALAI_` in front, when no single model is given.
pub const LOCALAI_VARIABLES: &[&str] = &[
    "models-path",
    "config-file",
    "address",
    "threads",
    "context-size",
];

/// Gives each name in a list with its meaning.
pub fn each(list: &'static [Aliases]) -> impl Iterator<Item = (&'static str, Meaning)> {
    list.iter()
        .flat_map(|&(names, meaning)| names.split_whitespace().map(move |name| (name, meaning)))
}

pub fn all() -> impl Iterator<Item = (&'static str, Meaning)> {
    [vllm::CURRENT, vllm::FORMER, TGI, TGI_FLAGS_ONLY, LOCALAI]
        .into_iter()
        .flat_map(each)
}

pub fn meaning(name: &str) -> Option<Meaning> {
    all()
        .find(|&(alias, _)| alias == name)
        .map(|(_, meaning)| meaning)
}

/// The name of our flag that `name` is another name for, or else `name` itself.
pub fn our_name(name: &str) -> &str {
    match meaning(name) {
        Some(Ours(ours)) => ours,
        Some(Keys) => "api-key",
        Some(Quantization) => "quantization",
        _ => name,
    }
}

/// The long name of a short flag, such as `-tp`.
pub fn long_name(short: &str) -> Option<&'static str> {
    vllm::SHORT
        .iter()
        .chain(TGI_SHORT)
        .find(|(name, _)| *name == short)
        .map(|(_, long)| *long)
}
