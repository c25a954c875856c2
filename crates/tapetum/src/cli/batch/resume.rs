//! Matches the records of earlier runs with the inputs as they are now.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::ending::{Ending, Format};
use super::fingerprint::{Digest, Fingerprint, Job, Jobs};
use super::input::Input;
use super::output::Output;
use super::record;
use crate::cli::files::has_picture_extension;

const ADVICE: &str =
    "give another --output-file, or --overwrite to discard its answers and start again";

enum Outcome {
    Failed,
    Answered {
        pictures: Vec<Option<Digest>>,
        job: Rc<Job>,
    },
    /// The first release wrote no fingerprints, and took JSON that was cut off for an answer.
    AnsweredWithoutFingerprint {
        ending: Ending,
    },
}

struct Record {
    /// Of the `custom_id`.
    name: Digest,
    /// The fingerprint's `request`, or the mark of a record that has no fingerprint.
    request: Option<Digest>,
    outcome: Outcome,
}

/// What to do about an input. The numbers are indices of records in the output.
pub enum Step {
    Keep(usize),
    Answer { replaces: Option<usize> },
}

/// The records that the output held when this run began.
#[derive(Default)]
pub struct Earlier {
    records: Vec<Record>,
    /// Each job that has an answer here, under the name of its model.
    jobs: BTreeMap<Option<String>, BTreeSet<Rc<Job>>>,
    /// The name and the index of each record that no input has claimed.
    unclaimed: BTreeSet<(Digest, usize)>,
    /// The record of each line that has not changed, by the line's position.
    reserved: HashMap<usize, usize>,
    /// The names of the records that an input has claimed.
    claimed_names: BTreeSet<Digest>,
    /// Whether there is an answer that cannot be to a picture in a folder.
    has_answers_to_lines: bool,
}

impl Earlier {
    pub fn read(output: &mut Output) -> Result<Self> {
        let mut earlier = Self::default();
        output.read(|record| earlier.add(record))?;
        Ok(earlier)
    }

    fn add(&mut self, record: &Value) {
        let reply = &record["response"]["body"];
        let fingerprint = Fingerprint::deserialize(&record["fingerprint"]).ok();
        let request = fingerprint
            .as_ref()
            .map_or_else(|| record::mark(record), |fingerprint| fingerprint.request);
        let outcome = match fingerprint {
            _ if !record["error"].is_null() => Outcome::Failed,
            Some(Fingerprint { pictures, job, .. }) => {
                let jobs = self
                    .jobs
                    .entry(reply["model"].as_str().map(str::to_owned))
                    .or_default();
                let job = jobs.get(&job).cloned().unwrap_or_else(|| Rc::new(job));
                jobs.insert(Rc::clone(&job));
                Outcome::Answered { pictures, job }
            }
            None => {
                let is_picture = record["custom_id"]
                    .as_str()
                    .is_some_and(|id| has_picture_extension(Path::new(id)));
                self.has_answers_to_lines |= !is_picture;
                Outcome::AnsweredWithoutFingerprint {
                    ending: Ending::of(reply),
                }
            }
        };
        let name = Digest::of_json(&record["custom_id"]);
        self.unclaimed.insert((name, self.records.len()));
        self.records.push(Record {
            name,
            request,
            outcome,
        });
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Only answers tie an output to a job. Errors are redone anyway, and mending them may take another setting.
    pub fn check_job(&self, jobs: &mut Jobs<'_>, output: &str) -> Result<()> {
        for (model, earlier_jobs) in &self.jobs {
            let job = jobs.for_model(model.as_deref())?;
            if let Some(other) = earlier_jobs.iter().find(|other| **other != job) {
                bail!(
                    "{output} holds the answers of another job: {}; {ADVICE}",
                    job.differences(other).join(", ")
                );
            }
        }
        let is_unchecked =
            |record: &&Record| matches!(record.outcome, Outcome::AnsweredWithoutFingerprint { .. });
        let unchecked = self.records.iter().filter(is_unchecked).count();
        if unchecked > 0 {
            tracing::warn!(
                "{unchecked} answer(s) in {output} have no fingerprint, and are taken to be this job's"
            );
        }
        Ok(())
    }

    pub fn check_folder(&self, output: &str) -> Result<()> {
        ensure!(
            !self.has_answers_to_lines,
            "{output} holds answers to a file of requests, not to a folder; {ADVICE}"
        );
        Ok(())
    }

    /// Lines may share a `custom_id`, or have none. So those that have not changed get their own records first, before
    /// the others take what is left under their names.
    pub fn reserve(
        &mut self,
        inputs: impl Iterator<Item = Result<Input>>,
        output: &str,
    ) -> Result<()> {
        let mut by_request: BTreeSet<_> = self
            .records
            .iter()
            .enumerate()
            .map(|(index, record)| (record.name, record.request, index))
            .collect();
        let mut is_related = self
            .records
            .iter()
            .all(|record| matches!(record.outcome, Outcome::Failed));
        for (position, input) in inputs.enumerate() {
            let input = input?;
            let name = Digest::of_json(&input.custom_id);
            is_related |= input.request.is_ok() && self.first_unclaimed(name).is_some();
            let find = |request| {
                by_request
                    .range((name, request, 0)..=(name, request, usize::MAX))
                    .next()
                    .copied()
            };
            if let Some(found @ (_, _, index)) =
                find(input.request_digest).or_else(|| find(input.mark))
            {
                by_request.remove(&found);
                self.unclaimed.remove(&(name, index));
                self.reserved.insert(position, index);
            }
        }
        ensure!(
            is_related,
            "{output} holds the answers to another input, with none of these `custom_id`s; {ADVICE}"
        );
        Ok(())
    }

    fn first_unclaimed(&self, name: Digest) -> Option<usize> {
        self.unclaimed
            .range((name, 0)..=(name, usize::MAX))
            .next()
            .map(|&(_, index)| index)
    }

    pub fn claim(&mut self, position: usize, input: &Input, job: &Job) -> Step {
        let name = Digest::of_json(&input.custom_id);
        let reserved = self
            .reserved
            .remove(&position)
            .filter(|&index| self.records[index].name == name);
        let Some(index) = reserved.or_else(|| self.first_unclaimed(name)) else {
            return Step::Answer { replaces: None };
        };
        self.unclaimed.remove(&(name, index));
        self.claimed_names.insert(name);
        if self.records[index].answers(input, job) {
            Step::Keep(index)
        } else {
            Step::Answer {
                replaces: Some(index),
            }
        }
    }

    /// The answers whose inputs are gone. They stay, as their work cannot be done again. An error has nothing to keep, and
    /// a second record under an input's name would pass for its answer.
    pub fn orphans(&self) -> Vec<usize> {
        let stays = |&&(name, index): &&(Digest, usize)| {
            !matches!(self.records[index].outcome, Outcome::Failed)
                && !self.claimed_names.contains(&name)
        };
        let mut indices: Vec<usize> = self
            .unclaimed
            .iter()
            .filter(stays)
            .map(|&(_, index)| index)
            .collect();
        indices.sort_unstable();
        indices
    }
}

impl Record {
    /// A picture that cannot be read now is not known to have changed, so its answer is not given up for an error.
    fn answers(&self, input: &Input, current_job: &Job) -> bool {
        match &self.outcome {
            Outcome::Failed => false,
            Outcome::Answered { pictures, job } => {
                let has_same_pictures = pictures
                    .iter()
                    .zip(&input.pictures)
                    .all(|(then, now)| now.is_none() || then == now);
                self.request == input.request_digest && has_same_pictures && **job == *current_job
            }
            Outcome::AnsweredWithoutFingerprint { ending } => {
                let format = input
                    .request
                    .as_ref()
                    .map_or(Format::Text, |request| Format::of(&request.body));
                (input.mark.is_none() || input.mark == self.request)
                    && ending.problem(format).is_none()
            }
        }
    }
}
