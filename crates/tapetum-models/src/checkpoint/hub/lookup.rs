//! Whether a commit has a file. Many files are optional, so a stray 404 must not pass for the answer.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;

use super::client::{Client, Listing, Metadata, Reply};
use super::retry::{Backoff, Failure, RetryPolicy};

/// No repository has this file, so the reply for it shows how the hub reports an absent one.
const NO_SUCH_FILE: &str = ".tapetum-no-such-file";

pub enum Lookup {
    Present(Metadata),
    /// A commit never changes, so this may be remembered.
    Absent {
        commit: String,
    },
    /// Some mirrors can say no more than this. It holds for this start only.
    ProbablyAbsent,
}

/// Looks up files, and keeps what that shows about the hub.
#[derive(Default)]
pub struct Finder {
    /// Whether the hub has given its reason with a 404. One without a reason then comes from something in between.
    explains_absence: AtomicBool,
    listing: OnceLock<Option<Listing>>,
}

impl Finder {
    pub fn find(
        &self,
        client: &Client,
        revision: &str,
        file: &str,
        policy: RetryPolicy,
    ) -> Result<Lookup> {
        let mut backoff = Backoff::new(policy);
        loop {
            match self.attempt(client, revision, file, policy.timeout) {
                Ok(lookup) => return Ok(lookup),
                Err(failure) => backoff.wait(file, failure)?,
            }
        }
    }

    fn attempt(
        &self,
        client: &Client,
        revision: &str,
        file: &str,
        timeout: Duration,
    ) -> Result<Lookup, Failure> {
        let ask = |file| {
            client
                .head(revision, file, timeout)
                .map(|reply| self.interpret(reply))
        };
        if let Some(lookup) = ask(file)? {
            return Ok(lookup);
        }

        // The 404 gave no reason. The list of the commit's files settles it, if there is one.
        let stray = || {
            Failure::transient(
                "the hub answered 404 Not Found for a file that it does not report as absent",
            )
        };
        let listing = self
            .listing
            .get_or_init(|| client.listing(revision, timeout));
        if let Some(listing) = listing {
            if listing.has(file) {
                return Err(stray());
            }
            let commit = listing.commit.clone();
            return Ok(Lookup::Absent { commit });
        }
        if self.explains_absence.load(Ordering::Relaxed) || ask(NO_SUCH_FILE)?.is_some() {
            return Err(stray());
        }
        // This mirror says no more than 404 about any absent file, so asking again is the only check left.
        Ok(ask(file)?.unwrap_or(Lookup::ProbablyAbsent))
    }

    /// Returns `None` for a 404 that gives no reason.
    fn interpret(&self, reply: Reply) -> Option<Lookup> {
        match reply {
            Reply::Found(metadata) => Some(Lookup::Present(metadata)),
            Reply::EntryNotFound { commit } => {
                self.explains_absence.store(true, Ordering::Relaxed);
                Some(commit.map_or(Lookup::ProbablyAbsent, |commit| Lookup::Absent { commit }))
            }
            Reply::NotFound => None,
        }
    }
}

/// Whether the hub, just now, answers 404 for a file that does not exist.
pub fn reports_absence(client: &Client, revision: &str) -> bool {
    let reply = client.head(revision, NO_SUCH_FILE, RetryPolicy::BRIEF_TIMEOUT);
    matches!(reply, Ok(Reply::EntryNotFound { .. } | Reply::NotFound))
}
