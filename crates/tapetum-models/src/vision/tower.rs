//! The one vision transformer. A pass has the patches of one or more tiles, and a slice of its work is one layer.

use std::ops::Range;

use anyhow::Result;
use tapetum_kernels::{
    BLANK_PATCH, Backend, Finish, Matrix, Norm, PatchFormat, Position, Rotary, Segment, Tap,
    Tensor, Weights,
};

use super::channels::to_channels_first;
use super::connector::{Connector, TileContext};
use super::encoder::Encoder;
use super::patches::{PatchGrid, TilePixels};
use super::positions::{PositionConfig, PositionKind, PositionTable};
use super::tower_config::TowerConfig;
use super::window_merger::WindowMerger;
use crate::block::{Block, LayerSpec, Rank, Workspace};
use crate::checkpoint::Loader;
use crate::rope::Rope;
use crate::{FeatureStore, Features, Tile};

/// On an accelerator, tiles share a pass up to this many rows, which is enough to keep its products efficient. The
/// CPU's are efficient with one tile, and more would only delay the first.
const SHARED_PASS_ROWS: usize = 8192;

/// One of the tiles of the pass in progress.
struct PassTile {
    grid: PatchGrid,
    /// Its rows in the pass, which start with the class token's if there is one.
    rows: Range<usize>,
    /// The depths that the connector has made from the layers so far.
    layer_features: Features,
}

/// Returns a matrix of only these `rows` of `states`. They are copied to `spare`, unless they are all the rows.
fn select<'m>(
    backend: &dyn Backend,
    rows: Range<usize>,
    states: &'m mut Matrix,
    spare: &'m mut Matrix,
) -> &'m mut Matrix {
    if rows.len() == states.rows() {
        return states;
    }
    let rows: Vec<u32> = rows.map(|row| row as u32).collect();
    backend.gather_rows(states, &rows, spare);
    spare
}

pub struct Tower {
    config: TowerConfig,
    format: PatchFormat,
    projection: Weights,
    /// A class token has one more row, after the others: the token with its position, less the bias that the projection
    /// will add to it.
    positions: Option<PositionTable>,
    rotary: Option<Rotary>,
    first_norm: Option<Norm>,
    blocks: Vec<Block>,
    window_merger: Option<WindowMerger>,
    last_norm: Option<Norm>,
    connector: Box<dyn Connector>,
    space: Workspace,
    angles: Matrix,
    /// Further tiles join a pass while it has at most this many rows.
    shared_rows: usize,
    tiles: Vec<PassTile>,
    next_layer: usize,
}

fn load_positions(
    loader: &Loader<'_>,
    config: &TowerConfig,
    patch_bias: Option<&[f32]>,
) -> Result<Option<PositionTable>> {
    let Some(PositionConfig { name, side, kind }) = config.positions else {
        return Ok(None);
    };
    let width = config.block.width;
    let rows = config.class_rows() + side * side;
    let mut table_shape = vec![rows, width];
    let mut token_shape = vec![width];
    if config.batched_embeddings {
        table_shape.insert(0, 1);
        token_shape = vec![1, 1, width];
    }
    if let PositionKind::ByAxis = kind {
        table_shape = vec![2, side, width];
    }
    let mut table = loader.values(name, &table_shape)?;
    if let Some(name) = config.class_token {
        let mut class_row = loader.values(name, &token_shape)?;
        for (value, bias) in class_row.iter_mut().zip(patch_bias.unwrap_or_default()) {
            *value -= bias;
        }
        for (value, position) in class_row.iter_mut().zip(table.drain(..width)) {
            *value += position;
        }
        table.extend(class_row);
    }
    Ok(Some(PositionTable {
        kind,
        side,
        rows: loader.constant(&table, width)?,
    }))
}

/// Returns `[width, values of a patch]`, with the values in the order in which a backend cuts them.
fn load_patch_kernel(loader: &Loader<'_>, config: &TowerConfig) -> Result<Tensor> {
    let scope = loader.at(config.names.patch_embedding);
    let width = config.block.width;
    let patch = config.patch;
    if config.has_linear_patch_embedding {
        let stored = scope.tensor("weight", &[width, patch * patch * 3])?;
        return Ok(to_channels_first(&stored, 3));
    }
    match config.frames {
        Some(frames) => scope.tensor("weight", &[width, 3, frames, patch, patch]),
        None => scope.tensor("weight", &[width, 3, patch, patch]),
    }
}

fn load_blocks(loader: &Loader<'_>, config: &TowerConfig) -> Result<Vec<Block>> {
    let scope = loader.at(config.names.blocks);
    (0..config.layers)
        .map(|layer| {
            Block::load(
                &scope.at(layer),
                &config.block,
                LayerSpec::ATTENTION_AND_MLP,
                Rank::ALONE,
            )
        })
        .collect()
}

impl Tower {
    /// Loads the tower, and reserves room for a tile of `max_patches`.
    pub fn load(
        loader: &Loader<'_>,
        config: &TowerConfig,
        max_patches: usize,
        connector: impl Connector + 'static,
    ) -> Result<Box<dyn Encoder>> {
        let TowerConfig { names, patch, .. } = *config;
        let width = config.block.width;
        let kernel = load_patch_kernel(loader, config)?;
        let bias = loader.biases(&[(names.patch_embedding, width)], config.patch_bias)?;
        let mut origin = loader.origin(names.patch_embedding, width, kernel.width());
        if config.has_linear_patch_embedding {
            origin = origin.with_inputs_transposed(patch * patch);
        }
        let format = config
            .pixels
            .patch_format(patch, config.frames.unwrap_or(1));

        let shared_rows = match loader.backend().accelerator() {
            Some(_) => SHARED_PASS_ROWS,
            None => 0,
        };
        let rows = shared_rows.max(config.class_rows() + max_patches);
        let angle_width = config.rope.as_ref().map_or(0, Rope::head_size);
        let optional_norm = |name: Option<&str>| match name {
            Some(name) => config.block.norm.load(loader, name, width).map(Some),
            None => Ok(None),
        };
        let quantizing = loader
            .quantizing(loader.quantization().tower)
            .with_byte_inputs();
        let window_rows = config.order.first_merge.pow(2);
        let load_merger =
            |merger| WindowMerger::load(&quantizing, merger, &config.block, window_rows, rows);
        Ok(Box::new(Self {
            positions: load_positions(loader, config, bias.as_deref())?,
            projection: loader.adaptable(loader.pack(&kernel, bias.as_deref())?, vec![origin]),
            rotary: config.rope.as_ref().map(Rope::rotary),
            first_norm: optional_norm(config.first_norm)?,
            blocks: load_blocks(&quantizing, config)?,
            window_merger: config.window_merger.map(load_merger).transpose()?,
            last_norm: optional_norm(config.last_norm)?,
            connector: Box::new(connector),
            space: Workspace::reserve(
                loader,
                &config.block,
                &[LayerSpec::ATTENTION_AND_MLP],
                rows,
                format.width(),
            )?,
            angles: loader.matrix(rows * angle_width)?,
            format,
            shared_rows,
            tiles: Vec::new(),
            next_layer: 0,
            config: config.clone(),
        }))
    }

    /// Takes the first tile, and as many of the following ones as fit into the pass.
    fn choose_tiles(&mut self, tiles: &[&Tile]) {
        self.tiles.clear();
        let mut first_row = 0;
        for tile in tiles {
            let grid = PatchGrid::new(tile.size(), self.config.patch, self.config.order);
            let rows = first_row..first_row + self.config.class_rows() + grid.patches.len();
            if first_row > 0 && rows.end > self.shared_rows {
                break;
            }
            first_row = rows.end;
            self.tiles.push(PassTile {
                grid,
                rows,
                layer_features: Features::default(),
            });
        }
    }

    /// Leaves each row's patch in `space.wide`. A class token's is blank, so the projection adds only its bias to it.
    fn cut_patches(&mut self, backend: &dyn Backend, tiles: &[&Tile]) {
        let class_patches = vec![BLANK_PATCH; self.config.class_rows()];
        let mut inputs = Vec::new();
        for (chosen, tile) in self.tiles.iter().zip(tiles) {
            let pixels = TilePixels::new(tile, &self.config.pixels);
            let patches = [&class_patches[..], &chosen.grid.patches].concat();
            inputs.push((pixels, patches));
        }
        let sources: Vec<_> = inputs
            .iter()
            .map(|(pixels, patches)| pixels.source(patches))
            .collect();
        backend.cut_patches(&sources, &self.format, &mut self.space.wide);
    }

    /// Leaves each row's position embedding in the residual stream, if the tower has a table of them.
    fn embed_positions(&mut self, backend: &dyn Backend) {
        let Some(table) = &self.positions else {
            return;
        };
        let taps_of = |tile: &PassTile| table.taps_per_patch(&tile.grid);
        let taps_per_row = self.tiles.iter().map(taps_of).max().unwrap_or(1);
        let mut taps = Vec::new();
        for tile in &self.tiles {
            if self.config.class_token.is_some() {
                // Every row has the same number of taps, so all but one of the class token's have no weight.
                let row = table.side.pow(2) as u32;
                taps.push(Tap { row, weight: 1.0 });
                taps.extend((1..taps_per_row).map(|_| Tap { row, weight: 0.0 }));
            }
            table.add_taps(&tile.grid, taps_per_row, &mut taps);
        }
        backend.blend_rows(&table.rows, &taps, taps_per_row, &mut self.space.hidden);
    }

    fn compute_angles(&mut self, backend: &dyn Backend) {
        let Some(rotary) = &self.rotary else {
            return;
        };
        let mut positions = Vec::new();
        for &[row, column] in self.tiles.iter().flat_map(|tile| &tile.grid.patches) {
            positions.push(Position {
                axes: [row, column, 0],
                set: 0,
            });
        }
        backend.angles(rotary, &positions, &mut self.angles);
    }

    /// Returns the runs of rows that attend to each other in a layer.
    fn segments(&self, layer: usize) -> Vec<Segment> {
        let segment = |rows: Range<usize>| Segment {
            queries: rows.clone(),
            keys: rows,
        };
        if !self.config.windowed_layers.contains(&layer) {
            return self
                .tiles
                .iter()
                .map(|tile| segment(tile.rows.clone()))
                .collect();
        }
        let mut segments = Vec::new();
        for tile in &self.tiles {
            let first = tile.rows.start;
            for window in &tile.grid.windows {
                segments.push(segment(first + window.start..first + window.end));
            }
        }
        segments
    }

    /// Gives the connector each tile's states after a layer that it reads.
    fn connect_layer(&mut self, backend: &dyn Backend, store: &FeatureStore, layer: usize) {
        let Workspace { hidden, wide, .. } = &mut self.space;
        for tile in &mut self.tiles {
            let states = select(backend, tile.rows.clone(), hidden, wide);
            let context = TileContext {
                backend,
                grid: &tile.grid,
                store,
            };
            let features = self.connector.connect_layer(&context, layer, states);
            tile.layer_features.depths.extend(features.depths);
        }
    }

    /// Runs the window merger if it follows this layer, and returns its cost.
    fn merge_windows(&mut self, backend: &dyn Backend, layer: usize) -> usize {
        let Some(merger) = &mut self.window_merger else {
            return 0;
        };
        if merger.after_layer != layer {
            return 0;
        }
        for tile in &mut self.tiles {
            tile.rows = tile.rows.start / merger.window_rows..tile.rows.end / merger.window_rows;
        }
        merger.apply(backend, &mut self.space)
    }

    /// Ends the pass, and returns each tile's features with their rows in reading order.
    fn finish(&mut self, backend: &dyn Backend, store: &FeatureStore) -> Vec<Features> {
        let Workspace { hidden, wide, .. } = &mut self.space;
        if let Some(norm) = &self.last_norm {
            backend.norm_heads(hidden, 0..hidden.width(), norm);
        }
        let dropped_rows = usize::from(self.config.drops_class_row);
        let mut finished = Vec::new();
        for tile in self.tiles.drain(..) {
            let rows = tile.rows.start + dropped_rows..tile.rows.end;
            let states = select(backend, rows, hidden, wide);
            let context = TileContext {
                backend,
                grid: &tile.grid,
                store,
            };
            let mut features = self.connector.connect(&context, states);
            features.depths.extend(tile.layer_features.depths);
            if !tile.grid.tokens.is_sorted() {
                for depth in &mut features.depths {
                    depth.reorder(&tile.grid.tokens);
                }
            }
            finished.push(features);
        }
        finished
    }
}

impl Encoder for Tower {
    fn start(&mut self, backend: &dyn Backend, tiles: &[&Tile]) -> usize {
        self.next_layer = 0;
        self.choose_tiles(tiles);
        self.cut_patches(backend, tiles);
        self.embed_positions(backend);
        let finish = match self.positions {
            Some(_) => Finish::Add,
            None => Finish::Store,
        };
        let Workspace { hidden, wide, .. } = &mut self.space;
        backend.linear(wide, &self.projection, finish, hidden);
        if let Some(norm) = &self.first_norm {
            backend.norm_heads(hidden, 0..hidden.width(), norm);
        }
        self.compute_angles(backend);
        self.tiles.len()
    }

    fn advance(
        &mut self,
        backend: &dyn Backend,
        store: &FeatureStore,
    ) -> (usize, Option<Vec<Features>>) {
        let layer = self.next_layer;
        let Some(block) = self.blocks.get(layer) else {
            return (0, Some(self.finish(backend, store)));
        };
        let segments = self.segments(layer);
        let angles = self.rotary.is_some().then_some(&self.angles);
        block.apply(backend, &mut self.space, angles, |fused, out| {
            backend.attend_fused(fused, &segments, out)
        });
        let attended_pairs: usize = segments
            .iter()
            .map(|segment| segment.queries.len() * segment.keys.len())
            .sum();
        let query_width = block
            .attention_heads()
            .map_or(0, |heads| heads.query_width());
        let attention_cost = 2 * attended_pairs * query_width;
        let cost = self.space.hidden.rows() * block.cost() + attention_cost;

        if self.connector.reads_layer(layer) {
            self.connect_layer(backend, store, layer);
        }
        let merger_cost = self.merge_windows(backend, layer);
        self.next_layer += 1;
        (cost + merger_cost, None)
    }
}
