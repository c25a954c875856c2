//! Lets a request wait for a picture host without a thread.
//!
//! Preparing a request blocks, and only it knows which URLs the request has. So a first attempt lists them and gives up,
//! they are downloaded by a task, and a second attempt finds their bytes here.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures_util::{StreamExt, stream};
use tapetum_media::{Claim, Error, Fetcher};

/// How many of one request's URLs are fetched side by side.
pub const MAX_CONCURRENT_FETCHES: usize = 16;

#[derive(Default)]
struct State {
    /// It is `Some` during a first attempt.
    listed: Option<Vec<String>>,
    /// They are in the order of the list, and end at the first failure.
    outcomes: VecDeque<Result<Vec<u8>, Error>>,
}

#[derive(Default)]
pub struct Downloads(Mutex<State>);

pub fn is_remote(url: &str) -> bool {
    let url = url.trim_start();
    let starts_with = |scheme: &str| {
        let start = url.get(..scheme.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(scheme))
    };
    starts_with("http:") || starts_with("https:")
}

impl Downloads {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn start_listing(&self) {
        self.state().listed = Some(Vec::new());
    }

    /// Notes a URL, if this is a first attempt.
    pub fn list(&self, url: &str) {
        if let Some(listed) = &mut self.state().listed {
            listed.push(url.to_owned());
        }
    }

    /// Whether this is a first attempt that cannot succeed.
    pub fn are_awaited(&self) -> bool {
        let state = self.state();
        state.listed.as_ref().is_some_and(|urls| !urls.is_empty())
    }

    pub async fn run(&self, fetcher: &Fetcher, fetched: &Claim) {
        let urls = self.state().listed.take().unwrap_or_default();
        let mut outcomes = stream::iter(urls)
            .map(|url: String| async move { fetcher.read(&url, fetched).await })
            .buffered(MAX_CONCURRENT_FETCHES);
        while let Some(outcome) = outcomes.next().await {
            let has_failed = outcome.is_err();
            self.state().outcomes.push_back(outcome);
            if has_failed {
                break;
            }
        }
    }

    /// What has become of the next URL that was listed.
    pub fn take_next(&self) -> Option<Result<Vec<u8>, Error>> {
        self.state().outcomes.pop_front()
    }
}
