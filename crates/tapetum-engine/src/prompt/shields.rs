//! Decides which special tokens stay text when they are typed in a chat.

use serde_json::{Map, Value, json};
use tapetum_models::ModelSpec;
use tapetum_models::tokenizer::Shield;

use crate::error::Error;
use crate::input::{Chat, Message};

/// Both shields mark text with the same private-use character, so either one undoes both.
pub struct Shields {
    /// This one keeps every special token and picture placeholder as text.
    pub general: Shield,
    /// This one lets through the special tokens that stay in an answer, such as a document's
    /// markup. The model then reads its earlier answers as the tokens that it wrote.
    assistant: Option<Shield>,
}

impl Shields {
    pub fn new(spec: &ModelSpec, chat: &Chat) -> Result<Self, Error> {
        let roles_and_fields: Value = chat
            .messages
            .iter()
            .map(|message| json!([message.role, message.fields]))
            .collect();
        let other_text = json!([chat.variables, roles_and_fields]).to_string();
        let mut texts = vec![other_text.as_str()];
        texts.extend(chat.messages.iter().flat_map(Message::texts));

        let mut placeholders = Vec::new();
        if let Some(vision) = spec.vision() {
            placeholders.push(vision.markers().opening());
            placeholders.push(spec.tokenizer.name(spec.slot));
        }
        if chat
            .messages
            .iter()
            .flat_map(Message::clips)
            .next()
            .is_some()
        {
            placeholders.extend(spec.clip_placeholder());
        }

        // A shield picks its character from the texts alone, so both are given all of them.
        let shield_for = |names: Vec<&str>| {
            let guarded = names.into_iter().chain(placeholders.iter().copied());
            Shield::new(guarded, texts.iter().copied()).ok_or_else(|| {
                Error::Invalid(
                    "the messages use every private-use character; remove some".to_owned(),
                )
            })
        };
        let general = shield_for(spec.tokenizer.special_names().collect())?;
        let is_answer = |message: &Message| message.role == "assistant";
        let assistant = if chat.messages.iter().any(is_answer) {
            Some(shield_for(framing_names(spec, chat))?)
        } else {
            None
        };
        Ok(Self { general, assistant })
    }

    pub fn for_role(&self, role: &str) -> &Shield {
        match &self.assistant {
            Some(assistant) if role == "assistant" => assistant,
            _ => &self.general,
        }
    }
}

/// Lists the special tokens that frame turns or pictures: those that answers hide, and those that
/// the request's own template names, whose turn markers may differ from the model's.
fn framing_names<'a>(spec: &'a ModelSpec, chat: &Chat) -> Vec<&'a str> {
    let is_framing = |name: &&str| {
        let token = spec.tokenizer.added_token(name);
        let own_template = chat.template.as_ref();
        token.is_none_or(|token| spec.hides(token))
            || own_template.is_some_and(|template| template.mentions(name))
    };
    spec.tokenizer.special_names().filter(is_framing).collect()
}

fn cover_json(shield: &Shield, value: &Value) -> Value {
    match value {
        Value::String(text) => shield.cover(text).into(),
        Value::Array(items) => items.iter().map(|item| cover_json(shield, item)).collect(),
        Value::Object(entries) => cover_entries(shield, entries).into(),
        other => other.clone(),
    }
}

/// Shields every key and every string of a JSON object, at any depth.
pub fn cover_entries(shield: &Shield, entries: &Map<String, Value>) -> Map<String, Value> {
    entries
        .iter()
        .map(|(key, value)| (shield.cover(key), cover_json(shield, value)))
        .collect()
}
