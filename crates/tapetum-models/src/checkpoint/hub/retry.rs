//! Which failures are waited out, and for how long.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::environment;

const FIRST_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAY: Duration = Duration::from_secs(8);

/// Why one attempt failed. Its text never holds a URL.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{reason}")]
    Transient {
        reason: String,
        retry_after: Option<Duration>,
    },
    #[error(transparent)]
    Permanent(#[from] anyhow::Error),
}

impl Failure {
    pub fn transient(reason: impl Into<String>) -> Self {
        Self::Transient {
            reason: reason.into(),
            retry_after: None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct RetryPolicy {
    retries: u32,
    /// No attempt starts later than this after the first.
    deadline: Duration,
    /// How long one request that asks about a file may take.
    pub timeout: Duration,
}

impl RetryPolicy {
    pub const BRIEF_TIMEOUT: Duration = Duration::from_secs(5);

    /// The policy for a file that the start cannot do without. The deadline outlasts the hub's rate-limit window of
    /// five minutes.
    pub fn full() -> Result<Self> {
        Ok(Self {
            retries: environment::retries()?,
            deadline: Duration::from_secs(330),
            timeout: environment::metadata_timeout()?,
        })
    }

    /// The policy for when the cache can stand in for the hub.
    pub fn brief() -> Result<Self> {
        Ok(Self {
            retries: environment::retries()?.min(4),
            deadline: Duration::from_secs(6),
            timeout: Self::BRIEF_TIMEOUT,
        })
    }
}

/// Exponential backoff over one run of failures.
pub struct Backoff {
    policy: RetryPolicy,
    started: Instant,
    retries: u32,
    delay: Duration,
}

impl Backoff {
    pub fn new(policy: RetryPolicy) -> Self {
        Self {
            policy,
            started: Instant::now(),
            retries: 0,
            delay: FIRST_DELAY,
        }
    }

    /// Sleeps until the next attempt at `file` is due, or returns the failure if there is to be none.
    pub fn wait(&mut self, file: &str, failure: Failure) -> Result<()> {
        let (reason, retry_after) = match failure {
            Failure::Transient {
                reason,
                retry_after,
            } => (reason, retry_after.unwrap_or_default()),
            Failure::Permanent(error) => return Err(error),
        };
        let time_left = self.policy.deadline.saturating_sub(self.started.elapsed());
        if retry_after > self.policy.deadline {
            bail!(
                "{reason}, and asks for a wait of {} seconds; try again then",
                retry_after.as_secs()
            );
        }
        let delay = self.delay.max(retry_after);
        if self.retries == self.policy.retries || delay > time_left {
            bail!("{reason}; check the network, or give a folder");
        }
        tracing::warn!(
            "{file}: {reason}; trying again in {:.1} s",
            delay.as_secs_f32()
        );
        std::thread::sleep(delay);
        self.retries += 1;
        self.delay = MAX_DELAY.min(2 * self.delay);
        Ok(())
    }
}
