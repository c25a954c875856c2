//! Makes the server's settings, the service's settings and the models from a [`Config`].

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tapetum_engine::{EngineOptions, available_bytes};
use tapetum_media::FetchPolicy;

use super::serve::Config;
use super::{model_files, values};
use crate::server::{Access, Dialect, Limits, Settings, Tls};
use crate::service::{self, ModelConfig, Models, Refusals};

const DEFAULT_WAITING_BYTES: usize = 4 << 30;

impl Config {
    /// With `trusted`, the requests are the user's own, so what guards a server against strangers does not apply.
    pub fn configure(&self, trusted: bool) -> Result<(Settings, Models)> {
        self.configure_with(trusted, self.engine.options(&self.pictures))
    }

    /// For the user's own requests, of which none shares a picture with another.
    pub fn configure_single_pass(&self) -> Result<(Settings, Models)> {
        let mut options = self.engine.options(&self.pictures);
        options.is_single_pass = true;
        self.configure_with(true, options)
    }

    fn configure_with(
        &self,
        trusted: bool,
        mut options: EngineOptions,
    ) -> Result<(Settings, Models)> {
        let (model_configs, refusals) = self.model_configs()?;
        let mut settings = self.server_settings()?;
        options.adapters = self.adapters.options(trusted);
        if trusted {
            lift_guards(&mut settings);
        } else {
            let service = &settings.service;
            options.request_bytes = service.waiting_bytes.saturating_add(service.reply_bytes());
        }

        let threads = model_configs.iter().filter_map(|model| model.threads).max();
        let device = self.engine.device.open(threads)?;
        let files = self.files.clone();
        let read_spec = Box::new(move |source: &str| files.read_spec(source));
        let models = Models::new(model_configs, device, options, read_spec)?;
        Ok((settings, models.refusing(refusals)))
    }

    /// Whether the one model that is given pools. It reads only that model's small files.
    pub fn has_pooling_model(&self) -> Result<bool> {
        match self.single_model() {
            Some(model) => Ok(self.files.read_spec(model)?.pooling.is_some()),
            None => Ok(false),
        }
    }

    fn single_model(&self) -> Option<&String> {
        self.positional_model.as_ref().or(self.model.as_ref())
    }

    /// Also returns the errors for the names of models that are disabled, or whose files are bad.
    fn model_configs(&self) -> Result<(Vec<ModelConfig>, Refusals)> {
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
                adapters: self.adapters.listed(),
                ..ModelConfig::default()
            });
        } else {
            let has_no_adapters = self.adapters.listed().is_empty();
            ensure!(
                has_no_adapters,
                "adapters need their base to be named as MODEL"
            );
        }
        let folder = self.models_path.as_deref();
        let file = self.config_file.as_deref();
        let files = model_files::read(folder, file)?;
        if configs.is_empty()
            && let Some(searched) = file.or(folder)
        {
            files.check_has_model(searched)?;
        }
        for problem in &files.problems {
            tracing::error!("a model is left out: {problem}");
        }
        configs.extend(files.configs);
        ensure!(
            !configs.is_empty(),
            "no model is given; try: tapetum serve HuggingFaceTB/SmolVLM-256M-Instruct"
        );
        self.override_models(&mut configs);
        Ok((configs, files.refusals))
    }

    /// Applies the flags that are defaults for each model's requests.
    fn override_models(&self, configs: &mut [ModelConfig]) {
        let flags = &self.server;
        if let Some(overrides) = &flags.override_generation_config {
            let unread = &overrides.unread_keys;
            if !unread.is_empty() {
                tracing::warn!(
                    "in --override-generation-config, the keys {unread:?} have no effect, as in vLLM"
                );
            }
            for config in configs.iter_mut() {
                overrides.apply_to(config);
            }
        }
        for config in configs {
            config.formats.calls = flags.tool_call_parser;
            config.formats.reasoning = flags.reasoning_parser.0;
            let template = &mut config.template_overrides;
            template.variables.extend(
                flags
                    .default_chat_template_kwargs
                    .clone()
                    .unwrap_or_default(),
            );
            template.content_format = flags.chat_template_content_format.0;
        }
    }

    fn tls(&self) -> Result<Option<Tls>> {
        let key = self.server.ssl_keyfile.as_deref();
        let Some(certificates) = &self.server.ssl_certfile else {
            ensure!(key.is_none(), "--ssl-keyfile needs --ssl-certfile");
            return Ok(None);
        };
        Tls::read(certificates, key).map(Some)
    }

    fn server_settings(&self) -> Result<Settings> {
        let flags = &self.server;
        let service = self.service_settings()?;
        let origins = values::list(&flags.allowed_origins);
        let hosts = values::list(&flags.allowed_hosts);
        let mut access = Access::new(flags.api_key.clone(), &origins, &hosts)?;
        access.takes_bare_keys = self.single_model().is_none();
        Ok(Settings {
            host: flags.host.clone(),
            port: flags.port.unwrap_or(self.default_port()),
            dialect: flags.dialect,
            tls: self.tls()?,
            root_path: flags.root_path.clone().unwrap_or_default(),
            access,
            serves_playground: !flags.disable_webui,
            serves_metrics: !flags.disable_metrics_endpoint,
            service,
            limits: Limits {
                body_bytes: self.limits.max_body_bytes,
                body_timeout: self.limits.body_timeout,
            },
        })
    }

    /// Each server keeps its own default: TGI, LocalAI and vLLM, in this order.
    fn default_port(&self) -> u16 {
        if self.server.dialect == Dialect::Tgi {
            3000
        } else if self.single_model().is_none() {
            8080
        } else {
            8000
        }
    }

    fn request_limits(&self) -> service::Limits {
        let limits = &self.limits;
        service::Limits {
            json_depth: limits.max_json_depth.into(),
            choices: limits.max_best_of,
            prompts: limits.max_client_batch_size.unwrap_or(256),
            // This is the limit of OpenAI's API, to which clients cut their batches.
            pooled_inputs: limits.max_client_batch_size.unwrap_or(2048),
            stop_texts: limits.max_stop_sequences.into(),
            top_logprobs: limits.max_logprobs as usize,
        }
    }

    fn service_settings(&self) -> Result<service::Settings> {
        let flags = &self.server;
        Ok(service::Settings {
            limits: self.request_limits(),
            concurrent_requests: self.concurrent_requests(),
            waiting_bytes: self.waiting_bytes(),
            fetch: self.fetch_policy()?,
            paces_fetches: false,
            media: self.pictures.options(),
            trusts_templates: flags.trust_request_chat_template,
            grammars: !flags.disable_grammar_support,
            seed: flags.seed,
            logs_answers: !flags.disable_log_stats,
            loads_at_start: self.single_model().is_some(),
        })
    }

    fn concurrent_requests(&self) -> usize {
        if let Some(requests) = self.limits.max_concurrent_requests {
            requests
        } else if let Some(queued) = self.limits.max_num_queued_reqs {
            queued as usize + self.engine.max_num_seqs
        } else if self.server.dialect == Dialect::Tgi {
            128
        } else {
            1024
        }
    }

    fn waiting_bytes(&self) -> usize {
        let default = DEFAULT_WAITING_BYTES.min(available_bytes() / 4);
        // One request of the largest size must always find room. It is held as a body twice, and then as pictures.
        let least = 3 * self.limits.max_body_bytes;
        self.limits.max_waiting_bytes.unwrap_or(default).max(least)
    }

    fn fetch_policy(&self) -> Result<FetchPolicy> {
        let flags = &self.server;
        if let Some(folder) = &flags.allowed_local_media_path {
            let name = folder.display();
            folder
                .read_dir()
                .with_context(|| format!("could not open --allowed-local-media-path {name}"))?;
        }
        Ok(FetchPolicy {
            timeout: self.limits.image_fetch_timeout,
            max_bytes: self.limits.max_body_bytes,
            hosts: values::list(&flags.allowed_media_domains),
            follows_redirects: flags.media_url_allow_redirects,
            folder: flags.allowed_local_media_path.clone(),
            trusted: false,
        })
    }
}

/// How the user's own pictures are fetched: from any file or host, and with generous limits.
pub fn own_pictures() -> FetchPolicy {
    FetchPolicy {
        timeout: Duration::from_secs(120),
        max_bytes: 1 << 30,
        hosts: Vec::new(),
        follows_redirects: true,
        folder: None,
        trusted: true,
    }
}

/// Lifts what only guards a server against strangers.
fn lift_guards(settings: &mut Settings) {
    const UNLIMITED: usize = u32::MAX as usize;
    settings.dialect = Dialect::Vllm;
    settings.access.keys.clear();
    settings.limits.body_bytes = settings.limits.body_bytes.max(UNLIMITED);

    let service = &mut settings.service;
    service.concurrent_requests = UNLIMITED;
    service.waiting_bytes = usize::MAX;
    service.trusts_templates = true;
    service.paces_fetches = true;

    let own = own_pictures();
    service.fetch.timeout = service.fetch.timeout.max(own.timeout);
    service.fetch.max_bytes = service.fetch.max_bytes.max(own.max_bytes);
    service.fetch.trusted = true;
}
