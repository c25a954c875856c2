//! `tapetum run`: one answer, or a chat.

mod piped;
mod words;

use std::ffi::OsString;
use std::io::{BufRead, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ArgMatches, Args};
use indicatif::{ProgressBar, ProgressStyle};
use tapetum_engine::{
    Attached, Chat, Content, Engine, Event, Finish, Input, Message, Part, PictureOptions, Request,
    Sampling,
};
use tapetum_media::Picture;
use tracing::level_filters::LevelFilter;

use self::piped::Piped;
use self::words::Words;
use super::files::{display_name, read_picture};
use super::logging::{self, note};
use super::streams::Stdout;
use crate::config::{EngineFlags, FileFlags, PictureFlags, values};

const CHAT_HELP: &str = "Type a message. /image FILE adds a picture to it, /clear starts again, and /exit or Ctrl-D leaves.";

#[derive(Args)]
pub struct RunArgs {
    /// A hub name or a folder
    model: String,
    /// The question, and further pictures. What is piped in goes before the question. Without one, a chat begins
    #[arg(value_name = "QUESTION")]
    words: Vec<OsString>,
    /// A file, a URL, or - for stdin; more may follow it
    #[arg(long = "image", short, value_name = "PICTURE")]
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

fn attach(picture: Picture) -> Part {
    Part::Picture(Attached::from(picture))
}

fn read_named_picture(path: &Path, max_pixels: u64) -> Result<Picture> {
    if piped::is_stdin(path) {
        Picture::new(piped::read_all()?, max_pixels)
            .map_err(|error| anyhow!("the picture on stdin {error}"))
    } else {
        read_picture(path, max_pixels)
    }
}

pub fn run(arguments: RunArgs, matches: &ArgMatches, ends_with_question: bool) -> Result<()> {
    logging::start(LevelFilter::WARN, false, &[]);
    let options = arguments.engine.options(&arguments.pictures);
    let max_pixels = options.limits.picture_pixels;
    let Words { pictures, question } = Words::sort(
        arguments.images,
        arguments.words,
        matches,
        ends_with_question,
    )?;
    let pending = pictures
        .iter()
        .map(|path| read_named_picture(path, max_pixels).map(attach))
        .collect::<Result<_>>()?;
    let is_piped =
        !std::io::stdin().is_terminal() && !pictures.iter().any(|path| piped::is_stdin(path));
    let reader = (is_piped && question.is_some()).then(piped::Reader::start);

    let spec = Arc::new(arguments.files.read_spec(&arguments.model)?);
    let mut session = Session {
        engine: Engine::load(spec, &arguments.engine.device.open(None)?, &options)?,
        options: arguments.pictures.options(),
        max_tokens: arguments.max_tokens,
        history: arguments
            .system
            .map(|text| Message::new("system", Content::Text(text)))
            .into_iter()
            .collect(),
        pending,
    };
    let Some(mut question) = question else {
        return session.chat();
    };
    match reader {
        Some(reader) if reader.is_idle() => {
            return session
                .ask(&question)
                .and_then(|()| reader.check_still_idle());
        }
        Some(reader) => match reader.finish(max_pixels)? {
            Piped::Nothing => {}
            Piped::Picture(picture) => session.pending.push(attach(picture)),
            Piped::Text(text) => question = format!("{text}\n\n{question}"),
        },
        None => {}
    }
    session.ask(&question)
}

struct Session {
    engine: Engine,
    options: PictureOptions,
    max_tokens: Option<usize>,
    history: Vec<Message>,
    /// Pictures for the next message.
    pending: Vec<Part>,
}

impl Session {
    fn chat(&mut self) -> Result<()> {
        let mut input = std::io::stdin().lock();
        let mut failures = 0;
        note(CHAT_HELP);
        loop {
            if input.is_terminal() {
                logging::show("> ");
            }
            let mut line = Vec::new();
            if input.read_until(b'\n', &mut line)? == 0 {
                break;
            }
            let Some(line) = str::from_utf8(&line)
                .ok()
                .filter(|line| !line.contains('\0'))
            else {
                ensure!(
                    input.is_terminal(),
                    "stdin is not text in UTF-8; if it is a picture, give a question about it"
                );
                note("error: the line is not text in UTF-8");
                continue;
            };
            let line = line.trim_start_matches('\u{feff}').trim();
            let done = match line.split_once(char::is_whitespace).unwrap_or((line, "")) {
                ("", _) => Ok(()),
                ("/exit" | "/quit" | "/bye", _) => break,
                ("/help", _) | ("/image", "") => {
                    note(CHAT_HELP);
                    Ok(())
                }
                ("/clear", _) => {
                    self.history.retain(|message| message.role == "system");
                    self.pending.clear();
                    Ok(())
                }
                ("/image", name) => self.add_picture(name.trim()),
                _ => self.ask(line),
            };
            match done {
                Err(error) if error.is::<std::io::Error>() && error.chain().count() == 1 => {
                    return Err(error);
                }
                Err(error) => {
                    logging::report_error(&error);
                    failures += 1;
                }
                Ok(()) => {}
            }
        }
        ensure!(
            failures == 0 || input.is_terminal(),
            "{failures} line(s) of the input failed"
        );
        ensure!(
            self.pending.is_empty() || input.is_terminal(),
            "no question came for {} picture(s)",
            self.pending.len()
        );
        Ok(())
    }

    /// A terminal quotes or escapes the name of a file that is dropped on it.
    fn add_picture(&mut self, typed: &str) -> Result<()> {
        let unquoted =
            shlex::split(typed).filter(|words| words.len() == 1 && !Path::new(typed).exists());
        let name = unquoted.as_ref().map_or(typed, |words| &words[0]);
        let in_home = name
            .strip_prefix("~/")
            .and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let max_pixels = self.engine.prompts().limits().picture_pixels;
        self.pending.push(attach(read_picture(
            &in_home.unwrap_or_else(|| name.into()),
            max_pixels,
        )?));
        note(format_args!("Added {:?}.", display_name(Path::new(name))));
        Ok(())
    }

    /// A message that fails is left out of the history, with its pictures.
    fn ask(&mut self, question: &str) -> Result<()> {
        let parts = self
            .pending
            .drain(..)
            .chain([Part::Text(question.to_owned())])
            .collect();
        let mut messages = [
            &self.history[..],
            &[Message::new("user", Content::Parts(parts))],
        ]
        .concat();
        let prompts = self.engine.prompts();
        let prompt = prompts.build(&Input::Chat(Chat::new(messages.clone())), &self.options)?;
        if let Some(budget) = prompt.shrunk_to() {
            note(format_args!(
                "Each picture was shrunk to at most {budget} tokens, so that the prompt fits."
            ));
        }
        let mut request = Request::new(
            prompt,
            Sampling {
                temperature: 0.0,
                ..Sampling::new(&prompts.spec().defaults)
            },
        );
        request.stopping.max_tokens = self.max_tokens;
        let answer = tokio::runtime::Builder::new_current_thread()
            .build()
            .context("no runtime")?
            .block_on(self.stream(request))?;
        messages.push(Message::new("assistant", Content::Text(answer)));
        self.history = messages;
        Ok(())
    }

    async fn stream(&self, request: Request) -> Result<String> {
        let (prompt_tokens, all_tiles) = (
            request.prompt.tokens().len(),
            request.prompt.picture_costs().map(|cost| cost.tiles).sum(),
        );
        let (started, mut generation) = (Instant::now(), self.engine.generate(request)?);
        let bar = ProgressBar::new(1).with_style(ProgressStyle::with_template(
            "{msg} {bar:24} {pos}/{len} {elapsed}",
        )?);
        let bar = bar.with_finish(indicatif::ProgressFinish::AndClear);
        let mut out = Stdout::open()?;
        let is_terminal = out.is_terminal();
        let mut answer = String::new();
        let (mut first_token, mut count, mut finish) = (Duration::ZERO, 0, None);
        while let Some(event) = generation.next().await {
            match event? {
                Event::Progress { tiles, tokens } => {
                    let (stage, done, all) = if tiles < all_tiles {
                        ("tiles", tiles, all_tiles)
                    } else {
                        ("prompt", tokens, prompt_tokens)
                    };
                    bar.set_length(all as u64);
                    bar.set_position(done as u64);
                    bar.set_message(stage);
                }
                Event::Start(_) => {
                    first_token = started.elapsed();
                    bar.finish_and_clear();
                }
                Event::Token(token) => {
                    let text = if answer.is_empty() {
                        token.text.trim_start()
                    } else {
                        &token.text
                    };
                    // A picture can make a model say anything, and a terminal obeys control characters.
                    let is_shown =
                        |c: &char| !is_terminal || !c.is_control() || matches!(c, '\n' | '\t');
                    let shown: String = text.chars().filter(is_shown).collect();
                    out.write_all(shown.as_bytes())?;
                    (answer, count, finish) = (answer + text, count + 1, token.finish);
                }
            }
        }
        writeln!(out)?;
        let rate = f64::from(count - 1) / (started.elapsed() - first_token).as_secs_f64();
        let rate = if count > 1 {
            format!(" at {rate:.1} tokens/s")
        } else {
            String::new()
        };
        let cut = if finish == Some(Finish::Length) {
            ", cut off at the limit"
        } else {
            ""
        };
        note(format_args!(
            "[prompt: {prompt_tokens} tokens; first token after {first_token:.2?}; answer: {count} tokens{rate}{cut}]"
        ));
        Ok(answer)
    }
}
