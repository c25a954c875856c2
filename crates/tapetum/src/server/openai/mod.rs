//! The OpenAI API, with vLLM's extensions.

pub mod chat;
pub mod completions;
mod format;
mod generation;
mod logprobs;
mod messages;
mod reply;
pub mod responses;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

pub use self::format::read_tgi_grammar;
pub use self::generation::read_stop_texts;
pub use self::messages::chat_prompt;
use super::app::App;
use super::call::Call;
use crate::service::Result;

pub async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let loaded = app.service.models.loaded();
    let entries = app.service.models.configs().iter().flat_map(|config| {
        let served = loaded.iter().find(|served| Arc::ptr_eq(&served.config, config));
        let (created, context) =
            (app.started, served.map(|served| served.engine.prompts().context()).or(config.context));
        config.names.iter().map(move |name| {
            json!({
                "id": name, "object": "model", "created": created, "owned_by": "tapetum", "root": config.source,
                "parent": null, "max_model_len": context, "permission": [],
            })
        })
    });
    Json(json!({"object": "list", "data": entries.collect::<Value>()}))
}

pub fn tokenize(call: &Call) -> Result<Value> {
    let body = call.body();
    let model = call.model()?;
    let prompt = if body.get("messages").is_set() {
        chat_prompt(call, &model)?
    } else if body.get("prompt").is_set() {
        completions::read_prompt(call, &model, &body.get("prompt"))?
    } else {
        return Err(body.error("must have `prompt`, `messages` or `inputs`"));
    };
    let names = || {
        prompt
            .tokens()
            .iter()
            .map(|&token| model.spec().tokenizer.name(token))
            .collect::<Value>()
    };
    Ok(json!({
        "count": prompt.tokens().len(),
        "max_model_len": model.engine.prompts().context(),
        "tokens": prompt.tokens(),
        "token_strs": body.get("return_token_strs").flag()?.then(names),
    }))
}

pub fn detokenize(call: &Call) -> Result<Value> {
    let field = call.body().get("tokens");
    let model = call.model()?;
    let tokens = field
        .tokens()?
        .ok_or_else(|| field.wrong("a list of token ids"))?;
    model.engine.prompts().check_tokens("`tokens`", &tokens)?;
    Ok(json!({"prompt": model.spec().tokenizer.decode(&tokens)}))
}
