//! `tapetum run`: one answer, or a chat.

use std::io::{BufRead, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use tapetum_engine::{
    Attached, Chat, Content, Engine, Event, Finish, Input, Message, Part, PictureOptions, Request, Sampling,
};
use tracing::level_filters::LevelFilter;

use super::files::{display_name, read_picture};
use super::flags::{EngineFlags, FileFlags, PictureFlags};
use super::values;

const CHAT_HELP: &str =
    "Type a message. /image FILE adds a picture to it, /clear starts again, and /exit or Ctrl-D leaves.";

#[derive(Args)]
pub struct RunArgs {
    /// A hub name or a folder
    model: String,
    /// Without one, a chat begins
    question: Option<String>,
    /// A file or URL; repeat it for more pictures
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

fn attach(path: &Path, max_pixels: u64) -> Result<Part> {
    Ok(Part::Picture(Attached::from(read_picture(path, max_pixels)?)))
}

pub fn run(arguments: RunArgs) -> Result<()> {
    super::logging::start(LevelFilter::WARN, false, &[]);
    let options = arguments.engine.options(&arguments.pictures);
    let pending =
        arguments.images.iter().map(|path| attach(path, options.limits.picture_pixels)).collect::<Result<_>>()?;
    let spec = Arc::new(arguments.files.read_spec(&arguments.model)?);
    let engine = Engine::load(spec, &arguments.engine.device.open(None)?, &options)?;
    let history = arguments.system.map(|text| Message::new("system", Content::Text(text))).into_iter().collect();
    let mut session =
        Session { engine, options: arguments.pictures.options(), max_tokens: arguments.max_tokens, history, pending };
    match arguments.question {
        Some(question) => session.ask(&question),
        None => session.chat(),
    }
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
        let (mut input, mut failures) = (std::io::stdin().lock(), 0);
        eprintln!("{CHAT_HELP}");
        loop {
            if input.is_terminal() {
                eprint!("> ");
            }
            let mut line = Vec::new();
            if input.read_until(b'\n', &mut line)? == 0 {
                break;
            }
            let line = String::from_utf8_lossy(&line);
            let line = line.trim_start_matches('\u{feff}').trim();
            let done = match line.split_once(char::is_whitespace).unwrap_or((line, "")) {
                ("", _) => Ok(()),
                ("/exit" | "/quit" | "/bye", _) => break,
                ("/help", _) | ("/image", "") => writeln!(std::io::stderr(), "{CHAT_HELP}").map_err(Into::into),
                ("/clear", _) => {
                    self.history.retain(|message| message.role == "system");
                    self.pending.clear();
                    Ok(())
                }
                ("/image", name) => self.add_picture(name.trim()),
                _ => self.ask(line),
            };
            match done {
                Err(error) if error.is::<std::io::Error>() && error.chain().count() == 1 => return Err(error),
                Err(error) => {
                    eprintln!("error: {error:#}");
                    failures += 1;
                }
                Ok(()) => {}
            }
        }
        ensure!(failures == 0 || input.is_terminal(), "{failures} line(s) of the input failed");
        Ok(())
    }

    /// A terminal quotes or escapes the name of a file that is dropped on it.
    fn add_picture(&mut self, typed: &str) -> Result<()> {
        let unquoted = shlex::split(typed).filter(|words| words.len() == 1 && !Path::new(typed).exists());
        let name = unquoted.as_ref().map_or(typed, |words| &words[0]);
        let in_home = name.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        self.pending
            .push(attach(&in_home.unwrap_or_else(|| name.into()), self.engine.prompts().limits().picture_pixels)?);
        eprintln!("Added {:?}.", display_name(Path::new(name)));
        Ok(())
    }

    /// A message that fails is left out of the history, with its pictures.
    fn ask(&mut self, question: &str) -> Result<()> {
        let parts = self.pending.drain(..).chain([Part::Text(question.to_owned())]).collect();
        let mut messages = [&self.history[..], &[Message::new("user", Content::Parts(parts))]].concat();
        let prompts = self.engine.prompts();
        let prompt = prompts.build(&Input::Chat(Chat::new(messages.clone())), &self.options)?;
        if let Some(budget) = prompt.shrunk_to() {
            eprintln!("Each picture was shrunk to at most {budget} tokens, so that the prompt fits.");
        }
        let mut request =
            Request::new(prompt, Sampling { temperature: 0.0, ..Sampling::new(&prompts.spec().defaults) });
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
        let (prompt_tokens, all_tiles) =
            (request.prompt.tokens().len(), request.prompt.picture_costs().map(|cost| cost.tiles).sum());
        let (started, mut generation) = (Instant::now(), self.engine.generate(request)?);
        let bar = ProgressBar::new(1).with_style(ProgressStyle::with_template("{msg} {bar:24} {pos}/{len} {elapsed}")?);
        let bar = bar.with_finish(indicatif::ProgressFinish::AndClear);
        let (mut out, mut answer) = (std::io::stdout().lock(), String::new());
        let (mut first_token, mut count, mut finish) = (Duration::ZERO, 0, None);
        while let Some(event) = generation.next().await {
            match event? {
                Event::Progress { tiles, tokens } => {
                    let (stage, done, all) =
                        if tiles < all_tiles { ("tiles", tiles, all_tiles) } else { ("prompt", tokens, prompt_tokens) };
                    bar.set_length(all as u64);
                    bar.set_position(done as u64);
                    bar.set_message(stage);
                }
                Event::Start(_) => {
                    first_token = started.elapsed();
                    bar.finish_and_clear();
                }
                Event::Token(token) => {
                    let text = if answer.is_empty() { token.text.trim_start() } else { &token.text };
                    // A picture can make a model say anything, and a terminal obeys control characters.
                    let is_shown = |c: &char| !out.is_terminal() || !c.is_control() || matches!(c, '\n' | '\t');
                    let shown: String = text.chars().filter(is_shown).collect();
                    out.write_all(shown.as_bytes()).and_then(|()| out.flush())?;
                    (answer, count, finish) = (answer + text, count + 1, token.finish);
                }
            }
        }
        writeln!(out)?;
        let rate = f64::from(count - 1) / (started.elapsed() - first_token).as_secs_f64();
        let rate = if count > 1 { format!(" at {rate:.1} tokens/s") } else { String::new() };
        let cut = if finish == Some(Finish::Length) { ", cut off at the limit" } else { "" };
        eprintln!(
            "[prompt: {prompt_tokens} tokens; first token after {first_token:.2?}; answer: {count} tokens{rate}{cut}]"
        );
        Ok(answer)
    }
}
