//! Prints an answer as it comes: its text on stdout, and its reasoning on stderr.

use std::io::{self, IsTerminal, Write};

use crate::cli::logging::{self, without_control_characters};
use crate::cli::streams::Stdout;

const DIM: &str = "\x1b[2m";
const RESET: &str = "\x1b[0m";

pub struct Printer {
    stdout: Stdout,
    /// A file or a pipe gets the text exactly as it is.
    is_terminal: bool,
    dims: bool,
    pub reasoning: String,
    pub text: String,
}

impl Printer {
    pub fn open() -> io::Result<Self> {
        let stdout = Stdout::open()?;
        Ok(Self {
            is_terminal: stdout.is_terminal(),
            stdout,
            dims: stderr_has_styles(),
            reasoning: String::new(),
            text: String::new(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.text.is_empty()
    }

    pub fn add_reasoning(&mut self, piece: &str) {
        let piece = continuing(&self.reasoning, piece);
        self.reasoning.push_str(piece);
        let shown = without_control_characters(piece);
        if self.dims {
            // Each piece resets the style, so that a process which is killed leaves the terminal as it was.
            logging::show(&format!("{DIM}{shown}{RESET}"));
        } else {
            logging::show(&shown);
        }
    }

    pub fn add_text(&mut self, piece: &str) -> io::Result<()> {
        let piece = continuing(&self.text, piece);
        if piece.is_empty() {
            return Ok(());
        }
        if self.text.is_empty() && !self.reasoning.is_empty() {
            let is_line_ended = self.reasoning.ends_with('\n');
            logging::show(if is_line_ended { "\n" } else { "\n\n" });
        }
        self.text.push_str(piece);
        if self.is_terminal {
            let shown = without_control_characters(piece);
            self.stdout.write_all(shown.as_bytes())
        } else {
            self.stdout.write_all(piece.as_bytes())
        }
    }

    pub fn end_line(&mut self) -> io::Result<()> {
        if self.text.is_empty() && !self.reasoning.is_empty() && !self.is_terminal {
            logging::show("\n");
        }
        writeln!(self.stdout)
    }
}

/// Leaves out the white space with which many models begin.
fn continuing<'a>(earlier: &str, piece: &'a str) -> &'a str {
    if earlier.is_empty() {
        piece.trim_start()
    } else {
        piece
    }
}

fn stderr_has_styles() -> bool {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    io::stderr().is_terminal() && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb"
}
