//! Mixtures of experts: routing, grouping the routes by expert, two grouped products, and the sum.

use super::builder::{Builder, threads_for};
use super::libraries::{Address, NULL};
use super::linear::Rounding;
use super::memory::values;
use super::program::{Values, words};
use super::rows::{activation_number, row_threads};
use super::stack::Stacked;
use crate::{Activation, Matrix, Mixture, MixtureSpace, Router, Stack, Tap};

/// As `kernels/experts.cuh` has them.
const EXPERT_WARPS: usize = 4;
const TILE_BYTES: usize = 12;

/// The lists that one pass's routes have in scratch memory.
struct Routes {
    count: usize,
    taps: Address,
    /// The expert of each route.
    experts: Address,
    /// The routes, sorted by expert.
    sorted: Address,
    tiles: Address,
    /// The most tiles that the routes can make, however they fall.
    tile_count: usize,
    tile_routes: usize,
}

impl Routes {
    /// There is at most one tile for each route.
    const MOST_BYTES_EACH: usize = size_of::<Tap>() + 2 * size_of::<u32>() + TILE_BYTES;

    fn plan(router: Router, rows: usize, scratch: Address) -> Self {
        let count = rows * router.routes_per_row();
        // Long tiles read an expert's weights fewer times, and short ones have more of them under way.
        let tile_routes = if count > 4 * router.count { 32 } else { 8 };
        let experts = scratch + (count * size_of::<Tap>()) as u64;
        let list_bytes = (count * size_of::<u32>()) as u64;
        Self {
            count,
            taps: scratch,
            experts,
            sorted: experts + list_bytes,
            tiles: experts + 2 * list_bytes,
            tile_count: count.min(count / tile_routes + router.experts()),
            tile_routes,
        }
    }
}

/// Some rows on a card.
#[derive(Clone, Copy)]
struct Rows {
    values: Values,
    count: usize,
    width: usize,
}

impl Rows {
    fn of(matrix: &Matrix, first: usize, count: usize) -> Self {
        Self {
            values: values(matrix).skip(first * matrix.width()),
            count,
            width: matrix.width(),
        }
    }
}

impl Builder {
    /// Takes the rows in as many passes as the scratch buffers need.
    pub fn mix_experts(
        &mut self,
        [input, logits]: [&Matrix; 2],
        mixture: &Mixture,
        space: &MixtureSpace<'_>,
        out: &Matrix,
    ) {
        let router = mixture.router;
        let pass_rows = self.rows_per_mixture(input, router, space.hidden.width());
        for first in (0..input.rows()).step_by(pass_rows) {
            let rows = pass_rows.min(input.rows() - first);
            let routes = self.route(Rows::of(logits, first, rows), mixture);
            let hidden = Rows::of(space.hidden, 0, routes.count);
            let outputs = Rows::of(space.outputs, 0, routes.count);
            let input = Rows::of(input, first, rows);
            let activation = Some(mixture.activation);
            self.multiply_routes(&routes, input, &mixture.up, activation, hidden);
            self.multiply_routes(&routes, hidden, &mixture.down, None, outputs);

            let out = Rows::of(out, first, rows);
            let arguments = words![
                outputs.values,
                routes.taps,
                router.routes_per_row(),
                out.width,
                out.values
            ];
            let threads = row_threads(out.width);
            self.launch("blend_rows", [rows, 1, 1], threads, arguments);
        }
    }

    fn rows_per_mixture(&self, input: &Matrix, router: Router, hidden_stride: usize) -> usize {
        let routes = router.routes_per_row();
        let scratch = &self.scratch;
        let rounded_values = Mixture::hidden_stride(input.width()).max(routes * hidden_stride);
        let for_rounding = scratch.rounded.bytes / (rounded_values * self.dtype.bytes());
        let for_factors = scratch.factors.bytes / (routes * size_of::<f32>());
        let for_lists = scratch.sums.bytes / (routes * Routes::MOST_BYTES_EACH);
        for_rounding.min(for_factors).min(for_lists)
    }

    fn route(&mut self, logits: Rows, mixture: &Mixture) -> Routes {
        let router = mixture.router;
        let routes = Routes::plan(router, logits.count, self.scratch.sums.address);
        let scales = values(&mixture.scales);
        assert!(!scales.is_bf16);
        let arguments = words![
            logits.values,
            router.count,
            router.chosen,
            router.normalizes_chosen,
            router.has_shared,
            scales,
            routes.experts,
            routes.taps
        ];
        self.launch("route_rows", [logits.count, 1, 1], 32, arguments);

        let arguments = words![
            routes.experts,
            routes.count,
            router.experts(),
            routes.tile_routes,
            routes.tile_count,
            routes.sorted,
            routes.tiles
        ];
        let threads = threads_for(routes.count.max(router.experts()), 256);
        self.launch("group_by_expert", [1, 1, 1], threads, arguments);
        routes
    }

    /// `input` has a row for each route, or one for all the routes of a token.
    fn multiply_routes(
        &mut self,
        routes: &Routes,
        input: Rows,
        stack: &Stack,
        activation: Option<Activation>,
        out: Rows,
    ) {
        let stride = Mixture::hidden_stride(input.width);
        let factors = self.input_factors();
        let inputs = if input.values.dtype() == self.dtype && stride == input.width {
            input.values.address
        } else {
            let rounding = Rounding {
                width: input.width,
                order: NULL,
                terms: stride,
            };
            self.round_inputs(input.values, input.count, rounding)
        };
        let arguments = words![
            stack.storage.get::<Stacked>().table.address,
            routes.tiles,
            routes.sorted,
            inputs,
            stride,
            routes.count / input.count,
            factors,
            activation_number(activation),
            out.width,
            out.values
        ];
        let kernel = if routes.tile_routes == 8 {
            "multiply_8_routes"
        } else {
            "multiply_32_routes"
        };
        let outputs_per_warp = if activation.is_some() { 8 } else { 16 };
        let output_blocks = out.width.div_ceil(EXPERT_WARPS * outputs_per_warp);
        let grid = [routes.tile_count, output_blocks, 1];
        self.launch(kernel, grid, 32 * EXPERT_WARPS, arguments);
    }
}
