//! Serves the metrics in Prometheus' format, with the gauges of the load under vLLM's and TGI's names.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use metrics::{Label, counter, gauge};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use tapetum_kernels::PAGE_TOKENS;

use crate::service::{Models, labels, register_metrics};

/// How often [`Metrics::upkeep`] is called.
pub const UPKEEP_INTERVAL: Duration = Duration::from_millis(500);

/// The upper bounds of the histograms' buckets.
const SECONDS: [f64; 18] = [
    0.001, 0.005, 0.01, 0.02, 0.04, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0,
];
const TOKENS: [f64; 15] = [
    1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1e3, 2e3, 5e3, 1e4, 2e4, 1e5,
];

#[derive(Clone)]
pub struct Metrics(PrometheusHandle);

impl Metrics {
    /// A process has one recorder, whatever the number of its engines. A host program may have set its own first.
    pub fn install(models: &Models) -> anyhow::Result<Self> {
        static HANDLE: OnceLock<PrometheusHandle> = OnceLock::new();
        let builder = PrometheusBuilder::new().set_buckets(&SECONDS)?;
        let builder = builder.set_buckets_for_metric(Matcher::Suffix("_tokens".into()), &TOKENS)?;
        let recorder = builder
            .set_buckets_for_metric(Matcher::Suffix("_length".into()), &TOKENS)?
            .build_recorder();
        let install = || {
            let handle = recorder.handle();
            let _ = metrics::set_global_recorder(recorder);
            handle
        };
        let handle = HANDLE.get_or_init(install).clone();
        register_metrics(
            models
                .configs()
                .iter()
                .map(|config| config.names[0].as_str()),
        );
        Ok(Self(handle))
    }

    /// Folds recorded values into their buckets, so that they do not pile up between scrapes.
    pub fn upkeep(&self) {
        self.0.run_upkeep();
    }

    pub fn render(&self, models: &Models) -> String {
        let mut all_waiting = 0.0;
        let mut all_running = 0.0;
        let mut all_tokens = 0.0;
        let loaded = models.loaded();
        for config in models.configs() {
            let name = &config.names[0];
            // A model that is not loaded has no load.
            let mut waiting = 0.0;
            let mut running = 0.0;
            let mut pages = 0.0;
            let mut cache_share = 0.0;
            if let Some(model) = loaded.iter().find(|model| model.name() == name) {
                let load = model.engine.current_load();
                waiting = load.waiting.load(Relaxed) as f64;
                running = load.running.load(Relaxed) as f64;
                pages = load.used_pages.load(Relaxed) as f64;
                cache_share = pages / load.pages as f64;
                let mut shape = labels(name);
                shape.push(Label::new("block_size", PAGE_TOKENS.to_string()));
                shape.push(Label::new("num_gpu_blocks", load.pages.to_string()));
                gauge!("vllm:cache_config_info", shape).set(1);
                // vLLM has a histogram here, of which its dashboard reads only the count.
                counter!("vllm:iteration_tokens_total_count", labels(name))
                    .absolute(load.steps.load(Relaxed));
                counter!("vllm:iteration_tokens_total_sum", labels(name))
                    .absolute(load.step_tokens.load(Relaxed));
            }
            gauge!("vllm:num_requests_waiting", labels(name)).set(waiting);
            gauge!("vllm:num_requests_running", labels(name)).set(running);
            gauge!("vllm:kv_cache_usage_perc", labels(name)).set(cache_share);
            gauge!("vllm:gpu_cache_usage_perc", labels(name)).set(cache_share);
            all_waiting += waiting;
            all_running += running;
            all_tokens += pages * PAGE_TOKENS as f64;
        }
        gauge!("tgi_queue_size").set(all_waiting);
        gauge!("tgi_batch_current_size").set(all_running);
        gauge!("tgi_batch_current_max_tokens").set(all_tokens);
        self.0.render()
    }
}
