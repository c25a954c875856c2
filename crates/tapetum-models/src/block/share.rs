//! How tensor parallelism splits a block: by heads, and by the MLP's columns.

use std::ops::Range;

use tapetum_kernels::Heads;

/// MLPs are cut at multiples of this, where they are wide enough, so that no group of quantized weights is split.
const COLUMN_UNIT: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

/// Near-equal parts. The first ranks get the smaller ones, since the first also has the output head.
fn part(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

pub struct HeadShare {
    pub query: Range<usize>,
    pub key_value: Range<usize>,
    /// With more ranks than heads, some repeat another's head, and add nothing to the sum.
    pub is_spare: bool,
}

impl Rank {
    pub const ALONE: Self = Self { index: 0, count: 1 };

    /// It adds the biases and the residual stream, which the sum over all ranks must have once.
    pub fn is_first(self) -> bool {
        self.index == 0
    }

    /// Whole key heads, or, if those are fewer than the ranks, a copy of one and a part of its query heads.
    pub fn heads(self, heads: Heads) -> HeadShare {
        let group = heads.query / heads.key_value;
        if self.count <= heads.key_value {
            let key_value = part(heads.key_value, self.count, self.index);
            return HeadShare {
                query: key_value.start * group..key_value.end * group,
                key_value,
                is_spare: false,
            };
        }
        let key = ((self.index + 1) * heads.key_value - 1) / self.count;
        let sharers = part(self.count, heads.key_value, key);
        let own = part(group, sharers.len(), self.index - sharers.start);
        let first = key * group + own.start;
        HeadShare {
            query: first..first + own.len().max(1),
            key_value: key..key + 1,
            is_spare: own.is_empty(),
        }
    }

    pub fn columns(self, width: usize) -> Range<usize> {
        let unit = if width >= 4 * COLUMN_UNIT * self.count {
            COLUMN_UNIT
        } else {
            1
        };
        let units = part(width.div_ceil(unit), self.count, self.index);
        units.start * unit..width.min(units.end * unit)
    }
}

impl HeadShare {
    pub fn of(&self, whole: Heads) -> Heads {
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
        for (key_value, group, count) in
            (1..10).flat_map(|k| (1..9).flat_map(move |g| (1..17).map(move |n| (k, g, n))))
        {
            let (heads, mut counted) = (Heads::new(key_value * group, key_value, 8), Vec::new());
            let ranks = (0..count).map(|index| Rank { index, count });
            for share in ranks.clone().map(|rank| rank.heads(heads)) {
                let own_group = share.query.len() / share.key_value.len();
                assert!(
                    share
                        .query
                        .clone()
                        .enumerate()
                        .all(|(own, head)| share.key_value.start + own / own_group == head / group)
                );
                counted.extend(share.query.filter(|_| !share.is_spare));
            }
            assert!(counted.into_iter().eq(0..heads.query));
            assert!(
                ranks
                    .flat_map(|rank| rank.columns(1111 * group))
                    .eq(0..1111 * group)
            );
        }
    }
}
