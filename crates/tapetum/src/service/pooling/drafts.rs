//! Writes inputs and pairs into the prompts that their checkpoint was trained on.

use std::sync::Arc;

use tapetum_engine::{Chat, Content, Message, Part, Prompt};
use tapetum_models::pooling::{PairTemplate, PoolingSpec};
use tapetum_models::template::ChatTemplate;

use super::request::{Instruction, Item, PoolingOptions};
use crate::service::admission::Admission;
use crate::service::error::{Error, Result};
use crate::service::input::{Conversation, Input, Piece, Role, Turn};
use crate::service::media;
use crate::service::models::Served;
use crate::service::options::MediaOptions;

/// A prompt that has yet to be tokenized.
pub enum Draft {
    /// Its media are not loaded yet.
    Conversation(Box<Conversation>),
    Loaded(tapetum_engine::Input),
}

/// The instruction that an input gets.
#[derive(Clone, Copy)]
pub struct Guidance<'a> {
    text: Option<&'a str>,
    /// Whether the request has asked for it, so that it may not be left out.
    is_asked_for: bool,
}

impl<'a> Guidance<'a> {
    /// For a prompt that has no place for an instruction. `reason` says why.
    fn leave_out(self, reason: &str) -> Result<()> {
        if self.is_asked_for {
            return Err(Error::invalid(format!(
                "the instruction would not reach the model, since {reason}; leave it out"
            )));
        }
        Ok(())
    }

    fn text(self) -> Option<&'a str> {
        self.text.filter(|text| !text.is_empty())
    }

    fn message(self) -> Option<Message> {
        let content = Content::Text(self.text()?.to_owned());
        Some(Message::new("system", content))
    }
}

/// Makes the prompts of one request.
pub struct Drafter<'a> {
    pub admission: &'a Admission,
    pub model: &'a Served,
    pub pooling: &'a PoolingSpec,
    pub media: &'a MediaOptions,
    pub options: &'a PoolingOptions,
}

impl<'a> Drafter<'a> {
    /// The first of the checkpoint's instructions that has one of these names, or else its default one.
    pub fn usual_guidance(&self, names: &[&str]) -> Guidance<'a> {
        let prompts = &self.pooling.prompts;
        let named = names
            .iter()
            .find_map(|&name| prompts.instructions.get(name));
        Guidance {
            text: named
                .or(prompts.default_instruction.as_ref())
                .map(String::as_str),
            is_asked_for: false,
        }
    }

    /// The request's own instruction, or else the usual one.
    pub fn guidance(&self, usual_names: &[&str]) -> Result<Guidance<'a>> {
        let known = &self.pooling.prompts.instructions;
        let text = match &self.options.instruction {
            None => return Ok(self.usual_guidance(usual_names)),
            Some(Instruction::Text(text)) => text,
            Some(Instruction::Named(name)) => known.get(name).ok_or_else(|| {
                let names: Vec<&String> = known.keys().collect();
                let problem =
                    format!("must be one of this checkpoint's prompts, which are {names:?}");
                Error::in_field("prompt_name", problem)
            })?,
        };
        Ok(Guidance {
            text: Some(text),
            is_asked_for: !text.is_empty(),
        })
    }

    fn compile<T>(&self, compile: impl FnOnce(&str) -> anyhow::Result<T>) -> Result<Option<T>> {
        let Some(source) = &self.options.template else {
            return Ok(None);
        };
        if !self.admission.service.settings.trusts_templates {
            let problem = "needs the server to run with --trust-request-chat-template";
            return Err(Error::in_field("chat_template", problem));
        }
        let failed = |error| Error::in_field("chat_template", format!("failed: {error:#}"));
        compile(source).map(Some).map_err(failed)
    }

    /// The request's own template for inputs, if it has one.
    pub fn own_template(&self) -> Result<Option<Arc<ChatTemplate>>> {
        self.compile(|source| self.model.spec().compile_template(source).map(Arc::new))
    }

    /// The template for a reranker's pairs, if there is any.
    pub fn pair_template(&self) -> Result<Option<PairTemplate>> {
        let own = self.compile(|source| self.model.spec().compile_pair_template(source))?;
        Ok(own.or_else(|| self.pooling.pairs.clone()))
    }

    pub fn load(&self, pieces: Vec<Piece>) -> Result<Vec<Part>> {
        let groups = media::load(self.admission, self.model, vec![pieces], self.media)?;
        Ok(groups.into_iter().flatten().collect())
    }

    /// vLLM's examples write the whole turn format into a text, which must then not be wrapped a second time.
    fn is_written_out(&self, parts: &[Part]) -> bool {
        let mut markers = self.model.spec().tokenizer.special_names();
        let has_marker = match parts.first() {
            Some(Part::Text(text)) => markers.any(|marker| text.starts_with(marker)),
            _ => false,
        };
        has_marker || self.options.add_special_tokens == Some(false)
    }

    fn raw(&self, parts: Vec<Part>) -> Draft {
        Draft::Loaded(tapetum_engine::Input::Raw {
            parts,
            add_special_tokens: self.options.add_special_tokens.unwrap_or(true),
        })
    }

    fn with_variables(&self, mut chat: Chat) -> Draft {
        let flags = &self.model.config.template_overrides.variables;
        for variables in [
            &self.pooling.prompts.variables,
            flags,
            &self.options.variables,
        ] {
            chat.variables.extend(variables.clone());
        }
        Draft::Loaded(tapetum_engine::Input::Chat(chat))
    }

    /// Follows sentence-transformers: an instruction is a system message where there is a template, and else the start
    /// of the text.
    pub fn content(
        &self,
        mut parts: Vec<Part>,
        guidance: Guidance<'_>,
        own_template: Option<&Arc<ChatTemplate>>,
    ) -> Result<Draft> {
        if self.is_written_out(&parts) {
            guidance.leave_out("the input is taken as it is written")?;
            return Ok(self.raw(parts));
        }
        if !self.pooling.prompts.uses_template && own_template.is_none() {
            parts.splice(..0, guidance.text().map(|text| Part::Text(text.to_owned())));
            return Ok(self.raw(parts));
        }
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        let mut messages = Vec::from_iter(guidance.message());
        messages.push(Message::new("user", Content::Parts(parts)));
        Ok(self.with_variables(Chat {
            template: own_template.cloned(),
            add_generation_prompt: self.pooling.prompts.add_generation_prompt,
            ..Chat::new(messages)
        }))
    }

    fn conversation(&self, mut chat: Box<Conversation>, guidance: Guidance<'_>) -> Result<Draft> {
        if chat.turns.iter().any(|turn| turn.role == Role::System) {
            guidance.leave_out("the messages have a system message of their own")?;
        } else if let Some(text) = guidance.text() {
            chat.turns.insert(0, Turn::text(Role::System, text));
        }
        let prompts = &self.pooling.prompts;
        let continues = chat.continue_final_message == Some(true);
        chat.add_generation_prompt
            .get_or_insert(prompts.add_generation_prompt && !continues);
        for (name, value) in &prompts.variables {
            chat.variables.entry(name).or_insert_with(|| value.clone());
        }
        Ok(Draft::Conversation(chat))
    }

    pub fn item(
        &self,
        item: Item,
        guidance: Guidance<'_>,
        own_template: Option<&Arc<ChatTemplate>>,
    ) -> Result<Draft> {
        match item {
            Item::Content(pieces) => self.content(self.load(pieces)?, guidance, own_template),
            Item::Chat(conversation) => self.conversation(conversation, guidance),
            Item::Tokens(tokens) => {
                guidance.leave_out("the input is token ids")?;
                Ok(Draft::Loaded(tapetum_engine::Input::Tokens(tokens)))
            }
        }
    }

    /// Writes the one prompt from which a reranker scores a pair.
    pub fn pair(
        &self,
        query: &[Part],
        document: Vec<Part>,
        guidance: Guidance<'_>,
        template: Option<&PairTemplate>,
    ) -> Result<Draft> {
        let template = match template {
            Some(template) if !self.is_written_out(query) => template,
            _ => {
                guidance.leave_out("the query and the document go through no template")?;
                return Ok(self.raw([query.to_vec(), document].concat()));
            }
        };
        let mut messages = Vec::new();
        if template.shows_instruction {
            messages.extend(guidance.message());
        } else {
            guidance.leave_out("the template shows none")?;
        }
        messages.push(Message::new("query", Content::Parts(query.to_vec())));
        messages.push(Message::new("document", Content::Parts(document)));
        // vLLM lets the tokenizer add to what a user's template has written, and sentence-transformers does not.
        let is_users =
            self.options.template.is_some() || self.model.spec().overrides.chat_template.is_some();
        Ok(self.with_variables(Chat {
            template: Some(Arc::clone(&template.template)),
            add_special_tokens: is_users,
            ..Chat::new(messages)
        }))
    }

    /// The prompt may be longer than the model takes.
    pub fn build(&self, draft: Draft) -> Result<Prompt> {
        let conversation = match draft {
            Draft::Conversation(conversation) => conversation,
            Draft::Loaded(input) => {
                let prompts = self.model.engine.prompts();
                return Ok(prompts.build(&input, &self.media.pictures)?);
            }
        };
        let input = Input::Chat(*conversation);
        let mut prompt = self.admission.prompt(self.model, input, self.media)?;
        // A vision model's processor adds the tokenizer's end tokens to every conversation.
        let spec = self.model.spec();
        let [_, added] = spec.tokenizer.frame();
        let is_unwanted = self.options.add_special_tokens == Some(false) && spec.vision().is_some();
        if is_unwanted && prompt.tokens().ends_with(added) {
            let length = prompt.tokens().len();
            prompt.remove(length - added.len()..length)?;
        }
        Ok(prompt)
    }
}
