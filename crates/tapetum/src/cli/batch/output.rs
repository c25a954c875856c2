//! The file of records, which holds at most one for each input at every moment.
//!
//! A record for a new input is appended. One that replaces another is first appended to a journal beside the file, and
//! from time to time the two are merged into a copy, which then takes the file's place in one rename. So a kill or a
//! full disk loses neither the old record nor the new one.

use std::collections::HashMap;
use std::fs::{File, Permissions, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::digest::Digest;
use super::journal::{Journal, Replacement};
use super::jsonl::{self, Span};
use super::record::{self, NewRecord, StoredRecord};
use super::side_file::{self, COPY_SUFFIX};
use crate::cli::files::is_same_file;
use crate::cli::streams::Stdout;

/// After a merge, the next one waits this many times as long as it took, so merging costs a large file about 2%.
const MERGE_PAUSE_FACTOR: u32 = 50;
const JOURNAL_SUFFIX: &str = ".redo";

/// A record in the file.
struct Entry {
    /// The digest of its `id`, by which the journal names it.
    id: Digest,
    span: Span,
    /// The record that takes its place at the next merge.
    replacement: Option<Replacement>,
}

pub struct Output {
    file: File,
    /// Links are resolved, so that a rename replaces the file and not a link to it. A pipe or a device has no path.
    path: Option<PathBuf>,
    name: String,
    is_terminal: bool,
    journal: Option<Journal>,
    /// The records, in the file's order. Others refer to one by its index here.
    entries: Vec<Entry>,
    /// Whether a torn line lies before the last whole record.
    has_gaps: bool,
    next_merge: Instant,
}

impl Output {
    /// Locks the file, and changes nothing in it.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let is_stream = path.exists() && !path.is_file();
        let file = File::options()
            .read(!is_stream)
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| format!("could not write {name}"))?;
        let mut resolved_path = None;
        if !is_stream {
            let is_locked = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            // Another batch's merge may have replaced the file between the opening and the locking.
            let is_replaced = is_same_file(&file.metadata()?, &path.metadata()?) == Some(false);
            ensure!(
                !is_locked && !is_replaced,
                "another batch is writing {name}"
            );
            resolved_path = path.canonicalize().ok();
        }
        Ok(Self::new(file, resolved_path, name))
    }

    /// It is a stream even where it leads to a file, which is then neither read nor emptied.
    pub fn stdout() -> Result<Self> {
        let file = Stdout::open()?.into_file();
        Ok(Self::new(file, None, "to stdout".to_owned()))
    }

    fn new(file: File, path: Option<PathBuf>, name: String) -> Self {
        Self {
            is_terminal: file.is_terminal(),
            file,
            path,
            name,
            journal: None,
            entries: Vec::new(),
            has_gaps: false,
            next_merge: Instant::now(),
        }
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is a pipe or a device, whose records cannot be read again.
    pub fn is_stream(&self) -> bool {
        self.path.is_none()
    }

    pub fn permissions(&self) -> io::Result<Permissions> {
        Ok(self.file.metadata()?.permissions())
    }

    pub fn record_text(&self, index: usize) -> io::Result<Vec<u8>> {
        self.newest_text(&self.entries[index])
    }

    /// Shows each record that earlier runs wrote to `visit`, in the order of their indices.
    pub fn read(&mut self, mut visit: impl FnMut(&StoredRecord<'_>)) -> Result<()> {
        if self.is_stream() {
            return Ok(());
        }
        let mut replacements = self
            .open_journal()
            .with_context(|| format!("could not read the journal of {}", self.name))?;
        let lines = BufReader::new(self.file.try_clone()?).split(b'\n');
        let mut offset = 0;
        let mut is_after_torn_line = false;
        for (line, number) in lines.zip(1_u64..) {
            let line = line.with_context(|| format!("could not read {}", self.name))?;
            let span = Span {
                offset,
                length: line.len(),
            };
            offset = span.next_line();

            let text = jsonl::trim(&line);
            let Some(record) = StoredRecord::parse(text) else {
                ensure!(
                    record::is_torn(text),
                    "line {number} of {} is no record of a batch; give another --output-file, or --overwrite to replace it",
                    self.name
                );
                is_after_torn_line = true;
                continue;
            };
            let id = record.id_digest();
            let entry = Entry {
                id,
                span,
                replacement: replacements.remove(&id),
            };
            if entry.replacement.is_some() {
                let newer = self.newest_text(&entry)?;
                visit(&serde_json::from_slice(&newer)?);
            } else {
                visit(&record);
            }
            self.entries.push(entry);
            self.has_gaps |= is_after_torn_line;
        }
        Ok(())
    }

    /// Makes the file hold the records that were read and nothing else. If `read` was not called, that empties it.
    pub fn begin(&mut self) -> Result<()> {
        if self.is_stream() {
            return Ok(());
        }
        let has_replacements = self.entries.iter().any(|entry| entry.replacement.is_some());
        let outcome = if self.has_gaps || has_replacements {
            self.merge()
        } else {
            self.mend_end()
        };
        outcome.with_context(|| self.unwritable())
    }

    /// Adds a record, or replaces the one at the index `replaced`. Returns its index.
    pub fn write(&mut self, record: &NewRecord<'_>, replaced: Option<usize>) -> Result<usize> {
        let outcome = match replaced {
            Some(index) => self.replace(index, record).map(|()| index),
            None => self.append(record),
        };
        match outcome {
            // Without a context, it ends the command in silence, as `head` expects.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(error.into()),
            outcome => outcome.with_context(|| self.unwritable()),
        }
    }

    /// Leaves the records with these indices in the file, in this order.
    pub fn finish(mut self, order: &[usize]) -> Result<()> {
        if self.is_stream() {
            return Ok(());
        }
        let is_in_order = order.iter().copied().eq(0..self.entries.len());
        let outcome = if is_in_order && self.journal.is_none() {
            // A network file system may report a full disk only now.
            self.file.sync_data()
        } else {
            self.rewrite(order)
        };
        outcome.with_context(|| self.unwritable())
    }

    fn unwritable(&self) -> String {
        format!("could not write {}", self.name)
    }

    /// Opens the journal that an interrupted run has left, if there is one, and returns its records.
    fn open_journal(&mut self) -> io::Result<HashMap<Digest, Replacement>> {
        match File::open(self.side_path(JOURNAL_SUFFIX)?) {
            Ok(file) => self.journal.insert(Journal::new(file)).replacements(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(HashMap::new()),
            Err(error) => Err(error),
        }
    }

    /// The text of the entry's replacement if it has one, and otherwise its own.
    fn newest_text(&self, entry: &Entry) -> io::Result<Vec<u8>> {
        match (&self.journal, entry.replacement) {
            (Some(journal), Some(replacement)) => journal.text(replacement),
            _ => entry.span.read(&self.file),
        }
    }

    /// Makes the file end with the line end of its last whole record.
    fn mend_end(&mut self) -> io::Result<()> {
        let wanted_length = self.entries.last().map_or(0, |last| last.span.next_line());
        let length = self.file.metadata()?.len();
        if length > wanted_length {
            self.file.set_len(wanted_length)?;
        } else if length < wanted_length {
            self.file.write_all(b"\n")?;
        }
        self.remove_side_files()
    }

    fn append(&mut self, record: &NewRecord<'_>) -> io::Result<usize> {
        let mut line = serde_json::to_string(record)?;
        if self.is_terminal {
            line = jsonl::with_escaped_controls(&line);
        }
        let span = jsonl::append(&self.file, line.into_bytes())?;
        self.entries.push(Entry {
            id: record.id_digest(),
            span,
            replacement: None,
        });
        Ok(self.entries.len() - 1)
    }

    fn replace(&mut self, index: usize, record: &NewRecord<'_>) -> io::Result<()> {
        let journal = match self.journal.take() {
            Some(journal) => journal,
            None => Journal::new(self.create_side_file(JOURNAL_SUFFIX)?),
        };
        let journal = self.journal.insert(journal);
        let entry = &mut self.entries[index];
        entry.replacement = Some(journal.append(entry.id, record)?);
        if Instant::now() >= self.next_merge {
            self.merge()?;
        }
        Ok(())
    }

    fn merge(&mut self) -> io::Result<()> {
        let started = Instant::now();
        let order: Vec<usize> = (0..self.entries.len()).collect();
        self.rewrite(&order)?;
        self.next_merge = Instant::now() + started.elapsed() * MERGE_PAUSE_FACTOR;
        Ok(())
    }

    /// Puts a copy in the file's place, which has the newest text of the entries with these indices.
    fn rewrite(&mut self, order: &[usize]) -> io::Result<()> {
        let copy_path = self.side_path(COPY_SUFFIX)?;
        let copy = self.create_side_file(COPY_SUFFIX)?;
        // The copy is locked before it has the output's name, so that there is no moment for another batch to begin.
        let _ = copy.try_lock();
        let entries = match self.copy_records(order, &copy) {
            Ok(entries) => entries,
            Err(error) => {
                // A copy that filled the disk must not go on filling it.
                let _ = std::fs::remove_file(&copy_path);
                return Err(error);
            }
        };
        std::fs::rename(&copy_path, self.path()?)?;
        self.file = copy;
        self.entries = entries;
        self.remove_side_files()
    }

    /// Returns the entries of the copy.
    fn copy_records(&self, order: &[usize], copy: &File) -> io::Result<Vec<Entry>> {
        let mut writer = BufWriter::new(copy);
        let mut entries = Vec::with_capacity(order.len());
        let mut offset = 0;
        for &index in order {
            let entry = &self.entries[index];
            let line = self.newest_text(entry)?;
            let text = jsonl::trim(&line);
            writer.write_all(text)?;
            writer.write_all(b"\n")?;
            let span = Span {
                offset,
                length: text.len(),
            };
            offset = span.next_line();
            entries.push(Entry {
                id: entry.replacement.map_or(entry.id, |newer| newer.id),
                span,
                replacement: None,
            });
        }
        writer.flush()?;
        copy.sync_data()?;
        Ok(entries)
    }

    fn path(&self) -> io::Result<&Path> {
        Ok(self.path.as_deref().ok_or(io::ErrorKind::NotSeekable)?)
    }

    fn side_path(&self, suffix: &str) -> io::Result<PathBuf> {
        Ok(side_file::path_beside(self.path()?, suffix))
    }

    fn create_side_file(&self, suffix: &str) -> io::Result<File> {
        side_file::create(&self.side_path(suffix)?, self.permissions()?)
    }

    fn remove_side_files(&mut self) -> io::Result<()> {
        self.journal = None;
        for suffix in [JOURNAL_SUFFIX, COPY_SUFFIX] {
            let path = self.side_path(suffix)?;
            if path.exists() {
                std::fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
