//! Who a piece of work is for.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// One call of a client, which may have many prompts and choices. API keys share the engine evenly,
/// and a key's calls share its part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner {
    /// The number of the API key.
    pub key: usize,
    pub call: u64,
}

impl Owner {
    /// Stands for a call that no other owner does.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            key: 0,
            call: NEXT.fetch_add(1, Relaxed),
        }
    }
}
