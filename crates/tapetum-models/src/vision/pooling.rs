//! One layer of cross-attention, in which learned queries gather a tile's patches into a fixed number of rows.

use anyhow::{Result, ensure};
use tapetum_kernels::{Backend, Columns, Finish, Heads, Matrix, Norm, Segment, Weights};

use super::positions::PositionTable;
use super::{Connector, PatchGrid, PositionKind, TileContext};
use crate::Features;
use crate::block::NormConfig;
use crate::checkpoint::Loader;

#[derive(Clone, Copy, Debug)]
pub struct PoolingConfig {
    pub queries: usize,
    pub inputs: usize,
    pub width: usize,
    /// The number of heads is the width over this, rounded down.
    pub head_size: usize,
    /// A square table, `pos_embed`, places the queries and is stretched over the keys. Otherwise the keys get sines.
    pub has_position_table: bool,
}

pub struct Pooling {
    heads: Heads,
    learned: Matrix,
    table: Option<PositionTable>,
    widen: Option<Weights>,
    /// Of the queries, of the patches, and of the result.
    norms: [Norm; 3],
    /// Queries, keys, values, the attention's output, and the last one.
    layers: [Weights; 5],
    for_queries: [Matrix; 2],
    for_patches: [Matrix; 3],
}

impl Pooling {
    /// `last` holds the final norm and projection, and `loader` all the rest.
    pub fn load(
        loader: &Loader<'_>,
        last: &Loader<'_>,
        config: PoolingConfig,
        max_patches: usize,
    ) -> Result<Self> {
        let PoolingConfig {
            queries,
            inputs,
            width,
            ..
        } = config;
        let (heads, side, norm) = (
            width / config.head_size,
            queries.isqrt(),
            NormConfig::layer(1e-6),
        );
        ensure!(
            heads > 0 && width.is_multiple_of(4 * heads),
            "a resampler of width {width} cannot be split into heads"
        );
        ensure!(
            !config.has_position_table || side * side == queries,
            "the resampler's {queries} queries are no square"
        );
        let table = config
            .has_position_table
            .then(|| loader.constant(&loader.values("pos_embed", &[queries, width])?, width))
            .transpose()?;
        let (fused, bias) = (
            loader.tensor("attn.in_proj_weight", &[3 * width, width])?,
            loader.values("attn.in_proj_bias", &[3 * width])?,
        );
        let part = |index: usize| {
            loader.pack(
                &[&fused.select_rows(index * width..(index + 1) * width)],
                Some(&bias[index * width..][..width]),
            )
        };
        let (projection, for_rows) = (last.transposed("proj", width, width)?, |rows: usize| {
            loader.matrix(rows * width)
        });
        Ok(Self {
            heads: loader.attending_with(Heads::new(heads, heads, width / heads)),
            learned: loader.constant(&loader.values("query", &[queries, width])?, width)?,
            table: table.map(|rows| PositionTable {
                kind: PositionKind::Bicubic,
                side,
                rows,
            }),
            widen: (inputs != width)
                .then(|| loader.linear("kv_proj", width, inputs, false))
                .transpose()?,
            norms: [
                loader.norm("ln_q", &[width], norm)?,
                loader.norm("ln_kv", &[width], norm)?,
                last.norm("ln_post", &[width], norm)?,
            ],
            layers: [
                part(0)?,
                part(1)?,
                part(2)?,
                loader.linear("attn.out_proj", width, width, true)?,
                projection,
            ],
            for_queries: [for_rows(queries)?, for_rows(queries)?],
            for_patches: [
                for_rows(max_patches)?,
                for_rows(max_patches)?,
                for_rows(max_patches)?,
            ],
        })
    }
}

/// For each index along an axis, `count` sines and then as many cosines.
fn waves(length: usize, count: usize) -> Vec<Vec<f32>> {
    let angles = |index: usize| {
        (0..count).map(move |wave| index as f32 * 1e4_f32.powf(wave as f32 / count as f32).recip())
    };
    (0..length)
        .map(|index| {
            angles(index)
                .map(f32::sin)
                .chain(angles(index).map(f32::cos))
                .collect()
        })
        .collect()
}

/// Writes one row for each patch. `spare` has as much room as `out`.
fn place_keys(
    backend: &dyn Backend,
    table: Option<&PositionTable>,
    grid: &PatchGrid,
    width: usize,
    spare: &mut Matrix,
    out: &mut Matrix,
) {
    if let Some(table) = table {
        let mut taps = Vec::new();
        table.add_taps(grid, &mut taps);
        return backend.blend_rows(&table.rows, &taps, table.taps_per_patch(), out);
    }
    // A patch has the waves of its column and then those of its row, which are two rows of half the width.
    backend.upload(
        &waves(grid.rows.max(grid.columns), width / 4).concat(),
        width / 2,
        spare,
    );
    let halves: Vec<u32> = grid
        .patches
        .iter()
        .flat_map(|&[row, column]| [column, row])
        .collect();
    backend.gather_rows(spare, &halves, out);
    out.reshape(grid.patches.len(), width);
}

impl Connector for Pooling {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let backend = tile.backend;
        let Self {
            norms,
            layers,
            for_queries: [first, second],
            for_patches: [normed, keys, values],
            ..
        } = self;
        self.widen
            .iter()
            .for_each(|widen| backend.linear(states, widen, Finish::Store, keys));
        backend.norm(
            if self.widen.is_some() { keys } else { states },
            &norms[1],
            normed,
        );
        place_keys(
            backend,
            self.table.as_ref(),
            tile.grid,
            normed.width(),
            values,
            keys,
        );
        backend.linear(normed, &layers[2], Finish::Store, values);
        backend.add(keys, normed);
        backend.linear(normed, &layers[1], Finish::Store, keys);

        backend.norm(&self.learned, &norms[0], first);
        self.table
            .iter()
            .for_each(|table| backend.add(&table.rows, first));
        backend.linear(first, &layers[0], Finish::Store, second);
        let segment = Segment {
            queries: 0..second.rows(),
            keys: 0..keys.rows(),
        };
        backend.attend(
            [&*second, keys, values].map(|matrix| Columns { matrix, first: 0 }),
            self.heads,
            &[segment],
            first,
        );
        backend.linear(first, &layers[3], Finish::Store, second);
        backend.norm(second, &norms[2], first);
        backend.linear(first, &layers[4], Finish::Store, second);
        tile.keep(second)
    }
}
