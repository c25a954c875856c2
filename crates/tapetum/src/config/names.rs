//! Looks up a flag's name among a command's own flags and the other servers' aliases.

use anyhow::{Error, Result, anyhow};
use clap::{Arg, Command};

use super::aliases::{self, Meaning};

pub enum Definition<'a> {
    Own(&'a Arg),
    Alias(Meaning),
    /// vLLM's `--no-X`, where `--X` is a switch that has no effect here.
    NegatedIdleSwitch,
}

/// `origin` is how the user wrote the name, for the error.
pub fn look_up<'a>(command: &'a Command, name: &str, origin: &str) -> Result<Definition<'a>> {
    let definition = match aliases::meaning(name) {
        Some(Meaning::Ours(ours)) => own_flag(command, ours).map(Definition::Own),
        Some(meaning) => Some(Definition::Alias(meaning)),
        None if is_negated_idle_switch(name) => Some(Definition::NegatedIdleSwitch),
        None => own_flag(command, name).map(Definition::Own),
    };
    definition.ok_or_else(|| unknown_flag(command, name, origin))
}

pub fn own_flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command
        .get_arguments()
        .find(|flag| flag.get_long() == Some(name))
}

/// The most values that may follow the flag. It is 0 for a switch.
pub fn most_values(flag: &Arg) -> usize {
    flag.get_num_args().unwrap_or_default().max_values()
}

impl Definition<'_> {
    pub fn most_values(&self) -> usize {
        match self {
            Self::Own(flag) => most_values(flag),
            Self::Alias(Meaning::IdleSwitch(_) | Meaning::Opposite(_)) => 0,
            Self::NegatedIdleSwitch => 0,
            Self::Alias(Meaning::Keys) => usize::MAX,
            Self::Alias(_) => 1,
        }
    }
}

fn is_negated_idle_switch(name: &str) -> bool {
    let switch = name.strip_prefix("no-").and_then(aliases::meaning);
    matches!(switch, Some(Meaning::IdleSwitch(_)))
}

fn unknown_flag(command: &Command, name: &str, origin: &str) -> Error {
    let own_names = command.get_arguments().filter_map(Arg::get_long);
    let alias_names = aliases::all().map(|(alias, _)| *alias);
    let nearest = own_names
        .chain(alias_names)
        .map(|known| (strsim::damerau_levenshtein(name, known), known))
        .min_by_key(|(distance, _)| *distance);
    let most_edits = (name.len() / 3).max(2);
    match nearest {
        Some((distance, known)) if distance <= most_edits => {
            anyhow!("unknown flag {origin}; did you mean --{known}?")
        }
        _ => anyhow!(
            "unknown flag {origin}; `tapetum {} --help` lists them",
            command.get_name()
        ),
    }
}
