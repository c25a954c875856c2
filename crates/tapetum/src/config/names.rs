//! Looks up a flag's name among a command's own flags and the other servers' aliases.

use std::collections::BTreeSet;

use anyhow::{Error, Result, anyhow, bail};
use clap::{Arg, Command};

use super::meaning::Meaning;
use super::{aliases, vllm};

/// An error lists no more of the flags that an abbreviation may stand for.
const MAX_LISTED_FLAGS: usize = 6;

pub enum Definition<'a> {
    Own(&'a Arg),
    Alias(Meaning),
}

pub struct Found<'a> {
    pub definition: Definition<'a>,
    /// Whether it is a switch with `no-` in front, which any of vLLM's may have.
    pub is_negated: bool,
}

/// `origin` is how the user wrote the name, for the error.
pub fn look_up<'a>(command: &'a Command, name: &str, origin: &str) -> Result<Found<'a>> {
    find(command, name).ok_or_else(|| unknown_flag(command, name, origin))
}

fn find<'a>(command: &'a Command, name: &str) -> Option<Found<'a>> {
    if let Some(definition) = define(command, name) {
        return Some(Found {
            definition,
            is_negated: false,
        });
    }
    let definition = define(command, name.strip_prefix("no-")?)?;
    (definition.most_values() == 0).then_some(Found {
        definition,
        is_negated: true,
    })
}

fn define<'a>(command: &'a Command, name: &str) -> Option<Definition<'a>> {
    match aliases::meaning(name) {
        Some(Meaning::Ours(ours)) => own_flag(command, ours).map(Definition::Own),
        Some(meaning) => Some(Definition::Alias(meaning)),
        None => own_flag(command, name).map(Definition::Own),
    }
}

/// As in vLLM, the start of a flag's name stands for it if no other flag starts so. Any other name stays as it is.
pub fn spell_out(command: &Command, name: &str, origin: &str) -> Result<String> {
    if name.is_empty() || find(command, name).is_some() {
        return Ok(name.to_owned());
    }
    let own_names = command.get_arguments().filter_map(Arg::get_long);
    let vllm_names = aliases::each(vllm::CURRENT).map(|(alias, _)| alias);
    let candidates: BTreeSet<String> = own_names
        .filter(|&known| known != "help")
        .chain(vllm_names)
        .flat_map(|known| [known.to_owned(), format!("no-{known}")])
        .filter(|known| known.starts_with(name) && find(command, known).is_some())
        .collect();
    if candidates.len() > 1 {
        let listed = candidates.iter().take(MAX_LISTED_FLAGS);
        let flags: Vec<String> = listed.map(|known| format!("--{known}")).collect();
        bail!(
            "{origin} is ambiguous: it starts {} flags, such as {}",
            candidates.len(),
            flags.join(", ")
        );
    }
    Ok(candidates.first().map_or(name, String::as_str).to_owned())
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
            Self::Alias(meaning) => meaning.most_values(),
        }
    }
}

fn unknown_flag(command: &Command, name: &str, origin: &str) -> Error {
    let own_names = command.get_arguments().filter_map(Arg::get_long);
    let alias_names = aliases::all().map(|(alias, _)| alias);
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
