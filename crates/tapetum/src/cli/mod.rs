//! The command line.

mod aliases;
mod batch;
mod count;
mod doctor;
mod files;
mod flags;
mod localai_access;
mod logging;
mod model_files;
mod run;
mod serve;
mod streams;
mod translate;
mod values;

use std::ffi::OsString;
use std::io::ErrorKind;

use anyhow::{Result, anyhow};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

pub use self::files::fetch;
pub use self::streams::reserve_closed_streams;
use crate::server::Embedded;
use crate::service::LocalService;

/// The status of a process that SIGPIPE ended, as a shell gives it.
const BROKEN_PIPE_STATUS: u8 = 141;

/// Runs vision-language models: pictures and text in, text out.
#[derive(Parser)]
#[command(name = "tapetum", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a question about pictures, or chat
    Run(Box<run::RunArgs>),
    /// Serve the OpenAI, TGI and LocalAI APIs over HTTP
    #[command(
        after_help = "The flags and variables of vLLM, TGI and LocalAI work too: see docs/flags.md."
    )]
    Serve(Box<serve::ServeArgs>),
    /// Answer a file of requests, or one question about each picture in a folder
    #[command(visible_alias = "run-batch")]
    Batch(Box<batch::BatchArgs>),
    /// Print each picture's size, tiles and token cost, without loading weights
    Count(Box<count::CountArgs>),
    /// Print the devices and their libraries, and test every operation
    Doctor(doctor::DoctorArgs),
}

fn translate(arguments: Vec<OsString>) -> Result<translate::Translated> {
    translate::translate(arguments, &|name| std::env::var(name).ok())
}

fn run(arguments: Vec<OsString>) -> Result<()> {
    let translated = translate(arguments)?;
    let matches = Cli::command().get_matches_from(&translated.arguments);
    match Cli::from_arg_matches(&matches)?.command {
        Command::Run(arguments) => {
            let ends_with_question = translated
                .arguments
                .iter()
                .rev()
                .skip(1)
                .any(|word| word == "--");
            run::run(
                *arguments,
                matches.subcommand_matches("run").unwrap_or(&matches),
                ends_with_question,
            )
        }
        Command::Serve(arguments) => serve::serve(&arguments, &translated.notices),
        Command::Batch(arguments) => batch::batch(*arguments, &translated.notices),
        Command::Count(arguments) => count::count(&arguments),
        Command::Doctor(arguments) => doctor::doctor(&arguments),
    }
}

/// The first argument is the program's name. Returns the exit status.
pub fn run_command(arguments: Vec<OsString>) -> u8 {
    tapetum_kernels::cpu::limit_allocator_arenas();
    reserve_closed_streams();
    let status = match run(arguments) {
        Ok(()) => 0,
        // The reader of stdout has gone, as `head` does, and needs no message about it.
        Err(error) if error.chain().count() == 1 && is_broken_pipe(&error) => BROKEN_PIPE_STATUS,
        Err(error) => {
            logging::report_error(&error);
            1
        }
    };
    logging::finish();
    status
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

/// Reads the flags of `serve` for a caller in this process. Also returns the notices about them.
fn parse_serve(flags: Vec<String>) -> Result<(Box<serve::ServeArgs>, Vec<String>)> {
    let words = ["tapetum".to_owned(), "serve".to_owned()]
        .into_iter()
        .chain(flags);
    let translated = translate(words.map(OsString::from).collect())?;
    let first_line = |error: clap::Error| {
        anyhow!(
            "{}",
            error
                .to_string()
                .trim_start_matches("error: ")
                .lines()
                .next()
                .unwrap_or_default()
        )
    };
    match Cli::try_parse_from(translated.arguments)
        .map_err(first_line)?
        .command
    {
        Command::Serve(arguments) => Ok((arguments, translated.notices)),
        _ => Err(anyhow!("these are not the flags of serve")),
    }
}

/// Loads a model for the user's own requests, given the flags of `serve`.
pub fn start_service(flags: Vec<String>) -> Result<LocalService> {
    let (arguments, _) = parse_serve(flags)?;
    let (settings, models) = arguments.configure(true)?;
    LocalService::start(settings.service, models)
}

/// Like [`start_service`], and first starts the log of warnings.
pub fn start_logged_service(flags: Vec<String>) -> Result<LocalService> {
    let (arguments, notices) = parse_serve(flags)?;
    reserve_closed_streams();
    arguments.start_log(LevelFilter::WARN, &notices);
    let (settings, models) = arguments.configure(true)?;
    LocalService::start(settings.service, models)
}

/// Loads a model and puts the server's routes in front of it. With `trusted`, the requests are the user's own.
pub fn embed(flags: Vec<String>, trusted: bool, logs: bool) -> Result<Embedded> {
    let (arguments, notices) = parse_serve(flags)?;
    if logs {
        reserve_closed_streams();
        arguments.start_log(LevelFilter::WARN, &notices);
    }
    let (settings, models) = arguments.configure(trusted)?;
    Embedded::new(settings, models)
}
