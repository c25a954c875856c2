//! The `input` of a responses request: a text, or a list of messages, calls and their results.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_untagged::UntaggedEnumVisitor;

use crate::fields::unsupported::OtherFields;
use crate::fields::{Content, FunctionCall, Message, TextRule, check_markdown_pictures};
use crate::json::{self, FieldError, FieldResult, Keyword, Within, convert_each, is_off};
use crate::service::{Role, Turn};

pub const ALLOWED_INPUT: &str = "a string or a list of at least one item";

#[derive(JsonSchema)]
#[schemars(untagged)]
pub enum ResponseInput {
    Text(String),
    // Each item is read in a second step, once its `type` is known.
    Items(#[schemars(with = "Vec<InputItem>")] Vec<Value>),
}

impl<'de> Deserialize<'de> for ResponseInput {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting(ALLOWED_INPUT)
            .string(|text| Ok(Self::Text(text.to_owned())))
            .seq(|items| items.deserialize().map(Self::Items))
            .deserialize(deserializer)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ItemType {
    Message,
    FunctionCall,
    FunctionCallOutput,
    Reasoning,
}

#[derive(JsonSchema)]
struct InputItem {
    #[schemars(flatten)]
    tag: ItemTag,
    #[schemars(flatten)]
    body: ItemBody,
}

#[derive(Deserialize, JsonSchema)]
struct ItemTag {
    /// It is `message` by default.
    #[serde(rename = "type")]
    kind: Option<Keyword<ItemType>>,
    /// The id that a call and its output share.
    call_id: Option<String>,
    #[serde(flatten)]
    _other: OtherFields,
}

#[derive(JsonSchema)]
#[schemars(untagged)]
enum ItemBody {
    Message(Box<Message>),
    Call(FunctionCall),
    CallOutput(CallOutput),
    /// Clients send back the reasoning items of other servers. One that holds no text is accepted.
    Reasoning {},
}

#[derive(Deserialize, JsonSchema)]
struct CallOutput {
    output: Option<Content>,
}

impl InputItem {
    fn read(sent: Value) -> FieldResult<Self> {
        let tag: ItemTag = json::read(&sent)?;
        let body = match tag.kind {
            None | Some(Keyword(ItemType::Message)) => ItemBody::Message(json::read(&sent)?),
            Some(Keyword(ItemType::FunctionCall)) => ItemBody::Call(json::read(&sent)?),
            Some(Keyword(ItemType::FunctionCallOutput)) => ItemBody::CallOutput(json::read(&sent)?),
            Some(Keyword(ItemType::Reasoning)) => {
                let mut texts = ["summary", "content", "encrypted_content"].into_iter();
                if let Some(key) = texts.find(|&key| !is_off(&sent[key])) {
                    return Err(FieldError::unimplemented(key));
                }
                ItemBody::Reasoning {}
            }
        };
        Ok(Self { tag, body })
    }

    fn texts(&self) -> Vec<&str> {
        match &self.body {
            ItemBody::Message(message) => message.texts(),
            ItemBody::CallOutput(CallOutput {
                output: Some(content),
            }) => content.texts(),
            _ => Vec::new(),
        }
    }

    fn add_to(self, turns: &mut Vec<Turn>, rule: TextRule) -> FieldResult<()> {
        let call_id = self.tag.call_id;
        match self.body {
            ItemBody::Message(message) => turns.push(message.into_turn(rule)?),
            ItemBody::Call(function) => {
                // Templates expect a call inside the assistant's turn.
                let last = turns.pop_if(|turn| turn.role == Role::Assistant);
                let mut turn = last.unwrap_or_else(|| Turn::text(Role::Assistant, ""));
                turn.calls.push(function.into_call(call_id)?);
                turns.push(turn);
            }
            ItemBody::CallOutput(CallOutput { output }) => {
                let mut turn = match output {
                    Some(content) => content.into_turn(Role::Tool, rule).within("output")?,
                    None => Turn::empty(Role::Tool),
                };
                turn.tool_call_id = Some(json::required(call_id, "call_id", "a string")?);
                turns.push(turn);
            }
            ItemBody::Reasoning {} => {}
        }
        Ok(())
    }
}

impl ResponseInput {
    /// Whether the last item is marked as an answer that is to be continued.
    pub fn is_unfinished(&self) -> bool {
        let Self::Items(items) = self else {
            return false;
        };
        let status = items.last().and_then(|item| item["status"].as_str());
        matches!(status, Some("in_progress" | "incomplete"))
    }

    pub fn add_turns(self, turns: &mut Vec<Turn>, rule: TextRule) -> FieldResult<()> {
        match self {
            Self::Text(text) => {
                check_markdown_pictures([text.as_str()].into_iter(), rule)?;
                turns.push(Content::Text(text).into_turn(Role::User, rule)?);
            }
            Self::Items(items) if items.is_empty() => {
                return Err(FieldError::wrong_length("", 0, ALLOWED_INPUT));
            }
            Self::Items(items) => {
                let items = convert_each(items, InputItem::read)?;
                check_markdown_pictures(items.iter().flat_map(InputItem::texts), rule)?;
                convert_each(items, |item| item.add_to(turns, rule))?;
            }
        }
        Ok(())
    }
}
