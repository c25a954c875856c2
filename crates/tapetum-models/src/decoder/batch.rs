//! The rows of one step.

use std::ops::Range;

use tapetum_kernels::PagedRun;

use crate::Features;

/// Rows of a batch that take a tile's features, from its row `first` on. With cross-attention they attend to them instead.
pub struct FeatureRows<'a> {
    pub rows: Range<usize>,
    pub features: &'a Features,
    pub first: usize,
}

/// `tokens`, `positions`, `frequency_sets` and `visible` have one entry a row.
#[derive(Default)]
pub struct Batch<'a> {
    pub tokens: Vec<u32>,
    /// Whether `tokens` holds indices into the latest draws, whose tokens are still on the accelerator.
    pub follows_draws: bool,
    /// A position is a time, a height and a width. Text has the same value on all three.
    pub positions: Vec<[u32; 3]>,
    /// See [`DecoderConfig::frequency_set`](super::DecoderConfig::frequency_set).
    pub frequency_sets: Vec<usize>,
    /// Each range starts at the row's own index in its sequence. It ends at the next index or, with two-way attention,
    /// at the end of the row's picture.
    pub visible: Vec<Range<usize>>,
    pub runs: Vec<PagedRun<'a>>,
    pub features: Vec<FeatureRows<'a>>,
}

impl<'a> Batch<'a> {
    pub(super) fn rows(&self) -> usize {
        self.positions.len()
    }

    /// Whether each sequence has one row, and none reads features.
    pub(super) fn is_decode(&self) -> bool {
        self.features.is_empty() && self.runs.len() == self.rows()
    }

    /// Adds rows up to `rows`. Each is the first token of a sequence of its own, on a page that no real one has.
    pub(super) fn pad(&mut self, rows: usize, spare_page: &'a [u32; 1]) {
        self.runs.extend((self.rows()..rows).map(|row| PagedRun {
            rows: row..row + 1,
            start: 0,
            pages: spare_page,
        }));
        self.tokens.resize(rows, 0);
        self.positions.resize(rows, [0; 3]);
        self.frequency_sets.resize(rows, 0);
        self.visible.resize(rows, 0..1);
    }
}
