//! Matches the records of earlier runs with the inputs as they are now, and refuses an output that is another batch's.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::digest::Digest;
use super::ending::Ending;
use super::file_content::FileContent;
use super::fingerprint::AnswerSettings;
use super::input::{Description, Input};
use super::model_settings::SettingsByModel;
use super::output::Output;
use super::pages::file_name;
use super::record::StoredRecord;
use super::route_request::RouteRequest;
use crate::cli::files::has_media_extension;
use crate::cli::folder::Folder;
use crate::service::ModelConfig;

const ADVICE: &str =
    "give another --output-file, or --overwrite to discard its answers and start again";

/// What memory holds of a record.
struct Record {
    /// The digest of its `custom_id`.
    name: Digest,
    /// The same, without the number of a page.
    file: Digest,
    /// The fingerprint's `request`, or the short digest of a record that has no fingerprint.
    request: Option<Digest>,
    outcome: Outcome,
}

enum Outcome {
    Failed,
    Answered {
        pictures: Vec<Option<Digest>>,
        settings: Rc<AnswerSettings>,
    },
    /// The first release wrote no fingerprints, and took JSON that was cut off for an answer.
    AnsweredWithoutFingerprint {
        ending: Ending,
    },
}

/// What to do about an input. The numbers are indices of records in the output.
pub enum Action {
    Keep(usize),
    Answer { replaces: Option<usize> },
}

/// The records that the output held when this run began.
#[derive(Default)]
pub struct EarlierRecords {
    output_name: String,
    records: Vec<Record>,
    /// The settings of the answers, under the names of their models. Answers with equal settings share them.
    settings: BTreeMap<Option<String>, BTreeSet<Rc<AnswerSettings>>>,
    /// The models that the answers with no fingerprint name.
    models_without_fingerprint: BTreeSet<String>,
    /// Whether there is an answer with no fingerprint that cannot be to a picture in a folder.
    has_answers_to_lines: bool,
    /// The name and the index of each record that no input has claimed.
    unclaimed: BTreeSet<(Digest, usize)>,
    /// The record of each line that has not changed, by the line's position.
    reserved: HashMap<usize, usize>,
    /// The names of the records that an input has claimed.
    claimed_names: BTreeSet<Digest>,
    /// The digest of each document's content as it is now, by that of its name.
    documents: HashMap<Digest, Digest>,
}

impl EarlierRecords {
    pub fn read(output: &mut Output) -> Result<Self> {
        let mut earlier = Self {
            output_name: output.name().to_owned(),
            ..Self::default()
        };
        output.read(|record| earlier.add(record))?;
        Ok(earlier)
    }

    fn add(&mut self, record: &StoredRecord<'_>) {
        let fingerprint = record.fingerprint();
        let request = match &fingerprint {
            Some(fingerprint) => fingerprint.request,
            None => record.short_digest(),
        };
        let outcome = if record.is_error() {
            Outcome::Failed
        } else if let Some(fingerprint) = fingerprint {
            Outcome::Answered {
                pictures: fingerprint.pictures,
                settings: self.share_settings(record.reply().model, fingerprint.settings),
            }
        } else {
            self.note_answer_without_fingerprint(record)
        };
        let name = Digest::of_json(&record.custom_id);
        self.unclaimed.insert((name, self.records.len()));
        self.records.push(Record {
            name,
            file: digest_of_file_name(&record.custom_id),
            request,
            outcome,
        });
    }

    fn share_settings(
        &mut self,
        model: Option<String>,
        settings: AnswerSettings,
    ) -> Rc<AnswerSettings> {
        let known = self.settings.entry(model).or_default();
        if let Some(equal) = known.get(&settings) {
            return Rc::clone(equal);
        }
        let settings = Rc::new(settings);
        known.insert(Rc::clone(&settings));
        settings
    }

    fn note_answer_without_fingerprint(&mut self, record: &StoredRecord<'_>) -> Outcome {
        let name = record.custom_id.as_str().unwrap_or_default();
        self.has_answers_to_lines |= !has_media_extension(Path::new(name));
        let reply = record.reply();
        let ending = reply.ending();
        self.models_without_fingerprint.extend(reply.model);
        Outcome::AnsweredWithoutFingerprint { ending }
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    fn answers(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|record| record.is_answer())
    }

    /// Refuses answers that were made with other settings. Errors do not count: they are redone anyway, and mending
    /// them may take another setting.
    pub fn check_settings(&self, current: &mut SettingsByModel<'_>) -> Result<()> {
        for (model, earlier_settings) in &self.settings {
            let settings = current.get(model.as_deref())?;
            if let Some(other) = earlier_settings.iter().find(|&other| *other != settings) {
                bail!(
                    "{} holds the answers of another job: {}; {ADVICE}",
                    self.output_name,
                    settings.differences(other).join(", ")
                );
            }
        }
        Ok(())
    }

    /// An answer with no fingerprint tells only the name of its model, which must be one of `models`.
    pub fn check_model_names(&self, models: &[Arc<ModelConfig>]) -> Result<()> {
        for earlier in &self.models_without_fingerprint {
            if models.iter().any(|model| goes_by(model, earlier)) {
                continue;
            }
            let names: Vec<&str> = models.iter().map(|model| &*model.names[0]).collect();
            bail!(
                "{} holds the answers of another job: the model was {earlier} and is now {}; {ADVICE}; if the model \
                 has only moved, give its old name with --served-model-name",
                self.output_name,
                names.join(" or ")
            );
        }
        Ok(())
    }

    pub fn warn_of_missing_fingerprints(&self) {
        let lacks_fingerprint =
            |record: &&Record| matches!(record.outcome, Outcome::AnsweredWithoutFingerprint { .. });
        let count = self.records.iter().filter(lacks_fingerprint).count();
        if count > 0 {
            tracing::warn!(
                "{count} answer(s) in {} have no fingerprint, and are taken to be this job's",
                self.output_name
            );
        }
    }

    pub fn check_not_answers_to_lines(&self) -> Result<()> {
        ensure!(
            !self.has_answers_to_lines,
            "{} holds answers to a file of requests, not to a folder; {ADVICE}",
            self.output_name
        );
        Ok(())
    }

    /// Refuses the answers to another folder. Cameras and scanners number their files alike, so each picture would pass
    /// for an edited one, and every answer would be replaced.
    pub fn check_same_folder(&self, folder: &Folder) -> Result<()> {
        let answers: Vec<&Record> = self.answers().collect();
        let is_same = match answers[..] {
            [] => true,
            // If the only file that has answers is edited, nothing but its name is left to know the folder by.
            [first, ..]
                if answers.iter().all(|answer| answer.file == first.file)
                    && has_name(folder, first.file) =>
            {
                true
            }
            _ => may_hold_answered_picture(folder, &answers),
        };
        ensure!(
            is_same,
            "{} holds the answers to another folder, with none of these files; {ADVICE}",
            self.output_name
        );
        Ok(())
    }

    /// Lines may share a `custom_id`, or have none. So those that have not changed get their own records first, before
    /// the others take what is left under their names. Refuses answers that share no name with the lines.
    pub fn reserve_for_unchanged_lines(
        &mut self,
        inputs: impl Iterator<Item = Result<Input<RouteRequest>>>,
    ) -> Result<()> {
        let mut unreserved = BTreeSet::new();
        for (index, record) in self.records.iter().enumerate() {
            unreserved.insert((record.name, record.request, index));
        }
        let mut shares_a_name = false;
        for (position, input) in inputs.enumerate() {
            let Input { about, request } = input?;
            let name = Digest::of_json(&about.custom_id);
            shares_a_name |= request.is_ok() && self.first_unclaimed(name).is_some();

            for digest in [about.request_digest, about.short_digest] {
                let matching = (name, digest, 0)..=(name, digest, usize::MAX);
                if let Some(&(_, _, index)) = unreserved.range(matching).next() {
                    unreserved.remove(&(name, digest, index));
                    self.unclaimed.remove(&(name, index));
                    self.reserved.insert(position, index);
                    break;
                }
            }
        }
        let has_answers = self.answers().next().is_some();
        ensure!(
            shares_a_name || !has_answers,
            "{} holds the answers to another input, with none of these `custom_id`s; {ADVICE}",
            self.output_name
        );
        Ok(())
    }

    fn first_unclaimed(&self, name: Digest) -> Option<usize> {
        let mut with_name = self.unclaimed.range((name, 0)..=(name, usize::MAX));
        with_name.next().map(|&(_, index)| index)
    }

    /// Gives an input the record that it has, which no other input can have afterwards.
    pub fn claim(
        &mut self,
        position: usize,
        input: &Description,
        settings: &AnswerSettings,
    ) -> Action {
        if input.is_opened_file
            && let [Some(content)] = input.pictures[..]
        {
            let file = digest_of_file_name(&input.custom_id);
            self.documents.insert(file, content);
        }
        let name = Digest::of_json(&input.custom_id);
        let index = match self.reserved.remove(&position) {
            // The file may have changed since the record was reserved.
            Some(index) if self.records[index].name == name => Some(index),
            _ => self.first_unclaimed(name),
        };
        let Some(index) = index else {
            return Action::Answer { replaces: None };
        };
        self.unclaimed.remove(&(name, index));
        self.claimed_names.insert(name);
        if self.records[index].is_answer_to(input, settings) {
            Action::Keep(index)
        } else {
            Action::Answer {
                replaces: Some(index),
            }
        }
    }

    /// The answers whose inputs are gone. They stay, as their work cannot be done again. An error has nothing to keep,
    /// and a second record under an input's name would pass for its answer.
    pub fn orphans(&self) -> Vec<usize> {
        let mut indices = Vec::new();
        for &(name, index) in &self.unclaimed {
            let record = &self.records[index];
            let is_replaced = self.claimed_names.contains(&name) || self.is_outdated(record);
            if record.is_answer() && !is_replaced {
                indices.push(index);
            }
        }
        indices.sort_unstable();
        indices
    }

    /// Whether a record answers an earlier version of a file, which may have had more pages.
    fn is_outdated(&self, record: &Record) -> bool {
        let Outcome::Answered { pictures, .. } = &record.outcome else {
            return false;
        };
        let content = self.documents.get(&record.file);
        content.is_some_and(|&content| pictures[..] != [Some(content)])
    }
}

impl Record {
    fn is_answer(&self) -> bool {
        !matches!(self.outcome, Outcome::Failed)
    }

    /// A picture that cannot be read now is not known to have changed, so its answer is not given up for an error.
    fn is_answer_to(&self, input: &Description, current: &AnswerSettings) -> bool {
        match &self.outcome {
            Outcome::Failed => false,
            Outcome::Answered { pictures, settings } => {
                let mut pairs = pictures.iter().zip(&input.pictures);
                let has_same_pictures = pairs.all(|(then, now)| now.is_none() || then == now);
                self.request == input.request_digest && has_same_pictures && **settings == *current
            }
            Outcome::AnsweredWithoutFingerprint { ending } => {
                let is_unchanged =
                    input.short_digest.is_none() || input.short_digest == self.request;
                // The first release read only the first page of a TIFF.
                is_unchanged && !input.is_document && ending.problem(input.format).is_none()
            }
        }
    }

    /// What an answer to a picture in a folder knows it by: its digest, or with no fingerprint its short digest.
    fn picture(&self) -> Option<Digest> {
        match &self.outcome {
            Outcome::Failed => None,
            Outcome::Answered { pictures, .. } => *pictures.first()?,
            Outcome::AnsweredWithoutFingerprint { .. } => self.request,
        }
    }
}

/// Whether a reply that names `name` can have come from this model. A folder's path has many spellings.
fn goes_by(model: &ModelConfig, name: &str) -> bool {
    if model.source == name || model.names.iter().any(|known| known == name) {
        return true;
    }
    let Ok(folder) = Path::new(name).canonicalize() else {
        return false;
    };
    let source = Path::new(&model.source).canonicalize();
    source.is_ok_and(|source| source == folder)
}

fn digest_of_file_name(custom_id: &Value) -> Digest {
    match custom_id.as_str() {
        Some(name) => Digest::of_json(&file_name(name).into()),
        None => Digest::of_json(custom_id),
    }
}

fn has_name(folder: &Folder, name: Digest) -> bool {
    let mut names = folder.names();
    names.any(|text| Digest::of_json(&text.into()) == name)
}

/// Reads the folder up to the first picture that has one of these answers, under any name. A folder in which no picture
/// can be read is not known to be another one.
fn may_hold_answered_picture(folder: &Folder, answers: &[&Record]) -> bool {
    let answered: HashSet<Digest> = answers
        .iter()
        .filter_map(|answer| answer.picture())
        .collect();
    let mut has_readable_picture = false;
    for file in FileContent::each(folder) {
        let mut digests = file.digest().into_iter().chain(file.short_digest());
        if digests.any(|digest| answered.contains(&digest)) {
            return true;
        }
        has_readable_picture |= file.bytes.is_ok();
    }
    !has_readable_picture
}
