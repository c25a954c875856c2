//! What each of vLLM's flags means here, apart from those that are also our own.

use super::meaning::Meaning::{
    Idle, IdleKeys, IdleList, IdleSwitch, Only, Opposite, Ours, Quantization, Refused,
    RefusedSwitch,
};
use super::meaning::{
    ADAPTERS, ALWAYS, Aliases, CACHES, GRAMMARS, GRAPHS, LOADING, LOG, NATIVE, NO_SWAP,
    ONE_PROCESS, PICTURES, QUIET, REPLICAS, ROUTES, SCHEDULING, SHUTDOWN, SIZES, SPECULATION,
    TELEMETRY,
};

/// vLLM takes the last two only if they are the type of the model, so they all mean that.
pub const KV_CACHE_TYPES: &[&str] = &["auto", "bfloat16", "float16"];

/// The flags of `serve` and `run-batch` in vLLM 0.36.
pub const CURRENT: &[Aliases] = &[
    ("quantization", Quantization),
    ("uvicorn-log-level", Ours("log-level")),
    ("device-memory-utilization", Ours("gpu-memory-utilization")),
    (
        "enable-prefix-caching",
        Opposite("no-enable-prefix-caching"),
    ),
    (
        "structured-outputs-config",
        IdleKeys(&["backend"], GRAMMARS),
    ),
    ("pipeline-parallel-size nnodes", Only(&["1"])),
    ("node-rank ssl-cert-reqs", Only(&["0"])),
    ("config-format", Only(&["auto", "hf", "mistral"])),
    (
        "load-format",
        Only(&["auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "npcache", "pt", "mistral"]),
    ),
    ("kv-cache-dtype", Only(KV_CACHE_TYPES)),
    (
        "mamba-cache-dtype mamba-ssm-cache-dtype",
        Only(&["auto", "float32"]),
    ),
    ("model-class-overrides", Only(&["{}"])),
    ("logprobs-mode", Only(&["raw_logprobs"])),
    ("response-role", Only(&["assistant"])),
    ("tool-strict-level", Only(&["auto"])),
    ("video-pruning-rate", Only(&["0", "0.0"])),
    ("allowed-methods allowed-headers", Only(&[r#"["*"]"#, "*"])),
    (
        "checkpoint-prepare-on-startup disable-sliding-window enable-force-include-usage enable-mm-embeds
         enable-prompt-embeds enable-prompt-token-ids enable-return-routed-experts enable-scale-out
         enable-ssl-refresh enable-trace-replay exclude-tools-when-tool-choice-none grpc
         headless interleave-mm-strings mm-encoder-only return-sampling-mask return-tokens-as-token-ids
         skip-tokenizer-init tokens-only",
        RefusedSwitch,
    ),
    (
        "aux-output-config default-mm-loras device-ids diffusion-config ec-transfer-config grpc-port
         headless-client-handshake-address hf-config-path io-processor-plugin kv-transfer-config logits-processors
         masked-token-ids middleware mm-encoder-attn-dtype mm-tensor-refs-config
         quantization-config reasoning-config reasoning-effort-map reasoning-parser-plugin
         ssl-ciphers tool-parser-plugin tool-server uds watermark-config weight-transfer-config worker-extension-cls",
        Refused,
    ),
    (
        "enable-auto-tool-choice enable-chunked-prefill enable-prompt-tokens-details enable-tower-connector-lora
         kv-sharing-fast-prefill",
        IdleSwitch(ALWAYS),
    ),
    ("trust-request-mm-kwargs", IdleSwitch(SIZES)),
    (
        "allow-deprecated-quantization trust-remote-code",
        IdleSwitch(NATIVE),
    ),
    ("code-revision model-impl", Idle(NATIVE)),
    (
        "spec-method spec-model spec-tokens speculative-config",
        Idle(SPECULATION),
    ),
    (
        "endpoint-plugin-stop-timeout shutdown-timeout",
        Idle(SHUTDOWN),
    ),
    (
        "disable-uvicorn-access-log enable-log-deltas enable-log-outputs enable-log-requests",
        IdleSwitch(QUIET),
    ),
    ("disable-access-log-for-endpoints max-log-len", Idle(QUIET)),
    (
        "ec-events-config kv-events-config otlp-traces-endpoint",
        Idle(TELEMETRY),
    ),
    ("collect-detailed-traces", IdleList(TELEMETRY)),
    (
        "enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras fully-sharded-loras
         specialize-active-lora",
        IdleSwitch(ADAPTERS),
    ),
    (
        "lora-dtype lora-split-k-reduction max-cpu-loras max-expert-lora-rank max-lora-cls-labels",
        Idle(ADAPTERS),
    ),
    ("lora-target-modules", IdleList(ADAPTERS)),
    (
        "aggregate-engine-logging cudagraph-metrics enable-layerwise-nvtx-tracing enable-logging-iteration-details
         enable-metrics enable-mfu-metrics enable-per-request-metrics enable-server-load-tracking jit-monitor-verbose
         kv-cache-metrics log-error-stack ray-workers-use-nsight use-tqdm-on-load",
        IdleSwitch(LOG),
    ),
    (
        "custom-histogram-buckets jit-monitor-mode kv-cache-metrics-sample logging-config
         per-request-spec-decode-metrics profiler-config show-hidden-metrics-for-version watchdog-config",
        Idle(LOG),
    ),
    (
        "enable-cumem-allocator enable-nccl-comm-suspend enable-sleep-mode sleep-mode-offload-cudagraph",
        IdleSwitch(NO_SWAP),
    ),
    (
        "cpu-offload-gb kv-offloading-backend kv-offloading-size offload-backend offload-group-size
         offload-num-in-group offload-prefetch-step sleep-mode-backend",
        Idle(NO_SWAP),
    ),
    (
        "cpu-offload-params offload-params sleep-preserve-parameter-names",
        IdleList(NO_SWAP),
    ),
    (
        "release-weight-page-cache shuffle-safetensors-files",
        IdleSwitch(LOADING),
    ),
    (
        "max-parallel-loading-workers model-loader-extra-config model-share-config pt-load-map-location
         safetensors-load-strategy safetensors-prefetch-block-size safetensors-prefetch-num-threads",
        Idle(LOADING),
    ),
    ("ignore-patterns", IdleList(LOADING)),
    (
        "data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb dcp-q-replicate
         disable-nccl-for-dp-synchronization enable-batch-sharded-sampling enable-dbo enable-elastic-ep
         enable-ep-weight-filter enable-eplb enable-expert-parallel enable-hc-sp",
        IdleSwitch(REPLICAS),
    ),
    (
        "all2all-backend all2all-timeout-seconds cp-kv-cache-interleave-size data-parallel-address
         data-parallel-backend data-parallel-coordinator-startup-timeout-seconds data-parallel-rank
         data-parallel-rpc-port data-parallel-size data-parallel-size-local data-parallel-start-rank
         data-parallel-supervisor-port dbo-decode-token-threshold dbo-prefill-token-threshold dbo-schedule
         dcp-comm-backend dcp-kv-cache-interleave-size decode-context-parallel-size
         dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s
         dp-sync-interval elastic-ep-max-dp-size eplb-config expert-placement-strategy mm-encoder-tp-mode
         pp-microbatch-min-tokens prefill-context-parallel-size ubatch-size",
        Idle(REPLICAS),
    ),
    (
        "enable-fault-tolerance enable-shm-tensor-arena fail-on-environ-validation numa-bind",
        IdleSwitch(ONE_PROCESS),
    ),
    (
        "api-server-count cpu-distributed-timeout-seconds distributed-executor-backend distributed-timeout-seconds
         fault-tolerance-config master-addr master-port renderer-num-workers worker-cls",
        Idle(ONE_PROCESS),
    ),
    ("numa-bind-cpus numa-bind-nodes", IdleList(ONE_PROCESS)),
    (
        "disable-chunked-mm-input mm-device-do-normalize mm-encoder-fp8-scale-save-every-wrap skip-mm-profiling",
        IdleSwitch(PICTURES),
    ),
    (
        "mm-encoder-attn-backend mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin
         mm-encoder-fp8-scale-save-path mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-cache-gb
         mm-processor-cache-type mm-processor-device mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb
         mm-tensor-ipc video-pruning-method",
        Idle(PICTURES),
    ),
    (
        "disable-hybrid-kv-cache-manager enable-extensible-kv-cache enable-mamba-shared-prefix-checkpoint
         swa-bounded-replay",
        IdleSwitch(CACHES),
    ),
    (
        "block-size ec-manager-config encoder-cache-size engram-config kv-cache-memory-bytes mamba-block-size
         num-gpu-blocks-override prefix-cache-retention-interval prefix-caching-hash-algo prefix-match-unit",
        Idle(CACHES),
    ),
    ("kv-cache-dtype-skip-layers", IdleList(CACHES)),
    (
        "async-scheduling enable-prefill-hold long-prefill-token-threshold-adaptive scheduler-reserve-full-isl",
        IdleSwitch(SCHEDULING),
    ),
    (
        "async-scheduling-depth cache-aware-admission-threshold cache-aware-admission-window
         long-prefill-token-threshold max-async-kv-loads-per-step max-inflight max-num-active-seqs
         max-num-inflight-kv-loads max-num-queued-tokens max-num-scheduled-tokens prefill-hold-max-wait
         prefill-hold-ttft-weight prefill-schedule-interval scheduler-cls scheduling-policy stream-interval watermark",
        Idle(SCHEDULING),
    ),
    (
        "disable-custom-all-reduce enable-flash-late-interaction enable-flashinfer-autotune
         enable-mamba-cache-stochastic-rounding enforce-eager monokernel use-fp64-gumbel use-replayssm",
        IdleSwitch(GRAPHS),
    ),
    (
        "additional-config attention-backend attention-config compilation-config gdn-prefill-backend ir-op-priority
         kda-decode-backend kda-prefill-backend kernel-config linear-backend mamba-backend mamba-cache-philox-rounds
         mamba-prefill-backend mamba-ssu-algorithm max-cudagraph-capture-size moe-backend optimization-level
         performance-mode replayssm-buffer-len sparse-indexer-topk-backend",
        Idle(GRAPHS),
    ),
    ("cudagraph-capture-sizes", IdleList(GRAPHS)),
    (
        "allow-credentials cohere-is-reasoning-model disable-fastapi-docs enable-offline-docs
         enable-request-id-headers enable-tokenizer-info-endpoint",
        IdleSwitch(ROUTES),
    ),
    (
        "anthropic-disabled-thinking-effort cohere-format fingerprint-mode fingerprint-value h11-max-header-count
         h11-max-incomplete-event-size max-tokenize-tokens output-tmp-dir sse-keep-alive-interval ssl-ca-certs url",
        Idle(ROUTES),
    ),
];

/// Flags that vLLM has dropped, and that launch lines still have. They make no abbreviation ambiguous.
pub const FORMER: &[Aliases] = &[
    ("override-pooler-config", Ours("pooler-config")),
    ("calculate-kv-scales enable-reasoning", RefusedSwitch),
    ("rope-theta", Refused),
    ("disable-cascade-attn", IdleSwitch(GRAPHS)),
    ("max-seq-len-to-capture", Idle(GRAPHS)),
    ("cuda-graph-sizes", IdleList(GRAPHS)),
    ("swap-space", Idle(NO_SWAP)),
    ("mamba-cache-mode", Idle(CACHES)),
    ("disable-mm-preprocessor-cache", IdleSwitch(PICTURES)),
    (
        "disable-async-output-proc use-v2-block-manager",
        IdleSwitch(SCHEDULING),
    ),
    (
        "max-long-partial-prefills max-num-partial-prefills num-scheduler-steps preemption-mode",
        Idle(SCHEDULING),
    ),
    (
        "disable-frontend-multiprocessing worker-use-ray",
        IdleSwitch(ONE_PROCESS),
    ),
    ("tokenizer-pool-size", Idle(ONE_PROCESS)),
    (
        "num-speculative-tokens speculative-max-model-len speculative-model",
        Idle(SPECULATION),
    ),
    ("guided-decoding-backend", Idle(GRAMMARS)),
    ("disable-log-requests", IdleSwitch(QUIET)),
];

pub const SHORT: &[(&str, &str)] = &[
    ("-O", "optimization-level"),
    ("-asc", "api-server-count"),
    ("-i", "input-file"),
    ("-o", "output-file"),
    ("-q", "quantization"),
    ("-pp", "pipeline-parallel-size"),
    ("-n", "nnodes"),
    ("-r", "node-rank"),
    ("-tp", "tensor-parallel-size"),
    ("-dcp", "decode-context-parallel-size"),
    ("-pcp", "prefill-context-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-dpn", "data-parallel-rank"),
    ("-dpr", "data-parallel-start-rank"),
    ("-dpl", "data-parallel-size-local"),
    ("-dpa", "data-parallel-address"),
    ("-dpp", "data-parallel-rpc-port"),
    ("-dpb", "data-parallel-backend"),
    ("-dph", "data-parallel-hybrid-lb"),
    ("-dpe", "data-parallel-external-lb"),
    ("-dpm", "data-parallel-multi-port-external-lb"),
    ("-ep", "enable-expert-parallel"),
    ("-sc", "speculative-config"),
    ("-dc", "diffusion-config"),
    ("-cc", "compilation-config"),
    ("-ac", "attention-config"),
];
