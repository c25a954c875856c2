//! An adapter whose terms are in the memory of a model's ranks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tapetum_kernels::{AdapterRows, Backend, PackedAdapter};

use super::files::AdapterFiles;

/// Dropping it frees that memory.
pub struct Adapter {
    /// No other adapter of this process ever has the same, even if it is read from the same folder.
    pub id: u64,
    pub files: Arc<AdapterFiles>,
    /// If it does not, a picture's features are the base's.
    pub changes_pictures: bool,
    pub(crate) ranks: Vec<Arc<PackedAdapter>>,
}

impl Adapter {
    pub(super) fn new(
        files: Arc<AdapterFiles>,
        changes_pictures: bool,
        ranks: Vec<Arc<PackedAdapter>>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            files,
            changes_pictures,
            ranks,
        }
    }

    /// Returns the backend of a rank as it computes with this adapter on every row.
    pub fn apply_to(&self, backend: &dyn Backend, rank: usize) -> Arc<dyn Backend> {
        backend.with_adapters(AdapterRows::all(Arc::clone(&self.ranks[rank])))
    }
}
