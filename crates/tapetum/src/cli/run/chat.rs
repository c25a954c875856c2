//! The chat: each message or command comes from the line editor, or from a line of stdin.

use std::io::{self, BufRead};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::commands::{Command, HELP};
use super::editor::Editor;
use super::interrupt::Interrupted;
use super::mentions::{self, Kind, Mention};
use super::piped::as_text;
use super::session::Session;
use crate::cli::files::{as_url, display_name, has_media_extension};
use crate::cli::logging::{self, note};

const GREETING: &str = "Type a message, and drag in a picture, a PDF or a clip, or add it with /image FILE. /help says more.";

#[derive(PartialEq, Eq)]
enum Next {
    Continue,
    Leave,
}

/// Neither a line that fails nor Ctrl-C ends the chat.
pub fn at_terminal(session: &mut Session) -> Result<()> {
    let mut editor = Editor::open()?;
    session.catch_interrupt()?;
    note(GREETING);
    while let Some(line) = editor.read()? {
        session.catch_interrupt()?;
        let had_files = !session.media.is_empty();
        let turns = session.turns();
        match take_line(session, &line) {
            Ok(Next::Continue) => {}
            Ok(Next::Leave) => break,
            Err(error) if is_failure_of_stdout(&error) => return Err(error),
            Err(error) if error.is::<Interrupted>() => {
                note("\nStopped. That line and its files are left out of the conversation.");
            }
            Err(error) => {
                logging::report_error(&error);
                if had_files && session.media.is_empty() && session.turns() == turns {
                    note(
                        "That message's files are left out too. Add them again to ask about them.",
                    );
                }
            }
        }
    }
    Ok(())
}

/// A line that fails makes the chat fail at its end.
pub fn from_script(session: &mut Session) -> Result<()> {
    let mut failures = 0;
    for line in io::stdin().lock().split(b'\n') {
        let line = line?;
        // A PDF may be text throughout, and each of its lines would be answered.
        ensure!(
            !line.starts_with(b"%PDF-"),
            "stdin holds a PDF; give a question about it"
        );
        let line = as_text(&line).context(
            "stdin is not text in UTF-8; if it is a picture or a clip, give a question about it",
        )?;
        match take_line(session, line) {
            Ok(Next::Continue) => {}
            Ok(Next::Leave) => break,
            Err(error) if is_failure_of_stdout(&error) => return Err(error),
            Err(error) => {
                logging::report_error(&error);
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} line(s) of the input failed");
    let unasked = session.media.len();
    ensure!(unasked == 0, "no question came for {unasked} file(s)");
    Ok(())
}

/// Every other error of input or output has a context that names its file.
fn is_failure_of_stdout(error: &anyhow::Error) -> bool {
    error.is::<io::Error>() && error.chain().count() == 1
}

fn take_line(session: &mut Session, line: &str) -> Result<Next> {
    let line = line.trim();
    match Command::parse(line)? {
        Some((Command::Exit, _)) => return Ok(Next::Leave),
        Some((Command::Help, _)) => note(HELP),
        Some((Command::Clear, _)) => {
            session.clear();
            note("The conversation is forgotten.");
        }
        Some((Command::Attach, argument)) => take_files(session, argument)?,
        None => take_message(session, line)?,
    }
    Ok(Next::Continue)
}

/// `argument` is any number of paths and URLs, or else a message that has paths in it.
fn take_files(session: &mut Session, argument: &str) -> Result<()> {
    let mut readings = mentions::readings(argument);
    let is_usable = |path: &PathBuf| path.exists() || as_url(path).is_some();
    if let Some(whole) = readings.iter().position(is_usable) {
        return session.attach(vec![readings.swap_remove(whole)]);
    }
    // A mistyped name among them must be an error, and no question.
    let words = mentions::words(argument);
    let is_meant_as_file = |path: &PathBuf| is_usable(path) || has_media_extension(path);
    if words.len() > 1 && words.iter().all(is_meant_as_file) {
        return session.attach(words);
    }
    let found = mentions::find(argument);
    if found.iter().any(|mention| mention.kind == Kind::Medium) {
        return take_message(session, argument);
    }
    session.attach(vec![readings.swap_remove(0)])
}

/// A line that has only paths adds their files to the next message.
fn take_message(session: &mut Session, line: &str) -> Result<()> {
    let found = mentions::find(line);
    if let [only] = found.as_slice()
        && only.span.len() == line.len()
    {
        return session.attach(vec![only.path.clone()]);
    }
    let text = attach_mentioned(session, line, &found)?;
    if text.is_empty() {
        return Ok(());
    }
    session.ask(&text)
}

/// Returns the text that is left of the message.
pub fn attach_mentioned(session: &mut Session, message: &str, found: &[Mention]) -> Result<String> {
    let mut paths = Vec::new();
    for mention in found {
        let name = display_name(&mention.path);
        match mention.kind {
            Kind::Medium if !paths.contains(&mention.path) => paths.push(mention.path.clone()),
            // Elsewhere it may be what the message is about, as in "Why does /static/logo.png give a 404?".
            Kind::Missing if mention.span.start == 0 => {
                bail!("there is no file {name:?}, so the message was not sent")
            }
            _ => {}
        }
    }
    session.attach(paths)?;
    // A pasted log may have hundreds.
    if let Some(unread) = found.iter().find(|mention| mention.kind != Kind::Medium) {
        let name = display_name(&unread.path);
        let reason = match unread.kind {
            Kind::Missing => "does not exist",
            _ if unread.path.is_dir() => "is a folder",
            _ => "is no picture, PDF or clip",
        };
        note(format_args!(
            "{name:?} {reason}, so the model gets only its path."
        ));
    }
    Ok(mentions::without_media(message, found))
}
