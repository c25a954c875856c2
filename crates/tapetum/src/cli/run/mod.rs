//! `tapetum run`: one answer, or a chat.

mod attachments;
mod chat;
mod commands;
mod concatenated;
mod editor;
mod interrupt;
mod mentions;
mod piped;
mod printer;
mod sampling;
mod session;
mod words;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Args};
use tracing::level_filters::LevelFilter;

use self::mentions::Kind;
use self::piped::Piped;
use self::sampling::AnswerFlags;
use self::session::{Preferences, Session};
use self::words::Words;
use super::logging;
use crate::config::{EngineFlags, FileFlags, PictureFlags, own_pictures};
use crate::service::{Limits, LocalService, ModelConfig, Models, Settings};

#[derive(Args)]
pub struct RunArgs {
    /// A hub name or a folder
    model: String,
    /// The question, and further files. What is piped in goes before the question. Without one, a chat begins
    #[arg(value_name = "QUESTION")]
    words: Vec<OsString>,
    /// A picture, a PDF or a clip: a file, a folder, a URL, or - for stdin. More may follow it
    #[arg(long = "image", short, visible_aliases = ["file", "video"], value_name = "FILE")]
    images: Vec<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    answers: AnswerFlags,
    #[command(flatten)]
    pictures: PictureFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    files: FileFlags,
}

impl RunArgs {
    /// Blocks while the model loads. The limits are for fields that it is never sent, and its media are open already.
    fn start_service(&self) -> Result<LocalService> {
        let settings = Settings {
            limits: Limits {
                json_depth: 0,
                choices: 1,
                prompts: 1,
                pooled_inputs: 1,
                stop_texts: 0,
                top_logprobs: 0,
            },
            // The engine may still hold the last request when the next one comes.
            concurrent_requests: u32::MAX as usize,
            waiting_bytes: usize::MAX,
            fetch: own_pictures(),
            paces_fetches: false,
            media: self.pictures.options(),
            trusts_templates: false,
            grammars: true,
            seed: None,
            logs_answers: false,
            loads_at_start: true,
        };
        let config = ModelConfig {
            names: vec![self.model.clone()],
            source: self.model.clone(),
            ..ModelConfig::default()
        };
        let device = self.engine.device.open(None)?;
        let options = self.engine.options(&self.pictures);
        let files = self.files.clone();
        let read_spec = Box::new(move |source: &str| files.read_spec(source));
        let models = Models::new(vec![config], device, options, read_spec)?;
        LocalService::start(settings, models)
    }
}

/// `ends_with_question` says that the last word came after `--`.
pub fn run(arguments: RunArgs, matches: &ArgMatches, ends_with_question: bool) -> Result<()> {
    logging::start(LevelFilter::WARN, false, &[]);
    let words = Words::sort(
        &arguments.images,
        &arguments.words,
        matches,
        ends_with_question,
    )?;
    let preferences = Preferences {
        system: arguments.system.clone(),
        options: arguments.answers.options()?,
        thinking: arguments.answers.thinking(),
    };
    let media = attachments::read(&words.media, &arguments.pictures.limits())?;

    let is_terminal = std::io::stdin().is_terminal();
    let names_stdin = words.media.iter().any(|path| piped::is_stdin(path));
    // Without a question, stdin holds the lines of a chat.
    let reader = if !is_terminal && !names_stdin && words.question.is_some() {
        Some(piped::Reader::start())
    } else {
        None
    };

    let mut session = Session::new(arguments.start_service()?, preferences);
    session.media = media;
    match words.question {
        Some(question) => ask_once(&mut session, question, reader, ends_with_question),
        None if is_terminal => chat::at_terminal(&mut session),
        None => chat::from_script(&mut session),
    }
}

/// Unless the question `is_literal`, a path in it adds its file where there is no other input.
fn ask_once(
    session: &mut Session,
    mut question: String,
    reader: Option<piped::Reader>,
    is_literal: bool,
) -> Result<()> {
    let mut idle_reader = None;
    let mut input = Piped::Nothing;
    match reader {
        Some(reader) if reader.is_idle() => idle_reader = Some(reader),
        Some(reader) => input = reader.finish(session.limits().picture_pixels)?,
        None => {}
    }
    match input {
        Piped::Text(text) => question = format!("{text}\n\n{question}"),
        Piped::Medium(medium) => session.media.push(medium),
        Piped::Nothing if session.media.is_empty() && !is_literal => {
            let found = mentions::find(&question);
            if found.iter().any(|mention| mention.kind == Kind::Medium) {
                question = chat::attach_mentioned(session, &question, &found)?;
            }
        }
        Piped::Nothing => {}
    }
    session.ask(&question)?;
    idle_reader.map_or(Ok(()), |reader| reader.check_still_idle())
}
