//! What sparse attention takes. A sequence's tokens form *groups* of a fixed size, each with one
//! key of its own. An indexer scores those keys, and a row attends only to its best groups.

use super::arguments::PagedBatch;
use crate::handles::{Matrix, PAGE_TOKENS};

/// A group's score is the sum, over the heads, of the positive parts of `query · key`.
#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    pub heads: usize,
    /// The size of a query head, and of a group's key.
    pub size: usize,
    /// The tokens in a group. It divides [`PAGE_TOKENS`].
    pub group: usize,
    /// The most groups that a row chooses.
    pub budget: usize,
    /// The most tokens in a sequence.
    pub context: usize,
}

impl Indexer {
    /// The values that one page's groups take in the cache of their keys, which has a row for each
    /// page.
    pub fn page_values(&self) -> usize {
        PAGE_TOKENS / self.group * self.size
    }

    /// Where the key of one of a sequence's groups starts in that cache.
    pub(crate) fn key_offset(&self, pages: &[u32], group: usize) -> usize {
        let groups_per_page = PAGE_TOKENS / self.group;
        let page = pages[group / groups_per_page] as usize;
        (page * groups_per_page + group % groups_per_page) * self.size
    }

    /// Checks the shapes, and sets that of the output.
    pub(crate) fn shape_output(
        &self,
        [queries, keys]: [&Matrix; 2],
        batch: PagedBatch<'_>,
        cache: &Matrix,
        out: &mut Matrix,
    ) {
        let rows = batch.visible.len();
        assert!(PAGE_TOKENS.is_multiple_of(self.group));
        assert!(queries.rows() == rows && queries.width() == self.heads * self.size);
        assert!(keys.rows() == rows && keys.width() == self.size);
        assert_eq!(cache.width(), self.page_values());
        for run in batch.runs {
            assert!(run.start + run.rows.len() <= self.context);
            assert!(run.pages.iter().all(|&page| (page as usize) < cache.rows()));
        }
        out.reshape(rows, self.budget);
    }
}
