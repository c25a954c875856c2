//! The fields of a request for embeddings or scores.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tapetum_engine::End;

use super::content::{Content, TextRule};
use super::conversation::ConversationFields;
use super::generation::{KeptTokens, Side, checked_salt};
use super::parts::Part;
use super::unsupported;
use crate::json::{
    self, FieldError, FieldResult, Keyword, TokenId, Whole, Within, convert_each, token_ids,
};
use crate::service::{
    self, Instruction, Item, Limits, Piece, PoolingOptions, Role, Truncation, check_shared_bytes,
};

const ALLOWED_CONTENT: &str = "a string, a content part, or an object whose `content` has parts";
const ALLOWED_INPUTS: &str =
    "a string, a list of token ids, an object with `content`, or a list of any of these";
/// vLLM has these fields, which would change a result.
const UNSUPPORTED: [&str; 4] = ["lora_request", "padding", "pooling_params", "prompt_embeds"];

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PoolingFields {
    /// What the model is told about its task, in place of the checkpoint's default.
    instruction: Option<String>,
    /// SGLang's name for `instruction`.
    instruct: Option<String>,
    /// The name of an instruction in the checkpoint's config_sentence_transformers.json.
    prompt_name: Option<String>,
    /// How many of an embedding's first values are kept, before it is normalised.
    dimensions: Option<Whole<1>>,
    /// Whether an embedding has unit length, and a reranker's score goes through a sigmoid.
    use_activation: Option<bool>,
    /// An older name for `use_activation`.
    normalize: Option<bool>,
    /// An older name for `use_activation`.
    activation: Option<bool>,
    /// If it is false, a text is tokenized as it is written.
    add_special_tokens: Option<bool>,
    /// How many tokens of each prompt are kept. -1 keeps as many as fit.
    truncate_prompt_tokens: Option<KeptTokens>,
    /// The side of the input that is cut. It is `right` by default.
    truncation_side: Option<Keyword<Side>>,
    /// How many tokens of a query's text are kept. 0 keeps all.
    max_tokens_per_query: Option<Whole<0>>,
    /// How many tokens of a document's text are kept. 0 keeps all.
    max_tokens_per_doc: Option<Whole<0>>,
    /// A template in place of the model's. It needs `--trust-request-chat-template`.
    chat_template: Option<String>,
    /// Variables of the template.
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Requests share cached work only if this is equal.
    cache_salt: Option<String>,
}

impl PoolingFields {
    pub fn read(body: &Value) -> FieldResult<Self> {
        unsupported::refuse(json::object(body)?, &UNSUPPORTED)?;
        json::read(body)
    }

    pub fn into_options(self) -> FieldResult<PoolingOptions> {
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        // vLLM's templates for rerankers read these two variables, and a checkpoint's own may not.
        let mut text = self.instruction.or(self.instruct);
        for name in ["instruction", "instruct"] {
            if let Some(Value::String(given)) = variables.get(name) {
                text.get_or_insert_with(|| given.clone());
                variables.shift_remove(name);
            }
        }
        let instruction = match (text, self.prompt_name) {
            (Some(_), Some(_)) => {
                return Err(FieldError::new(
                    "prompt_name",
                    "stands beside `instruction`; give one of them",
                ));
            }
            (Some(text), None) => Some(Instruction::Text(text)),
            (None, name) => name.map(Instruction::Named),
        };
        let keep = match self.truncation_side {
            Some(Keyword(Side::Left)) => End::Last,
            Some(Keyword(Side::Right)) | None => End::First,
        };
        let truncation = self.truncate_prompt_tokens;
        let limit = |most: Option<Whole<0>>| most.map(Whole::count).filter(|&most| most > 0);
        Ok(PoolingOptions {
            instruction,
            dimensions: self.dimensions.map(Whole::count),
            use_activation: self.use_activation.or(self.normalize).or(self.activation),
            add_special_tokens: self.add_special_tokens,
            truncation: truncation.map(|KeptTokens(tokens)| Truncation { tokens, keep }),
            query_tokens: limit(self.max_tokens_per_query),
            document_tokens: limit(self.max_tokens_per_doc),
            template: self.chat_template,
            variables,
            cache_salt: checked_salt(self.cache_salt.as_deref())?,
        })
    }
}

/// The forms of one input, query or document. It is only ever described.
#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code)]
pub enum PoolingContent {
    Part(Part),
    Parts(Vec<Part>),
    Message { content: Content },
}

/// Reads one input, query or document, in the forms of vLLM, SGLang, Jina and Qwen's own code.
pub fn read_content(sent: Value) -> FieldResult<Vec<Piece>> {
    let pieces_of = |content: &Value| {
        let turn = json::read::<Content>(content)?.into_turn(Role::User, TextRule::Verbatim)?;
        Ok(turn.pieces)
    };
    let mut fields = match sent {
        Value::String(text) => return Ok(vec![Piece::Text(text)]),
        Value::Array(_) => return pieces_of(&sent),
        Value::Object(fields) => fields,
        other => return Err(FieldError::wrong("", &other, ALLOWED_CONTENT)),
    };
    // Qwen's code takes an instruction with each input.
    unsupported::refuse(&fields, &["instruction"])?;
    if let Some(content) = fields.shift_remove("content") {
        unsupported::refuse(&fields, &["text"])?;
        unsupported::check_media(&fields, &[])?;
        return pieces_of(&content).within("content");
    }
    let is_set = |key: &str| fields.get(key).is_some_and(|value| !json::is_off(value));
    let has_medium = ["image", "image_url", "video", "video_url", "file"]
        .into_iter()
        .any(is_set);
    let text = if has_medium && is_set("text") && !is_set("type") {
        fields.shift_remove("text")
    } else {
        None
    };
    let mut pieces = vec![Part::Object(fields).into_piece()?];
    if let Some(text) = text {
        pieces.push(Piece::Text(json::read(&text).within("text")?));
    }
    Ok(pieces)
}

/// Refuses a list for its length before any of its items is read.
fn check_length(items: &[Value], limits: &Limits) -> FieldResult<()> {
    let most = limits.pooled_inputs;
    if (1..=most).contains(&items.len()) {
        return Ok(());
    }
    let allowed = format!("a list of 1 to {most} (--max-client-batch-size)");
    Err(FieldError::wrong_length("", items.len(), allowed))
}

/// Reads one query or document, or a list of them.
pub fn read_contents(sent: Value, limits: &Limits) -> FieldResult<Vec<Vec<Piece>>> {
    let Value::Array(items) = sent else {
        return Ok(vec![read_content(sent)?]);
    };
    check_length(&items, limits)?;
    convert_each(items, read_content)
}

fn read_item(sent: Value) -> FieldResult<Item> {
    match sent {
        Value::Array(_) if !sent[0].is_object() => {
            let tokens: Vec<TokenId> = json::read(&sent)?;
            Ok(Item::Tokens(token_ids(tokens)))
        }
        Value::String(_) | Value::Array(_) | Value::Object(_) => {
            read_content(sent).map(Item::Content)
        }
        other => Err(FieldError::wrong("", &other, ALLOWED_INPUTS)),
    }
}

fn read_input(sent: Value, limits: &Limits) -> FieldResult<Vec<Item>> {
    match sent {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => {
            check_length(&items, limits)?;
            convert_each(items, read_item)
        }
        one => Ok(vec![read_item(one)?]),
    }
}

/// `messages` is one conversation or a list of them, which share the rest of the `body`.
fn read_conversations(
    messages: Value,
    body: &mut Value,
    limits: &Limits,
) -> service::Result<Vec<Item>> {
    let conversations = match messages {
        Value::Array(items) if items.first().is_some_and(Value::is_array) => {
            check_length(&items, limits).within("messages")?;
            check_shared_bytes(body.to_string().len(), items.len())?;
            items
        }
        one => vec![one],
    };
    let count = conversations.len();
    let mut items = Vec::new();
    for (index, messages) in conversations.into_iter().enumerate() {
        body["messages"] = messages;
        let fields = ConversationFields::read(body);
        let conversation = fields.and_then(|fields| fields.into_conversation(TextRule::Verbatim));
        let conversation = conversation.map_err(|error| {
            let mut error = service::Error::from(error);
            if count > 1 {
                error.message = format!("input at index {index}: {}", error.message);
            }
            error
        })?;
        items.push(Item::Chat(Box::new(conversation)));
    }
    Ok(items)
}

/// Takes `input` or `messages` out of a body, which must be an object.
pub fn take_items(body: &mut Value, limits: &Limits) -> service::Result<Vec<Item>> {
    let has_input = !body["input"].is_null();
    let field = if has_input || body["messages"].is_null() {
        "input"
    } else {
        "messages"
    };
    unsupported::check_unread_input(json::object(body)?, &[field])?;
    let sent = body[field].take();
    // vLLM takes conversations in either field.
    let has_roles = !sent[0]["role"].is_null() || !sent[0][0]["role"].is_null();
    if field == "messages" || has_roles {
        return read_conversations(sent, body, limits);
    }
    Ok(read_input(sent, limits).within("input")?)
}
