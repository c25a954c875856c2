//! The file of records, which holds at most one for each input at every moment.
//!
//! A record for a new input is appended. One that replaces another is first appended to a journal beside the file, and
//! from time to time the two are merged into a copy, which then takes the file's place in one rename. So a kill or a full
//! disk loses neither the old record nor the new one.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::fingerprint::Digest;
use super::lines::trim_line;
use super::record;
use crate::cli::files::is_same_file;

/// After a merge, the next one waits this many times as long as it took, so merging costs a large file about 2%.
const MERGE_PAUSE_FACTOR: u32 = 50;

/// Where a record's text is.
#[derive(Clone, Copy)]
struct Place {
    in_journal: bool,
    offset: u64,
    length: usize,
}

struct Entry {
    /// Of the `id` of the record that is in the file. The journal names a record that it replaces by this.
    id: Digest,
    place: Place,
}

pub struct Output {
    file: File,
    /// With links resolved, so that a rename replaces the file and not a link to it. A pipe or a device has none.
    path: Option<PathBuf>,
    name: String,
    journal: Option<File>,
    /// The records, in the file's order. Others refer to one by its index here.
    entries: Vec<Entry>,
    /// Where the last whole record ends.
    end: u64,
    /// Whether there is a torn line before that.
    has_gaps: bool,
    next_merge: Instant,
}

impl Output {
    /// Locks the file, and changes nothing in it.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let unwritable = || format!("could not write {name}");
        let is_stream = path.exists() && !path.is_file();
        let file = File::options()
            .read(!is_stream)
            .append(true)
            .create(true)
            .open(path)
            .with_context(unwritable)?;
        if !is_stream {
            // Another batch's merge may have replaced the file between the opening and the locking.
            let is_locked = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            let is_current = is_same_file(&file.metadata()?, &path.metadata()?) != Some(false);
            ensure!(!is_locked && is_current, "another batch is writing {name}");
        }
        Ok(Self {
            file,
            path: path.canonicalize().ok().filter(|_| !is_stream),
            name,
            journal: None,
            entries: Vec::new(),
            end: 0,
            has_gaps: false,
            next_merge: Instant::now(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A hidden file beside the output.
    fn side_path(&self, suffix: &str) -> io::Result<PathBuf> {
        let path = self.path.as_ref().ok_or(io::ErrorKind::NotSeekable)?;
        let mut name = std::ffi::OsString::from(".");
        name.extend([path.file_name().unwrap_or_default(), suffix.as_ref()]);
        Ok(path.with_file_name(name))
    }

    /// Shows each record that earlier runs wrote to `visit`, in the order of their indices.
    pub fn read(&mut self, mut visit: impl FnMut(&Value)) -> Result<()> {
        if self.path.is_none() {
            return Ok(());
        }
        let mut replacements = self
            .read_journal()
            .with_context(|| format!("could not read the journal of {}", self.name))?;
        let mut offset = 0;
        let mut is_after_torn_line = false;
        for (line, number) in BufReader::new(self.file.try_clone()?)
            .split(b'\n')
            .zip(1_u64..)
        {
            let line = line.with_context(|| format!("could not read {}", self.name))?;
            let place = Place {
                in_journal: false,
                offset,
                length: line.len(),
            };
            offset += line.len() as u64 + 1;
            match record::parse(trim_line(&line)) {
                Some(record) => {
                    let id = Digest::of_json(&record["id"]);
                    let place = replacements.remove(&id).unwrap_or(place);
                    let record = if place.in_journal {
                        serde_json::from_slice(&self.text(place)?)?
                    } else {
                        record
                    };
                    visit(&record);
                    self.entries.push(Entry { id, place });
                    self.end = offset - 1;
                    self.has_gaps |= is_after_torn_line;
                }
                None if record::is_torn(trim_line(&line)) => is_after_torn_line = true,
                None => bail!(
                    "line {number} of {} is no record of a batch; give another --output-file, or --overwrite to replace it",
                    self.name
                ),
            }
        }
        Ok(())
    }

    /// A line of the journal is the `id` of an entry, a tab, and the record that replaces it. One whose entry is not in
    /// the file has been merged already.
    fn read_journal(&mut self) -> io::Result<HashMap<Digest, Place>> {
        let mut replacements = HashMap::new();
        let journal = match File::open(self.side_path(".redo")?) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(replacements),
            journal => journal?,
        };
        let mut offset = 0;
        for line in BufReader::new(&journal).split(b'\n') {
            let line = line?;
            if let Some((id, text)) = str::from_utf8(&line)
                .ok()
                .and_then(|line| line.split_once('\t'))
                && let Ok(replaced) = Digest::try_from(id.to_owned())
                && record::parse(text.as_bytes()).is_some()
            {
                let place = Place {
                    in_journal: true,
                    offset: offset + id.len() as u64 + 1,
                    length: text.len(),
                };
                replacements.insert(replaced, place);
            }
            offset += line.len() as u64 + 1;
        }
        self.journal = Some(journal);
        Ok(replacements)
    }

    fn text(&self, place: Place) -> io::Result<Vec<u8>> {
        let mut file = self
            .journal
            .as_ref()
            .filter(|_| place.in_journal)
            .unwrap_or(&self.file);
        let mut text = vec![0; place.length];
        file.seek(SeekFrom::Start(place.offset))?;
        file.read_exact(&mut text)?;
        Ok(text)
    }

    fn writing<T>(&mut self, work: impl FnOnce(&mut Self) -> io::Result<T>) -> Result<T> {
        work(self).with_context(|| format!("could not write {}", self.name))
    }

    /// Makes the file hold the records that were read and nothing else. If `read` was not called, that empties it.
    pub fn begin(&mut self) -> Result<()> {
        if self.path.is_none() {
            return Ok(());
        }
        self.writing(|output| {
            if output.has_gaps || output.entries.iter().any(|entry| entry.place.in_journal) {
                return output.merge();
            }
            let whole_length = if output.entries.is_empty() {
                0
            } else {
                output.end + 1
            };
            match output.file.metadata()?.len() {
                length if length > whole_length => output.file.set_len(whole_length)?,
                // Only the last record's line end is missing.
                length if length < whole_length => output.file.write_all(b"\n")?,
                _ => {}
            }
            output.remove_side_files()
        })
    }

    fn remove_side_files(&mut self) -> io::Result<()> {
        self.journal = None;
        for path in [self.side_path(".redo")?, self.side_path(".new")?] {
            if path.exists() {
                std::fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// Adds a record, or replaces the one at the index `replaced`. Returns its index.
    pub fn write(&mut self, record: &Value, replaced: Option<usize>) -> Result<usize> {
        let id = Digest::of_json(&record["id"]);
        let text = record.to_string();
        self.writing(|output| {
            let Some(index) = replaced else {
                let offset = append(&output.file, &text)?;
                output.entries.push(Entry {
                    id,
                    place: Place {
                        in_journal: false,
                        offset,
                        length: text.len(),
                    },
                });
                return Ok(output.entries.len() - 1);
            };
            let journal = match output.journal.take() {
                Some(journal) => journal,
                None => output.create_side_file(".redo")?,
            };
            let label = format!("{}\t", String::from(output.entries[index].id));
            let offset = append(output.journal.insert(journal), &format!("{label}{text}"))?
                + label.len() as u64;
            output.entries[index].place = Place {
                in_journal: true,
                offset,
                length: text.len(),
            };
            if Instant::now() >= output.next_merge {
                output.merge()?;
            }
            Ok(index)
        })
    }

    /// It holds answers, so no more people may read it than may read the output.
    fn create_side_file(&self, suffix: &str) -> io::Result<File> {
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(self.side_path(suffix)?)?;
        file.set_len(0)?;
        // Some file systems have no permissions to set.
        let _ = file.set_permissions(self.file.metadata()?.permissions());
        Ok(file)
    }

    /// Leaves the records with these indices in the file, in this order.
    pub fn finish(mut self, order: &[usize]) -> Result<()> {
        if self.path.is_none() {
            return Ok(());
        }
        self.writing(|output| {
            if output.journal.is_none() && order.iter().copied().eq(0..output.entries.len()) {
                // A network file system may report a full disk only now.
                return output.file.sync_data();
            }
            output.rewrite(order)
        })
    }

    fn merge(&mut self) -> io::Result<()> {
        let started = Instant::now();
        self.rewrite(&Vec::from_iter(0..self.entries.len()))?;
        self.next_merge = Instant::now() + started.elapsed() * MERGE_PAUSE_FACTOR;
        Ok(())
    }

    fn rewrite(&mut self, order: &[usize]) -> io::Result<()> {
        let copy_path = self.side_path(".new")?;
        let copy = self.create_side_file(".new")?;
        // The copy is locked before it has the output's name, so that there is no moment for another batch to begin.
        let _ = copy.try_lock();
        // A copy that filled the disk must not go on filling it.
        let entries = self
            .copy_records(order, &copy)
            .inspect_err(|_| drop(std::fs::remove_file(&copy_path)))?;
        std::fs::rename(
            &copy_path,
            self.path.as_ref().ok_or(io::ErrorKind::NotSeekable)?,
        )?;
        self.file = copy;
        self.entries = entries;
        self.remove_side_files()
    }

    fn copy_records(&self, order: &[usize], copy: &File) -> io::Result<Vec<Entry>> {
        let mut writer = BufWriter::new(copy);
        let mut entries = Vec::with_capacity(order.len());
        let mut offset = 0;
        for entry in order.iter().map(|&index| &self.entries[index]) {
            let line = self.text(entry.place)?;
            let text = trim_line(&line);
            writer.write_all(text)?;
            writer.write_all(b"\n")?;
            let id = if entry.place.in_journal {
                Digest::of_json(&serde_json::from_slice::<Value>(text)?["id"])
            } else {
                entry.id
            };
            entries.push(Entry {
                id,
                place: Place {
                    in_journal: false,
                    offset,
                    length: text.len(),
                },
            });
            offset += text.len() as u64 + 1;
        }
        writer.flush()?;
        copy.sync_data()?;
        Ok(entries)
    }
}

/// Returns where the line begins. What a full disk took of it is removed again, so that the file stays readable.
fn append(mut file: &File, line: &str) -> io::Result<u64> {
    let offset = file.metadata()?.len();
    file.write_all(format!("{line}\n").as_bytes())
        .inspect_err(|_| drop(file.set_len(offset)))?;
    Ok(offset)
}
