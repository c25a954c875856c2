//! Mixtures of experts. The routes are grouped by expert, so that an expert's weights are read
//! once, and the products of all the experts share one parallel loop.

use std::ops::Range;

use super::census::VALUE_COST;
use super::linear::{Grid, Linear};
use super::memory::{Disjoint, values, values_mut};
use super::pool::Pool;
use super::rows::for_each_row;
use crate::simd::Simd;
use crate::{DType, Finish, Matrix, Mixture, MixtureSpace, Router, Stack, Tap};

/// The products of all the experts are cut into at least this many tasks for each thread.
const TASKS_PER_THREAD: usize = 4;
/// One task chooses the experts of this many rows.
const ROUTED_ROWS: usize = 8;

/// Returns a row's experts and their weights, in the order of their logits, the shared one last.
fn choose(logits: &[f32], router: Router, scales: &[f32]) -> Vec<(usize, f32)> {
    let higher_first = |&a: &usize, &b: &usize| logits[b].total_cmp(&logits[a]).then(a.cmp(&b));
    let mut experts: Vec<usize> = (0..router.count).collect();
    experts.select_nth_unstable_by(router.chosen - 1, higher_first);
    experts.truncate(router.chosen);
    experts.sort_unstable_by(higher_first);

    let weight = |expert: usize| (logits[expert] - logits[experts[0]]).exp();
    let total: f32 = if router.normalizes_chosen {
        experts.iter().copied().map(weight).sum()
    } else {
        (0..router.count).map(weight).sum()
    };
    let weighted = |&expert: &usize| (expert, weight(expert) / total * scales[expert]);
    let mut routes: Vec<_> = experts.iter().map(weighted).collect();
    if router.has_shared {
        let gate = 1.0 / (1.0 + (-logits[router.count]).exp());
        routes.push((router.count, gate));
    }
    routes
}

/// The routes of a batch. Their rows in the workspace are sorted by expert.
struct Routes {
    /// Each expert that is used, with its rows of the workspace.
    groups: Vec<(usize, Range<usize>)>,
    /// For each row of the workspace, the row of the input that it belongs to.
    sources: Vec<usize>,
    /// For each row of the input in turn, its rows of the workspace with their weights.
    taps: Vec<Tap>,
}

impl Routes {
    fn new(pool: &Pool, logits: &Matrix, mixture: &Mixture) -> Self {
        let router = mixture.router;
        let scales = values(&mixture.scales);
        let blocks: Vec<_> = values(logits)
            .chunks(ROUTED_ROWS * router.experts())
            .collect();
        let mut choices = vec![Vec::new(); blocks.len()];
        let route = |block: usize, choices: &mut Vec<_>| {
            let rows = blocks[block].chunks(router.experts());
            choices.extend(rows.flat_map(|row| choose(row, router, scales)));
        };
        // A few rows are routed at once, so that even a counting pool learns their experts.
        match &mut choices[..] {
            [only] => route(0, only),
            many => pool.for_each(
                "routing",
                many,
                |block| blocks[block].len() * VALUE_COST,
                route,
            ),
        }
        let choices = choices.concat();
        let expert_of = |route: usize| choices[route].0;
        let mut order: Vec<usize> = (0..choices.len()).collect();
        order.sort_by_key(|&route| expert_of(route));

        let unplaced = |&(_, weight): &(usize, f32)| Tap { row: 0, weight };
        let mut routes = Self {
            groups: Vec::new(),
            sources: Vec::new(),
            taps: choices.iter().map(unplaced).collect(),
        };
        for group in order.chunk_by(|&a, &b| expert_of(a) == expert_of(b)) {
            let first = routes.sources.len();
            for &route in group {
                routes.taps[route].row = routes.sources.len() as u32;
                routes.sources.push(route / router.routes_per_row());
            }
            let rows = first..routes.sources.len();
            routes.groups.push((expert_of(group[0]), rows));
        }
        routes
    }
}

pub struct Experts<'a, S> {
    pub simd: S,
    pub dtype: DType,
    pub pool: &'a Pool,
    pub mixture: &'a Mixture,
}

impl<S: Simd> Experts<'_, S> {
    /// Leaves each route's result in `space.outputs`. Returns the taps that sum them, in an order
    /// that depends on nothing but a row's own logits.
    pub fn run(&self, input: &Matrix, logits: &Matrix, space: &mut MixtureSpace<'_>) -> Vec<Tap> {
        let mixture = self.mixture;
        let routes = Routes::new(self.pool, logits, mixture);
        // The outputs' rows are free until the second product, so they hold the first one's inputs.
        let width = input.width();
        for_each_row(self.pool, values_mut(space.outputs), width, |index, row| {
            row.copy_from_slice(&values(input)[routes.sources[index] * width..][..width]);
        });
        let activate = Finish::Activate(mixture.activation);
        self.multiply(&routes, space.outputs, &mixture.up, activate, space.hidden);
        self.multiply(
            &routes,
            space.hidden,
            &mixture.down,
            Finish::Store,
            space.outputs,
        );
        routes.taps
    }

    /// Multiplies each group by its expert's layer. Experts may differ in width, so within its own
    /// rows of a matrix, a group is packed as tightly as its layer reads or writes it.
    fn multiply(
        &self,
        routes: &Routes,
        input: &Matrix,
        stack: &Stack,
        finish: Finish,
        out: &mut Matrix,
    ) {
        let threads = self.pool.threads();
        let share_of_threads = (TASKS_PER_THREAD * threads).div_ceil(routes.groups.len().max(1));
        let out_stride = out.width();
        let mut later_rows = values_mut(out);
        let mut products: Vec<(Linear<'_, S>, Grid)> = Vec::new();
        for (expert, rows) in &routes.groups {
            let weights = &stack.layers[*expert];
            let own_rows;
            (own_rows, later_rows) = later_rows.split_at_mut(rows.len() * out_stride);
            let linear = Linear {
                simd: self.simd,
                dtype: self.dtype,
                input: &values(input)[rows.start * input.width()..][..rows.len() * weights.inputs],
                weights,
                finish,
                bounds: None,
                terms: None,
                out_stride: weights.outputs,
                out: Disjoint::new(&mut own_rows[..rows.len() * weights.outputs]),
            };
            let grid = linear.grid(share_of_threads.min(threads));
            products.push((linear, grid));
        }

        let mut tasks = Vec::new();
        for (linear, grid) in &products {
            tasks.extend((0..grid.blocks()).map(|block| (linear, *grid, block)));
        }
        // A thread holds the same part of every expert's weights, so the parts go in order.
        let position = |&(_, grid, block): &(_, Grid, usize)| block * threads / grid.blocks();
        tasks.sort_by_key(position);
        let cost = |task: usize| {
            let (linear, grid, block) = tasks[task];
            linear.cost(grid, block)
        };
        self.pool
            .run_costed("product", tasks.len(), cost, |task, scratch| {
                let (linear, grid, block) = tasks[task];
                linear.run_block(grid, block, scratch);
            });
    }
}
