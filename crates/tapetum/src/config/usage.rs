//! Mistakes in the use of flags, as clap's errors, so that every command words them alike and exits with status 2.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command, Error};

pub fn missing_value(command: &Command, flag: &Arg) -> Error {
    let choices = flag
        .get_possible_values()
        .iter()
        .filter(|choice| !choice.is_hide_set())
        .map(|choice| choice.get_name().to_owned())
        .collect();
    let mut error = Error::new(ErrorKind::InvalidValue).with_cmd(command);
    error.insert(ContextKind::InvalidArg, text(flag));
    error.insert(ContextKind::InvalidValue, text(""));
    error.insert(ContextKind::ValidValue, ContextValue::Strings(choices));
    error
}

pub fn missing_flags(command: &Command, flags: &[&Arg]) -> Error {
    let flags = flags.iter().map(ToString::to_string).collect();
    let mut error = with_usage(command, ErrorKind::MissingRequiredArgument);
    error.insert(ContextKind::InvalidArg, ContextValue::Strings(flags));
    error
}

pub fn conflict(command: &Command, first: &Arg, second: &Arg) -> Error {
    let mut error = with_usage(command, ErrorKind::ArgumentConflict);
    error.insert(ContextKind::InvalidArg, text(first));
    error.insert(ContextKind::PriorArg, text(second));
    error
}

pub fn unexpected_word(command: &Command, word: &str) -> Error {
    let mut error = with_usage(command, ErrorKind::UnknownArgument);
    error.insert(ContextKind::InvalidArg, text(word));
    error
}

/// clap reports help as an error, which prints to stdout and exits with status 0. `flag` is `-h` or `--help`.
pub fn help(command: &Command, flag: &str) -> Error {
    command
        .clone()
        .try_get_matches_from([command.get_name(), flag])
        .expect_err("a help flag ends the parsing")
}

fn with_usage(command: &Command, kind: ErrorKind) -> Error {
    let usage = command.clone().render_usage();
    let mut error = Error::new(kind).with_cmd(command);
    error.insert(ContextKind::Usage, ContextValue::StyledStr(usage));
    error
}

fn text(value: impl ToString) -> ContextValue {
    ContextValue::String(value.to_string())
}
