//! Counts the memory of a reply, from the drawing of its tokens until its client has read it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tapetum_media::Claim;

use crate::error::Error;

/// A reply may hold this much whatever the others hold, so that large ones keep no short one out.
const FREE_BYTES: usize = 64 << 10;
/// A reply that has claimed more than this must leave others an eighth as much, so that one which is
/// read slowly keeps no ordinary one out.
const LARGE_BYTES: usize = 1 << 20;

fn spare_beside(claimed: usize) -> usize {
    if claimed > LARGE_BYTES {
        claimed / 8
    } else {
        0
    }
}

/// One reply's part of a budget that all replies share. It keeps the most that it has held at one
/// time, until it is dropped.
pub struct ReplyMemory {
    claim: Claim,
    held: Mutex<usize>,
}

impl ReplyMemory {
    pub fn new(claim: Claim) -> Self {
        Self {
            claim,
            held: Mutex::new(0),
        }
    }

    fn held(&self) -> MutexGuard<'_, usize> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if a reply of this size would not fit even alone, so that trying again is of no use.
    pub fn check_possible(&self, bytes: usize) -> Result<(), Error> {
        let claimed = bytes.saturating_sub(FREE_BYTES);
        let budget = self.claim.whole_budget();
        if claimed.saturating_add(spare_beside(claimed)) <= budget {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "the reply is too large for the {} MiB that this server keeps for unread replies (a \
             quarter of --max-waiting-bytes); lower `n`, `max_tokens` or the number of \
             log-probabilities, or ask for a stream and read it as it comes",
            budget.div_ceil(1 << 20)
        )))
    }

    pub fn hold(&self, bytes: usize) -> Result<(), Error> {
        let mut held = self.held();
        let missing = (*held + bytes).saturating_sub(FREE_BYTES + self.claim.bytes());
        if missing > 0 {
            self.check_possible(*held + bytes)?;
            let spare = spare_beside(self.claim.bytes() + missing);
            self.claim
                .grow_leaving(missing, spare)
                .ok_or(Error::NoRoomForReply)?;
        }
        *held += bytes;
        Ok(())
    }

    pub fn release(&self, bytes: usize) {
        *self.held() -= bytes;
    }
}

impl Default for ReplyMemory {
    /// Has no limit.
    fn default() -> Self {
        Self::new(Claim::unlimited())
    }
}

#[cfg(test)]
mod tests {
    use tapetum_media::Budget;

    use super::{Error, FREE_BYTES, ReplyMemory};

    #[test]
    fn a_very_large_reply_leaves_room_for_ordinary_ones() {
        let budget = Budget::new(18 << 20);
        let large = ReplyMemory::new(budget.claim());
        while large.hold(4096).is_ok() {}
        let ordinary = ReplyMemory::new(budget.claim());
        ordinary.hold(1 << 20).unwrap();
    }

    #[test]
    fn a_reply_that_takes_the_whole_budget_keeps_out_only_large_ones() {
        let budget = Budget::new(1000);
        let large = ReplyMemory::new(budget.claim());
        large.hold(FREE_BYTES + 1000).unwrap();
        assert!(matches!(large.hold(1), Err(Error::Invalid(_))));
        large.release(10);
        large.hold(10).unwrap();

        let other = ReplyMemory::new(budget.claim());
        other.hold(FREE_BYTES).unwrap();
        assert!(matches!(other.hold(1), Err(Error::NoRoomForReply)));
        drop(large);
        other.hold(1000).unwrap();
    }
}
