//! The `tapetum` command: it chooses a subcommand, runs it, and turns the outcome into an exit status.

mod batch;
mod completions;
mod count;
mod doctor;
mod files;
mod folder;
mod help;
mod invocation;
mod logging;
mod models;
mod run;
mod schema;
mod serve;
mod streams;

use std::ffi::OsString;
use std::io::ErrorKind;

use anyhow::{Context, Result, bail};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

pub use self::files::fetch;
use self::invocation::Invocation;
pub use self::serve::{embed, start_service};
pub use self::streams::reserve_closed_streams;
use crate::config::{self, Config, EntryPoint};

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
    #[command(mut_args = help::for_run)]
    Run(Box<run::RunArgs>),
    /// Serve the OpenAI, TGI and LocalAI APIs over HTTP
    #[command(
        after_help = "The flags and variables of vLLM, TGI and LocalAI work too: see docs/flags.md."
    )]
    Serve(Box<Config>),
    /// Answer a file of requests, or one question about each picture in a folder
    #[command(visible_alias = "run-batch", mut_args = help::for_batch)]
    #[command(after_help = "The other flags of `tapetum serve` are accepted too.")]
    Batch(Box<batch::BatchArgs>),
    /// Print each picture's size, tiles and token cost, without loading weights
    #[command(mut_args = help::for_count)]
    Count(Box<count::CountArgs>),
    /// Download a model, or move a cached one to its newest commit
    #[command(mut_args = help::for_pull)]
    Pull(Box<models::PullArgs>),
    /// Print the models in the cache: their family, their size, and whether they run
    #[command(visible_alias = "ls")]
    List(models::ListArgs),
    /// Remove models from the cache
    Rm(models::RemoveArgs),
    /// Print the devices and their libraries, and test every operation
    Doctor(doctor::DoctorArgs),
    /// Print a shell's script for completing commands, flags and models
    Completions(completions::CompletionsArgs),
}

/// The first argument is the program's name. Returns the exit status.
pub fn run_command(arguments: Vec<OsString>) -> u8 {
    tapetum_kernels::cpu::bound_allocator_growth();
    reserve_closed_streams();
    raise_open_file_limit();
    let status = match dispatch(&arguments) {
        Ok(()) => 0,
        Err(error) => report(&error),
    };
    logging::finish();
    status
}

/// Each connection and each fetch is an open file, and the usual soft limit of 1024 is below what the server admits.
#[cfg(unix)]
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    /// Linux refuses more than this by default, even where the hard limit is none.
    const MOST_FILES: u64 = 1 << 20;
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(MOST_FILES).min(MOST_FILES);
    if limit.current.is_some_and(|current| current < wanted) {
        let raised = Rlimit {
            current: Some(wanted),
            maximum: limit.maximum,
        };
        // If the system refuses, the process keeps the limit that it was given.
        let _ = setrlimit(Resource::Nofile, raised);
    }
}

#[cfg(not(unix))]
fn raise_open_file_limit() {}

fn dispatch(arguments: &[OsString]) -> Result<()> {
    let (program, arguments) = arguments.split_first().context("there is no command")?;
    let entry_point = EntryPoint::of(program);
    match Invocation::of(entry_point, arguments)? {
        Invocation::Serve(words) => {
            let (config, notices) = config::read(&subcommand("serve")?, entry_point, words)?;
            serve::serve(&config, &notices)
        }
        Invocation::Batch(words) => {
            let (arguments, notices) = config::read(&subcommand("batch")?, entry_point, words)?;
            batch::batch(arguments, &notices)
        }
        Invocation::Other(words) => dispatch_other(&words),
    }
}

/// Runs a command that takes its settings from the command line alone.
fn dispatch_other(words: &[OsString]) -> Result<()> {
    let matches = Cli::command().try_get_matches_from(words)?;
    match Cli::from_arg_matches(&matches)?.command {
        Command::Run(arguments) => {
            let run_matches = matches.subcommand_matches("run").unwrap_or(&matches);
            // What follows `--` is the question, whatever it looks like.
            let ends_with_question = words[..words.len() - 1].iter().any(|word| word == "--");
            run::run(*arguments, run_matches, ends_with_question)
        }
        Command::Count(arguments) => count::count(&arguments),
        Command::Pull(arguments) => models::pull(&arguments),
        Command::List(arguments) => models::list(&arguments),
        Command::Rm(arguments) => models::remove(&arguments),
        Command::Completions(arguments) => completions::completions(&arguments, &Cli::command()),
        Command::Doctor(arguments) => doctor::doctor(&arguments),
        Command::Serve(_) | Command::Batch(_) => bail!("the command must be the first argument"),
    }
}

/// The flags and the help of one subcommand.
fn subcommand(name: &str) -> Result<clap::Command> {
    let mut cli = Cli::command();
    cli.build();
    let command = cli.find_subcommand(name);
    command.cloned().context("there is no such command")
}

/// Tells the user what went wrong, and returns the exit status.
fn report(error: &anyhow::Error) -> u8 {
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        // This prints help and the version too, and then the status is 0.
        usage.exit();
    }
    if is_broken_stdout(error) {
        // The reader has gone, as `head` does, and needs no message about it.
        return BROKEN_PIPE_STATUS;
    }
    logging::report_error(error);
    1
}

/// An error in writing to stdout has no context around it, unlike that of any other pipe.
fn is_broken_stdout(error: &anyhow::Error) -> bool {
    let is_broken_pipe = error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe);
    is_broken_pipe && error.chain().count() == 1
}
