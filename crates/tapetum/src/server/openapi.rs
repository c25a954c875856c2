//! The OpenAPI document: every route, and the fields of its request.

use serde_json::{Map, Value, json};
use tapetum_models::{OptionKind, processor_options};

fn object(required: &[&str], groups: &[Value]) -> Value {
    let properties: Map<String, Value> = groups
        .iter()
        .filter_map(Value::as_object)
        .flatten()
        .map(|(key, schema)| (key.clone(), schema.clone()))
        .collect();
    json!({"type": "object", "required": required, "properties": properties})
}

/// Fields that all have one schema.
fn each(names: &str, schema: &Value) -> Value {
    names
        .split_whitespace()
        .map(|name| (name, schema.clone()))
        .collect()
}

fn of(kind: &str) -> Value {
    json!({"type": kind})
}

fn list(items: &Value) -> Value {
    json!({"type": "array", "items": items})
}

fn number(kind: &str, minimum: f64, maximum: Option<f64>) -> Value {
    let mut schema = json!({"type": kind, "minimum": minimum});
    maximum
        .into_iter()
        .for_each(|maximum| schema["maximum"] = maximum.into());
    schema
}

fn share() -> Value {
    json!({"type": "number", "exclusiveMinimum": 0, "maximum": 1})
}

fn picture_fields() -> Value {
    let count = number("integer", 1.0, None);
    let mut kwargs = object(&[], &[]);
    for option in processor_options() {
        let mut schema = &mut kwargs;
        for key in option.name.split('.') {
            if schema.is_null() {
                *schema = object(&[], &[]);
            }
            schema = &mut schema["properties"][key];
        }
        *schema = match option.kind {
            OptionKind::Flag => of("boolean"),
            OptionKind::Count { .. } => count.clone(),
        };
    }
    json!({"mm_processor_kwargs": kwargs, "max_image_tokens": count})
}

fn generation_fields() -> Vec<Value> {
    let (string, tokens) = (of("string"), list(&number("integer", 0.0, None)));
    let constraints = json!({"json": {"type": ["object", "string"]}, "regex": string, "grammar": string, "choice": list(&string), "json_object": of("boolean")});
    let format = json!({"type": {"enum": ["text", "json_object", "json_schema"]}, "json_schema": object(&["schema"], &[json!({"name": string, "schema": of("object")})])});
    vec![
        each("model cache_salt guided_regex guided_grammar", &string),
        each("max_tokens n best_of", &number("integer", 1.0, None)),
        each("min_tokens prompt_logprobs", &number("integer", 0.0, None)),
        each(
            "top_k truncate_prompt_tokens",
            &number("integer", -1.0, None),
        ),
        each(
            "presence_penalty frequency_penalty",
            &number("number", -2.0, Some(2.0)),
        ),
        each("top_p typical_p", &share()),
        each("stop_token_ids allowed_token_ids", &tokens),
        each("bad_words guided_choice", &list(&string)),
        each(
            "stream echo ignore_eos include_stop_str_in_output skip_special_tokens add_special_tokens",
            &of("boolean"),
        ),
        each(
            "use_beam_search return_token_ids return_tokens_as_token_ids return_details",
            &of("boolean"),
        ),
        json!({
            "temperature": number("number", 0.0, Some(2.0)), "min_p": number("number", 0.0, Some(1.0)), "seed": of("integer"),
            "truncation_side": {"enum": ["left", "right"]},
            "repetition_penalty": {"type": "number", "exclusiveMinimum": 0}, "length_penalty": number("number", -10.0, Some(10.0)),
            "stop": {"anyOf": [string, list(&string)]}, "logit_bias": {"type": "object", "additionalProperties": of("number")},
            "stream_options": object(&[], &[each("include_usage continuous_usage_stats", &of("boolean"))]),
            "guided_json": constraints["json"], "structured_outputs": object(&[], std::slice::from_ref(&constraints)),
            "response_format": object(&["type"], &[format]),
        }),
        picture_fields(),
    ]
}

fn messages(image: &Value) -> Value {
    let text = object(
        &["type", "text"],
        &[json!({"type": {"enum": ["text", "input_text"]}, "text": of("string")})],
    );
    let content = json!({"anyOf": [of("string"), list(&json!({"anyOf": [text, image]}))]});
    let fields = json!({"role": {"enum": ["system", "developer", "user", "assistant", "tool"]}, "content": content, "images": list(&of("string")), "tool_calls": list(&of("object"))});
    json!({"type": "array", "minItems": 1, "items": object(&["role"], &[fields, each("name tool_call_id", &of("string"))])})
}

fn function_fields() -> Value {
    json!({"name": of("string"), "description": of("string"), "parameters": of("object")})
}

fn tool_fields(tool: &Value) -> Value {
    json!({"tools": list(tool), "tool_choice": {"anyOf": [{"enum": ["none", "auto", "required"]}, of("object")]}, "parallel_tool_calls": of("boolean")})
}

fn detail() -> Value {
    json!({"enum": ["auto", "low", "high"]})
}

fn chat_fields() -> Vec<Value> {
    let url = object(
        &["url"],
        &[json!({"url": of("string"), "detail": detail()})],
    );
    let image = object(
        &["type", "image_url"],
        &[
            json!({"type": {"const": "image_url"}, "image_url": url}),
            each("min_pixels max_pixels", &number("integer", 1.0, None)),
        ],
    );
    let tool = object(
        &["function"],
        &[
            json!({"type": {"const": "function"}, "function": object(&["name"], &[function_fields()])}),
        ],
    );
    vec![
        json!({"messages": messages(&image), "chat_template_kwargs": of("object"), "chat_template": of("string")}),
        each(
            "add_generation_prompt continue_final_message",
            &of("boolean"),
        ),
        tool_fields(&tool),
    ]
}

fn tgi_request(more: Value) -> Value {
    let grammar = json!({"type": {"enum": ["json", "json_object", "json_schema", "regex"]}, "value": {"type": ["object", "string"]}});
    let parameters = [
        each(
            "do_sample details decoder_input_details return_full_text raw",
            &of("boolean"),
        ),
        each(
            "max_new_tokens top_k truncate best_of",
            &number("integer", 1.0, None),
        ),
        each("seed top_n_tokens", &number("integer", 0.0, None)),
        each("top_p typical_p", &share()),
        json!({
            "temperature": number("number", 0.0, None), "repetition_penalty": {"type": "number", "exclusiveMinimum": 0},
            "frequency_penalty": number("number", -2.0, Some(2.0)), "stop": list(&of("string")), "grammar": object(&["type", "value"], &[grammar]),
        }),
        picture_fields(),
    ];
    object(
        &["inputs"],
        &[
            json!({"inputs": of("string"), "parameters": object(&[], &parameters)}),
            more,
        ],
    )
}

pub fn document() -> Value {
    let tokens = list(&number("integer", 0.0, None));
    let logprobs = json!({"logprobs": of("boolean"), "top_logprobs": number("integer", 0.0, None), "max_completion_tokens": number("integer", 1.0, None)});
    let chat = object(
        &["messages"],
        &[generation_fields(), chat_fields(), vec![logprobs]].concat(),
    );
    let completion_fields = json!({
        "prompt": {"anyOf": [of("string"), tokens, list(&of("string")), list(&tokens)]}, "logprobs": number("integer", 0.0, None),
        "multi_modal_data": object(&[], &[json!({"image": list(&of("string"))})]),
    });
    let completions = object(
        &["prompt"],
        &[generation_fields(), vec![completion_fields]].concat(),
    );
    let input_image = object(
        &["type", "image_url"],
        &[json!({"type": {"const": "input_image"}, "image_url": of("string"), "detail": detail()})],
    );
    let response_fields = json!({
        "model": of("string"), "input": {"anyOf": [of("string"), messages(&input_image)]}, "instructions": of("string"),
        "max_output_tokens": number("integer", 1.0, None), "temperature": number("number", 0.0, Some(2.0)), "top_p": share(),
        "include": list(&of("string")), "top_logprobs": number("integer", 0.0, None), "truncation": {"enum": ["auto", "disabled"]},
        "stream": of("boolean"), "text": object(&[], &[json!({"format": of("object")})]),
    });
    let responses = object(
        &["input"],
        &[
            response_fields,
            tool_fields(&object(&["name"], &[function_fields()])),
            picture_fields(),
        ],
    );
    let tokenize_fields = vec![
        each("model prompt inputs", &of("string")),
        each("add_special_tokens return_token_strs", &of("boolean")),
        picture_fields(),
    ];

    let posts = [
        (
            "/v1/chat/completions",
            "Answer a conversation",
            chat.clone(),
        ),
        ("/chat/completions", "The same as with /v1", chat),
        (
            "/v1/completions",
            "Continue raw prompts",
            completions.clone(),
        ),
        ("/completions", "The same as with /v1", completions),
        (
            "/v1/responses",
            "Answer an input, without stored state",
            responses,
        ),
        (
            "/tokenize",
            "Tokenize a `prompt`, `messages`, or TGI's `inputs`",
            object(&[], &[tokenize_fields, chat_fields()].concat()),
        ),
        (
            "/detokenize",
            "The text of tokens",
            object(
                &["tokens"],
                &[json!({"model": of("string"), "tokens": tokens})],
            ),
        ),
        (
            "/",
            "TGI: a list of one answer, or a stream",
            tgi_request(json!({"stream": of("boolean")})),
        ),
        ("/generate", "TGI: one answer", tgi_request(json!({}))),
        (
            "/generate_stream",
            "TGI: a stream of tokens",
            tgi_request(json!({})),
        ),
        (
            "/chat_tokenize",
            "TGI: a conversation's text and tokens",
            object(&["messages"], &chat_fields()),
        ),
        (
            "/ui/preview",
            "A conversation's pictures as the model will see them",
            object(
                &["messages"],
                &[chat_fields(), vec![picture_fields()]].concat(),
            ),
        ),
    ];
    let gets = [
        ("/v1/models", "The models that are served"),
        ("/models", "The same as with /v1"),
        ("/info", "TGI: the model and the limits"),
        (
            "/health",
            "200 once the model is loaded, else 503; GET / does the same",
        ),
        ("/ping", "The same as /health"),
        ("/readyz", "The same as /health"),
        ("/v1/health", "The same as /health"),
        ("/healthz", "200 while the process runs"),
        ("/version", "The server's version"),
        ("/metrics", "Prometheus metrics"),
        ("/ui", "The playground"),
        ("/openapi.json", "This document"),
    ];
    let replies = json!({"200": {"description": "JSON, or server-sent events if streamed"}, "default": {"description": "An error, in the dialect's own shape"}});
    let post = |(path, summary, schema): (&'static str, &str, Value)| {
        let body = json!({"required": true, "content": {"application/json": {"schema": schema}}});
        (
            path,
            json!({"post": {"summary": summary, "requestBody": body, "responses": replies}}),
        )
    };
    let get = |(path, summary): (&'static str, &str)| {
        (
            path,
            json!({"get": {"summary": summary, "responses": replies}}),
        )
    };
    json!({
        "openapi": "3.1.0",
        "info": {"title": "tapetum", "version": env!("CARGO_PKG_VERSION")},
        "paths": posts.into_iter().map(post).chain(gets.map(get)).collect::<Value>(),
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    })
}
