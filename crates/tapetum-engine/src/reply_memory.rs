//! Counts the memory of a reply, from the drawing of its tokens until its client has read it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tapetum_media::Claim;

use crate::error::Error;

/// A reply may hold this much whatever the others hold, so that large ones keep no short one out.
const FREE_BYTES: usize = 64 << 10;
/// A reply that has claimed more than this must leave others an eighth as much, so that one which is
/// read slowly keeps no ordinary one out.
const LARGE_BYTES: usize = 1 << 20;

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

    pub fn hold(&self, bytes: usize) -> Result<(), Error> {
        let mut held = self.held();
        let missing = (*held + bytes).saturating_sub(FREE_BYTES + self.claim.bytes());
        if missing > 0 {
            let claimed = self.claim.bytes() + missing;
            let spare = if claimed > LARGE_BYTES {
                claimed / 8
            } else {
                0
            };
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

    use super::{FREE_BYTES, ReplyMemory};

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
        assert!(large.hold(1).is_err());
        large.release(10);
        large.hold(10).unwrap();

        let other = ReplyMemory::new(budget.claim());
        other.hold(FREE_BYTES).unwrap();
        assert!(other.hold(1).is_err());
        drop(large);
        other.hold(1000).unwrap();
    }
}
