//! What one card shares with the model's other cards: their first failure, and their NCCL group.

use std::sync::{Arc, OnceLock};

use super::group::Group;
use crate::Error;

/// The first failure on any of a model's cards. After one, their state is unknown, so everything
/// fails.
#[derive(Clone, Default)]
pub struct Failure(Arc<OnceLock<String>>);

impl Failure {
    /// Only the first message is kept.
    pub fn record(&self, message: String) {
        self.0.get_or_init(|| message);
    }

    pub fn check(&self) -> Result<(), Error> {
        match self.0.get() {
            Some(message) => Err(Error::Device(message.clone())),
            None => Ok(()),
        }
    }
}

/// A card's place among a model's cards.
#[derive(Clone)]
pub struct Membership {
    pub failure: Failure,
    /// The group, and this card's rank in it. It is `None` for a card that is alone.
    pub group: Option<(Arc<Group>, usize)>,
}

impl Membership {
    /// Fails if any card has failed or NCCL reports an error. A wait for this card may then never
    /// end.
    pub fn watch(&self) -> Result<(), Error> {
        self.failure.check()?;
        if let Some((group, rank)) = &self.group {
            group.poll(*rank)?;
        }
        Ok(())
    }

    /// Ends the group, so that no other rank waits for this one.
    pub fn leave(&self) {
        if let Some((group, _)) = &self.group {
            group.end();
        }
    }
}
