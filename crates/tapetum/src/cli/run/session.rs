//! A conversation with the model.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tapetum_engine::{Finish, PromptLimits};
use tapetum_media::Medium;

use super::attachments;
use super::interrupt::Interrupt;
use super::printer::Printer;
use crate::cli::files::{display_name, piece_of};
use crate::cli::logging::note;
use crate::service::{
    self, Conversation, Delta, Generation, GenerationOptions, Input, Kind, LocalService, Piece,
    PromptProgress, Role, Thinking, Turn, prepare_on,
};

const PROGRESS_TEMPLATE: &str = "{msg} {bar:24} {pos}/{len} {elapsed}";

/// What holds for every message.
pub struct Preferences {
    pub system: Option<String>,
    pub options: GenerationOptions,
    pub thinking: Thinking,
}

pub struct Session {
    interrupt: Interrupt,
    local: LocalService,
    preferences: Preferences,
    /// The questions and the answers so far.
    history: Vec<Turn>,
    /// The media for the next message.
    pub media: Vec<Medium>,
}

fn to_anyhow(error: service::Error) -> anyhow::Error {
    anyhow!(error.message)
}

impl Session {
    pub fn new(local: LocalService, preferences: Preferences) -> Self {
        Self {
            interrupt: Interrupt::default(),
            local,
            preferences,
            history: Vec::new(),
            media: Vec::new(),
        }
    }

    pub fn limits(&self) -> PromptLimits {
        self.local.service().models.options().limits.clone()
    }

    /// Makes the next Ctrl-C stop only what the session is waiting for.
    pub fn catch_interrupt(&mut self) -> Result<()> {
        self.interrupt = Interrupt::catching(self.local.runtime())?;
        Ok(())
    }

    /// The number of questions and answers so far.
    pub fn turns(&self) -> usize {
        self.history.len()
    }

    pub fn clear(&mut self) {
        self.history.clear();
        self.media.clear();
    }

    /// Adds files, folders or URLs to the next message: all of them, or none.
    pub fn attach(&mut self, paths: Vec<PathBuf>) -> Result<()> {
        let names: Vec<String> = paths.iter().map(|path| display_name(path)).collect();
        let limits = self.limits();
        let read = move || attachments::read(&paths, &limits);
        let media = self
            .interrupt
            .wait(prepare_on(self.local.runtime(), read))?;
        self.media.extend(media.map_err(to_anyhow)??);
        for name in names {
            note(format_args!("Added {name:?}."));
        }
        Ok(())
    }

    /// A message that fails, or is stopped before its answer begins, is left out of the history with its media. An
    /// answer that is stopped stays as far as it has come.
    pub fn ask(&mut self, question: &str) -> Result<()> {
        let mut pieces: Vec<Piece> = self.media.drain(..).map(piece_of).collect();
        pieces.push(Piece::Text(question.to_owned()));
        let question = Turn::parts(Role::User, pieces);

        let mut generation = self.submit(question.clone())?;
        note_fitting(&generation);
        let mut printer = Printer::open()?;
        self.wait_for_prefill(&mut generation)?;
        let first_token = generation.submitted.elapsed();
        let finish = self.print_answer(&mut generation, &mut printer)?;
        note_timings(&generation, first_token, finish.as_ref());

        let mut answer = Turn::text(Role::Assistant, &printer.text);
        if !printer.reasoning.is_empty() {
            answer.reasoning = Some(printer.reasoning);
        }
        self.history.extend([question, answer]);
        self.check_whole(&printer.text, finish.as_ref())
    }

    fn submit(&mut self, question: Turn) -> Result<Generation> {
        let system = self.preferences.system.iter();
        let mut turns: Vec<Turn> = system.map(|text| Turn::text(Role::System, text)).collect();
        turns.extend_from_slice(&self.history);
        turns.push(question);
        let mut conversation = Conversation::new(turns);
        conversation.thinking = self.preferences.thinking.clone();
        let request = self.local.service().request(Input::Chat(conversation));
        let mut request = request.map_err(to_anyhow)?;
        request.options = self.preferences.options.clone();

        let submitted = self.interrupt.wait(self.local.submit(request))?;
        submitted.map_err(|error| match error.kind {
            Kind::PromptLength { .. } if !self.history.is_empty() => {
                anyhow!("{}; /clear starts a new conversation", error.message)
            }
            _ => to_anyhow(error),
        })
    }

    /// Shows a progress bar meanwhile, first for the pictures' tiles and then for the prompt's tokens.
    fn wait_for_prefill(&mut self, generation: &mut Generation) -> Result<()> {
        let prompt = &generation.prompt;
        let all_tokens = prompt.tokens().len();
        let all_tiles: usize = prompt.picture_costs().map(|cost| cost.tiles).sum();
        let bar = ProgressBar::new(1)
            .with_style(ProgressStyle::with_template(PROGRESS_TEMPLATE)?)
            .with_finish(ProgressFinish::AndClear);
        let show = |stage: &'static str, done: usize, all: usize| {
            bar.set_length(all as u64);
            bar.set_position(done as u64);
            bar.set_message(stage);
        };
        let report = |done: PromptProgress| {
            if done.tiles < all_tiles {
                show("tiles", done.tiles, all_tiles);
            } else {
                show("prompt", done.tokens, all_tokens);
            }
        };
        let begun = self.interrupt.wait(generation.begin_reporting(report))?;
        begun.map_err(to_anyhow)
    }

    /// Returns `None` if Ctrl-C has stopped it.
    fn print_answer(
        &mut self,
        generation: &mut Generation,
        printer: &mut Printer,
    ) -> Result<Option<Finish>> {
        let mut finish = None;
        loop {
            let token = match self.interrupt.wait(generation.next()) {
                Ok(token) => token.map_err(to_anyhow)?,
                Err(interrupted) if printer.is_empty() => return Err(interrupted.into()),
                Err(_) => None,
            };
            let Some(token) = token else {
                break;
            };
            for delta in generation.read_deltas(0, std::slice::from_ref(&token)) {
                match delta {
                    Delta::Reasoning(piece) => printer.add_reasoning(&piece),
                    Delta::Text(piece) => printer.add_text(&piece)?,
                    // The model is offered no tools.
                    Delta::Call { .. } | Delta::Arguments { .. } => {}
                }
            }
            finish = token.finish;
        }
        printer.end_line()?;
        Ok(finish)
    }

    /// A script that asks for JSON must not take half of it for a success.
    fn check_whole(&self, text: &str, finish: Option<&Finish>) -> Result<()> {
        if self.preferences.options.format.is_none() {
            return Ok(());
        }
        let cause = match finish {
            Some(Finish::Length) => "at the limit on tokens",
            Some(Finish::StopText(_)) => "by --stop",
            _ => return Ok(()),
        };
        ensure!(
            serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok(),
            "the answer's JSON was cut off {cause}"
        );
        Ok(())
    }
}

fn note_fitting(generation: &Generation) {
    if let Some(budget) = generation.prompt.shrunk_to() {
        note(format_args!(
            "Each picture was shrunk to at most {budget} tokens, so that the prompt fits."
        ));
    }
    if let Some(frames) = generation.prompt.frames_to_fit() {
        note(format_args!(
            "At most {frames} frames were taken from each video, so that the prompt fits."
        ));
    }
}

fn note_timings(generation: &Generation, first_token: Duration, finish: Option<&Finish>) {
    let prompt_tokens = generation.prompt.tokens().len();
    let tokens = generation.generated;
    let mut answer = format!("{tokens} tokens");
    if tokens > 1 {
        // The first token comes with the prefill.
        let decoding = generation.submitted.elapsed() - first_token;
        let rate = (tokens - 1) as f64 / decoding.as_secs_f64();
        answer += &format!(" at {rate:.1} tokens/s");
    }
    answer += match finish {
        Some(Finish::Length) => ", cut off at the limit",
        Some(_) => "",
        None => ", stopped by Ctrl-C",
    };
    note(format_args!(
        "[prompt: {prompt_tokens} tokens; first token after {first_token:.2?}; answer: {answer}]"
    ));
}
