//! The transformer block that the decoder and the vision tower share.

mod config;
mod layer;
mod mlp;
mod share;

use std::ops::Range;

use anyhow::{Result, ensure};
use tapetum_kernels::{Backend, Finish, Fused, Heads, Matrix, Norm};

pub use self::config::{
    BlockConfig, BlockNames, HeadNorms, MlpConfig, MlpNames, NormConfig, NormReach, QkvNames,
};
use self::layer::{Layer, LayerPlan, Source, Updates};
pub use self::mlp::Mlp;
use self::share::HeadShare;
pub use self::share::Rank;
use crate::checkpoint::Loader;

/// The matrices that a stack of blocks works in.
pub struct Workspace {
    /// The residual stream, which is always in f32.
    pub hidden: Matrix,
    /// A norm's or an attention's output.
    pub narrow: Matrix,
    /// Queries, keys and values, or the inside of an MLP.
    pub wide: Matrix,
    pub updates: Updates,
}

impl Workspace {
    /// `widest` is the most columns that the caller itself puts in `wide`.
    pub fn reserve(
        loader: &Loader<'_>,
        config: &BlockConfig,
        rows: usize,
        widest: usize,
    ) -> Result<Self> {
        let [low, gates] = config
            .picture_rank
            .map_or([0; 2], |rank| [rank, config.mlp.width])
            .map(|width| 2 * rows * width);
        Ok(Self {
            hidden: loader.matrix(rows * config.width)?,
            narrow: loader.activations(rows * config.width.max(config.heads.query_width()))?,
            wide: loader.activations(
                rows * widest
                    .max(config.width)
                    .max(config.mlp.width)
                    .max(config.heads.fused_width()),
            )?,
            updates: Updates {
                rows: Vec::new(),
                low: [loader.matrix(low)?, loader.matrix(low)?],
                gates: loader.matrix(gates)?,
            },
        })
    }
}

#[derive(Clone, Copy)]
pub enum Branch {
    Attention,
    Mlp,
}

/// One rank's share of a block. Each branch is computed, summed over the ranks if there are several, and joined.
pub struct Block {
    pub heads: Heads,
    /// How a branch's last product ends, if it goes straight to the residual stream.
    finish: Finish,
    attention_norm: Norm,
    qkv: Layer,
    head_norms: Option<[Norm; 2]>,
    out: Layer,
    mlp_norm: Norm,
    mlp: Mlp,
    output_norms: Option<[Norm; 2]>,
}

fn both<T>([first, second]: [Result<T>; 2]) -> Result<[T; 2]> {
    Ok([first?, second?])
}

impl Block {
    pub fn load(loader: &Loader<'_>, config: &BlockConfig, rank: Rank) -> Result<Self> {
        let (
            BlockConfig {
                names,
                width,
                heads,
                picture_rank,
                padding_heads,
                ..
            },
            share,
        ) = (*config, rank.heads(config.heads));
        let norm = |name| loader.norm(name, &[width], config.norm);
        let head_norms = |HeadNorms { names, norm, reach }| {
            let load = |name, count: usize, own: &Range<usize>| match reach {
                NormReach::Head => loader.norm(name, &[heads.size], norm),
                NormReach::HeadWithOwnWeights => {
                    loader.norm_rows(name, &[count, heads.size], own.clone(), norm)
                }
                NormReach::AllHeads => {
                    let stored = loader
                        .at(name)
                        .values("weight", &[(count + padding_heads) * heads.size])?;
                    let scale =
                        loader.constant(&stored[..count * heads.size], count * heads.size)?;
                    Ok(Norm {
                        kind: norm.kind,
                        epsilon: norm.epsilon,
                        scale,
                        shift: None,
                    })
                }
            };
            both([
                load(names[0], heads.query, &share.query),
                load(names[1], heads.key_value, &share.key_value),
            ])
        };
        let scales = config
            .output_scales
            .map(|names| both(names.map(|name| loader.values(name, &[width]))))
            .transpose()?;
        let [out_scales, mlp_scales] =
            [0, 1].map(|branch| scales.as_ref().map(|scales| &scales[branch][..]));
        let (qkv, out) = (
            qkv_sources(config, &share),
            [Source::new(names.out, width, 0..width)],
        );
        let out = LayerPlan {
            columns: share.query.start * heads.size..share.query.end * heads.size,
            adds_bias: rank.is_first(),
            scales: out_scales,
            is_spare: share.is_spare,
            picture_rank,
            ..LayerPlan::new(
                &out,
                heads.query_width() + padding_heads * heads.size,
                config.out_bias,
            )
        };
        if padding_heads > 0 {
            let stored = loader
                .at(names.out)
                .tensor("weight", &[width, out.inputs])?;
            let padding = stored
                .select(0..width, heads.query_width()..out.inputs)
                .to_f32();
            ensure!(
                padding.iter().all(|&weight| weight == 0.0),
                "the vision tower's padding heads are not empty"
            );
        }
        Ok(Self {
            heads: loader.attending_with(share.of(heads)),
            finish: if rank.is_first() {
                Finish::Add
            } else {
                Finish::Store
            },
            attention_norm: norm(names.attention_norm)?,
            qkv: LayerPlan {
                picture_rank,
                ..LayerPlan::new(&qkv, width, config.qkv_bias)
            }
            .load(loader)?,
            head_norms: config.head_norms.map(head_norms).transpose()?,
            out: out.load(loader)?,
            mlp_norm: norm(names.mlp_norm)?,
            mlp: Mlp::load_share(
                loader,
                config.mlp,
                (width, width),
                rank,
                mlp_scales,
                picture_rank,
            )?,
            output_norms: config
                .output_norms
                .map(|names| both(names.map(norm)))
                .transpose()?,
        })
    }

    /// Multiply-adds for one row, attention's own apart.
    pub fn cost(&self) -> usize {
        self.qkv.weights.cost() + self.out.weights.cost() + self.mlp.cost()
    }

    /// Updates `space.hidden`, on a rank that is alone.
    pub fn apply(
        &self,
        backend: &dyn Backend,
        space: &mut Workspace,
        angles: Option<&Matrix>,
        attend: impl FnOnce(Fused<'_>, &mut Matrix),
    ) {
        self.attention(backend, space, angles, attend);
        self.join(backend, Branch::Attention, space);
        self.feed_forward(backend, space);
        self.join(backend, Branch::Mlp, space);
    }

    /// `attend` takes the queries, keys and values, with the angles that are still to be applied, and writes the heads' outputs.
    pub fn attention(
        &self,
        backend: &dyn Backend,
        space: &mut Workspace,
        angles: Option<&Matrix>,
        attend: impl FnOnce(Fused<'_>, &mut Matrix),
    ) {
        let Workspace {
            hidden,
            narrow,
            wide,
            updates,
        } = space;
        backend.norm(hidden, &self.attention_norm, narrow);
        self.qkv
            .apply(backend, narrow, Finish::Store, updates, wide);
        if let Some([queries, keys]) = &self.head_norms {
            let first_key = self.heads.query_width();
            backend.norm_heads(wide, 0..first_key, queries);
            backend.norm_heads(wide, first_key..first_key + self.heads.key_width(), keys);
        }
        attend(
            Fused {
                matrix: wide,
                heads: self.heads,
                angles,
            },
            narrow,
        );
        let (finish, target) = if self.output_norms.is_some() {
            (Finish::Store, wide)
        } else {
            (self.finish, hidden)
        };
        self.out.apply(backend, narrow, finish, updates, target);
    }

    pub fn feed_forward(&self, backend: &dyn Backend, space: &mut Workspace) {
        let Workspace {
            hidden,
            narrow,
            wide,
            updates,
        } = space;
        backend.norm(hidden, &self.mlp_norm, narrow);
        self.mlp.up.apply(
            backend,
            narrow,
            Finish::Activate(self.mlp.activation),
            updates,
            wide,
        );
        let (finish, target) = if self.output_norms.is_some() {
            (Finish::Store, narrow)
        } else {
            (self.finish, hidden)
        };
        self.mlp.down.apply(backend, wide, finish, updates, target);
    }

    /// Where a branch has left this rank's part of its sum.
    pub fn partial_sum<'a>(&self, branch: Branch, space: &'a mut Workspace) -> &'a mut Matrix {
        match (&self.output_norms, branch) {
            (None, _) => &mut space.hidden,
            (Some(_), Branch::Attention) => &mut space.wide,
            (Some(_), Branch::Mlp) => &mut space.narrow,
        }
    }

    /// Adds the sum to the residual stream, unless it is there already.
    pub fn join(
        &self,
        backend: &dyn Backend,
        branch: Branch,
        Workspace {
            hidden,
            narrow,
            wide,
            ..
        }: &mut Workspace,
    ) {
        let Some(norms) = &self.output_norms else {
            return;
        };
        let (sum, normed) = if matches!(branch, Branch::Attention) {
            (wide, narrow)
        } else {
            (narrow, wide)
        };
        backend.norm(sum, &norms[branch as usize], normed);
        backend.add(normed, hidden);
    }
}

/// The stored rows of a rank's queries, keys and values.
fn qkv_sources(config: &BlockConfig, share: &HeadShare) -> Vec<Source> {
    let (
        Heads {
            query,
            key_value,
            size,
            ..
        },
        group,
    ) = (config.heads, config.heads.query / config.heads.key_value);
    let rows = |kind: usize| {
        let stored_head = move |head: usize| match (config.names.qkv, kind) {
            (QkvNames::Separate(_), _) | (QkvNames::Fused(_), 0) => head,
            (QkvNames::Fused(_), _) => {
                query + (kind - 1) * key_value + kind * config.padding_heads + head
            }
            (QkvNames::Grouped(_), 0) => head / group * (group + 2) + head % group,
            (QkvNames::Grouped(_), _) => head * (group + 2) + group + kind - 1,
        };
        let is_paired = config.adjacent_rotary_pairs && kind < 2;
        let within = move |at: usize| {
            if is_paired {
                at % (size / 2) * 2 + at / (size / 2)
            } else {
                at
            }
        };
        let heads = if kind == 0 {
            &share.query
        } else {
            &share.key_value
        };
        heads
            .clone()
            .flat_map(move |head| (0..size).map(move |at| stored_head(head) * size + within(at)))
    };
    match config.names.qkv {
        QkvNames::Separate(names) => (0..3)
            .map(|kind| {
                Source::new(
                    names[kind],
                    if kind == 0 { query } else { key_value } * size,
                    rows(kind),
                )
            })
            .collect(),
        QkvNames::Fused(name) | QkvNames::Grouped(name) => {
            vec![Source::new(
                name,
                config.heads.fused_width() + 3 * config.padding_heads * size,
                (0..3).flat_map(rows),
            )]
        }
    }
}
