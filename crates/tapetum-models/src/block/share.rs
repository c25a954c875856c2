//! How tensor parallelism splits a block: by heads, and by the MLP's columns.

use std::ops::Range;

use anyhow::{Result, ensure};
use tapetum_kernels::Heads;

/// MLPs are cut at multiples of this, where they are wide enough, so that no group of quantized weights is split.
const COLUMN_UNIT: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

/// Returns one of `parts` near-equal parts. The first ranks get the smaller ones, since the first also has the output
/// head.
fn part(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// The attention heads that one rank computes.
pub struct HeadShare {
    pub query: Range<usize>,
    pub key_value: Range<usize>,
    /// With more ranks than heads, some repeat another's head. Their output weights are zero, so they add nothing.
    pub is_duplicate: bool,
}

impl Rank {
    pub const ALONE: Self = Self { index: 0, count: 1 };

    /// The first rank adds the biases and the residual stream, which the sum over all ranks must have once.
    pub fn is_first(self) -> bool {
        self.index == 0
    }

    /// Gives the rank whole key heads or, if those are fewer than the ranks, a copy of one and a part of its query
    /// heads.
    pub fn heads(self, heads: Heads) -> HeadShare {
        let group = heads.query / heads.key_value;
        if self.count <= heads.key_value {
            let key_value = part(heads.key_value, self.count, self.index);
            return HeadShare {
                query: key_value.start * group..key_value.end * group,
                key_value,
                is_duplicate: false,
            };
        }
        let key = ((self.index + 1) * heads.key_value - 1) / self.count;
        let sharing_ranks = part(self.count, heads.key_value, key);
        let own = part(group, sharing_ranks.len(), self.index - sharing_ranks.start);
        let first = key * group + own.start;
        HeadShare {
            query: first..first + own.len().max(1),
            key_value: key..key + 1,
            is_duplicate: own.is_empty(),
        }
    }

    /// Returns the rank's columns of an MLP's hidden layer.
    pub fn mlp_columns(self, width: usize) -> Result<Range<usize>> {
        ensure!(
            width >= self.count,
            "an MLP of {width} columns cannot be split among {} ranks",
            self.count
        );
        let unit = if width >= 4 * COLUMN_UNIT * self.count {
            COLUMN_UNIT
        } else {
            1
        };
        let units = part(width.div_ceil(unit), self.count, self.index);
        Ok(units.start * unit..width.min(units.end * unit))
    }
}

impl HeadShare {
    pub fn shape(&self, whole: Heads) -> Heads {
        Heads {
            query: self.query.len(),
            key_value: self.key_value.len(),
            ..whole
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_head_and_column_counts_once_and_each_query_keeps_its_key() {
        for key_value in 1..10 {
            for group in 1..9 {
                for count in 1..17 {
                    check_shares(key_value, group, count);
                }
            }
        }
    }

    fn check_shares(key_value: usize, group: usize, count: usize) {
        let heads = Heads::new(key_value * group, key_value, 8);
        let width = 1111 * group;
        let mut counted_heads = Vec::new();
        let mut counted_columns = Vec::new();
        for index in 0..count {
            let rank = Rank { index, count };
            let share = rank.heads(heads);
            let own_group = share.query.len() / share.key_value.len();
            for (own, head) in share.query.clone().enumerate() {
                assert_eq!(share.key_value.start + own / own_group, head / group);
            }
            if !share.is_duplicate {
                counted_heads.extend(share.query);
            }
            counted_columns.extend(rank.mlp_columns(width).unwrap());
        }
        assert!(counted_heads.into_iter().eq(0..heads.query));
        assert!(counted_columns.into_iter().eq(0..width));
    }
}
