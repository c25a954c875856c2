//! A conversation with the model, whose answers go to stdout as they come.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tapetum_engine::Finish;
use tapetum_media::Medium;

use crate::cli::logging::note;
use crate::cli::streams::Stdout;
use crate::service::{
    self, Conversation, Generation, Input, LocalService, Piece, PromptProgress, Role, SentAs,
    Source, Turn, block_on,
};

const PROGRESS_TEMPLATE: &str = "{msg} {bar:24} {pos}/{len} {elapsed}";

pub struct Session {
    local: LocalService,
    /// If it is not set, an answer may fill the context, whatever the checkpoint's own limit is.
    max_tokens: Option<usize>,
    history: Vec<Turn>,
    /// The media for the next message.
    pub media: Vec<Medium>,
}

#[derive(Default)]
struct Answer {
    text: String,
    is_cut_off: bool,
}

fn to_anyhow(error: service::Error) -> anyhow::Error {
    anyhow!(error.message)
}

fn to_piece(medium: Medium) -> Piece {
    let sent_as = match medium {
        Medium::Picture(_) => SentAs::Picture,
        Medium::Document(_) => SentAs::File,
        Medium::Clip(_) => SentAs::Video,
    };
    Piece::medium(sent_as, Source::Opened(medium))
}

impl Session {
    pub fn new(local: LocalService, system: Option<String>, max_tokens: Option<usize>) -> Self {
        let system_turn = system.map(|text| Turn::text(Role::System, text));
        Self {
            local,
            max_tokens,
            history: Vec::from_iter(system_turn),
            media: Vec::new(),
        }
    }

    /// The most pixels that a picture may have.
    pub fn max_pixels(&self) -> u64 {
        self.local.service().models.options().limits.picture_pixels
    }

    /// Forgets all but the system message.
    pub fn clear(&mut self) {
        self.history.retain(|turn| turn.role == Role::System);
        self.media.clear();
    }

    /// A message that fails is left out of the history, with its media.
    pub fn ask(&mut self, question: &str) -> Result<()> {
        let mut pieces: Vec<Piece> = self.media.drain(..).map(to_piece).collect();
        pieces.push(Piece::Text(question.to_owned()));
        let mut turns = self.history.clone();
        turns.push(Turn::parts(Role::User, pieces));

        let mut generation = self.submit(turns.clone()).map_err(to_anyhow)?;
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
        let stdout = Stdout::open()?;
        wait_for_prefill(&mut generation)?;
        let first_token = generation.submitted.elapsed();
        let answer = print_answer(&mut generation, stdout)?;
        note_timings(&generation, first_token, answer.is_cut_off);

        turns.push(Turn::text(Role::Assistant, answer.text));
        self.history = turns;
        Ok(())
    }

    fn submit(&self, turns: Vec<Turn>) -> service::Result<Generation> {
        let input = Input::Chat(Conversation::new(turns));
        let mut request = self.local.service().request(input)?;
        request.options.sampling.temperature = Some(0.0);
        request.options.stopping.max_tokens = self.max_tokens;
        block_on(self.local.submit(request))
    }
}

/// Shows a progress bar meanwhile, first for the pictures' tiles and then for the prompt's tokens.
fn wait_for_prefill(generation: &mut Generation) -> Result<()> {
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
    block_on(generation.begin_reporting(report)).map_err(to_anyhow)
}

/// Leaves out the white space with which many models begin.
fn print_answer(generation: &mut Generation, mut stdout: Stdout) -> Result<Answer> {
    let is_terminal = stdout.is_terminal();
    let mut answer = Answer::default();
    while let Some(token) = block_on(generation.next()).map_err(to_anyhow)? {
        let text = if answer.text.is_empty() {
            token.text.trim_start()
        } else {
            &token.text
        };
        if is_terminal {
            stdout.write_all(without_control_characters(text).as_bytes())?;
        } else {
            stdout.write_all(text.as_bytes())?;
        }
        answer.text.push_str(text);
        answer.is_cut_off = token.finish == Some(Finish::Length);
    }
    writeln!(stdout)?;
    Ok(answer)
}

/// A picture can make a model say anything, and a terminal obeys control characters.
fn without_control_characters(text: &str) -> String {
    let is_harmless =
        |character: &char| !character.is_control() || matches!(character, '\n' | '\t');
    text.chars().filter(is_harmless).collect()
}

fn note_timings(generation: &Generation, first_token: Duration, is_cut_off: bool) {
    let prompt_tokens = generation.prompt.tokens().len();
    let tokens = generation.generated;
    let mut answer = format!("{tokens} tokens");
    if tokens > 1 {
        // The first token comes with the prefill.
        let decoding = generation.submitted.elapsed() - first_token;
        let rate = (tokens - 1) as f64 / decoding.as_secs_f64();
        answer += &format!(" at {rate:.1} tokens/s");
    }
    if is_cut_off {
        answer += ", cut off at the limit";
    }
    note(format_args!(
        "[prompt: {prompt_tokens} tokens; first token after {first_token:.2?}; answer: {answer}]"
    ));
}
