//! A file of requests in OpenAI's batch format, as the input of a batch.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::input::Input;
use super::jsonl;
use super::route_request::{RouteRequest, read_line};

/// A file with no request among this many first lines is taken for something else.
const MAX_LEADING_BAD_LINES: usize = 1000;

pub struct Lines {
    file: File,
    name: String,
}

struct Line {
    /// It counts from 1, blank lines included.
    number: usize,
    text: Vec<u8>,
}

impl Line {
    fn input(&self) -> Input<RouteRequest> {
        read_line(self.number, &self.text)
    }

    fn opens_array(&self) -> bool {
        self.text.starts_with(b"[") && !self.text.ends_with(b"]")
    }
}

impl Lines {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("could not read {name}"))?;
        Ok(Self { file, name })
    }

    fn is_stream(&self) -> bool {
        !self.file.metadata().is_ok_and(|about| about.is_file())
    }

    /// Copies a pipe to a temporary file, so that it can be read twice.
    pub fn spool(&mut self) -> Result<()> {
        if self.is_stream() {
            let failed = || format!("could not copy {} to a temporary file", self.name);
            let mut copy = tempfile::tempfile().with_context(failed)?;
            std::io::copy(&mut self.file, &mut copy).with_context(failed)?;
            self.file = copy;
        }
        Ok(())
    }

    /// Returns `None` for a pipe.
    pub fn count(&self) -> Result<Option<u64>> {
        if self.is_stream() {
            return Ok(None);
        }
        let readable = self.lines()?.map_while(Result::ok);
        Ok(Some(readable.count() as u64))
    }

    /// The lines that are not blank, from the start of the file.
    fn lines(&self) -> Result<impl Iterator<Item = Result<Line>>> {
        let name = &self.name;
        let unreadable = move || format!("could not read {name}");
        if !self.is_stream() {
            (&self.file).rewind().with_context(unreadable)?;
        }
        let mut reader = BufReader::new(&self.file);
        let start = reader.fill_buf().with_context(unreadable)?;
        let is_utf16 = matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        ensure!(!is_utf16, "{name} is saved as UTF-16; save it as UTF-8");

        let numbered = reader.split(b'\n').zip(1..);
        let lines = numbered.map(move |(text, number)| {
            let text = jsonl::trim(&text.with_context(unreadable)?).to_vec();
            Ok(Line { number, text })
        });
        let is_blank = |line: &Result<Line>| matches!(line, Ok(line) if line.text.is_empty());
        Ok(lines.filter(move |line| !is_blank(line)))
    }

    /// Fails at once if the file is no list of requests at all. No picture file is read, so the inputs have no
    /// `pictures`.
    pub fn inputs(&self) -> Result<impl Iterator<Item = Result<Input<RouteRequest>>>> {
        let mut lines = self.lines()?;
        let leading = self.up_to_first_request(&mut lines)?;
        let rest = lines.map(|line| Ok(line?.input()));
        Ok(leading.into_iter().map(Ok).chain(rest))
    }

    fn up_to_first_request(
        &self,
        lines: impl Iterator<Item = Result<Line>>,
    ) -> Result<Vec<Input<RouteRequest>>> {
        let mut inputs = Vec::new();
        let mut first_problem = None;
        for line in lines.take(MAX_LEADING_BAD_LINES) {
            let line = line?;
            let input = line.input();
            let Err(problem) = &input.request else {
                inputs.push(input);
                return Ok(inputs);
            };
            first_problem.get_or_insert_with(|| problem.clone());
            // An array that spans lines may well have one that reads as a request.
            if inputs.is_empty() && line.opens_array() {
                break;
            }
            inputs.push(input);
        }
        let name = &self.name;
        match first_problem {
            Some(problem) => bail!(
                "{name} is neither a folder nor a file of requests in OpenAI's batch format: {problem}"
            ),
            None => bail!("{name} holds no requests"),
        }
    }
}
