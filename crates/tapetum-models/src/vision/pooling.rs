//! One layer of cross-attention, in which learned queries gather a tile's patches into a fixed number of rows.

use anyhow::{Result, ensure};
use tapetum_kernels::{Backend, Columns, Finish, Heads, Matrix, Norm, Segment, Weights};

use super::connector::{Connector, TileContext};
use super::patches::PatchGrid;
use super::positions::{PositionKind, PositionTable};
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
    learned_queries: Matrix,
    table: Option<PositionTable>,
    /// It brings the patches to the queries' width, where that differs.
    widen: Option<Weights>,
    query_norm: Norm,
    patch_norm: Norm,
    last_norm: Norm,
    query_projection: Weights,
    key_projection: Weights,
    value_projection: Weights,
    out_projection: Weights,
    last_projection: Weights,
    /// These two have a row for each query.
    normed: Matrix,
    projected: Matrix,
    /// These three have a row for each patch.
    patches: Matrix,
    keys: Matrix,
    values: Matrix,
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
        let head_count = width / config.head_size;
        ensure!(
            head_count > 0 && width.is_multiple_of(4 * head_count),
            "a resampler of width {width} cannot be split into heads"
        );
        let heads = Heads::new(head_count, head_count, width / head_count);
        loader.register_attention(heads);
        let table = load_table(loader, config)?;

        // `torch.nn.MultiheadAttention` stores the projections of queries, keys and values as one.
        let fused = loader.tensor("attn.in_proj_weight", &[3 * width, width])?;
        let fused_bias = loader.values("attn.in_proj_bias", &[3 * width])?;
        let fused_part = |index: usize| {
            let rows = index * width..(index + 1) * width;
            loader.pack(&fused.select_rows(rows.clone()), Some(&fused_bias[rows]))
        };
        let widen = if inputs == width {
            None
        } else {
            Some(loader.linear("kv_proj", width, inputs, false)?)
        };
        let learned_queries = loader.values("query", &[queries, width])?;
        let norm = NormConfig::layer(1e-6);
        Ok(Self {
            heads,
            learned_queries: loader.constant(&learned_queries, width)?,
            table,
            widen,
            query_norm: norm.load(loader, "ln_q", width)?,
            patch_norm: norm.load(loader, "ln_kv", width)?,
            last_norm: norm.load(last, "ln_post", width)?,
            query_projection: fused_part(0)?,
            key_projection: fused_part(1)?,
            value_projection: fused_part(2)?,
            out_projection: loader.linear("attn.out_proj", width, width, true)?,
            last_projection: last.transposed("proj", width, width)?,
            normed: loader.matrix(queries * width)?,
            projected: loader.matrix(queries * width)?,
            patches: loader.matrix(max_patches * width)?,
            keys: loader.matrix(max_patches * width)?,
            values: loader.matrix(max_patches * width)?,
        })
    }

    /// Fills `keys` and `values`. Only the keys know where their patches are.
    fn project_patches(&mut self, backend: &dyn Backend, grid: &PatchGrid, states: &Matrix) {
        let Self {
            patches,
            keys,
            values,
            ..
        } = self;
        if let Some(widen) = &self.widen {
            backend.linear(states, widen, Finish::Store, keys);
            backend.norm(keys, &self.patch_norm, patches);
        } else {
            backend.norm(states, &self.patch_norm, patches);
        }
        // `keys` holds the position embeddings until they have been added to the patches.
        match &self.table {
            Some(table) => {
                let mut taps = Vec::new();
                let taps_per_patch = table.taps_per_patch(grid);
                table.add_taps(grid, taps_per_patch, &mut taps);
                backend.blend_rows(&table.rows, &taps, taps_per_patch, keys);
            }
            None => embed_sinusoids(backend, grid, patches.width(), values, keys),
        }
        backend.linear(patches, &self.value_projection, Finish::Store, values);
        backend.add(keys, patches);
        backend.linear(patches, &self.key_projection, Finish::Store, keys);
    }
}

fn load_table(loader: &Loader<'_>, config: PoolingConfig) -> Result<Option<PositionTable>> {
    if !config.has_position_table {
        return Ok(None);
    }
    let PoolingConfig { queries, width, .. } = config;
    let side = queries.isqrt();
    ensure!(
        side * side == queries,
        "the resampler's {queries} queries are no square"
    );
    let values = loader.values("pos_embed", &[queries, width])?;
    Ok(Some(PositionTable {
        kind: PositionKind::Bicubic,
        side,
        rows: loader.constant(&values, width)?,
    }))
}

/// Returns `[length, 2 * count]`: for each index along an axis, `count` sines and then as many cosines.
fn sinusoids(length: usize, count: usize) -> Vec<f32> {
    let frequency = |wave: usize| 1e4_f32.powf(wave as f32 / count as f32).recip();
    let mut values = Vec::new();
    for index in 0..length {
        let angles = (0..count).map(|wave| index as f32 * frequency(wave));
        values.extend(angles.clone().map(f32::sin));
        values.extend(angles.map(f32::cos));
    }
    values
}

/// Writes one row for each patch. `spare` has as much room as `out`.
fn embed_sinusoids(
    backend: &dyn Backend,
    grid: &PatchGrid,
    width: usize,
    spare: &mut Matrix,
    out: &mut Matrix,
) {
    let table = sinusoids(grid.rows.max(grid.columns), width / 4);
    backend.upload(&table, width / 2, spare);
    // A patch has the sinusoids of its column and then those of its row, which are two rows of half the width.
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
        self.project_patches(backend, tile.grid, states);
        let Self {
            normed,
            projected,
            keys,
            values,
            ..
        } = self;

        backend.norm(&self.learned_queries, &self.query_norm, normed);
        if let Some(table) = &self.table {
            backend.add(&table.rows, normed);
        }
        backend.linear(normed, &self.query_projection, Finish::Store, projected);

        let segment = Segment {
            queries: 0..projected.rows(),
            keys: 0..keys.rows(),
        };
        let inputs = [&*projected, keys, values].map(|matrix| Columns { matrix, first: 0 });
        backend.attend(inputs, self.heads, &[segment], normed);
        backend.linear(normed, &self.out_projection, Finish::Store, projected);
        backend.norm(projected, &self.last_norm, normed);
        backend.linear(normed, &self.last_projection, Finish::Store, projected);
        tile.keep(projected)
    }
}
