//! `--table`: a batch's records as a CSV file for a spreadsheet.
//!
//! The table is made anew from the output at the end of each run, and takes the last one's place in one rename. So it
//! holds nothing that an interruption could lose, and is never seen half written.

mod cell;
mod columns;
mod row;

use std::borrow::Cow;
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use csv::{QuoteStyle, Terminator, WriterBuilder};
use indexmap::IndexSet;
use serde_json::Value;

use self::columns::Columns;
pub use self::row::Answers;
use self::row::Row;
use super::output::Output;
use super::side_file::{self, COPY_SUFFIX};
use crate::cli::files::is_same_file;

/// Without it, Excel reads the file in the system's old code page.
const BYTE_ORDER_MARK: &str = "\u{feff}";
const ID_COLUMN: &str = "custom_id";
const ERROR_COLUMN: &str = "error";
const OTHER_FORMATS: [&str; 4] = ["xlsx", "xls", "ods", "tsv"];

pub struct Table {
    name: String,
    /// Links are resolved, so that a rename replaces the file and not a link to it.
    path: PathBuf,
}

/// Whether a file is empty or begins as a table does, even after a spreadsheet has saved it.
fn is_table(path: &Path) -> std::io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(32).read_to_end(&mut start)?;
    let start = String::from_utf8_lossy(&start);
    let first_cell = start.trim_start_matches(['\u{feff}', '"']);
    Ok(start.is_empty() || first_cell.starts_with(ID_COLUMN))
}

impl Table {
    /// Checks all that can be known before the work begins. `others` are the batch's other files, which must exist.
    pub fn prepare(path: &Path, others: &[&Path], overwrite: bool) -> Result<Self> {
        let name = path.display().to_string();
        let extension = path.extension().unwrap_or_default();
        ensure!(
            !OTHER_FORMATS
                .iter()
                .any(|other| extension.eq_ignore_ascii_case(other)),
            "--table writes CSV, so give it a name that ends in .csv in place of {name}"
        );
        if let Ok(existing) = path.metadata() {
            ensure!(existing.is_file(), "--table {name} must be a regular file");
            let is_same = |other: &&Path| {
                let other = other.metadata();
                other.is_ok_and(|other| is_same_file(&existing, &other) == Some(true))
            };
            ensure!(
                !others.iter().any(is_same),
                "{name} is one of this batch's other files; give another --table"
            );
            ensure!(
                overwrite || is_table(path).with_context(|| format!("could not read {name}"))?,
                "{name} is no table of a batch; give another --table, or move it away"
            );
        }
        let table = Self {
            name,
            path: path.canonicalize().unwrap_or_else(|_| path.to_owned()),
        };
        let trial = File::create(table.copy_path());
        trial
            .and_then(|_| std::fs::remove_file(table.copy_path()))
            .with_context(|| table.unwritable())?;
        Ok(table)
    }

    fn copy_path(&self) -> PathBuf {
        side_file::path_beside(&self.path, COPY_SUFFIX)
    }

    fn unwritable(&self) -> String {
        format!("could not write {}", self.name)
    }

    /// Writes a row for each of the output's records with these indices, in this order.
    pub fn write(&self, output: &Output, order: &[usize], answers: Answers<'_>) -> Result<()> {
        let outcome = self.replace(output, order, answers);
        if outcome.is_err() {
            let _ = std::fs::remove_file(self.copy_path());
        }
        outcome.with_context(|| self.unwritable())
    }

    fn replace(&self, output: &Output, order: &[usize], answers: Answers<'_>) -> Result<()> {
        let permissions = match self.path.metadata() {
            Ok(existing) => existing.permissions(),
            Err(_) => output.permissions()?,
        };
        let copy = side_file::create(&self.copy_path(), permissions)?;
        let rows = order
            .iter()
            .map(|&index| Row::read(&output.record_text(index)?, answers));
        let cut_cells = write_rows(&copy, rows, answers.schema())?;
        copy.sync_data()?;
        std::fs::rename(self.copy_path(), &self.path)?;
        if cut_cells > 0 {
            tracing::warn!(
                "{cut_cells} cell(s) of {} were cut to the length that Excel takes; {} has the whole answers",
                self.name,
                output.name()
            );
        }
        Ok(())
    }
}

/// A field may have the name of another column. The later one is then numbered, as in `error_2`.
fn unique_names(names: impl Iterator<Item = String>) -> IndexSet<String> {
    let mut unique = IndexSet::new();
    for name in names {
        let mut candidate = name.clone();
        let mut number = 1;
        while !unique.insert(candidate) {
            number += 1;
            candidate = format!("{name}_{number}");
        }
    }
    unique
}

/// Reads the rows twice, first for their columns, so that only one is in memory. Returns how many cells were cut.
fn write_rows(
    mut file: &File,
    rows: impl Iterator<Item = Result<Row>> + Clone,
    schema: Option<&Value>,
) -> Result<usize> {
    let mut columns = schema.map(Columns::of_schema).unwrap_or_default();
    let mut has_errors = false;
    for row in rows.clone() {
        match row?.outcome {
            Ok(answer) => columns.add(&answer),
            Err(_) => has_errors = true,
        }
    }
    let mut names = vec![ID_COLUMN.to_owned()];
    names.extend(columns.names());
    if has_errors {
        names.push(ERROR_COLUMN.to_owned());
    }
    let names = unique_names(names.into_iter());

    file.write_all(BYTE_ORDER_MARK.as_bytes())?;
    // All texts are quoted, since LibreOffice also splits at semicolons and tabs.
    let mut writer = WriterBuilder::new()
        .quote_style(QuoteStyle::NonNumeric)
        .terminator(Terminator::CRLF)
        .from_writer(file);
    let mut cut_cells = 0;
    let mut write_cells = |mut cells: Vec<Cow<'_, str>>| {
        for cell in &mut cells {
            if let Some(shortened) = cell::shortened(cell) {
                *cell = shortened.into();
                cut_cells += 1;
            }
        }
        writer.write_record(cells.iter().map(|cell| cell.as_bytes()))
    };
    write_cells(names.iter().map(|name| cell::of_text(name)).collect())?;
    for row in rows {
        let Row { custom_id, outcome } = row?;
        let mut cells = vec![cell::of_json(&custom_id)];
        cells.extend(columns.cells(outcome.as_deref().ok()));
        if has_errors {
            let message = outcome.as_ref().err();
            cells.push(cell::of_text(message.map_or("", String::as_str)));
        }
        write_cells(cells)?;
    }
    writer.flush()?;
    Ok(cut_cells)
}
