//! The flags of TGI, vLLM and LocalAI, and what each means here.
//!
//! To take another flag, add one line to its server's list. A flag that has the same name and meaning as one of ours
//! needs a line only if it is TGI's, because that makes it a variable too.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// It is our flag of this name.
    Ours(&'static str),
    /// It is a switch that turns off our switch of this name.
    Opposite(&'static str),
    /// It is a switch that changes nothing here, for this reason.
    IdleSwitch(&'static str),
    /// It takes a value, and changes nothing here, for this reason.
    Idle(&'static str),
    /// It would change results. Only these values, which ask for what we do anyway, are accepted.
    Only(&'static [&'static str]),
    /// It is `--quantization`, and a method that is not implemented is refused under the name that was typed.
    Quantization,
    /// It is `--api-key`, with commas between the keys.
    Keys,
    /// It is `--host`, where anything but an IP address or `localhost` means every interface.
    Hostname,
    /// It is `--host` and `--port`, written as `host:port`, or as `:port` for every interface.
    Address,
}

use Meaning::{Address, Hostname, Idle, IdleSwitch, Keys, Only, Opposite, Ours, Quantization};

type Alias = (&'static str, Meaning);

const ALWAYS: &str = "that is always on";
const GRAPHS: &str = "kernels and graphs need no tuning";
const NO_SWAP: &str = "nothing is moved between a card and the host to make room";
const NATIVE: &str = "models run natively, and no code in a checkpoint is ever run";
const ONE_PROCESS: &str = "the server is one process";
const SCHEDULING: &str = "the scheduler needs no tuning";
const SPECULATION: &str = "speculative tokens come from the prompt (see --no-speculation)";
const TELEMETRY: &str = "nothing is sent anywhere";
const QUIET: &str = "requests' contents are never logged";

/// Each of these is also a variable, in capitals.
pub const TGI: &[Alias] = &[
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
    ("kv-cache-dtype", Only(&["auto"])),
    ("tokenizer-config-path", Only(&[])),
    ("sharded", Ours("sharded")),
    ("num-shard", Ours("tensor-parallel-size")),
    ("rope-scaling", Only(&[])),
    ("rope-factor", Only(&[])),
    ("lora-adapters", Only(&[])),
    ("watermark-gamma", Only(&[])),
    ("watermark-delta", Only(&[])),
    ("ngrok", Only(&["false"])),
    ("ngrok-authtoken", Only(&[])),
    ("ngrok-edge", Only(&[])),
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
    (
        "graceful-termination-timeout",
        Idle("running requests finish, until a second signal"),
    ),
    ("otlp-endpoint", Idle(TELEMETRY)),
    ("otlp-service-name", Idle(TELEMETRY)),
    ("usage-stats", Idle(TELEMETRY)),
];

/// TGI reads no variable for these.
const TGI_FLAGS_ONLY: &[Alias] = &[("env", IdleSwitch("the log names the device"))];

const VLLM: &[Alias] = &[
    ("quantization", Quantization),
    ("uvicorn-log-level", Ours("log-level")),
    ("pipeline-parallel-size", Only(&["1"])),
    ("data-parallel-size", Only(&["1"])),
    ("task", Only(&["auto", "generate"])),
    (
        "load-format",
        Only(&["auto", "safetensors", "pt", "mistral"]),
    ),
    ("config-format", Only(&["auto", "hf", "mistral"])),
    ("chat-template-content-format", Only(&["auto"])),
    ("reasoning-parser", Only(&[])),
    ("hf-overrides", Only(&["{}"])),
    ("override-generation-config", Only(&["{}"])),
    ("enable-lora", Only(&["false"])),
    ("lora-modules", Only(&[])),
    ("ssl-keyfile", Only(&[])),
    ("ssl-certfile", Only(&[])),
    ("ssl-ca-certs", Only(&[])),
    ("ssl-cert-reqs", Only(&["0"])),
    ("enforce-eager", IdleSwitch(GRAPHS)),
    ("max-seq-len-to-capture", Idle(GRAPHS)),
    ("disable-custom-all-reduce", IdleSwitch(GRAPHS)),
    ("swap-space", Idle(NO_SWAP)),
    ("cpu-offload-gb", Idle(NO_SWAP)),
    ("block-size", Idle(SCHEDULING)),
    ("num-scheduler-steps", Idle(SCHEDULING)),
    ("distributed-executor-backend", Idle(ONE_PROCESS)),
    ("worker-use-ray", IdleSwitch(ONE_PROCESS)),
    ("tokenizer-pool-size", Idle(ONE_PROCESS)),
    ("disable-frontend-multiprocessing", IdleSwitch(ONE_PROCESS)),
    ("speculative-config", Idle(SPECULATION)),
    ("speculative-max-model-len", Idle(SPECULATION)),
    (
        "guided-decoding-backend",
        Idle("there is one grammar engine"),
    ),
    ("enable-chunked-prefill", IdleSwitch(ALWAYS)),
    (
        "enable-prefix-caching",
        Opposite("no-enable-prefix-caching"),
    ),
    ("enable-auto-tool-choice", IdleSwitch(ALWAYS)),
    ("enable-prompt-tokens-details", IdleSwitch(ALWAYS)),
    (
        "trust-request-mm-kwargs",
        IdleSwitch("size settings are always accepted, within the limits"),
    ),
    ("disable-log-requests", IdleSwitch(QUIET)),
    ("enable-log-requests", IdleSwitch(QUIET)),
    ("disable-uvicorn-access-log", IdleSwitch(QUIET)),
];

const LOCALAI: &[Alias] = &[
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
    ("debug", IdleSwitch("see --log-level")),
];

const SHORT: &[(&str, &str)] = &[
    ("-tp", "tensor-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-q", "quantization"),
    ("-p", "port"),
    ("-i", "input-file"),
    ("-o", "output-file"),
];

/// These flags are also variables, with or without `LOCALAI_` in front, when no single model is given.
pub const LOCALAI_VARIABLES: &[&str] = &[
    "models-path",
    "config-file",
    "address",
    "threads",
    "context-size",
];

pub fn all() -> impl Iterator<Item = &'static Alias> {
    [TGI, TGI_FLAGS_ONLY, VLLM, LOCALAI].into_iter().flatten()
}

pub fn meaning(name: &str) -> Option<Meaning> {
    all()
        .find(|(alias, _)| *alias == name)
        .map(|(_, meaning)| *meaning)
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
    SHORT
        .iter()
        .find(|(name, _)| *name == short)
        .map(|(_, long)| *long)
}
