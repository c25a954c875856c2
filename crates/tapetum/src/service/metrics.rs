//! Records what requests do, under the names that vLLM's and TGI's dashboards read.

use std::time::Duration;

use metrics::{Counter, Label, counter, histogram};

/// The series that each model has from the start, so that a rate over them counts its first request too.
const MODEL_COUNTERS: [&str; 4] = [
    "vllm:prompt_tokens_total",
    "vllm:generation_tokens_total",
    "vllm:prefix_cache_queries_total",
    "vllm:prefix_cache_hits_total",
];
const MODEL_HISTOGRAMS: [&str; 12] = [
    "vllm:time_to_first_token_seconds",
    "vllm:inter_token_latency_seconds",
    "vllm:time_per_output_token_seconds",
    "vllm:e2e_request_latency_seconds",
    "vllm:request_queue_time_seconds",
    "vllm:request_prefill_time_seconds",
    "vllm:request_decode_time_seconds",
    "vllm:request_inference_time_seconds",
    "vllm:request_time_per_output_token_seconds",
    "vllm:request_prompt_tokens",
    "vllm:request_generation_tokens",
    "vllm:request_max_num_generation_tokens",
];
const FINISH_REASONS: [&str; 4] = ["stop", "length", "repetition", "abort"];
/// TGI's series have no model.
const TGI_HISTOGRAMS: [&str; 6] = [
    "tgi_request_duration",
    "tgi_request_queue_duration",
    "tgi_request_inference_duration",
    "tgi_request_mean_time_per_token_duration",
    "tgi_request_input_length",
    "tgi_request_generated_tokens",
];
const TGI_FAILURES: [&str; 5] = [
    "validation",
    "template_error",
    "tool_error",
    "overloaded",
    "generation",
];

/// Makes every counter and histogram, at zero.
pub fn register_metrics<'a>(models: impl Iterator<Item = &'a str>) {
    for model in models {
        for name in MODEL_COUNTERS {
            counter!(name, labels(model)).increment(0);
        }
        for reason in FINISH_REASONS {
            finished_choices(model, reason).increment(0);
        }
        for name in MODEL_HISTOGRAMS {
            let _ = histogram!(name, labels(model));
        }
    }
    counter!("tgi_request_count").increment(0);
    counter!("tgi_request_success").increment(0);
    for kind in TGI_FAILURES {
        counter!("tgi_request_failure", "err" => kind).increment(0);
    }
    for name in TGI_HISTOGRAMS {
        let _ = histogram!(name);
    }
}

fn finished_choices(model: &str, reason: &'static str) -> Counter {
    let mut with_reason = labels(model);
    with_reason.push(Label::new("finished_reason", reason));
    counter!("vllm:request_success_total", with_reason)
}

/// Those that every series of a model has.
pub fn labels(model: &str) -> Vec<Label> {
    vec![
        Label::new("model_name", model.to_owned()),
        Label::new("engine", "0"),
    ]
}

/// Counts a request for an answer, whatever becomes of it.
pub fn record_arrival() {
    counter!("tgi_request_count").increment(1);
}

pub fn record_first_token(model: &str, wait: Duration) {
    histogram!("vllm:time_to_first_token_seconds", labels(model)).record(wait);
}

pub fn record_token(model: &str, since_last: Option<Duration>) {
    counter!("vllm:generation_tokens_total", labels(model)).increment(1);
    if let Some(gap) = since_last {
        histogram!("vllm:inter_token_latency_seconds", labels(model)).record(gap);
        histogram!("vllm:time_per_output_token_seconds", labels(model)).record(gap);
    }
}

/// `kind` is TGI's name for the error.
pub fn record_refusal(kind: &'static str) {
    counter!("tgi_request_failure", "err" => kind).increment(1);
}

pub struct Outcome<'a> {
    pub model: &'a str,
    /// One for each choice.
    pub reasons: Vec<&'static str>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated: usize,
    /// The tokens of the longest choice.
    pub longest: usize,
    pub queued: Duration,
    /// The time from the end of the queue to the first token.
    pub prefill: Duration,
    /// The time from the first token to the last.
    pub decode: Duration,
    pub total: Duration,
}

pub fn record_outcome(outcome: &Outcome<'_>) {
    let Outcome {
        model,
        prompt_tokens,
        cached_tokens,
        generated,
        longest,
        queued,
        prefill,
        decode,
        total,
        ..
    } = *outcome;
    for reason in &outcome.reasons {
        finished_choices(model, reason).increment(1);
    }
    let is_aborted = outcome.reasons.contains(&"abort");
    if generated > 0 || !is_aborted {
        counter!("vllm:prompt_tokens_total", labels(model)).increment(prompt_tokens as u64);
        counter!("vllm:prefix_cache_queries_total", labels(model)).increment(prompt_tokens as u64);
        counter!("vllm:prefix_cache_hits_total", labels(model)).increment(cached_tokens as u64);
    }
    if is_aborted {
        return;
    }
    let inference = total.saturating_sub(queued);
    histogram!("vllm:e2e_request_latency_seconds", labels(model)).record(total);
    histogram!("vllm:request_queue_time_seconds", labels(model)).record(queued);
    histogram!("vllm:request_prefill_time_seconds", labels(model)).record(prefill);
    histogram!("vllm:request_decode_time_seconds", labels(model)).record(decode);
    histogram!("vllm:request_inference_time_seconds", labels(model)).record(prefill + decode);
    // The first token comes from the prefill.
    let per_token = match longest {
        0 | 1 => Duration::ZERO,
        tokens => decode.div_f64((tokens - 1) as f64),
    };
    histogram!("vllm:request_time_per_output_token_seconds", labels(model)).record(per_token);
    histogram!("vllm:request_max_num_generation_tokens", labels(model)).record(longest as f64);
    histogram!("vllm:request_prompt_tokens", labels(model)).record(prompt_tokens as f64);
    histogram!("vllm:request_generation_tokens", labels(model)).record(generated as f64);
    counter!("tgi_request_success").increment(1);
    histogram!("tgi_request_duration").record(total);
    histogram!("tgi_request_queue_duration").record(queued);
    histogram!("tgi_request_inference_duration").record(inference);
    histogram!("tgi_request_mean_time_per_token_duration")
        .record(inference.div_f64(generated.max(1) as f64));
    histogram!("tgi_request_input_length").record(prompt_tokens as f64);
    histogram!("tgi_request_generated_tokens").record(generated as f64);
}
