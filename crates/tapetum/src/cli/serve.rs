//! `tapetum serve`: from flags to the server's settings.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};
use tapetum_engine::{EngineOptions, available_bytes};
use tapetum_media::FetchPolicy;
use tracing::level_filters::LevelFilter;

use super::flags::{EngineFlags, FileFlags, PictureFlags};
use super::{model_files, values};
use crate::server::{self, Access, Dialect, Limits, Settings};
use crate::service::{self, ModelConfig, Models, ToolFormat};

#[derive(Args)]
pub struct ServeArgs {
    /// A hub name or a folder
    #[arg(value_name = "MODEL")]
    positional_model: Option<String>,
    /// The same, as a flag
    #[arg(long, conflicts_with = "positional_model")]
    model: Option<String>,
    /// The names that requests may use [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// A folder of LocalAI model files; each model is loaded on first use
    #[arg(long, value_name = "FOLDER")]
    models_path: Option<PathBuf>,
    /// One LocalAI model file
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// A YAML file of flags, which the command line overrides
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    pictures: PictureFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    files: FileFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Server")]
struct ServerFlags {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, default_value = "127.0.0.1", env = "TAPETUM_HOST")]
    host: String,
    /// [default: 8000; 3000 for TGI; 8080 for LocalAI]
    #[arg(long)]
    port: Option<u16>,
    /// Whose defaults and errors the shared routes follow
    #[arg(long, value_enum, default_value = "vllm")]
    dialect: Dialect,
    /// Keys that requests must send as a bearer token
    #[arg(long, value_name = "KEY", num_args = 1..)]
    api_key: Vec<String>,
    /// Origins whose pages may call the server; * is any [default: only its own]
    #[arg(long, value_name = "ORIGIN", num_args = 1..)]
    allowed_origins: Vec<String>,
    /// Names that the server answers to, beside localhost and addresses [default: any, with a key or off loopback]
    #[arg(long, value_name = "HOST", num_args = 1..)]
    allowed_hosts: Vec<String>,
    /// Do not serve the playground
    #[arg(long)]
    disable_webui: bool,
    /// Do not serve /metrics
    #[arg(long)]
    disable_metrics_endpoint: bool,
    /// The only hosts that picture URLs may name, private ones included [default: any public host]
    #[arg(long, value_name = "HOST", num_args = 1..)]
    allowed_media_domains: Vec<String>,
    /// Whether a picture's URL may redirect
    #[arg(
        long,
        value_name = "BOOL",
        default_value = "true",
        env = "VLLM_MEDIA_URL_ALLOW_REDIRECTS"
    )]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    media_url_allow_redirects: bool,
    /// The folder that file:// pictures may come from
    #[arg(long, value_name = "FOLDER")]
    allowed_local_media_path: Option<PathBuf>,
    /// Let a request bring its own chat template
    #[arg(long)]
    trust_request_chat_template: bool,
    /// Refuse structured output
    #[arg(long)]
    disable_grammar_support: bool,
    /// How the model writes tool calls [default: found from the checkpoint]
    #[arg(long, value_enum, value_name = "FORMAT")]
    tool_call_parser: Option<ToolFormat>,
    /// Seeds the requests that bring no seed
    #[arg(long)]
    seed: Option<u64>,
    /// error, warning, info, debug or trace [default: info]
    #[arg(long, value_name = "LEVEL", value_parser = values::log_level)]
    log_level: Option<LevelFilter>,
    /// Log JSON, one object a line
    #[arg(long)]
    json_output: bool,
    /// Do not log a line for each answer
    #[arg(long)]
    disable_log_stats: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
struct LimitFlags {
    /// Requests past this many are refused at once [default: 1024; 128 for TGI]
    #[arg(long, value_name = "COUNT", value_parser = values::count)]
    max_concurrent_requests: Option<usize>,
    /// The same limit, counted on top of --max-num-seqs
    #[arg(long, value_name = "COUNT", conflicts_with = "max_concurrent_requests")]
    max_num_queued_reqs: Option<u32>,
    /// A request's body, and also all the pictures that it has fetched
    #[arg(long, value_name = "BYTES", default_value = "64M", value_parser = values::count)]
    max_body_bytes: usize,
    /// The bodies and encoded pictures of all waiting requests [default: 4G, or a quarter of the free memory]
    #[arg(long, value_name = "BYTES", value_parser = values::count)]
    max_waiting_bytes: Option<usize>,
    /// The time to send headers, and again a body
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = values::seconds)]
    body_timeout: Duration,
    /// The time to fetch one picture
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = values::seconds, env = "VLLM_IMAGE_FETCH_TIMEOUT")]
    image_fetch_timeout: Duration,
    /// How deeply a body, and so a schema, may nest
    #[arg(long, value_name = "LEVELS", default_value_t = 64, value_parser = clap::value_parser!(u8).range(8..=127))]
    max_json_depth: u8,
    /// `n`, `best_of` and beams
    #[arg(long, value_name = "COUNT", default_value = "128", value_parser = values::count)]
    max_best_of: usize,
    /// Prompts in one completions request
    #[arg(long, value_name = "COUNT", default_value = "256", value_parser = values::count)]
    max_client_batch_size: usize,
    /// Stop texts in a request
    #[arg(long, value_name = "COUNT", default_value_t = 32)]
    max_stop_sequences: u16,
    /// Likeliest tokens to report at each position
    #[arg(long, value_name = "COUNT", default_value_t = 20)]
    max_logprobs: u32,
}

const DEFAULT_WAITING_BYTES: usize = 4 << 30;

pub fn serve(arguments: &ServeArgs, notices: &[String]) -> Result<()> {
    arguments.start_log(LevelFilter::INFO, notices);
    let (settings, models) = arguments.configure(false)?;
    server::serve(settings, models)
}

/// Lifts what only guards a server against strangers.
fn trust(settings: &mut Settings) {
    const UNLIMITED: usize = u32::MAX as usize;
    settings.dialect = Dialect::Vllm;
    settings.access.keys.clear();
    settings.limits.body_bytes = settings.limits.body_bytes.max(UNLIMITED);

    let service = &mut settings.service;
    service.concurrent_requests = UNLIMITED;
    service.waiting_bytes = usize::MAX;
    service.trusts_templates = true;
    service.paces_fetches = true;

    let own = super::files::own_pictures();
    service.fetch.timeout = service.fetch.timeout.max(own.timeout);
    service.fetch.max_bytes = service.fetch.max_bytes.max(own.max_bytes);
    service.fetch.trusted = true;
}

impl ServeArgs {
    pub fn start_log(&self, default: LevelFilter, notices: &[String]) {
        super::logging::start(
            self.server.log_level.unwrap_or(default),
            self.server.json_output,
            notices,
        );
    }

    /// With `trusted`, the requests are the user's own, so what guards a server against strangers does not apply.
    pub fn configure(&self, trusted: bool) -> Result<(Settings, Models)> {
        let configs = self.model_configs()?;
        let mut settings = self.settings()?;
        let request_bytes = if trusted {
            0
        } else {
            settings.service.waiting_bytes
        };
        if trusted {
            trust(&mut settings);
        }
        let device = self
            .engine
            .device
            .open(configs.iter().filter_map(|config| config.threads).max())?;
        let (options, files) = (
            EngineOptions {
                request_bytes,
                ..self.engine.options(&self.pictures)
            },
            self.files.clone(),
        );
        Ok((
            settings,
            Models::new(
                configs,
                device,
                options,
                Box::new(move |source| files.read_spec(source)),
            )?,
        ))
    }

    fn single_model(&self) -> Option<&String> {
        self.positional_model.as_ref().or(self.model.as_ref())
    }

    fn model_configs(&self) -> Result<Vec<ModelConfig>> {
        let mut configs = Vec::new();
        if let Some(source) = self.single_model() {
            let names = if self.served_model_name.is_empty() {
                vec![source.clone()]
            } else {
                self.served_model_name.clone()
            };
            configs.push(ModelConfig {
                names,
                source: source.clone(),
                ..ModelConfig::default()
            });
        }
        configs.extend(model_files::read_configs(
            self.models_path.as_deref(),
            self.config_file.as_deref(),
        )?);
        ensure!(
            !configs.is_empty(),
            "no model is given; try: tapetum serve HuggingFaceTB/SmolVLM-256M-Instruct"
        );
        Ok(configs)
    }

    fn settings(&self) -> Result<Settings> {
        let (
            Self {
                server: flags,
                limits,
                ..
            },
            single,
        ) = (self, self.single_model());
        // One request of the largest size, as a body twice and then as pictures, must always find room.
        let waiting_bytes = limits
            .max_waiting_bytes
            .unwrap_or(DEFAULT_WAITING_BYTES.min(available_bytes() / 4))
            .max(3 * limits.max_body_bytes);
        if let Some(folder) = &flags.allowed_local_media_path {
            folder.read_dir().with_context(|| {
                format!(
                    "could not open --allowed-local-media-path {}",
                    folder.display()
                )
            })?;
        }
        let is_tgi = flags.dialect == Dialect::Tgi;
        let queued = limits
            .max_num_queued_reqs
            .map(|queued| queued as usize + self.engine.max_num_seqs);
        Ok(Settings {
            host: flags.host.clone(),
            port: flags.port.unwrap_or(if is_tgi {
                3000
            } else if single.is_none() {
                8080
            } else {
                8000
            }),
            dialect: flags.dialect,
            access: Access::new(
                flags.api_key.clone(),
                &values::list(&flags.allowed_origins),
                &values::list(&flags.allowed_hosts),
            )?,
            serves_playground: !flags.disable_webui,
            serves_metrics: !flags.disable_metrics_endpoint,
            service: service::Settings {
                limits: service::Limits {
                    json_depth: limits.max_json_depth.into(),
                    choices: limits.max_best_of,
                    prompts: limits.max_client_batch_size,
                    stop_texts: limits.max_stop_sequences.into(),
                    top_logprobs: limits.max_logprobs as usize,
                },
                concurrent_requests: limits
                    .max_concurrent_requests
                    .or(queued)
                    .unwrap_or(if is_tgi { 128 } else { 1024 }),
                waiting_bytes,
                fetch: FetchPolicy {
                    timeout: limits.image_fetch_timeout,
                    max_bytes: limits.max_body_bytes,
                    hosts: values::list(&flags.allowed_media_domains),
                    follows_redirects: flags.media_url_allow_redirects,
                    folder: flags.allowed_local_media_path.clone(),
                    trusted: false,
                },
                paces_fetches: false,
                pictures: self.pictures.options(),
                trusts_templates: flags.trust_request_chat_template,
                grammars: !flags.disable_grammar_support,
                tool_format: flags.tool_call_parser,
                seed: flags.seed,
                logs_answers: !flags.disable_log_stats,
                loads_at_start: single.is_some(),
            },
            limits: Limits {
                body_bytes: limits.max_body_bytes,
                body_timeout: limits.body_timeout,
            },
        })
    }
}
