//! One request's answer, as the items that it has so far.

use std::ops::Range;
use std::slice;

use tapetum_engine::{Finish, Token};

use crate::server::openai::logprobs::{ChatLogprob, Logprobs};
use crate::server::openai::reply::new_id;
use crate::service::{Delta, Generation};

pub enum ItemKind {
    Reasoning,
    Message,
    Call { call_id: String, name: String },
}

pub struct Item {
    pub id: String,
    pub kind: ItemKind,
    /// For a call, this is its arguments.
    pub text: String,
    /// The places of its tokens in the answer.
    pub tokens: Range<usize>,
}

/// What a token has added to an item.
pub struct Growth {
    pub item: usize,
    pub text: String,
    pub tokens: Range<usize>,
}

pub struct Answer {
    pub generation: Generation,
    pub items: Vec<Item>,
    tokens: Vec<Token>,
}

impl Answer {
    pub fn new(generation: Generation) -> Self {
        Self {
            generation,
            items: Vec::new(),
            tokens: Vec::new(),
        }
    }

    pub fn push(&mut self, token: Token) -> Vec<Growth> {
        let deltas = self.generation.read_deltas(0, slice::from_ref(&token));
        let is_last = token.finish.is_some();
        self.tokens.push(token);
        let mut growths: Vec<Growth> = deltas.into_iter().map(|delta| self.add(delta)).collect();
        if is_last {
            // A response that is complete has a message or a call, though the message may be empty.
            let lacks_message = match self.items.last().map(|item| &item.kind) {
                Some(ItemKind::Reasoning) => self.cut_off_by().is_none(),
                last => last.is_none(),
            };
            if lacks_message {
                growths.push(self.add(Delta::Text(String::new())));
            }
            if let Some(last) = self.items.last_mut() {
                last.tokens.end = self.tokens.len();
            }
        }
        growths
    }

    fn add(&mut self, delta: Delta) -> Growth {
        let last = self.items.last();
        let first_token = last.map_or(0, |item| item.tokens.end);
        let (begun, text) = match (delta, last.map(|item| &item.kind)) {
            (Delta::Reasoning(text), Some(ItemKind::Reasoning))
            | (Delta::Text(text), Some(ItemKind::Message))
            | (Delta::Arguments { text, .. }, _) => (None, text),
            (Delta::Reasoning(text), _) => (Some(ItemKind::Reasoning), text),
            (Delta::Text(text), _) => (Some(ItemKind::Message), text),
            (Delta::Call { id, name, .. }, _) => {
                (Some(ItemKind::Call { call_id: id, name }), String::new())
            }
        };
        if let Some(kind) = begun {
            self.items.push(Item {
                id: match &kind {
                    ItemKind::Reasoning => new_id("rs_"),
                    ItemKind::Message => new_id("msg_"),
                    ItemKind::Call { call_id, .. } => format!("fc_{call_id}"),
                },
                kind,
                text: String::new(),
                tokens: first_token..first_token,
            });
        }
        let index = self.items.len() - 1;
        let item = &mut self.items[index];
        item.text += &text;
        item.tokens.end = self.tokens.len();
        Growth {
            item: index,
            text,
            tokens: first_token..self.tokens.len(),
        }
    }

    /// The reason why the response is incomplete, if it is.
    pub fn cut_off_by(&self) -> Option<&'static str> {
        match self.tokens.last()?.finish {
            Some(Finish::Length) => Some("max_output_tokens"),
            Some(Finish::Repetition) => Some("repetition"),
            _ => None,
        }
    }

    /// There are none unless the request has asked for them.
    pub fn logprobs(&self, tokens: Range<usize>) -> Vec<ChatLogprob<'_>> {
        let logprobs = Logprobs {
            tokenizer: &self.generation.spec.tokenizer,
            as_ids: false,
        };
        logprobs.chat(&self.tokens[tokens])
    }
}
