//! Reads the chat's messages at a terminal, with editing, completion and a history.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Behavior, Cmd, CompletionType, Config, Context, Helper, KeyEvent};
use rustyline::{KeyCode, Modifiers};

use super::commands::COMMANDS;
use crate::cli::logging::{self, note};

const PROMPT: &str = "> ";
/// Between two of these, Enter begins a new line.
const FENCE: &str = r#"""""#;
const HISTORY_ENTRIES: usize = 1000;
/// A longer message is a pasted document or a data URL, which every later start would have to read.
const MAX_HISTORY_ENTRY_BYTES: usize = 64 << 10;

pub struct Editor {
    editor: rustyline::Editor<Assistance, FileHistory>,
    /// It is `None` if the history is not to be saved, or cannot be.
    history_file: Option<PathBuf>,
    /// Whether lines are read with only the terminal's own editing.
    is_plain: bool,
}

impl Editor {
    pub fn open() -> Result<Self> {
        // The prompt and the typing must stay out of a stdout that goes to a file.
        let behavior = if io::stdout().is_terminal() {
            Behavior::Stdio
        } else {
            Behavior::PreferTerm
        };
        let config = Config::builder()
            .behavior(behavior)
            .completion_type(CompletionType::List)
            .history_ignore_space(true)
            .max_history_size(HISTORY_ENTRIES)?
            .build();
        let mut editor = rustyline::Editor::with_config(config)?;
        editor.set_helper(Some(Assistance::default()));
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let history_file = history_file();
        if let Some(file) = &history_file {
            // There may be none yet. Any other fault is reported when the first message is saved.
            let _ = editor.load_history(file);
        }
        Ok(Self {
            editor,
            history_file,
            is_plain: behavior == Behavior::PreferTerm && !can_edit_on_own_terminal(),
        })
    }

    /// Returns `None` at Ctrl-D.
    pub fn read(&mut self) -> Result<Option<String>> {
        loop {
            let line = if self.is_plain {
                read_plain_line()
            } else {
                self.editor.readline(PROMPT)
            };
            match line {
                Ok(typed) => {
                    self.remember(&typed);
                    return Ok(Some(without_fences(&typed).to_owned()));
                }
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => note("Ctrl-D or /exit leaves."),
                Err(ReadlineError::Signal(_)) => {}
                Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                    note("error: the line is not text in UTF-8");
                }
                Err(error) => return Err(error).context("could not read the terminal"),
            }
        }
    }

    /// Each message is saved at once, so that none is lost with the terminal.
    fn remember(&mut self, typed: &str) {
        if typed.len() > MAX_HISTORY_ENTRY_BYTES {
            return;
        }
        let _ = self.editor.add_history_entry(typed);
        let Some(file) = &self.history_file else {
            return;
        };
        let saved = create_private_folder(file)
            .map_err(ReadlineError::from)
            .and_then(|()| self.editor.append_history(file));
        if let Err(error) = saved {
            let name = file.display();
            note(format_args!("The history is not saved to {name}: {error}"));
            self.history_file = None;
        }
    }
}

/// Where it cannot, rustyline writes its prompt to stdout.
fn can_edit_on_own_terminal() -> bool {
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    !is_dumb && (cfg!(windows) || File::open("/dev/tty").is_ok())
}

fn read_plain_line() -> rustyline::Result<String> {
    logging::show(PROMPT);
    let line = io::stdin().lines().next().ok_or(ReadlineError::Eof)?;
    Ok(line?)
}

fn history_file() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    if variable("TAPETUM_NO_HISTORY").is_some_and(|value| value != "0") {
        return None;
    }
    let state = match variable("XDG_STATE_HOME") {
        Some(folder) => PathBuf::from(folder),
        None => std::env::home_dir()?.join(".local/state"),
    };
    Some(state.join("tapetum/history"))
}

/// rustyline keeps the file itself from other users.
fn create_private_folder(file: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    let folder = file.parent().unwrap_or(file);
    builder.recursive(true).create(folder)
}

fn without_fences(typed: &str) -> &str {
    let opened = typed.trim().strip_prefix(FENCE);
    let inside = opened.and_then(|rest| rest.strip_suffix(FENCE));
    inside.filter(|text| !text.contains(FENCE)).unwrap_or(typed)
}

#[derive(Default)]
struct Assistance {
    paths: FilenameCompleter,
}

impl Assistance {
    fn complete_path(&self, before: &str) -> rustyline::Result<(usize, Vec<Pair>)> {
        let (start, candidates) = self.paths.complete_path(before, before.len())?;
        if !candidates.is_empty() {
            return Ok((start, candidates));
        }
        // The apostrophe in "What's in" was taken for a quote that opens a path.
        let (rest_start, rest) = match before.rsplit_once('\'') {
            Some((earlier, rest)) if rest.contains(' ') => (earlier.len() + 1, rest),
            _ => return Ok((start, candidates)),
        };
        let (start, candidates) = self.paths.complete_path(rest, rest.len())?;
        Ok((rest_start + start, candidates))
    }
}

impl Completer for Assistance {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        position: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let before = &line[..position];
        let mut commands = Vec::new();
        for (name, _) in COMMANDS {
            if !before.is_empty() && name.starts_with(before) {
                commands.push(Pair {
                    display: name.to_owned(),
                    replacement: format!("{name} "),
                });
            }
        }
        if !commands.is_empty() {
            return Ok((0, commands));
        }
        let (start, mut paths) = self.complete_path(before)?;
        // A file's name is shown as it is, and the terminal would obey an escape code in it.
        paths.retain(|path| !path.display.contains(char::is_control));
        Ok((start, paths))
    }
}

impl Validator for Assistance {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let opened = context.input().trim_start().strip_prefix(FENCE);
        Ok(if opened.is_some_and(|rest| !rest.contains(FENCE)) {
            ValidationResult::Incomplete
        } else {
            ValidationResult::Valid(None)
        })
    }
}

impl Hinter for Assistance {
    type Hint = String;
}

impl Highlighter for Assistance {}

impl Helper for Assistance {}
