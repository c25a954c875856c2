//! Tells which command the arguments ask for. Other servers' launch lines name none, and mean `serve`.

use std::ffi::{OsStr, OsString};

use anyhow::{Context, Result};

use crate::config::{EntryPoint, environment_names_a_model};

/// The short names of the engine's flags. clap has no short flags of two letters.
const SHORT_ENGINE_FLAGS: [(&str, &str); 2] =
    [("-q", "--quantization"), ("-tp", "--tensor-parallel-size")];

pub enum Invocation {
    /// The words after the command's name, which are merged with variables and a file.
    Serve(Vec<String>),
    Batch(Vec<String>),
    /// Any other command line, for clap. It begins with the program's name.
    Other(Vec<OsString>),
}

impl Invocation {
    /// `arguments` are those after the program's name.
    pub fn of(entry_point: EntryPoint, arguments: &[OsString]) -> Result<Self> {
        let has_models_path = arguments
            .iter()
            .any(|word| word.to_string_lossy().starts_with("--models-path"));
        let is_localai = entry_point == EntryPoint::LocalAi || has_models_path;
        Ok(match arguments.first().and_then(|word| word.to_str()) {
            Some("serve") => Self::Serve(as_text(&arguments[1..])?),
            Some("batch" | "run-batch") => Self::Batch(as_text(&arguments[1..])?),
            // `run` is LocalAI's name for `serve`.
            Some("run") if is_localai => Self::Serve(as_text(&arguments[1..])?),
            Some("-h" | "--help" | "-V" | "--version") => Self::other(arguments),
            Some(flag) if flag.starts_with('-') => Self::Serve(as_text(arguments)?),
            None if entry_point == EntryPoint::Tgi || environment_names_a_model() => {
                Self::Serve(as_text(arguments)?)
            }
            _ => Self::other(arguments),
        })
    }

    fn other(arguments: &[OsString]) -> Self {
        let mut words = vec![OsString::from("tapetum")];
        let mut are_flags_over = false;
        for word in arguments {
            are_flags_over |= word == "--";
            match spell_out(word) {
                Some(long) if !are_flags_over => words.push(long.into()),
                _ => words.push(word.clone()),
            }
        }
        Self::Other(words)
    }
}

fn as_text(arguments: &[OsString]) -> Result<Vec<String>> {
    arguments
        .iter()
        .map(|word| word.to_str().map(str::to_owned))
        .collect::<Option<_>>()
        .context("a flag is not valid UTF-8")
}

/// Gives `-tp` or `-tp=2` its long name. Returns `None` for any other word.
fn spell_out(word: &OsStr) -> Option<String> {
    let word = word.to_str()?;
    let (flag, value) = word.split_at(word.find('=').unwrap_or(word.len()));
    let (_, long) = SHORT_ENGINE_FLAGS
        .iter()
        .find(|(short, _)| *short == flag)?;
    Some(format!("{long}{value}"))
}
