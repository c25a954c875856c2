//! The chat's commands, such as `/image`.

use anyhow::{Result, bail, ensure};

pub const HELP: &str = r#"/image FILE   Add a picture, a PDF, a clip, a folder or a URL to the next message
/clear        Forget the conversation
/help         Show this
/exit         Leave; so does Ctrl-D

A file whose path is in a message is added too: drag it in, paste it, or complete it with Tab.
Ctrl-C stops an answer. Up and Ctrl-R find earlier messages.
Alt-Enter begins a new line, and so does Enter between """ and """."#;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Attach,
    Clear,
    Help,
    Exit,
}

pub const COMMANDS: [(&str, Command); 9] = [
    ("/image", Command::Attach),
    ("/file", Command::Attach),
    ("/video", Command::Attach),
    ("/clear", Command::Clear),
    ("/help", Command::Help),
    ("/?", Command::Help),
    ("/exit", Command::Exit),
    ("/quit", Command::Exit),
    ("/bye", Command::Exit),
];

/// A mistyped command is at most this far from the one that is suggested.
const MAX_EDITS: usize = 2;

impl Command {
    /// Returns the command and what follows it, or `None` for a message. A word that looks like a command and is none is
    /// an error.
    pub fn parse(line: &str) -> Result<Option<(Self, &str)>> {
        let (word, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let word = word.to_lowercase();
        let Some(&(_, command)) = COMMANDS.iter().find(|(name, _)| *name == word) else {
            if looks_like_command(&word) {
                bail!("{word} is no command, and was not sent; {}", advice(&word));
            }
            return Ok(None);
        };
        let argument = argument.trim();
        match command {
            Self::Attach => ensure!(!argument.is_empty(), "{word} needs a file's path or URL"),
            Self::Help => {}
            Self::Clear | Self::Exit => ensure!(argument.is_empty(), "{word} takes no text"),
        }
        Ok(Some((command, argument)))
    }
}

/// A path has a dot or a second slash, and Qwen's `/no_think` has an underscore.
fn looks_like_command(word: &str) -> bool {
    word.strip_prefix('/').is_some_and(|name| {
        let name = name.trim_end_matches(|last: char| last.is_ascii_punctuation() && last != '/');
        let is_word = name.chars().all(|c| c.is_alphanumeric() || c == '-');
        // `/*` begins a comment in pasted code.
        is_word && (!name.is_empty() || word == "/")
    })
}

fn advice(word: &str) -> String {
    let distances = COMMANDS.map(|(name, _)| (strsim::damerau_levenshtein(word, name), name));
    match distances.into_iter().min() {
        Some((edits, name)) if edits <= MAX_EDITS && 2 * edits < word.len() => {
            format!("did you mean {name}?")
        }
        _ => "/help lists the commands, and quotes around it make it text".to_owned(),
    }
}
