//! `tapetum run`: one answer, or a chat.

mod chat;
mod concatenated;
mod piped;
mod session;
mod words;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{ArgMatches, Args};
use tapetum_media::Medium;
use tracing::level_filters::LevelFilter;

use self::piped::Piped;
use self::session::Session;
use self::words::Words;
use super::files::read_medium;
use super::logging;
use crate::config::{EngineFlags, FileFlags, PictureFlags, own_pictures, values};
use crate::service::{Limits, LocalService, ModelConfig, Models, Settings};

#[derive(Args)]
pub struct RunArgs {
    /// A hub name or a folder
    model: String,
    /// The question, and further files. What is piped in goes before the question. Without one, a chat begins
    #[arg(value_name = "QUESTION")]
    words: Vec<OsString>,
    /// A picture, a PDF or a clip: a file, a URL, or - for stdin. More may follow it
    #[arg(long = "image", short, visible_aliases = ["file", "video"], value_name = "FILE")]
    images: Vec<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The most tokens in an answer [default: the rest of the context]
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    max_tokens: Option<usize>,
    #[command(flatten)]
    pictures: PictureFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    files: FileFlags,
}

impl RunArgs {
    /// Blocks while the model loads. The service gets plain questions, and its media are open already.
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
            grammars: false,
            tool_format: None,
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
    let max_pixels = arguments.pictures.limits().picture_pixels;
    let mut media = Vec::new();
    for path in &words.media {
        media.push(read_named_medium(path, max_pixels)?);
    }

    let names_stdin = words.media.iter().any(|path| piped::is_stdin(path));
    let is_piped = !std::io::stdin().is_terminal() && !names_stdin;
    // Without a question, stdin holds the lines of a chat.
    let reader = if is_piped && words.question.is_some() {
        Some(piped::Reader::start())
    } else {
        None
    };

    let local = arguments.start_service()?;
    let mut session = Session::new(local, arguments.system, arguments.max_tokens);
    session.media = media;
    match (words.question, reader) {
        (None, _) => chat::chat(&mut session),
        (Some(question), None) => session.ask(&question),
        (Some(question), Some(reader)) => ask_with_piped_input(&mut session, &question, reader),
    }
}

fn read_named_medium(path: &Path, max_pixels: u64) -> Result<Medium> {
    if piped::is_stdin(path) {
        piped::read_medium(max_pixels)
    } else {
        read_medium(path, max_pixels)
    }
}

fn ask_with_piped_input(
    session: &mut Session,
    question: &str,
    reader: piped::Reader,
) -> Result<()> {
    if reader.is_idle() {
        session.ask(question)?;
        return reader.check_still_idle();
    }
    match reader.finish(session.max_pixels())? {
        Piped::Nothing => session.ask(question),
        Piped::Text(text) => session.ask(&format!("{text}\n\n{question}")),
        Piped::Medium(medium) => {
            session.media.push(medium);
            session.ask(question)
        }
    }
}
