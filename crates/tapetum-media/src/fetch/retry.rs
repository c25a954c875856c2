//! Retries a download that failed for a reason that may pass.

use std::time::Duration;

use reqwest::{Response, StatusCode, header};

use super::errors::{describe, unfetchable};
use crate::error::Error;

const RETRIES: u32 = 4;
/// The wait before the first retry. It doubles for each further one.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// A host that asks for a longer wait than this is given up on at once.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Why one attempt failed.
pub struct Failure {
    error: Error,
    /// The least wait before another attempt, or `None` if that would fail in the same way.
    retry_after: Option<Duration>,
}

impl Failure {
    pub fn of_status(response: &Response) -> Self {
        let status = response.status();
        let may_pass = status.is_server_error()
            || matches!(
                status,
                StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT
            );
        let seconds = response
            .headers()
            .get(header::RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let wait = Duration::from_secs(seconds.unwrap_or(0));
        Self {
            error: unfetchable(format!("its host answered {status}")),
            retry_after: (may_pass && wait <= MAX_RETRY_AFTER).then_some(wait),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            error,
            retry_after: None,
        }
    }
}

/// The connection could not be made, or was lost.
impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self {
            error: describe(&error),
            retry_after: Some(Duration::ZERO),
        }
    }
}

/// Makes one attempt, or several if `may_retry`. The error is that of the last one.
pub async fn with_backoff<T, F>(may_retry: bool, attempt: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Failure>>,
{
    let mut retries = 0;
    loop {
        match attempt().await {
            Err(Failure {
                retry_after: Some(wait),
                ..
            }) if may_retry && retries < RETRIES => {
                tokio::time::sleep(wait.max(FIRST_BACKOFF * 2u32.pow(retries))).await;
                retries += 1;
            }
            outcome => return outcome.map_err(|failure| failure.error),
        }
    }
}
