//! Lends a pool's threads to the engine, for its own work between a model's operations.

use std::sync::Arc;

use super::pool::{Pool, has_deep_stacks};
use crate::Error;

#[derive(Clone)]
pub struct Threads(pub(super) Arc<Pool>);

impl Threads {
    /// Makes a pool of its own, whose threads are not pinned. The caller counts as one of them.
    pub fn new(count: usize) -> Result<Self, Error> {
        Ok(Self(Arc::new(Pool::new(count)?)))
    }

    /// Calls `work` on each item, on many threads. It may recurse deeply, but must not use the
    /// device, nor start a thread, which would inherit a pinned one's place.
    pub fn for_each<T: Send>(&self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        if has_deep_stacks() {
            self.0.for_each("host", items, |_| 1, |_, item| work(item));
        } else {
            items.iter_mut().for_each(work);
        }
    }
}
