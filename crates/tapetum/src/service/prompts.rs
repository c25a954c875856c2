//! Builds a request's prompt, from a conversation, raw text or tokens.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use tapetum_engine::{Content, Message, Part, Prompt};
use tapetum_models::chat::ReasoningFormat;
use tapetum_models::template::ChatTemplate;

use super::admission::Admission;
use super::error::{Error, Kind, Result};
use super::input::{Conversation, EarlierCall, Formatting, Input, Piece, RawPrompt, Role, Turn};
use super::models::Served;
use super::options::MediaOptions;
use super::placeholders::split_raw;
use super::turn_format::TurnFormat;
use super::{media, thinking, tools};

/// How a prompt has come about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// It is what the request has asked for.
    AsAsked,
    /// It is raw text, whose sender may not know that it needs turn markers.
    UncheckedText,
    /// Raw text has been made a user's turn.
    WrappedInTurn,
}

/// What the template is given beside a message's role and content.
fn template_fields(turn: &Turn) -> Map<String, Value> {
    // Templates read reasoning under any of three names.
    let texts = [
        ("name", &turn.name),
        ("tool_call_id", &turn.tool_call_id),
        ("reasoning_content", &turn.reasoning),
        ("reasoning", &turn.reasoning),
        ("thinking", &turn.reasoning),
    ];
    let mut fields = Map::new();
    for (key, text) in texts {
        if let Some(text) = text {
            fields.insert(key.to_owned(), text.as_str().into());
        }
    }
    if !turn.calls.is_empty() {
        let describe = |call: &EarlierCall| {
            let function = json!({"name": call.name, "arguments": call.arguments});
            json!({"id": call.id, "type": "function", "function": function})
        };
        let calls = turn.calls.iter().map(describe).collect();
        fields.insert("tool_calls".to_owned(), calls);
    }
    fields
}

fn to_message(turn: &Turn, parts: Vec<Part>) -> Message {
    let content = if turn.is_plain_text {
        let text = |part: Part| match part {
            Part::Text(text) => Some(text),
            _ => None,
        };
        Content::Text(parts.into_iter().filter_map(text).collect())
    } else {
        Content::Parts(parts)
    };
    Message {
        fields: template_fields(turn),
        ..Message::new(turn.role.name(), content)
    }
}

/// Mistral's templates have no field for reasoning, and expect it before the text.
fn put_reasoning_in_text(turn: &mut Turn, format: &ReasoningFormat) {
    if let Some(reasoning) = turn.reasoning.take().filter(|text| !text.is_empty()) {
        let marked = format!("{}{reasoning}{}", format.open, format.close);
        match turn.pieces.first_mut() {
            Some(Piece::Text(text)) => text.insert_str(0, &marked),
            _ => turn.pieces.insert(0, Piece::Text(marked)),
        }
    }
}

/// The model's turn format, if the pieces hold a picture and none of its markers.
fn missing_format<'a>(model: &'a Served, pieces: &[Piece]) -> Option<&'a TurnFormat> {
    let format = model.turn_format()?;
    let has_picture = pieces.iter().any(|piece| piece.text().is_none());
    let mut texts = pieces.iter().filter_map(Piece::text);
    let has_markers = texts.any(|text| format.is_used_in(text));
    (has_picture && !has_markers).then_some(format)
}

/// The template writes its own BOS token, and its own white space around the turn.
fn as_user_turn(mut pieces: Vec<Piece>, format: &TurnFormat) -> Turn {
    if let Some(Piece::Text(first)) = pieces.first_mut() {
        *first = format.without_bos(first).trim_start().to_owned();
    }
    if let Some(Piece::Text(last)) = pieces.last_mut() {
        last.truncate(last.trim_end().len());
    }
    pieces.retain(|piece| piece.text() != Some(""));
    Turn::parts(Role::User, pieces)
}

impl Admission {
    /// Blocks while it loads the media. The prompt may be longer than the model takes.
    pub fn prompt(&self, model: &Served, input: Input, options: &MediaOptions) -> Result<Prompt> {
        let (prompt, _) = self.prompt_with_origin(model, input, options)?;
        Ok(prompt)
    }

    pub(super) fn prompt_with_origin(
        &self,
        model: &Served,
        input: Input,
        options: &MediaOptions,
    ) -> Result<(Prompt, Origin)> {
        let prompt = match input {
            Input::Raw(raw) => return self.raw_prompt(model, raw, options),
            Input::Chat(conversation) => self.chat_prompt(model, conversation, options)?,
            Input::Tokens(tokens) => {
                let input = tapetum_engine::Input::Tokens(tokens);
                model.engine.prompts().build(&input, &options.pictures)?
            }
        };
        Ok((prompt, Origin::AsAsked))
    }

    fn compile_template(&self, model: &Served, source: &str) -> Result<ChatTemplate> {
        if !self.service.settings.trusts_templates {
            let problem = "needs the server to run with --trust-request-chat-template";
            return Err(Error::in_field("chat_template", problem));
        }
        let template = model.spec().compile_template(source);
        let mut template = template
            .map_err(|error| Error::in_field("chat_template", format!("failed: {error:#}")))?;
        template.apply(&model.config.template_overrides);
        Ok(template)
    }

    fn load_messages(
        &self,
        model: &Served,
        mut turns: Vec<Turn>,
        options: &MediaOptions,
    ) -> Result<Vec<Message>> {
        let take_pieces = |turn: &mut Turn| std::mem::take(&mut turn.pieces);
        let pieces = turns.iter_mut().map(take_pieces).collect();
        let contents = media::load(self, model, pieces, options)?;
        let pairs = turns.iter().zip(contents);
        Ok(pairs.map(|(turn, parts)| to_message(turn, parts)).collect())
    }

    fn chat_prompt(
        &self,
        model: &Served,
        mut conversation: Conversation,
        options: &MediaOptions,
    ) -> Result<Prompt> {
        let continues = conversation.continues_last_turn();
        let opens_turn = conversation.add_generation_prompt.unwrap_or(!continues);
        if continues && opens_turn {
            return Err(Error::invalid(
                "`continue_final_message` and `add_generation_prompt` cannot both be true",
            ));
        }
        let own_template = match &conversation.template {
            Some(source) => Some(self.compile_template(model, source)?),
            None => None,
        };
        let format = model.chat_format();
        let mut turns = std::mem::take(&mut conversation.turns);
        tools::pair_results(&mut turns, format.calls);
        if format.reasoning == Some(&ReasoningFormat::MISTRAL) {
            for turn in &mut turns {
                put_reasoning_in_text(turn, &ReasoningFormat::MISTRAL);
            }
        }
        let mut chat = model.chat(self.load_messages(model, turns, options)?);

        let template = own_template.as_ref().or(model.spec().template.as_ref());
        let mut variables = thinking::template_variables(&conversation, template);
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

        tools::show_to_model(&conversation.tools, format.calls, &mut chat, model.spec());
        let input = tapetum_engine::Input::Chat(chat);
        Ok(model.engine.prompts().build(&input, &options.pictures)?)
    }

    fn raw_prompt(
        &self,
        model: &Served,
        mut raw: RawPrompt,
        options: &MediaOptions,
    ) -> Result<(Prompt, Origin)> {
        let prompts = model.engine.prompts();
        if raw.formatting == Formatting::CompletionTemplate {
            let text = model.config.templates.completion(&raw.text);
            raw.text = text.map_err(|problem| Error::new(Kind::Template, problem))?;
        }
        prompts.check_picture_count(raw.pictures.len())?;
        prompts.check_clip_count(raw.videos.len())?;
        let pieces = split_raw(&raw.text, raw.pictures, raw.videos, model.spec())?;
        // The text may hold whole pictures, which the pieces now have too.
        drop(raw.text);

        if raw.formatting == Formatting::TurnIfUnmarked
            && let Some(format) = missing_format(model, &pieces)
        {
            let conversation = Conversation::new(vec![as_user_turn(pieces, format)]);
            let prompt = self.chat_prompt(model, conversation, options)?;
            return Ok((prompt, Origin::WrappedInTurn));
        }
        let groups = media::load(self, model, vec![pieces], options)?;
        let input = tapetum_engine::Input::Raw {
            parts: groups.into_iter().flatten().collect(),
            add_special_tokens: raw.add_special_tokens,
        };
        let origin = match raw.formatting {
            Formatting::AsWritten => Origin::AsAsked,
            Formatting::CompletionTemplate | Formatting::TurnIfUnmarked => Origin::UncheckedText,
        };
        Ok((prompts.build(&input, &options.pictures)?, origin))
    }
}
