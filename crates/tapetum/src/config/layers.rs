//! Turns each source's entries into a typed layer, and merges the layers.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use clap::{Arg, Command};
use serde_json::{Map, Value};

use super::command_line::CommandLine;
use super::entry::Entry;
use super::group::{Assignment, Change, Flags};
use super::idle::IdleFlags;
use super::meaning::Meaning;
use super::names::{self, Definition};
use super::{usage, values};
use crate::json;

/// The first flag of each pair means nothing without the second. clap's `requires` cannot be read back from a flag.
const PREREQUISITES: [(&str, &str); 3] = [
    ("json-schema", "prompt"),
    ("max-tokens", "prompt"),
    ("temperature", "prompt"),
];

/// Merges sources, from the lowest to the highest.
pub struct Layers<'a, F: Flags> {
    command: &'a Command,
    merged: F::Layer,
    /// The flags that the layers so far have given a value or turned on.
    given: Vec<&'a Arg>,
    idle: IdleFlags,
    pub notices: Vec<String>,
}

/// One source's layer, while its entries are read.
struct Source<'a, F: Flags> {
    layer: F::Layer,
    /// On the command line a repeated list grows, and rival flags are an error. Elsewhere the later entry wins.
    is_command_line: bool,
    /// The flags that this source has given a value or turned on, in order.
    given: Vec<&'a Arg>,
}

impl<F: Flags> Source<'_, F> {
    fn new(is_command_line: bool) -> Self {
        Self {
            layer: F::Layer::default(),
            is_command_line,
            given: Vec::new(),
        }
    }
}

impl<'a, F: Flags> Layers<'a, F> {
    pub fn new(command: &'a Command) -> Self {
        Self {
            command,
            merged: F::Layer::default(),
            given: Vec::new(),
            idle: IdleFlags::default(),
            notices: Vec::new(),
        }
    }

    /// Adds a layer of defaults, of variables or from a file.
    pub fn add(&mut self, entries: &[Entry]) -> Result<()> {
        let mut source = Source::new(false);
        for entry in entries {
            self.read_entry(&mut source, entry)?;
        }
        self.merge(source);
        Ok(())
    }

    pub fn add_command_line(&mut self, line: &CommandLine) -> Result<()> {
        let mut source = Source::new(true);
        if let Some(model) = &line.model
            && let Some(positional) = self.command.get_positionals().next()
        {
            self.set(&mut source, positional, std::slice::from_ref(model));
        }
        for entry in &line.entries {
            self.read_entry(&mut source, entry)?;
        }
        for flag in &source.given {
            if let Some(rival) = self.rivals(flag).find(|rival| source.given.contains(rival)) {
                return Err(usage::conflict(self.command, flag, rival).into());
            }
        }
        self.merge(source);
        Ok(())
    }

    /// Adds values to a list, whichever layer has set it.
    pub fn extend_list(&mut self, name: &str, values: &[String]) {
        if !values.is_empty() {
            let append = self.assignment(self.flag(name), Change::Append(values));
            F::assign(&mut self.merged, &append);
        }
    }

    /// Returns the flags, with defaults for those that no layer has set, and the notices about them.
    pub fn resolve(mut self) -> Result<(F, Vec<String>)> {
        let missing: Vec<&Arg> = self
            .command
            .get_arguments()
            .filter(|flag| self.is_needed(flag) && !self.given.contains(flag))
            .collect();
        if !missing.is_empty() {
            return Err(usage::missing_flags(self.command, &missing).into());
        }
        let flags = F::resolve(self.merged, self.command)?;
        self.notices.extend(self.idle.notice());
        Ok((flags, self.notices))
    }

    fn is_needed(&self, flag: &Arg) -> bool {
        let is_given = |name| self.given.iter().any(|flag| flag.get_long() == Some(name));
        let is_prerequisite = PREREQUISITES
            .iter()
            .any(|&(dependent, needed)| flag.get_long() == Some(needed) && is_given(dependent));
        flag.is_required_set() || is_prerequisite
    }

    fn merge(&mut self, source: Source<'a, F>) {
        let lower = std::mem::take(&mut self.merged);
        self.merged = F::merge(lower, source.layer);
    }

    fn read_entry(&mut self, source: &mut Source<'a, F>, entry: &Entry) -> Result<()> {
        let found = names::look_up(self.command, &entry.name, &entry.origin)?;
        let is_switch = found.definition.most_values() == 0;
        let is_on = !is_switch || is_switched_on(entry)? != found.is_negated;
        match found.definition {
            Definition::Own(flag) if is_switch => self.switch(source, flag, is_on),
            Definition::Own(flag) => self.set(source, flag, &entry.values),
            Definition::Alias(meaning) => self.read_alias(source, entry, meaning, is_on)?,
        }
        Ok(())
    }

    fn read_alias(
        &mut self,
        source: &mut Source<'a, F>,
        entry: &Entry,
        meaning: Meaning,
        is_on: bool,
    ) -> Result<()> {
        let origin = &entry.origin;
        let value = entry.value();
        match meaning {
            Meaning::Ours(name) => self.set(source, self.flag(name), &entry.values),
            Meaning::Idle(reason) | Meaning::IdleList(reason) | Meaning::IdleSwitch(reason) => {
                self.idle.add(origin, reason);
            }
            Meaning::IdleKeys(accepted, reason) => {
                check_keys(entry, accepted)?;
                self.idle.add(origin, reason);
            }
            Meaning::Only(accepted) => check_accepted(entry, accepted)?,
            Meaning::RefusedSwitch if !is_on => {}
            // vLLM leaves a flag unset if it is given this word.
            Meaning::Refused if entry.values == ["None"] => {}
            Meaning::Refused | Meaning::RefusedSwitch => {
                bail!("{origin} is not implemented; remove it")
            }
            Meaning::Opposite(name) => {
                let flag = self.flag(name);
                if is_on && !self.given.contains(&flag) {
                    self.idle.add(origin, "that is the default");
                } else {
                    self.switch(source, flag, !is_on);
                }
            }
            Meaning::Quantization => {
                if let Err(problem) = values::quantization(value) {
                    bail!("{origin} {value} {problem}");
                }
                self.set(source, self.flag("quantization"), &entry.values);
            }
            Meaning::Keys => self.set(source, self.flag("api-key"), &split_keys(&entry.values)),
            Meaning::Hostname => {
                let is_address = value == "localhost" || value.parse::<IpAddr>().is_ok();
                let host = if is_address {
                    value
                } else {
                    values::EVERY_INTERFACE
                };
                self.set(source, self.flag("host"), &[host.to_owned()]);
            }
            Meaning::Address => {
                let (host, port) = values::host_and_port(value).with_context(|| {
                    format!("{origin} is {value:?}, but must be host:port or :port")
                })?;
                self.set(source, self.flag("host"), &[host.to_owned()]);
                self.set(source, self.flag("port"), &[port.to_owned()]);
            }
        }
        Ok(())
    }

    fn switch(&mut self, source: &mut Source<'a, F>, flag: &'a Arg, is_on: bool) {
        if is_on {
            self.set(source, flag, &["true".to_owned()]);
        } else {
            self.reset(source, flag);
        }
    }

    fn set(&mut self, source: &mut Source<'a, F>, flag: &'a Arg, values: &[String]) {
        let was_typed = |source: &Source<'a, F>, flag: &'a Arg| {
            source.is_command_line && source.given.contains(&flag)
        };
        for rival in self.rivals(flag) {
            if !was_typed(source, rival) {
                self.reset(source, rival);
            }
        }
        let is_list = names::most_values(flag) > 1;
        let change = if is_list && was_typed(source, flag) {
            Change::Append(values)
        } else {
            Change::Replace(values)
        };
        F::assign(&mut source.layer, &self.assignment(flag, change));
        source.given.push(flag);
        self.given.push(flag);
    }

    fn reset(&mut self, source: &mut Source<'a, F>, flag: &'a Arg) {
        F::assign(&mut source.layer, &self.assignment(flag, Change::Reset));
        source.given.retain(|given| *given != flag);
        self.given.retain(|given| *given != flag);
    }

    /// The other flags for the same setting, which one of the two declares with `conflicts_with`.
    fn rivals(&self, flag: &'a Arg) -> impl Iterator<Item = &'a Arg> + use<'a, F> {
        let command = self.command;
        let declares =
            move |one: &Arg, other: &Arg| command.get_arg_conflicts_with(one).contains(&other);
        command
            .get_arguments()
            .filter(move |other| declares(flag, other) || declares(other, flag))
    }

    fn flag(&self, name: &str) -> &'a Arg {
        names::own_flag(self.command, name).expect("every alias stands for a flag of `serve`")
    }

    fn assignment<'v>(&self, flag: &'a Arg, change: Change<'v>) -> Assignment<'v>
    where
        'a: 'v,
    {
        Assignment {
            command: self.command,
            flag,
            change,
        }
    }
}

fn is_switched_on(entry: &Entry) -> Result<bool> {
    let Some(value) = entry.values.first() else {
        return Ok(true);
    };
    values::truth(value)
        .with_context(|| format!("{} is {value:?}, but must be true or false", entry.origin))
}

fn check_accepted(entry: &Entry, accepted: &[&str]) -> Result<()> {
    let origin = &entry.origin;
    let value = entry.value();
    if !accepted.contains(&value.to_lowercase().as_str()) {
        let accepted = accepted.join(" or ");
        bail!("{origin} {value} is not implemented; remove it, or give {accepted}");
    }
    Ok(())
}

fn check_keys(entry: &Entry, accepted: &[&str]) -> Result<()> {
    let origin = &entry.origin;
    let object: Map<String, Value> = serde_json::from_str(entry.value())
        .with_context(|| format!("{origin} must be a JSON object"))?;
    for (key, value) in &object {
        if !accepted.contains(&key.as_str()) && !json::is_off(value) {
            bail!("`{key}` in {origin} is not implemented; remove it");
        }
    }
    Ok(())
}

/// A comma may end a list. A list with no key at all keeps its blanks, so that it is refused and does not open the server.
fn split_keys(lists: &[String]) -> Vec<String> {
    let mut keys: Vec<String> = lists
        .iter()
        .flat_map(|list| list.split(','))
        .map(str::to_owned)
        .collect();
    let is_key = |key: &String| !key.trim().is_empty();
    if keys.iter().any(is_key) {
        keys.retain(is_key);
    }
    keys
}
