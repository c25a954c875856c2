//! Fields that change the result on another server and are not implemented here. Each is refused by name.
//!
//! Null, false and empty values pass, since many clients send every field that they know.

use crate::field::Field;
use crate::service::Result;

/// Of the requests that generate, by the server that has them.
const GENERATION: [&str; 30] = [
    // OpenAI
    "audio",
    "context_management",
    "function_call",
    "functions",
    "moderation",
    "suffix",
    "web_search_options",
    // vLLM
    "ec_transfer_params",
    "enable_response_messages",
    "kv_transfer_params",
    "logits_processors",
    "logprob_token_ids",
    "lora_request",
    "previous_input_messages",
    "prompt_embeds",
    "return_weight_versions",
    "vllm_xargs",
    "watermarking",
    // TGI
    "adapter_id",
    "tool_prompt",
    // LocalAI
    "grammar_json_functions",
    "negative_prompt",
    // llama.cpp, SGLang and Ollama
    "ebnf",
    "format",
    "json_schema",
    "lora",
    "lora_path",
    "options",
    "regex",
    "vl_high_resolution_images",
];

/// Each with the one number that asks for nothing.
const NUMBERS: [(&str, f64); 11] = [
    ("thinking_token_budget", -1.0),
    ("rope_freq_base", 0.0),
    ("rope_freq_scale", 0.0),
    ("tfz", 1.0),
    ("n_predict", -1.0),
    ("mirostat", 0.0),
    ("dry_multiplier", 0.0),
    ("xtc_probability", 0.0),
    ("dynatemp_range", 0.0),
    ("top_a", 0.0),
    ("no_repeat_ngram_size", 0.0),
];

/// Where clients put pictures and other media, in a body, a message or a part.
const MEDIA: [&str; 20] = [
    "attachments",
    "audios",
    "experimental_attachments",
    "file",
    "files",
    "image",
    "image_data",
    "image_url",
    "image_urls",
    "images",
    "inlineData",
    "inline_data",
    "multi_modal_data",
    "parts",
    "ref_images",
    "string_audios",
    "string_images",
    "string_videos",
    "video_data",
    "videos",
];

fn refuse_number(field: &Field<'_>, neutral: f64) -> Result<()> {
    let is_neutral = !field.is_set() || field.value.as_f64() == Some(neutral);
    if is_neutral {
        Ok(())
    } else {
        Err(field.unimplemented())
    }
}

fn refuse_text(field: &Field<'_>, neutral: &str) -> Result<()> {
    if !field.is_set() || field.value == neutral {
        Ok(())
    } else {
        Err(field.unimplemented())
    }
}

pub fn check_generation(body: &Field<'_>) -> Result<()> {
    body.refuse(&GENERATION)?;
    NUMBERS
        .iter()
        .try_for_each(|&(key, neutral)| refuse_number(&body.get(key), neutral))?;
    refuse_number(
        &body.get("repetition_detection").get("max_pattern_size"),
        0.0,
    )?;
    refuse_text(&body.get("verbosity"), "medium")?;
    refuse_text(&body.get("text").get("verbosity"), "medium")?;
    body.get("prompt_cache_options").refuse(&["prewarm"])
}

/// Refuses media in any field of `object` but those that the caller has `read`.
pub fn check_media(object: &Field<'_>, read: &[&str]) -> Result<()> {
    // Responses has a setting named `image`.
    let is_setting = |field: &Field<'_>| field.value.get("context_compression").is_some();
    let present = MEDIA
        .iter()
        .filter(|key| !read.contains(key) && object.value.get(key).is_some());
    match present.map(|key| object.get(key)).find(|field| !field.is_off() && !is_setting(field)) {
        None => Ok(()),
        Some(stray) => Err(stray.error(
            "is not read, so the model would not see it; send a picture as an `image_url` part of a message's `content`, \
             or as ![](URL) in a raw prompt",
        )),
    }
}

/// vLLM's settings for decoding pictures. Those of other media change nothing, since such media are refused.
pub fn check_media_io(kwargs: &Field<'_>) -> Result<()> {
    let image = kwargs.clone().section()?.get("image");
    for (key, value) in image.object()?.into_iter().flatten() {
        let is_default = match key.as_str() {
            "rgba_background_color" => *value == serde_json::json!([255, 255, 255]),
            "image_mode" => value == "RGB",
            "image_backend" => value == "pil",
            _ => false,
        };
        if !is_default {
            return Err(image
                .get(&key.chars().take(60).collect::<String>())
                .unimplemented());
        }
    }
    Ok(())
}
