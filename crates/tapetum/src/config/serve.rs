//! The flags of `tapetum serve`, which `batch` and the Python and Rust APIs take too.
//!
//! [`Config`] holds their values once every source has been merged. The comment on a field is its line in `--help`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, value_parser};
use serde_json::{Map, Value};
use tapetum_models::chat::CallFormat;
use tracing::level_filters::LevelFilter;

use super::adapters::AdapterFlags;
use super::flags::{EngineFlags, FileFlags, PictureFlags};
use super::generation::GenerationOverrides;
use super::group::flags;
use super::values::{self, ContentChoice, ReasoningChoice};
use crate::server::Dialect;

flags! {
    pub struct Config {
        /// A hub name or a folder
        #[arg(value_name = "MODEL")]
        pub positional_model: Option<String> => values::text(),
        /// The same, as a flag
        #[arg(long, conflicts_with = "positional_model")]
        pub model: Option<String> => values::text(),
        /// The names that requests may use [default: MODEL]
        #[arg(long, value_name = "NAME", num_args = 1..)]
        pub served_model_name: Vec<String> => values::text(),
        /// A folder of LocalAI model files; each model is loaded on first use
        #[arg(long, value_name = "FOLDER")]
        pub models_path: Option<PathBuf> => values::path(),
        /// One LocalAI model file
        #[arg(long, value_name = "FILE")]
        pub config_file: Option<PathBuf> => values::path(),
        /// A YAML file of flags, which the command line overrides
        #[arg(long, value_name = "FILE")]
        pub config: Option<PathBuf> => values::path(),
    }
    groups {
        pub server: ServerFlags,
        pub limits: LimitFlags,
        pub pictures: PictureFlags,
        pub engine: EngineFlags,
        pub files: FileFlags,
        pub adapters: AdapterFlags,
    }
}

flags! {
    #[command(next_help_heading = "Server")]
    pub struct ServerFlags {
        /// The address to listen on; 0.0.0.0 is every interface
        #[arg(long, default_value = "127.0.0.1", env = "TAPETUM_HOST")]
        pub host: String => values::text(),
        /// [default: 8000; 3000 for TGI; 8080 for LocalAI]
        #[arg(long)]
        pub port: Option<u16> => value_parser!(u16),
        /// Serve HTTPS with this PEM file: the certificate, and then its chain
        #[arg(long, value_name = "FILE")]
        pub ssl_certfile: Option<PathBuf> => values::path(),
        /// The certificate's private key, as PEM [default: the one in --ssl-certfile]
        #[arg(long, value_name = "FILE")]
        pub ssl_keyfile: Option<PathBuf> => values::path(),
        /// The path under which a proxy shows the server; routes answer with it and without it
        #[arg(long, value_name = "PATH")]
        pub root_path: Option<String> => values::root_path,
        /// Whose defaults and errors the shared routes follow
        #[arg(long, default_value = "vllm")]
        pub dialect: Dialect => value_parser!(Dialect),
        /// Keys that requests must send, as a bearer token or in x-api-key
        #[arg(long, value_name = "KEY", num_args = 1..)]
        pub api_key: Vec<String> => values::text(),
        /// Origins whose pages may call the server; * is any [default: only its own]
        #[arg(long, value_name = "ORIGIN", num_args = 1..)]
        pub allowed_origins: Vec<String> => values::text(),
        /// Names that the server answers to, beside localhost and addresses [default: any, with a key or off loopback]
        #[arg(long, value_name = "HOST", num_args = 1..)]
        pub allowed_hosts: Vec<String> => values::text(),
        /// Do not serve the playground
        #[arg(long)]
        pub disable_webui: bool => values::boolean(),
        /// Do not serve /metrics
        #[arg(long)]
        pub disable_metrics_endpoint: bool => values::boolean(),
        /// The only hosts that picture URLs may name, private ones included [default: any public host]
        #[arg(long, value_name = "HOST", num_args = 1..)]
        pub allowed_media_domains: Vec<String> => values::text(),
        /// Whether a picture's URL may redirect
        #[arg(long, value_name = "BOOL", default_value = "true", env = "VLLM_MEDIA_URL_ALLOW_REDIRECTS")]
        #[arg(action = ArgAction::Set, hide_possible_values = true)]
        pub media_url_allow_redirects: bool => values::boolean(),
        /// The folder that file:// pictures may come from
        #[arg(long, value_name = "FOLDER")]
        pub allowed_local_media_path: Option<PathBuf> => values::path(),
        /// Let a request bring its own chat template
        #[arg(long)]
        pub trust_request_chat_template: bool => values::boolean(),
        /// Variables for the chat template, which a request overrides, such as {"enable_thinking": false}
        #[arg(long, value_name = "JSON")]
        pub default_chat_template_kwargs: Option<Map<String, Value>> => values::json_object,
        /// How the chat template is given a message's content: auto, string or openai (a list of parts)
        #[arg(long, value_name = "FORMAT", default_value = "auto")]
        pub chat_template_content_format: ContentChoice => values::content_format,
        /// Sampling defaults that come before any others, such as {"temperature": 0.2}
        #[arg(long, value_name = "JSON")]
        pub override_generation_config: Option<GenerationOverrides> => GenerationOverrides::parse,
        /// Refuse structured output
        #[arg(long)]
        pub disable_grammar_support: bool => values::boolean(),
        /// How the model writes tool calls [default: found from the checkpoint]
        #[arg(long, value_name = "FORMAT")]
        pub tool_call_parser: Option<&'static CallFormat> => values::call_format(),
        /// How the model marks its reasoning; auto finds it from the checkpoint
        #[arg(long, value_name = "FORMAT", default_value = "auto")]
        pub reasoning_parser: ReasoningChoice => values::reasoning_format(),
        /// Seeds the requests that bring no seed
        #[arg(long)]
        pub seed: Option<u64> => value_parser!(u64),
        /// error, warning, info, debug or trace [default: info]
        #[arg(long, value_name = "LEVEL")]
        pub log_level: Option<LevelFilter> => values::log_level,
        /// Log JSON, one object a line
        #[arg(long)]
        pub json_output: bool => values::boolean(),
        /// Do not log a line for each answer
        #[arg(long)]
        pub disable_log_stats: bool => values::boolean(),
    }
}

flags! {
    #[command(next_help_heading = "Limits")]
    pub struct LimitFlags {
        /// Requests past this many are refused at once [default: 1024; 128 for TGI]
        #[arg(long, value_name = "COUNT")]
        pub max_concurrent_requests: Option<usize> => values::count,
        /// The same limit, counted on top of --max-num-seqs
        #[arg(long, value_name = "COUNT", conflicts_with = "max_concurrent_requests")]
        pub max_num_queued_reqs: Option<u32> => value_parser!(u32),
        /// A request's body, and also all the pictures that it has fetched
        #[arg(long, value_name = "BYTES", default_value = "64M")]
        pub max_body_bytes: usize => values::count,
        /// The bodies and encoded pictures of all waiting requests [default: 4G, or a quarter of the free memory]
        #[arg(long, value_name = "BYTES")]
        pub max_waiting_bytes: Option<usize> => values::count,
        /// The time to send headers, to send a body, and to read more of a reply
        #[arg(long, value_name = "SECONDS", default_value = "120")]
        pub body_timeout: Duration => values::seconds,
        /// The time to fetch one picture
        #[arg(long, value_name = "SECONDS", default_value = "5", env = "VLLM_IMAGE_FETCH_TIMEOUT")]
        pub image_fetch_timeout: Duration => values::seconds,
        /// How deeply a body, and so a schema, may nest
        #[arg(long, value_name = "LEVELS", default_value_t = 64)]
        pub max_json_depth: u8 => value_parser!(u8).range(8..=127),
        /// `n`, `best_of` and beams
        #[arg(long, value_name = "COUNT", default_value = "128")]
        pub max_best_of: usize => values::count,
        /// Prompts in one completions request, and inputs to embed or score [default: 256, and 2048]
        #[arg(long, value_name = "COUNT")]
        pub max_client_batch_size: Option<usize> => values::count,
        /// Stop texts in a request
        #[arg(long, value_name = "COUNT", default_value_t = 32)]
        pub max_stop_sequences: u16 => value_parser!(u16),
        /// Likeliest tokens to report at each position
        #[arg(long, value_name = "COUNT", default_value_t = 20)]
        pub max_logprobs: u32 => value_parser!(u32),
    }
}
