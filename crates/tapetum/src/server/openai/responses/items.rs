//! The `input` of a responses request: a text, or a list of messages, reasoning, calls and their results.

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
    Reasoning(EarlierReasoning),
}

#[derive(Deserialize, JsonSchema)]
struct EarlierReasoning {
    content: Option<Vec<ReasoningPart>>,
    /// It stands for the content if there is none.
    summary: Option<Vec<ReasoningPart>>,
    /// It cannot be read, so it is accepted only beside a text.
    #[serde(default)]
    encrypted_content: Value,
}

#[derive(Deserialize, JsonSchema)]
struct ReasoningPart {
    text: String,
    #[serde(flatten)]
    _other: OtherFields,
}

impl EarlierReasoning {
    fn into_paragraphs(self) -> FieldResult<Vec<String>> {
        let mut lists = [self.content, self.summary].into_iter().flatten();
        let parts = lists.find(|parts| !parts.is_empty()).unwrap_or_default();
        if parts.is_empty() && !is_off(&self.encrypted_content) {
            return Err(FieldError::unimplemented("encrypted_content"));
        }
        Ok(parts.into_iter().map(|part| part.text).collect())
    }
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
            Some(Keyword(ItemType::Reasoning)) => ItemBody::Reasoning(json::read(&sent)?),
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

    /// `reasoning` has the paragraphs that wait for the assistant's next message or call.
    fn add_to(
        self,
        turns: &mut Vec<Turn>,
        reasoning: &mut Vec<String>,
        rule: TextRule,
    ) -> FieldResult<()> {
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
            ItemBody::Reasoning(earlier) => {
                reasoning.extend(earlier.into_paragraphs()?);
                return Ok(());
            }
        }
        let mut paragraphs = std::mem::take(reasoning);
        if let Some(turn) = turns.last_mut()
            && turn.role == Role::Assistant
            && !paragraphs.is_empty()
        {
            paragraphs.splice(..0, turn.reasoning.take());
            turn.reasoning = Some(paragraphs.join("\n\n"));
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
                let mut reasoning = Vec::new();
                convert_each(items, |item| item.add_to(turns, &mut reasoning, rule))?;
            }
        }
        Ok(())
    }
}
