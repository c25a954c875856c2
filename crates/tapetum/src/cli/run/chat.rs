//! The chat: each line of stdin is a message or a command.

use std::io::{self, BufRead, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::piped::as_text;
use super::session::Session;
use crate::cli::files::{display_name, read_medium};
use crate::cli::logging::{self, note};

const HELP: &str = "Type a message. /image FILE adds a picture, a PDF or a clip to it, /clear starts again, and /exit or Ctrl-D leaves.";

/// A line that fails does not end the chat. If the lines come from a script, it makes the chat fail at its end.
pub fn chat(session: &mut Session) -> Result<()> {
    let mut stdin = io::stdin().lock();
    let is_terminal = stdin.is_terminal();
    let mut failures = 0;
    note(HELP);
    loop {
        if is_terminal {
            logging::show("> ");
        }
        let mut line = Vec::new();
        if stdin.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        // A PDF may be text throughout, and each of its lines would be answered.
        ensure!(
            is_terminal || !line.starts_with(b"%PDF-"),
            "stdin holds a PDF; give a question about it"
        );
        let Some(line) = as_text(&line) else {
            ensure!(
                is_terminal,
                "stdin is not text in UTF-8; if it is a picture or a clip, give a question about it"
            );
            note("error: the line is not text in UTF-8");
            continue;
        };
        let line = line.trim();
        let (command, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let outcome = match (command, argument) {
            ("", _) => continue,
            ("/exit" | "/quit" | "/bye", _) => break,
            ("/help", _) | ("/image" | "/file" | "/video", "") => {
                note(HELP);
                continue;
            }
            ("/clear", _) => {
                session.clear();
                continue;
            }
            ("/image" | "/file" | "/video", typed) => add_medium(session, typed.trim()),
            _ => session.ask(line),
        };
        if let Err(error) = outcome {
            if is_failure_of_stdout(&error) {
                return Err(error);
            }
            logging::report_error(&error);
            failures += 1;
        }
    }
    if !is_terminal {
        ensure!(failures == 0, "{failures} line(s) of the input failed");
        let unasked = session.media.len();
        ensure!(unasked == 0, "no question came for {unasked} file(s)");
    }
    Ok(())
}

/// Every other error of input or output has a context that names its file.
fn is_failure_of_stdout(error: &anyhow::Error) -> bool {
    error.is::<io::Error>() && error.chain().count() == 1
}

fn add_medium(session: &mut Session, typed: &str) -> Result<()> {
    let name = unquote(typed);
    let medium = read_medium(&expand_home(&name), session.max_pixels())?;
    session.media.push(medium);
    note(format_args!("Added {:?}.", display_name(Path::new(&name))));
    Ok(())
}

/// A terminal quotes or escapes the name of a file that is dropped on it.
fn unquote(typed: &str) -> String {
    if !Path::new(typed).exists()
        && let Some(words) = shlex::split(typed)
        && let [word] = words.as_slice()
    {
        return word.clone();
    }
    typed.to_owned()
}

fn expand_home(name: &str) -> PathBuf {
    if let Some(rest) = name.strip_prefix("~/")
        && let Some(home) = std::env::home_dir()
    {
        return home.join(rest);
    }
    PathBuf::from(name)
}
