//! Fields that change the result on another server and are not implemented here. Each is refused by name.
//!
//! Null, false and empty values pass, since many clients send every field that they know.

use serde_json::{Map, Value};

use crate::json::{FieldError, FieldResult, is_off};

/// The fields of an object that its type has no name for. Only an object can fill it, where serde would otherwise take
/// a list for a struct.
pub type OtherFields = Map<String, Value>;

/// Of the requests that generate, by the server that has them.
const GENERATION: &[&str] = &[
    // OpenAI
    "audio",
    "context_management",
    "functions",
    "moderation",
    "suffix",
    "web_search_options",
    // vLLM
    "ec_transfer_params",
    "enable_response_messages",
    "guided_whitespace_pattern",
    "kv_transfer_params",
    "logits_processors",
    "logprob_token_ids",
    "lora_request",
    "previous_input_messages",
    "prompt_embeds",
    "return_weight_versions",
    "structural_tag",
    "vllm_xargs",
    "watermarking",
    // TGI
    "adapter_id",
    "tool_prompt",
    "truncate",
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

/// Of TGI's `parameters`: its own, and those that its clients bring from other servers.
const TGI_PARAMETERS: &[&str] = &[
    "bad_words",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "logit_bias",
    "repetition_detection",
    "response_format",
    "structured_outputs",
    "watermark",
];

/// Each has one number that asks for nothing.
const NUMBERS: &[(&str, f64)] = &[
    ("dry_multiplier", 0.0),
    ("dynatemp_range", 0.0),
    ("mirostat", 0.0),
    ("n_predict", -1.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("num_predict", -1.0),
    ("rope_freq_base", 0.0),
    ("rope_freq_scale", 0.0),
    ("tfz", 1.0),
    ("top_a", 0.0),
    ("xtc_probability", 0.0),
];

/// Where clients put text for the model, in a body.
const PROMPTS: &[&str] = &[
    "input",
    "inputs",
    "instructions",
    "messages",
    "prompt",
    "system",
    "system_prompt",
];

/// Where clients put pictures and other media, in a body, a message or a part.
const MEDIA: &[&str] = &[
    "attachments",
    "audios",
    "experimental_attachments",
    "file",
    "file_data",
    "file_url",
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
    "video",
    "video_data",
    "video_url",
    "videos",
];

const MEDIA_URLS: [&str; 3] = ["data:image/", "data:video/", "data:application/pdf"];

/// In these fields a `data:` URL is text, or is not meant for the model.
const TEXT_ONLY: &[&str] = &[
    "bad_words",
    "chat_template_kwargs",
    "documents",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "grammar",
    "metadata",
    "prediction",
    "response_format",
    "stop",
    "structured_outputs",
    "text",
    "tools",
    "user",
];

fn field<'a>(fields: &'a OtherFields, key: &str) -> &'a Value {
    fields.get(key).unwrap_or(&Value::Null)
}

pub fn refuse(fields: &OtherFields, keys: &[&str]) -> FieldResult<()> {
    match keys.iter().find(|key| !is_off(field(fields, key))) {
        Some(key) => Err(FieldError::unimplemented(key)),
        None => Ok(()),
    }
}

fn refuse_unless(is_neutral: bool, value: &Value, path: &str) -> FieldResult<()> {
    if is_neutral || value.is_null() {
        Ok(())
    } else {
        Err(FieldError::unimplemented(path))
    }
}

fn refuse_numbers(fields: &OtherFields) -> FieldResult<()> {
    for &(key, neutral) in NUMBERS {
        let value = field(fields, key);
        refuse_unless(value.as_f64() == Some(neutral), value, key)?;
    }
    Ok(())
}

pub fn check_generation(body: &OtherFields) -> FieldResult<()> {
    refuse(body, GENERATION)?;
    refuse_numbers(body)?;

    let call = field(body, "function_call");
    refuse_unless(is_off(call) || call == "none", call, "function_call")?;
    let verbosity = field(body, "verbosity");
    refuse_unless(verbosity == "medium", verbosity, "verbosity")?;
    let verbosity = &field(body, "text")["verbosity"];
    refuse_unless(verbosity == "medium", verbosity, "text.verbosity")?;
    let prewarm = &field(body, "prompt_cache_options")["prewarm"];
    refuse_unless(is_off(prewarm), prewarm, "prompt_cache_options.prewarm")
}

pub fn check_tgi_parameters(parameters: &OtherFields) -> FieldResult<()> {
    refuse(parameters, TGI_PARAMETERS)?;
    refuse_numbers(parameters)
}

/// Refuses text and media for the model in any field of a body but those that the route has `read`.
pub fn check_unread_input(body: &OtherFields, read: &[&str]) -> FieldResult<()> {
    for key in PROMPTS {
        if !read.contains(key) && !is_off(field(body, key)) {
            let problem = format!(
                "is not read by this route, so the model would not see it; put it in `{}`",
                read[0]
            );
            return Err(FieldError::new(key, problem));
        }
    }
    check_media(body, read)
}

fn holds_medium(value: &Value) -> bool {
    match value {
        Value::String(text) => MEDIA_URLS.iter().any(|start| text.starts_with(start)),
        Value::Array(items) => items.iter().any(holds_medium),
        Value::Object(entries) => entries.values().any(holds_medium),
        _ => false,
    }
}

fn unread_media(key: &str) -> FieldError {
    FieldError::at_unknown_key(
        key,
        "is not read, so the model would not see it; send it as an `image_url`, `video_url` or `file` part of a \
         message's `content`, or as ![](URL) in a raw prompt",
    )
}

/// Refuses media in any of the fields but those that the caller has `read`.
pub fn check_media(fields: &OtherFields, read: &[&str]) -> FieldResult<()> {
    for (key, value) in fields {
        let key = key.as_str();
        if read.contains(&key) || TEXT_ONLY.contains(&key) {
            continue;
        }
        // Responses has a setting named `image`.
        let is_setting = value.get("context_compression").is_some();
        let is_media_field = MEDIA.contains(&key) && !is_off(value) && !is_setting;
        if is_media_field || holds_medium(value) {
            return Err(unread_media(key));
        }
    }
    Ok(())
}
