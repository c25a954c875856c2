//! What has become of a batch's inputs, and the summary that says so.

use anyhow::{Result, bail};

use crate::cli::logging;

/// An input and its record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Placed {
    /// The input's place among the inputs.
    pub position: usize,
    /// The record's index in the output.
    pub record: usize,
}

#[derive(Default)]
pub struct Tally {
    pub kept: Vec<Placed>,
    pub written: Vec<Placed>,
    /// The indices of the answers whose inputs are gone, in ascending order.
    pub orphans: Vec<usize>,
    /// How many of the written records are errors.
    pub errors: usize,
    /// The `custom_id` and the message of the first one.
    pub first_error: Option<String>,
}

impl Tally {
    /// The indices of the records that stay, as their inputs follow each other. Orphans come last.
    pub fn in_input_order(&self) -> Vec<usize> {
        let mut placed = [self.kept.as_slice(), self.written.as_slice()].concat();
        placed.sort_unstable();
        let mut order: Vec<usize> = placed.iter().map(|placed| placed.record).collect();
        order.extend(&self.orphans);
        order
    }

    /// The same indices, as the records lie in the output.
    pub fn in_output_order(&self) -> Vec<usize> {
        let mut order = self.in_input_order();
        order.sort_unstable();
        order
    }

    /// Fails if any record is an error, so that the exit status tells. `last_clause` ends the summary.
    pub fn summarize(&self, last_clause: &str) -> Result<()> {
        let written = self.written.len();
        let kept = self.kept.len();
        let errors = self.errors;
        let orphans = match self.orphans.len() {
            0 => String::new(),
            count => format!(", and {count} more whose inputs are gone"),
        };
        logging::note(format_args!(
            "{written} record(s) written, {errors} of them errors; {kept} were there already{orphans}{last_clause}"
        ));
        match &self.first_error {
            Some(first) => bail!(
                "{errors} input(s) failed, and the same command tries them again; the first is {first}"
            ),
            None => Ok(()),
        }
    }
}
