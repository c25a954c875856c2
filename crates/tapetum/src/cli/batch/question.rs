//! What is asked about each picture, page, document or clip in a folder. It goes to the service as a typed request.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::value::to_raw_value;
use tapetum_engine::{Choice, Finish};
use tapetum_media::{Medium, Rgb, Size};

use super::ending::{Ending, FormatKind};
use super::fingerprint::{AnswerSettings, PAGES_SETTING};
use super::loops;
use super::outline::ReplyOutline;
use super::pages::Per;
use super::response::{PendingResponse, Response};
use crate::cli::files::piece_of;
use crate::cli::schema::{SCHEMA_FLAG, Schema};
use crate::json;
use crate::server::ChatWriter;
use crate::service::{
    self, Admission, Conversation, Generation, Input, LocalService, Piece, Request, Role, Source,
    Turn, block_on, prepare_on,
};

pub struct Question {
    pub prompt: String,
    pub schema: Option<Schema>,
    /// If it is not set, the model's default applies, as in chat.
    pub max_tokens: Option<usize>,
    pub temperature: f64,
    pub per: Per,
    pub finds_loops: bool,
}

impl Question {
    pub fn format(&self) -> FormatKind {
        match self.schema {
            Some(_) => FormatKind::Json,
            None => FormatKind::Text,
        }
    }

    pub fn add_to(&self, settings: &mut AnswerSettings) {
        settings.set_digest("--prompt", &self.prompt.as_str().into());
        match &self.schema {
            // With a schema, an answer is whole or it is an error. So the limit changes none that is kept, and may be
            // raised.
            Some(schema) => settings.set_digest(SCHEMA_FLAG, &schema.as_written),
            None => settings.set_optional("--max-tokens", self.max_tokens),
        }
        settings.set("--temperature", self.temperature);
        if self.temperature == 0.0 {
            settings.unset("--seed");
        }
        match self.per {
            // A page's answer does not depend on which others are chosen.
            Per::Page => settings.unset(PAGES_SETTING),
            Per::Document => settings.set("--per", "document"),
        }
    }

    /// A model, a schema or a setting that is refused would otherwise be written down as an error for every picture.
    pub fn check(&self, local: &LocalService) -> Result<()> {
        if let Some(schema) = &self.schema {
            let most = local.service().settings.limits.json_depth;
            ensure!(
                json::depth(schema.unwrapped()) <= most,
                "{SCHEMA_FLAG} nests more than {most} levels deep (--max-json-depth)"
            );
        }
        let trials = async {
            self.build_prompt_with_picture(local).await?;
            self.answer_without_picture(local).await
        };
        block_on(trials).map_err(|error| anyhow!(error.message))
    }

    /// The prompt is not run: its picture may take long, or cost more tokens than those in the folder.
    async fn build_prompt_with_picture(&self, local: &LocalService) -> service::Result<()> {
        let pixel = Rgb::new(Size::new(1, 1), vec![0; 3]);
        let turn = self.turn_about(Piece::picture(Source::Url(pixel.to_data_url())));
        let request = self.request(local, turn)?;
        let (admission, _waiting) = Admission::new(local.service())?;
        let build = move || admission.prompt(&request.model, request.input, &request.media);
        prepare_on(local.runtime(), build).await??;
        Ok(())
    }

    async fn answer_without_picture(&self, local: &LocalService) -> service::Result<()> {
        let mut request = self.request(local, Turn::text(Role::User, &self.prompt))?;
        request.options.stopping.max_tokens = Some(1);
        whole_answers(local.submit(request).await).await?;
        Ok(())
    }

    /// Returns once the engine has the request. So one process reads a document's text layers in turn, where a hundred
    /// requests that were prepared side by side would wait for one, and then do without.
    pub fn send(&self, local: &LocalService, medium: Medium) -> Result<PendingResponse> {
        let turn = self.turn_about(piece_of(medium));
        let request = self.request(local, turn);
        let request = request.map_err(|error| anyhow!(error.message))?;
        let model = Arc::clone(&request.model);
        let format = self.format();
        let finds_loops = self.finds_loops;
        let submitted = block_on(local.submit(request));
        let task = local.runtime().spawn(async move {
            let (mut generation, answers) = match whole_answers(submitted).await {
                Ok(answered) => answered,
                Err(error) => return Response::refusal(&error),
            };
            let writer = ChatWriter::plain(model.name());
            let body = to_raw_value(&writer.whole(&mut generation, &answers))?;
            let ending = ending(&answers[0], &ReplyOutline::read(&body)?, finds_loops);
            Response::answer(body, ending, format)
        });
        Ok(Box::new(|| {
            block_on(task).context("the engine has stopped")?
        }))
    }

    fn turn_about(&self, medium: Piece) -> Turn {
        let pieces = vec![medium, Piece::Text(self.prompt.clone())];
        Turn::parts(Role::User, pieces)
    }

    fn request(&self, local: &LocalService, turn: Turn) -> service::Result<Request> {
        let conversation = Conversation::new(vec![turn]);
        let mut request = local.service().request(Input::Chat(conversation))?;
        let options = &mut request.options;
        options.stopping.max_tokens = self.max_tokens.or(options.stopping.max_tokens);
        options.stopping.repetition = self.finds_loops.then_some(loops::WHILE_ANSWERING);
        options.sampling.temperature = Some(self.temperature as f32);
        options.format = self.schema.as_ref().map(Schema::format);
        Ok(request)
    }
}

async fn whole_answers(
    submitted: service::Result<Generation>,
) -> service::Result<(Generation, Vec<Choice>)> {
    let mut generation = submitted?;
    generation.begin().await?;
    let answers = generation.collect().await?;
    Ok((generation, answers))
}

/// The reply has the text without the reasoning, but a loop may be in either.
fn ending(answer: &Choice, reply: &ReplyOutline, finds_loops: bool) -> Ending {
    let is_cut_off = answer.finish() == Some(&Finish::Length);
    if is_cut_off && finds_loops && loops::was_cut_off_in_loop(&answer.text()) {
        return Ending::InLoop;
    }
    reply.ending()
}
