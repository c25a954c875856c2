//! The command line.

mod aliases;
mod count;
mod files;
mod flags;
mod logging;
mod run;
mod serve;
mod translate;
mod values;

use anyhow::Result;
use clap::{Parser, Subcommand};

pub use self::logging::report_fatal;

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
    #[command(after_help = "The flags and variables of vLLM, TGI and LocalAI work too: see docs/flags.md.")]
    Serve(Box<serve::ServeArgs>),
    /// Print each picture's size, tiles and token cost, without loading weights
    Count(Box<count::CountArgs>),
}

pub fn run() -> Result<()> {
    let translated = translate::translate(std::env::args_os().collect(), &|name| std::env::var(name).ok())?;
    match Cli::parse_from(translated.arguments).command {
        Command::Run(arguments) => run::run(*arguments, &translated.notices),
        Command::Serve(arguments) => serve::serve(*arguments, &translated.notices),
        Command::Count(arguments) => count::count(&arguments, &translated.notices),
    }
}
