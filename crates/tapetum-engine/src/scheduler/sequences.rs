//! What the scheduler knows of sequences: their ids, and a few integers about each.

use std::ops::Range;

use super::pages::PageKey;
use crate::owner::Owner;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// An id names one sequence for as long as the engine lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId {
    pub request: RequestId,
    /// This counts among all the sequences that the request has had.
    pub number: usize,
}

pub trait Sequences {
    fn get(&self, id: SequenceId) -> impl Schedulable;
}

pub trait Schedulable {
    fn owner(&self) -> Owner;

    /// Whether it goes on only once all of its request's sequences are computed, as a beam does.
    fn waits_for_siblings(&self) -> bool {
        false
    }

    /// The number of tokens that are known. The sequence gets its next one when all of them are
    /// computed.
    fn length(&self) -> usize;

    /// The number of speculative tokens after those, which are worth computing if there is room.
    fn speculative_tokens(&self) -> usize;

    /// The key of a full page, or `None` if pages are not shared.
    fn page_key(&self, page: usize) -> Option<PageKey>;

    /// When this changes, the sequence's keys and values are stale, and are computed again.
    fn version(&self) -> usize {
        0
    }

    /// Whether cached pages may stand in for computing. They may not while every token's logits are
    /// wanted.
    fn may_use_cache(&self) -> bool;

    /// Whether a later request is likely to share about this many of its tokens, and no more. Only
    /// the ends of pages are asked about.
    fn is_resume_point(&self, _tokens: usize) -> bool {
        false
    }

    /// The end of the tokens from `first` on whose inputs are ready. A picture's are not until it
    /// is encoded.
    fn ready_until(&self, first: usize) -> usize;

    /// The tokens that must be computed in the same step as this one.
    fn indivisible(&self, token: usize) -> Option<Range<usize>>;
}
