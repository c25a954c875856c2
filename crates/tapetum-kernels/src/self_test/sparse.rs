//! Checks the indexer of sparse attention, and attention over the groups that it chooses.

use std::ops::Range;

use super::kit::Kit;
use super::trial::{Outcome, Trial};
use crate::{
    ChosenGroups, DType, Fused, Heads, Indexer, KvShape, PagedBatch, PagedRun, Tensor, reference,
};

/// The pages of the one sequence, out of order.
const PAGES: [u32; 10] = [7, 2, 9, 0, 4, 8, 1, 6, 3, 5];

/// Small whole numbers. Their scores are exact in any type, so some tie, and none is ranked
/// otherwise by rounding.
fn whole_numbers(trial: &Trial<'_>, seed: u64, count: usize) -> Vec<f32> {
    let noise = trial.noise(seed, count);
    noise.iter().map(|value| (2.0 * value).round()).collect()
}

fn rows_of<'a>(all: &'a [f32], width: usize, tokens: &Range<usize>) -> &'a [f32] {
    &all[tokens.start * width..tokens.end * width]
}

/// What the row of `token` gets by attending to its `groups`, and to the tokens after its last
/// whole group.
fn attend(fused: &[f32], heads: Heads, token: usize, groups: &[usize], group: usize) -> Vec<f32> {
    let is_read =
        |&other: &usize| groups.contains(&(other / group)) || other / group == (token + 1) / group;
    let read: Vec<usize> = (0..=token).filter(is_read).collect();
    let rows = Tensor::from_f32(DType::F32, fused, heads.fused_width());
    let first_value = heads.query_width() + heads.key_width();
    let query = rows.select([token], 0..heads.query_width());
    let keys = rows.select(read.clone(), heads.query_width()..first_value);
    let values = rows.select(read.clone(), first_value..heads.fused_width());
    let [query, keys, values] = [query, keys, values].map(|part| part.to_f32());
    reference::attend(&query, &keys, &values, heads, 0..read.len())
}

fn check(trial: &Trial<'_>, indexer: Indexer, steps: &[Range<usize>]) -> Outcome {
    let backend = trial.backend;
    // These are the model's own heads, whose kernels have been compiled.
    let heads = *trial.heads.first().ok_or("there are no heads to test")?;
    let heads = Heads::new(2, 1, heads.size);
    let query_width = indexer.heads * indexer.size;
    let all_queries = whole_numbers(trial, 1, indexer.context * query_width);
    let all_keys = whole_numbers(trial, 2, indexer.context * indexer.size);
    let all_fused = trial.noise(3, indexer.context * heads.fused_width());

    let poison = vec![f32::NAN; PAGES.len() * indexer.page_values()];
    let mut group_keys = trial.exact(&poison, indexer.page_values());
    let shape = KvShape {
        layers: 1,
        heads: heads.key_value,
        head_size: heads.size,
    };
    let cache = backend.kv_cache(shape, PAGES.len());
    let mut cache = cache.map_err(|error| error.to_string())?;

    for tokens in steps {
        let runs = [PagedRun {
            rows: 0..tokens.len(),
            start: tokens.start,
            pages: &PAGES,
        }];
        let visible: Vec<_> = tokens.clone().map(|token| 0..token + 1).collect();
        let mut batch = PagedBatch::dense(&runs, &visible);
        let queries = trial.matrix(rows_of(&all_queries, query_width, tokens), query_width);
        let keys = trial.matrix(rows_of(&all_keys, indexer.size, tokens), indexer.size);
        let mut numbers = trial.exact(&vec![f32::NAN; tokens.len() * indexer.budget], 1);
        backend.choose_groups(
            [&queries, &keys],
            &indexer,
            batch,
            &mut group_keys,
            &mut numbers,
        );

        let mut expected_numbers = Vec::new();
        let mut expected = Vec::new();
        for token in tokens.clone() {
            let queries = rows_of(&all_queries, query_width, &(token..token + 1));
            let keys = rows_of(&all_keys, indexer.size, &(0..token + 1));
            let mut groups = reference::choose_groups(queries, keys, &indexer);
            expected.extend(attend(&all_fused, heads, token, &groups, indexer.group));
            groups.resize(indexer.budget, 0);
            expected_numbers.extend(groups.iter().map(|&group| group as f32));
        }
        if trial.read(&numbers) != expected_numbers {
            let backend = backend.describe();
            return Err(format!(
                "on {backend}, {indexer:?} chooses the wrong groups for tokens {tokens:?}"
            ));
        }

        batch.chosen = Some(ChosenGroups {
            numbers: &numbers,
            group: indexer.group,
        });
        let rows = rows_of(&all_fused, heads.fused_width(), tokens);
        let fused = Fused {
            matrix: &mut trial.matrix(rows, heads.fused_width()),
            heads,
            angles: None,
        };
        let mut out = trial.output(expected.len());
        backend.attend_paged(fused, batch, &mut cache, 0, &mut out);
        let tolerance = super::attention::tolerance(trial);
        trial.compare(&out, &expected, tolerance, (indexer, tokens))?;
    }
    Ok(())
}

pub fn attention(trial: &Trial<'_>) -> Outcome {
    let small = Indexer {
        heads: 9,
        size: 20,
        group: 4,
        budget: 2,
        context: 19,
    };
    let large = Indexer {
        heads: 3,
        size: 37,
        group: 2,
        budget: 5,
        context: 270,
    };
    let cases = [
        (small, vec![0..18, 18..19]),
        (large, vec![0..9, 9..261, 261..262, 262..263, 263..270]),
    ];
    for (indexer, steps) in trial.cases(1, &cases) {
        check(trial, *indexer, steps)?;
    }
    Ok(())
}
