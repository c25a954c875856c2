//! Builds a request's prompt, from a conversation or from raw text.

use std::sync::Arc;

use serde_json::{Map, Value};
use tapetum_engine::{Content, Input, Message, Part, PictureOptions, Prompt};

use super::admission::Admission;
use super::error::{Error, Result};
use super::models::Served;
use super::pictures::{self, Piece};
use super::tools::{self, Tools};
use super::turn_format::TurnFormat;

/// A message whose pictures are not loaded yet.
pub struct Turn<'a> {
    pub role: &'static str,
    pub pieces: Vec<Piece<'a>>,
    /// Whether the content was a string, which some templates treat differently.
    pub plain: bool,
    /// What the template is given beside the role and the content, such as `tool_calls`.
    pub fields: Map<String, Value>,
}

impl<'a> Turn<'a> {
    pub fn text(role: &'static str, text: &'a str) -> Self {
        Self {
            role,
            pieces: vec![Piece::Text(text)],
            plain: true,
            fields: Map::new(),
        }
    }

    pub fn parts(role: &'static str, pieces: Vec<Piece<'a>>) -> Self {
        Self {
            role,
            pieces,
            plain: false,
            fields: Map::new(),
        }
    }

    /// All its text, without the pictures.
    pub fn joined_text(&self) -> String {
        self.pieces.iter().filter_map(Piece::text).collect()
    }

    fn into_message(self, parts: Vec<Part>) -> Message {
        let content = if self.plain {
            Content::Text(self.joined_text())
        } else {
            Content::Parts(parts)
        };
        Message {
            fields: self.fields,
            ..Message::new(self.role, content)
        }
    }
}

#[derive(Default)]
pub struct Conversation<'a> {
    pub turns: Vec<Turn<'a>>,
    pub tools: Tools,
    pub continue_final_message: Option<bool>,
    pub add_generation_prompt: Option<bool>,
    /// Whether a last turn of the assistant's is continued where neither of those two says.
    pub continues_assistant: bool,
    /// More variables for the template.
    pub variables: Map<String, Value>,
    /// The source of a template, in place of the model's.
    pub template: Option<&'a str>,
    pub add_special_tokens: bool,
}

impl Conversation<'_> {
    fn continues(&self) -> bool {
        let ends_with_assistant = self
            .turns
            .last()
            .is_some_and(|turn| turn.role == "assistant");
        let by_default = self.continues_assistant
            && ends_with_assistant
            && self.add_generation_prompt != Some(true);
        self.continue_final_message.unwrap_or(by_default)
    }
}

impl Admission {
    /// Blocks while it loads the pictures.
    pub fn chat_prompt(
        &self,
        model: &Served,
        conversation: Conversation<'_>,
        options: &PictureOptions,
    ) -> Result<Prompt> {
        let continues = conversation.continues();
        let opens_turn = conversation.add_generation_prompt.unwrap_or(!continues);
        if continues && opens_turn {
            return Err(Error::invalid(
                "`continue_final_message` and `add_generation_prompt` cannot both be true",
            ));
        }
        let compile = |source| {
            if !self.service.settings.trusts_templates {
                return Err(Error::in_field(
                    "chat_template",
                    "needs the server to run with --trust-request-chat-template",
                ));
            }
            let template = model.spec().compile_template(source);
            template.map_err(|error| Error::in_field("chat_template", format!("failed: {error:#}")))
        };
        let own_template = conversation.template.map(compile).transpose()?;

        let pieces: Vec<&[Piece<'_>]> = conversation
            .turns
            .iter()
            .map(|turn| &turn.pieces[..])
            .collect();
        let contents = pictures::load(self, model, &pieces)?;
        let messages = conversation
            .turns
            .into_iter()
            .zip(contents)
            .map(|(turn, parts)| turn.into_message(parts));
        let mut chat = model.chat(messages.collect());

        let mut variables = conversation.variables;
        if let Some(template) = own_template {
            chat.template = Some(Arc::new(template));
            chat.add_special_tokens = false;
        } else if chat.template.is_some() {
            // A model file's template writes this variable as the operator's own words.
            variables.shift_remove("system_prompt");
        }
        variables.append(&mut chat.variables);
        chat.variables = variables;
        chat.add_special_tokens |= conversation.add_special_tokens;
        chat.continue_final_message = continues;
        chat.add_generation_prompt = opens_turn;
        tools::show_to_model(
            &conversation.tools,
            self.service.tool_format(model),
            &mut chat,
            model.spec(),
        );
        Ok(model.engine.prompts().build(&Input::Chat(chat), options)?)
    }

    /// A prompt that runs as written, with no chat template.
    pub fn raw_prompt(
        &self,
        model: &Served,
        pieces: &[Piece<'_>],
        add_special_tokens: bool,
        options: &PictureOptions,
    ) -> Result<Prompt> {
        let parts = pictures::load(self, model, &[pieces])?.concat();
        Ok(model.engine.prompts().build(
            &Input::Raw {
                parts,
                add_special_tokens,
            },
            options,
        )?)
    }

    /// A raw prompt as one turn of the user's. `None` unless it has a picture and none of the model's turn markers.
    pub fn prompt_as_turn(
        &self,
        model: &Served,
        pieces: &[Piece<'_>],
        options: &PictureOptions,
    ) -> Result<Option<Prompt>> {
        let has_picture = pieces.iter().any(|piece| piece.text().is_none());
        let is_plain = |format: &&TurnFormat| {
            !pieces
                .iter()
                .filter_map(Piece::text)
                .any(|text| format.is_used_in(text))
        };
        let Some(format) = model.turn_format().filter(is_plain) else {
            return Ok(None);
        };
        if !has_picture {
            return Ok(None);
        }
        // The template writes its own BOS token, and its own white space around the turn.
        let mut pieces = pieces.to_vec();
        if let Some(Piece::Text(first)) = pieces.first_mut() {
            *first = format.without_bos(first).trim_start();
        }
        if let Some(Piece::Text(last)) = pieces.last_mut() {
            *last = last.trim_end();
        }
        pieces.retain(|piece| piece.text() != Some(""));
        let conversation = Conversation {
            turns: vec![Turn::parts("user", pieces)],
            ..Conversation::default()
        };
        self.chat_prompt(model, conversation, options).map(Some)
    }
}
