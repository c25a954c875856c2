//! Sends the requests that need an answer, and writes their records in the same order.

use std::sync::mpsc::{self, Receiver, Sender, SyncSender};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

use super::ending::Format;
use super::fingerprint::{Fingerprint, Job, Jobs};
use super::input::{Input, Request};
use super::output::Output;
use super::record::{self, Response};
use super::resume::{Earlier, Step};
use crate::server::{Embedded, Reply};

/// Requests are sent ahead, so that their pictures are prepared while the model works. These bound their memory,
/// but for the pictures that they fetch, which the server's `Backlog` bounds.
const MAX_REQUESTS_AHEAD: usize = 128;
const MAX_BYTES_AHEAD: usize = 256 << 20;

/// A request that has been sent, and whose record is not written yet.
struct Pending {
    position: usize,
    custom_id: Value,
    fingerprint: Fingerprint,
    format: Format,
    bytes: usize,
    replaces: Option<usize>,
    /// Or why nothing could be sent.
    reply: Result<Reply, String>,
}

/// The position of an input, and the index of its record in the output.
pub type Placed = (usize, usize);

#[derive(Default)]
pub struct Tally {
    pub kept: Vec<Placed>,
    pub written: Vec<Placed>,
    pub errors: usize,
    /// The `custom_id` and the message of the first one.
    pub first_error: Option<String>,
}

pub struct Pipeline<'a> {
    pub engine: &'a Embedded,
    pub jobs: Jobs<'a>,
    pub earlier: &'a mut Earlier,
    /// The number of inputs, if it is known.
    pub total: Option<u64>,
}

impl Pipeline<'_> {
    /// Records are written by a thread of their own, so that no answer waits unsaved while the input is slow to read.
    pub fn run(
        mut self,
        inputs: impl Iterator<Item = Result<Input>>,
        output: &mut Output,
    ) -> Result<Tally> {
        let style = ProgressStyle::with_template(
            "{wide_bar} {human_pos}/{human_len}, {per_sec}, {eta} left",
        )?;
        let bar = &self
            .total
            .map_or_else(ProgressBar::no_length, ProgressBar::new)
            .with_style(style);
        let (pending_sender, pending) = mpsc::sync_channel(MAX_REQUESTS_AHEAD);
        let (freed_sender, freed) = mpsc::channel();
        let tally = std::thread::scope(|scope| {
            let writer = scope.spawn(move || write_records(pending, &freed_sender, output, bar));
            let kept = self.send_requests(inputs, pending_sender, &freed, bar);
            let tally = writer
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok(Tally {
                kept: kept?,
                ..tally
            })
        });
        bar.finish_and_clear();
        tally
    }

    /// Returns the inputs whose records are kept. It stops early if the writer has failed.
    fn send_requests(
        &mut self,
        inputs: impl Iterator<Item = Result<Input>>,
        pending: SyncSender<Pending>,
        freed: &Receiver<usize>,
        bar: &ProgressBar,
    ) -> Result<Vec<Placed>> {
        let mut kept = Vec::new();
        let mut bytes_ahead = 0;
        for (position, input) in inputs.enumerate() {
            let input = input?;
            let model = input
                .request
                .as_ref()
                .ok()
                .and_then(|request| request.body["model"].as_str());
            let job = self.jobs.for_model(model)?;
            match self.earlier.claim(position, &input, &job) {
                Step::Keep(index) => {
                    kept.push((position, index));
                    bar.inc(1);
                    bar.reset_eta();
                }
                Step::Answer { replaces } => {
                    bytes_ahead += input.bytes;
                    if pending
                        .send(self.send(position, input, &job, replaces))
                        .is_err()
                    {
                        break;
                    }
                }
            }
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

    fn send(&self, position: usize, input: Input, job: &Job, replaces: Option<usize>) -> Pending {
        let post = |Request {
                        route,
                        body,
                        attachments,
                    }| {
            self.engine
                .post(route, &body, attachments)
                .map_err(|error| error.to_string())
        };
        Pending {
            position,
            custom_id: input.custom_id,
            fingerprint: Fingerprint {
                request: input.request_digest,
                pictures: input.pictures,
                job: job.clone(),
            },
            format: input
                .request
                .as_ref()
                .map_or(Format::Text, |request| Format::of(&request.body)),
            bytes: input.bytes,
            replaces,
            reply: input.request.and_then(post),
        }
    }
}

fn write_records(
    pending: Receiver<Pending>,
    freed: &Sender<usize>,
    output: &mut Output,
    bar: &ProgressBar,
) -> Result<Tally> {
    let mut tally = Tally::default();
    for request in pending {
        let response = match &request.reply {
            Ok(reply) => Response {
                status: reply.status()?,
                body: reply.json()?,
            }
            .checked(request.format),
            Err(message) => Response::refusal(message),
        };
        if let Some(message) = response.error_message() {
            // The engine has stopped, so every further request would fail as well.
            if response.status == 503 {
                bail!("{message}; run the same command again to go on");
            }
            tally.errors += 1;
            tally
                .first_error
                .get_or_insert_with(|| format!("{}: {message}", request.custom_id));
        }
        let record = record::new(&request.custom_id, &response, request.fingerprint);
        tally
            .written
            .push((request.position, output.write(&record, request.replaces)?));
        bar.inc(1);
        // The receiver outlives this thread.
        let _ = freed.send(request.bytes);
    }
    Ok(tally)
}
