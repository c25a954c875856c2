//! Chooses the groups of tokens that each row of sparse attention reads.

use crate::cpu::memory::{values, values_mut};
use crate::cpu::pool::Pool;
use crate::simd::Simd;
use crate::{Indexer, Matrix, PagedBatch};

/// This many heads share each load of a key, and give the loop sums to interleave.
const HEADS_AT_ONCE: usize = 8;

/// Writes the key of each row that ends a group to the cache.
pub fn store_keys(indexer: &Indexer, keys: &Matrix, batch: PagedBatch<'_>, cache: &mut Matrix) {
    let size = indexer.size;
    for run in batch.runs {
        for (token, row) in (run.start..).zip(run.rows.clone()) {
            if (token + 1).is_multiple_of(indexer.group) {
                let offset = indexer.key_offset(run.pages, token / indexer.group);
                let key = &values(keys)[row * size..][..size];
                values_mut(cache)[offset..][..size].copy_from_slice(key);
            }
        }
    }
}

/// Sums the positive parts of the products of `HEADS` queries with a key.
#[inline(always)]
fn score_heads<S: Simd, const HEADS: usize>(simd: S, queries: &[f32], key: &[f32]) -> f32 {
    let size = key.len();
    let mut sums = [simd.splat(0.0); HEADS];
    for first in (0..size).step_by(S::LANES) {
        let key = simd.read(&key[first..], 0.0);
        for (head, sum) in sums.iter_mut().enumerate() {
            let query = simd.read(&queries[head * size..][first..size], 0.0);
            *sum = simd.mul_add(query, key, *sum);
        }
    }
    let mut score = 0.0;
    for sum in sums {
        score += simd.sum(sum).max(0.0);
    }
    score
}

#[inline(always)]
fn score<S: Simd>(simd: S, queries: &[f32], key: &[f32]) -> f32 {
    let runs = queries.chunks_exact(HEADS_AT_ONCE * key.len());
    let mut score = 0.0;
    for query in runs.remainder().chunks(key.len()) {
        score += score_heads::<S, 1>(simd, query, key);
    }
    for queries in runs {
        score += score_heads::<S, HEADS_AT_ONCE>(simd, queries, key);
    }
    score
}

/// Writes the numbers of each row's best groups. A tie goes to the earlier group.
pub fn choose<S: Simd>(
    simd: S,
    pool: &Pool,
    indexer: &Indexer,
    [queries, cache]: [&Matrix; 2],
    batch: PagedBatch<'_>,
    out: &mut Matrix,
) {
    let budget = indexer.budget;
    let cost = |row: usize| batch.visible[row].end / indexer.group * queries.width();
    let mut rows: Vec<_> = values_mut(out).chunks_mut(budget).collect();
    pool.for_each("choosing groups", &mut rows, cost, |row, numbers| {
        let run = &batch.runs[batch.runs.partition_point(|run| run.rows.end <= row)];
        let whole_groups = (run.start + row - run.rows.start + 1) / indexer.group;
        let mut groups: Vec<usize> = (0..whole_groups).collect();
        if whole_groups > budget {
            let queries = &values(queries)[row * queries.width()..][..queries.width()];
            let mut scores = vec![0.0; whole_groups];
            simd.enter(
                #[inline(always)]
                || {
                    for (group, out) in scores.iter_mut().enumerate() {
                        let key = &values(cache)[indexer.key_offset(run.pages, group)..];
                        *out = score(simd, queries, &key[..indexer.size]);
                    }
                },
            );
            let higher_first =
                |&a: &usize, &b: &usize| scores[b].total_cmp(&scores[a]).then(a.cmp(&b));
            groups.select_nth_unstable_by(budget, higher_first);
            groups.truncate(budget);
            groups.sort_unstable();
        }
        numbers.fill(0.0);
        for (number, group) in numbers.iter_mut().zip(groups) {
            *number = group as f32;
        }
    });
}
