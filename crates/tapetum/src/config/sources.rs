//! Reads every source of configuration, in the order of precedence.

use anyhow::{Context, Result, anyhow};
use clap::{Args, Command};

use super::command_line::CommandLine;
use super::entry::Entry;
use super::environment::variable;
use super::group::Flags;
use super::launch::{EntryPoint, Launch};
use super::layers::Layers;
use super::localai_access::LocalAiAccess;
use super::serve::Config;
use super::{aliases, file, variables};

/// Reads the flags of `serve` or `batch`, and also returns the notices about them.
///
/// `command` is the built clap command of `F`, and `words` are those after its name. A mistake in the use of flags is a
/// `clap::Error`, and so is a request for help.
pub fn read<F: Flags>(
    command: &Command,
    entry_point: EntryPoint,
    words: Vec<String>,
) -> Result<(F, Vec<String>)> {
    let is_server = command.get_name() == "serve";
    // In a program, half of a keyword is a mistake.
    let may_abbreviate = entry_point != EntryPoint::Library;
    let line = CommandLine::read(command, words, may_abbreviate)?;
    let from_file = match line.entries.iter().find(|entry| entry.name == "config") {
        Some(flag) if !flag.values.is_empty() => {
            let path = flag.value();
            file::read(command, path).with_context(|| format!("--config {path}"))?
        }
        _ => Vec::new(),
    };
    let stated: Vec<&Entry> = from_file.iter().chain(&line.entries).collect();
    let launch = Launch::detect(entry_point, line.model.is_some(), &stated);
    let localai = if is_server {
        LocalAiAccess::read(launch.is_localai)?
    } else {
        LocalAiAccess::default()
    };
    let from_variables = variables::read(command, &launch, localai.entries);

    let mut layers = Layers::<F>::new(command);
    let has_key = from_variables
        .iter()
        .chain(stated)
        .any(|entry| aliases::our_name(&entry.name) == "api-key");
    if !has_key && variable("API_KEY").is_some() {
        layers.notices.push(UNREAD_KEY.to_owned());
    }
    if launch.has_tgi_dialect {
        layers.add(&tgi_defaults(is_server))?;
    }
    layers.add(&from_variables)?;
    layers.add(&from_file)?;
    layers.add_command_line(&line)?;
    layers.extend_list("api-key", &localai.keys);
    layers.extend_list("allowed-origins", &localai.origins);
    layers.resolve()
}

const UNREAD_KEY: &str =
    "API_KEY is read only where TGI or LocalAI is launched, so no key is asked for; give --api-key";

fn tgi_defaults(is_server: bool) -> Vec<Entry> {
    let default = |name, value: &str| Entry::new(name, "TGI's default", value.to_owned());
    let mut defaults = vec![default("dialect", "tgi")];
    if is_server {
        // TGI takes no sampling defaults from generation_config.json.
        defaults.push(default("generation-config", "vllm"));
    }
    defaults
}

impl Config {
    /// Reads the flags of `serve` for a caller in this process, and also returns the notices about them.
    pub fn from_flags(flags: Vec<String>) -> Result<(Self, Vec<String>)> {
        let mut command = Self::augment_args(Command::new("serve"));
        command.build();
        read(&command, EntryPoint::Library, flags).map_err(without_usage)
    }
}

/// clap's errors go on with advice for someone at a terminal. Only their first line is of use to a program's author.
fn without_usage(error: anyhow::Error) -> anyhow::Error {
    if !error.is::<clap::Error>() {
        return error;
    }
    let message = error.to_string();
    let first_line = message.lines().next().unwrap_or_default();
    anyhow!("{}", first_line.trim_start_matches("error: "))
}
