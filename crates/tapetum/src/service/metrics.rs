//! Records what requests do, under the names that vLLM's and TGI's dashboards read.

use std::time::Duration;

use metrics::{Label, counter, histogram};

/// Those that every series of a model has.
pub fn labels(model: &str) -> Vec<Label> {
    vec![
        Label::new("model_name", model.to_owned()),
        Label::new("engine", "0"),
    ]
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
    pub queued: Duration,
    pub total: Duration,
}

pub fn record_outcome(outcome: &Outcome<'_>) {
    let Outcome {
        model,
        prompt_tokens,
        cached_tokens,
        generated,
        queued,
        total,
        ..
    } = *outcome;
    counter!("tgi_request_count").increment(1);
    for reason in &outcome.reasons {
        let mut with_reason = labels(model);
        with_reason.push(Label::new("finished_reason", *reason));
        counter!("vllm:request_success_total", with_reason).increment(1);
    }
    if generated > 0 {
        counter!("vllm:prompt_tokens_total", labels(model)).increment(prompt_tokens as u64);
        counter!("vllm:prefix_cache_queries_total", labels(model)).increment(prompt_tokens as u64);
        counter!("vllm:prefix_cache_hits_total", labels(model)).increment(cached_tokens as u64);
    }
    if outcome.reasons.contains(&"abort") {
        return;
    }
    let inference = total.saturating_sub(queued);
    histogram!("vllm:e2e_request_latency_seconds", labels(model)).record(total);
    histogram!("vllm:request_queue_time_seconds", labels(model)).record(queued);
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
