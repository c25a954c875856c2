//! Sends the requests that need an answer, and writes their records in the same order.

use std::sync::mpsc::{self, Receiver, Sender, SyncSender};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

use super::fingerprint::Fingerprint;
use super::input::Input;
use super::model_settings::SettingsByModel;
use super::output::Output;
use super::record::NewRecord;
use super::response::{PendingResponse, Response};
use super::resume::{Action, EarlierRecords};
use super::tally::{Placed, Tally};
use crate::service;

/// Requests are sent ahead, so that their pictures are prepared while the model works. These two bound their memory,
/// but for the pictures that they fetch, which the service's `Backlog` bounds.
pub const MAX_REQUESTS_AHEAD: usize = 128;
const MAX_BYTES_AHEAD: usize = 256 << 20;
/// A CPU takes far longer to encode a picture than to decode for this many, so more would only hold memory.
pub const MAX_PICTURES_AHEAD_ON_CPU: usize = 32;

const SERVICE_UNAVAILABLE: u16 = 503;
const PROGRESS_TEMPLATE: &str = "{wide_bar} {human_pos}/{human_len}, {per_sec}, {eta} left";

/// An input whose request has been sent, and whose record is not written yet.
struct InFlight {
    position: usize,
    custom_id: Value,
    fingerprint: Fingerprint,
    bytes: usize,
    /// The index of its earlier record.
    replaces: Option<usize>,
    response: PendingResponse,
}

pub struct Pipeline<'a, Request> {
    /// It starts a request, and returns without waiting for the answer.
    pub send: &'a dyn Fn(Request) -> Result<PendingResponse>,
    pub settings: SettingsByModel<'a>,
    pub earlier: EarlierRecords,
    /// The number of lines or files, if it is known. A document's pages are added when it is reached.
    pub total: Option<u64>,
    pub requests_ahead: usize,
}

impl<Request> Pipeline<'_, Request> {
    /// Records are written by a thread of their own, so that no answer waits unsaved while the input is slow to read.
    pub fn run(
        mut self,
        inputs: impl Iterator<Item = Result<Input<Request>>>,
        output: &mut Output,
    ) -> Result<Tally> {
        output.begin()?;
        // Records on a terminal show the progress themselves, and a bar would be drawn among them.
        let bar = &if output.is_terminal() {
            ProgressBar::hidden()
        } else {
            progress_bar(self.total)?
        };
        let (in_flight_sender, in_flight) = mpsc::sync_channel(self.requests_ahead);
        let (freed_sender, freed) = mpsc::channel();
        let (kept, written) = std::thread::scope(|scope| {
            let writer = scope.spawn(move || write_records(in_flight, &freed_sender, output, bar));
            let kept = self.send_requests(inputs, in_flight_sender, &freed, bar);
            (kept, writer.join())
        });
        bar.finish_and_clear();

        let mut tally = written.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        tally.kept = kept?;
        tally.orphans = self.earlier.orphans();
        Ok(tally)
    }

    /// Returns the inputs whose records are kept. It stops early if the writer has failed.
    ///
    /// `freed` gives the size of each input whose record has been written.
    fn send_requests(
        &mut self,
        inputs: impl Iterator<Item = Result<Input<Request>>>,
        in_flight: SyncSender<InFlight>,
        freed: &Receiver<usize>,
        bar: &ProgressBar,
    ) -> Result<Vec<Placed>> {
        let mut kept = Vec::new();
        let mut bytes_ahead = 0;
        let mut latest_file = Vec::new();
        for (position, input) in inputs.enumerate() {
            let Input { about, request } = input?;
            bar.inc_length(about.further_pages as u64);
            let settings = self.settings.get(about.model.as_deref())?;
            let replaces = match self.earlier.claim(position, &about, &settings) {
                Action::Answer { replaces } => replaces,
                Action::Keep(record) => {
                    kept.push(Placed { position, record });
                    bar.inc(1);
                    bar.reset_eta();
                    continue;
                }
            };
            // A document's bytes count once, with the first of its pages that is sent.
            let is_counted = about.is_document && about.pictures == latest_file;
            let bytes = if is_counted { 0 } else { about.bytes };
            latest_file.clone_from(&about.pictures);
            let sent = InFlight {
                position,
                custom_id: about.custom_id,
                fingerprint: Fingerprint {
                    request: about.request_digest,
                    pictures: about.pictures,
                    settings: settings.as_ref().clone(),
                },
                bytes,
                replaces,
                response: match request {
                    Ok(request) => (self.send)(request)?,
                    Err(problem) => refuse(problem),
                },
            };
            if in_flight.send(sent).is_err() {
                return Ok(kept);
            }

            bytes_ahead += bytes;
            bytes_ahead -= freed.try_iter().sum::<usize>();
            while bytes_ahead >= MAX_BYTES_AHEAD {
                let Ok(bytes) = freed.recv() else {
                    return Ok(kept);
                };
                bytes_ahead -= bytes;
            }
        }
        Ok(kept)
    }
}

fn progress_bar(total: Option<u64>) -> Result<ProgressBar> {
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    Ok(bar.with_style(ProgressStyle::with_template(PROGRESS_TEMPLATE)?))
}

fn refuse(problem: String) -> PendingResponse {
    Box::new(|| Response::refusal(&service::Error::invalid(problem)))
}

fn write_records(
    in_flight: Receiver<InFlight>,
    freed: &Sender<usize>,
    output: &mut Output,
    bar: &ProgressBar,
) -> Result<Tally> {
    let mut tally = Tally::default();
    for input in in_flight {
        let response = (input.response)()?;
        if let Some(error) = &response.error {
            let message = &error.message;
            // The engine has stopped, so every further request would fail as well.
            if response.status == SERVICE_UNAVAILABLE {
                bail!("{message}; run the same command again to go on");
            }
            tally.errors += 1;
            if tally.first_error.is_none() {
                tally.first_error = Some(format!("{}: {message}", input.custom_id));
            }
        }
        let record = NewRecord::new(&input.custom_id, &response, input.fingerprint);
        tally.written.push(Placed {
            position: input.position,
            record: output.write(&record, input.replaces)?,
        });
        bar.inc(1);
        // The receiver outlives this thread.
        let _ = freed.send(input.bytes);
    }
    Ok(tally)
}
