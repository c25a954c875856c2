//! The one vision transformer. A pass has the patches of one or more tiles, and a slice of its work is one layer.

use std::ops::Range;

use anyhow::Result;
use tapetum_kernels::{
    BLANK_PATCH, Backend, Finish, Matrix, Norm, PatchFormat, Position, Rotary, Segment, Tap,
    Weights,
};

use super::patches::TilePixels;
use super::positions::PositionTable;
use super::{Connector, Encoder, PatchGrid, TileContext, TowerConfig};
use crate::block::{Block, Rank, Workspace};
use crate::checkpoint::Loader;
use crate::decoder::Rope;
use crate::{FeatureStore, Features, Tile};

/// On an accelerator, tiles share a pass up to this many rows, which is enough to keep its products efficient. The CPU's
/// are efficient with one tile, and more would only delay the first.
const SHARED_PASS_ROWS: usize = 8192;

/// One of the tiles of a pass.
struct Member {
    grid: PatchGrid,
    /// With the class token's, which comes first.
    rows: Range<usize>,
    /// Those that earlier layers have given.
    features: Features,
}

/// The `rows` of `states` alone, which are copied to `spare` unless they are all.
fn select<'m>(
    backend: &dyn Backend,
    rows: Range<usize>,
    states: &'m mut Matrix,
    spare: &'m mut Matrix,
) -> &'m mut Matrix {
    if rows.len() == states.rows() {
        return states;
    }
    backend.gather_rows(
        states,
        &rows.map(|row| row as u32).collect::<Vec<_>>(),
        spare,
    );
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
    last_norm: Option<Norm>,
    connector: Box<dyn Connector>,
    space: Workspace,
    angles: Matrix,
    /// Further tiles join a pass while it has at most this many rows.
    shared_rows: usize,
    members: Vec<Member>,
    next_layer: usize,
}

fn load_positions(
    loader: &Loader<'_>,
    config: &TowerConfig,
    bias: Option<&[f32]>,
) -> Result<Option<PositionTable>> {
    let Some((name, side, kind)) = config.positions else {
        return Ok(None);
    };
    let width = config.block.width;
    let class_rows = usize::from(config.class_token.is_some());
    let skipped_axes = usize::from(!config.batched_embeddings);
    let mut values = loader.values(name, &[1, class_rows + side * side, width][skipped_axes..])?;
    if let Some(name) = config.class_token {
        let mut class_row = loader.values(name, &[1, 1, width][2 * skipped_axes..])?;
        class_row
            .iter_mut()
            .zip(bias.into_iter().flatten())
            .for_each(|(value, bias)| *value -= bias);
        class_row
            .iter_mut()
            .zip(values.drain(..width))
            .for_each(|(value, position)| *value += position);
        values.extend(class_row);
    }
    Ok(Some(PositionTable {
        kind,
        side,
        rows: loader.constant(&values, width)?,
    }))
}

impl Tower {
    /// Reserves room for a tile of `max_patches`.
    pub fn load(
        loader: &Loader<'_>,
        config: &TowerConfig,
        max_patches: usize,
        connector: impl Connector + 'static,
    ) -> Result<Box<dyn Encoder>> {
        let width = config.block.width;
        let shape: Vec<usize> = [width, 3]
            .into_iter()
            .chain(config.frames)
            .chain([config.patch; 2])
            .collect();
        let kernel = loader.at(config.patch_name).tensor("weight", &shape)?;
        let bias = loader.biases(&[(config.patch_name, width)], config.patch_bias)?;
        let format = config
            .pixels
            .patch_format(config.patch, config.frames.unwrap_or(1));
        let shared_rows = if loader.backend().accelerator().is_some() {
            SHARED_PASS_ROWS
        } else {
            0
        };
        let rows = shared_rows.max(usize::from(config.class_token.is_some()) + max_patches);

        let norm = |name: Option<&str>| {
            name.map(|name| loader.norm(name, &[width], config.block.norm))
                .transpose()
        };
        let blocks = loader
            .at(config.blocks_name)
            .quantizing(loader.options().tower)
            .with_byte_inputs();
        let block = |index| Block::load(&blocks.at(index), &config.block, Rank::ALONE);
        Ok(Box::new(Self {
            positions: load_positions(loader, config, bias.as_deref())?,
            projection: loader.pack(&[&kernel], bias.as_deref())?,
            rotary: config.rope.as_ref().map(Rope::rotary),
            first_norm: norm(config.first_norm)?,
            blocks: (0..config.windowed.len())
                .map(block)
                .collect::<Result<_>>()?,
            last_norm: norm(config.last_norm)?,
            connector: Box::new(connector),
            space: Workspace::reserve(loader, &config.block, rows, format.width())?,
            angles: loader.matrix(rows * config.rope.as_ref().map_or(0, Rope::head_size))?,
            format,
            shared_rows,
            members: Vec::new(),
            next_layer: 0,
            config: config.clone(),
        }))
    }

    fn class_rows(&self) -> usize {
        usize::from(self.config.class_token.is_some())
    }

    fn choose_members(&mut self, tiles: &[&Tile]) {
        self.members.clear();
        let mut first_row = 0;
        for tile in tiles {
            let grid = PatchGrid::new(tile.size(), self.config.patch, self.config.order);
            let rows = first_row..first_row + self.class_rows() + grid.patches.len();
            if first_row > 0 && rows.end > self.shared_rows {
                break;
            }
            first_row = rows.end;
            self.members.push(Member {
                grid,
                rows,
                features: Features::default(),
            });
        }
    }

    /// Leaves each row's patch in `space.wide`. A class token's is blank, so the projection adds only its bias to it.
    fn cut_patches(&mut self, backend: &dyn Backend, tiles: &[&Tile]) {
        let class_patch = &[BLANK_PATCH][..self.class_rows()];
        let patches: Vec<_> = self
            .members
            .iter()
            .map(|member| [class_patch, &member.grid.patches].concat())
            .collect();
        let pixels: Vec<_> = tiles[..patches.len()]
            .iter()
            .map(|tile| TilePixels::new(tile, &self.config.pixels))
            .collect();
        let sources: Vec<_> = pixels
            .iter()
            .zip(&patches)
            .map(|(pixels, patches)| pixels.source(patches))
            .collect();
        backend.cut_patches(&sources, &self.format, &mut self.space.wide);
    }

    /// Leaves each row's position embedding in the residual stream. False if the tower has none.
    fn embed_positions(&mut self, backend: &dyn Backend) -> bool {
        let Some(table) = &self.positions else {
            return false;
        };
        let count = table.taps_per_patch();
        let class_tap = |index: usize| Tap {
            row: table.side.pow(2) as u32,
            weight: f32::from(index == 0),
        };
        let mut taps = Vec::new();
        for member in &self.members {
            taps.extend((0..count * self.class_rows()).map(class_tap));
            table.add_taps(&member.grid, &mut taps);
        }
        backend.blend_rows(&table.rows, &taps, count, &mut self.space.hidden);
        true
    }

    fn segments(&self, is_windowed: bool) -> Vec<Segment> {
        let mut spans = Vec::new();
        for Member { grid, rows, .. } in &self.members {
            if is_windowed {
                spans.extend(
                    grid.windows
                        .iter()
                        .map(|window| rows.start + window.start..rows.start + window.end),
                );
            } else {
                spans.push(rows.clone());
            }
        }
        spans
            .into_iter()
            .map(|span| Segment {
                queries: span.clone(),
                keys: span,
            })
            .collect()
    }

    fn finish(&mut self, backend: &dyn Backend, store: &FeatureStore) -> Vec<Features> {
        let Workspace { hidden, wide, .. } = &mut self.space;
        if let Some(norm) = &self.last_norm {
            backend.norm_heads(hidden, 0..hidden.width(), norm);
        }
        let dropped_rows = usize::from(self.config.drops_class_row);
        let finish = |Member {
                          grid,
                          rows,
                          features: mut deeper,
                      }| {
            let states = select(backend, rows.start + dropped_rows..rows.end, hidden, wide);
            let mut features = self.connector.connect(
                &TileContext {
                    backend,
                    grid: &grid,
                    store,
                },
                states,
            );
            features.depths.append(&mut deeper.depths);
            if !grid.tokens.is_sorted() {
                features
                    .depths
                    .iter_mut()
                    .for_each(|depth| depth.reorder(&grid.tokens));
            }
            features
        };
        self.members.drain(..).map(finish).collect()
    }
}

impl Encoder for Tower {
    fn start(&mut self, backend: &dyn Backend, tiles: &[&Tile]) -> usize {
        self.next_layer = 0;
        self.choose_members(tiles);
        self.cut_patches(backend, tiles);
        let finish = if self.embed_positions(backend) {
            Finish::Add
        } else {
            Finish::Store
        };
        let Workspace { hidden, wide, .. } = &mut self.space;
        backend.linear(wide, &self.projection, finish, hidden);
        if let Some(norm) = &self.first_norm {
            backend.norm_heads(hidden, 0..hidden.width(), norm);
        }
        if let Some(rotary) = &self.rotary {
            let patches = self.members.iter().flat_map(|member| &member.grid.patches);
            let positions: Vec<Position> = patches
                .map(|&[row, column]| Position {
                    axes: [row, column, 0],
                    set: 0,
                })
                .collect();
            backend.angles(rotary, &positions, &mut self.angles);
        }
        self.members.len()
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
        let segments = self.segments(self.config.windowed[layer]);
        let angles = self.rotary.as_ref().map(|_| &self.angles);
        block.apply(backend, &mut self.space, angles, |fused, out| {
            backend.attend_fused(fused, &segments, out)
        });

        let Workspace { hidden, wide, .. } = &mut self.space;
        if self.connector.reads_layer(layer) {
            for Member {
                grid,
                rows,
                features,
            } in &mut self.members
            {
                let states = select(backend, rows.clone(), hidden, wide);
                let tile = TileContext {
                    backend,
                    grid,
                    store,
                };
                features
                    .depths
                    .append(&mut self.connector.connect_layer(&tile, layer, states).depths);
            }
        }
        self.next_layer += 1;
        let pairs: usize = segments
            .iter()
            .map(|segment| segment.queries.len() * segment.keys.len())
            .sum();
        (
            hidden.rows() * block.cost() + 2 * pairs * block.heads.query_width(),
            None,
        )
    }
}
