//! One rank's share of a transformer block: attention and an MLP, each added to the residual stream.

use std::ops::Range;

use anyhow::{Result, ensure};
use tapetum_kernels::{Backend, Finish, Fused, Heads, Matrix, Norm};

use super::config::{BlockConfig, HeadNormKind, HeadNorms};
use super::linear::{Linear, LinearPlan, Source};
use super::mlp::{Mlp, MlpOptions};
use super::qkv;
use super::share::{HeadShare, Rank};
use super::workspace::Workspace;
use crate::checkpoint::Loader;

#[derive(Clone, Copy)]
pub enum Branch {
    Attention,
    Mlp,
}

/// Each branch is computed, summed over the ranks if there are several, and added to the residual stream.
pub struct Block {
    pub heads: Heads,
    /// How a branch's last product ends, if it goes straight to the residual stream. Only the first rank keeps the stream
    /// in its partial sum.
    finish: Finish,
    attention_norm: Norm,
    qkv: Linear,
    /// The norms of the queries and of the keys.
    head_norms: Option<[Norm; 2]>,
    out: Linear,
    mlp_norm: Norm,
    mlp: Mlp,
    /// The norms of the attention's output and of the MLP's.
    output_norms: Option<[Norm; 2]>,
}

impl Block {
    pub fn load(loader: &Loader<'_>, config: &BlockConfig, rank: Rank) -> Result<Self> {
        let BlockConfig { names, width, .. } = *config;
        let share = rank.heads(config.heads);
        let heads = share.shape(config.heads);
        loader.register_attention(heads);

        let mut out_scales = None;
        let mut mlp_scales = None;
        if let Some([out_name, mlp_name]) = config.output_scales {
            out_scales = Some(loader.values(out_name, &[width])?);
            mlp_scales = Some(loader.values(mlp_name, &[width])?);
        }
        let mlp_options = MlpOptions {
            rank,
            scales: mlp_scales.as_deref(),
            lora_rank: config.picture_lora_rank,
        };
        let norm = |name| config.norm.load(loader, name, width);
        Ok(Self {
            heads,
            finish: if rank.is_first() {
                Finish::Add
            } else {
                Finish::Store
            },
            attention_norm: norm(names.attention_norm)?,
            qkv: load_qkv(loader, config, &share)?,
            head_norms: load_head_norms(loader, config, &share)?,
            out: load_out(loader, config, rank, out_scales.as_deref())?,
            mlp_norm: norm(names.mlp_norm)?,
            mlp: Mlp::load_with(loader, config.mlp, width, width, mlp_options)?,
            output_norms: match config.output_norms {
                Some([attention, mlp]) => Some([norm(attention)?, norm(mlp)?]),
                None => None,
            },
        })
    }

    /// Returns the multiply-adds for one row, without those of the attention itself.
    pub fn cost(&self) -> usize {
        self.qkv.weights.cost() + self.out.weights.cost() + self.mlp.cost()
    }

    /// Runs the whole block on `space.hidden`, where there is only one rank.
    pub fn apply(
        &self,
        backend: &dyn Backend,
        space: &mut Workspace,
        angles: Option<&Matrix>,
        attend: impl FnOnce(Fused<'_>, &mut Matrix),
    ) {
        self.attention(backend, space, angles, attend);
        self.add_to_residual(backend, Branch::Attention, space);
        self.feed_forward(backend, space);
        self.add_to_residual(backend, Branch::Mlp, space);
    }

    /// `attend` takes the queries, keys and values, with the angles that are still to be applied, and writes the heads'
    /// outputs.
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
            lora,
        } = space;
        backend.norm(hidden, &self.attention_norm, narrow);
        self.qkv.apply(backend, narrow, Finish::Store, lora, wide);
        if let Some([query_norm, key_norm]) = &self.head_norms {
            let first_key = self.heads.query_width();
            let first_value = first_key + self.heads.key_width();
            backend.norm_heads(wide, 0..first_key, query_norm);
            backend.norm_heads(wide, first_key..first_value, key_norm);
        }
        let fused = Fused {
            matrix: wide,
            heads: self.heads,
            angles,
        };
        attend(fused, narrow);
        if self.output_norms.is_some() {
            self.out.apply(backend, narrow, Finish::Store, lora, wide);
        } else {
            self.out.apply(backend, narrow, self.finish, lora, hidden);
        }
    }

    pub fn feed_forward(&self, backend: &dyn Backend, space: &mut Workspace) {
        let Workspace {
            hidden,
            narrow,
            wide,
            lora,
        } = space;
        let Mlp {
            up,
            down,
            activation,
        } = &self.mlp;
        backend.norm(hidden, &self.mlp_norm, narrow);
        up.apply(backend, narrow, Finish::Activate(*activation), lora, wide);
        if self.output_norms.is_some() {
            down.apply(backend, wide, Finish::Store, lora, narrow);
        } else {
            down.apply(backend, wide, self.finish, lora, hidden);
        }
    }

    /// Returns the matrix in which a branch has left this rank's part of the sum over all ranks.
    pub fn partial_sum<'a>(&self, branch: Branch, space: &'a mut Workspace) -> &'a mut Matrix {
        match (&self.output_norms, branch) {
            (None, _) => &mut space.hidden,
            (Some(_), Branch::Attention) => &mut space.wide,
            (Some(_), Branch::Mlp) => &mut space.narrow,
        }
    }

    /// Normalises a branch's sum and adds it to the residual stream. Without output norms it is there already.
    pub fn add_to_residual(&self, backend: &dyn Backend, branch: Branch, space: &mut Workspace) {
        let Some([attention_norm, mlp_norm]) = &self.output_norms else {
            return;
        };
        let Workspace {
            hidden,
            narrow,
            wide,
            ..
        } = space;
        match branch {
            Branch::Attention => {
                backend.norm(wide, attention_norm, narrow);
                backend.add(narrow, hidden);
            }
            Branch::Mlp => {
                backend.norm(narrow, mlp_norm, wide);
                backend.add(wide, hidden);
            }
        }
    }
}

fn load_qkv(loader: &Loader<'_>, config: &BlockConfig, share: &HeadShare) -> Result<Linear> {
    let sources = qkv::sources(config, share);
    let plan = LinearPlan {
        lora_rank: config.picture_lora_rank,
        ..LinearPlan::new(&sources, config.width, config.qkv_bias)
    };
    plan.load(loader)
}

fn load_head_norms(
    loader: &Loader<'_>,
    config: &BlockConfig,
    share: &HeadShare,
) -> Result<Option<[Norm; 2]>> {
    let Some(HeadNorms { names, norm, kind }) = config.head_norms else {
        return Ok(None);
    };
    let size = config.heads.size;
    let load = |name, heads: usize, own_heads: Range<usize>| match kind {
        HeadNormKind::Head => norm.load(loader, name, size),
        HeadNormKind::HeadWithOwnWeights => norm.load_rows(loader, name, &[heads, size], own_heads),
        HeadNormKind::AllHeads => {
            let width = heads * size;
            let stored_width = width + config.padding_heads * size;
            let stored = loader.at(name).values("weight", &[stored_width])?;
            Ok(Norm {
                kind: norm.kind,
                epsilon: norm.epsilon,
                scale: loader.constant(&stored[..width], width)?,
                shift: None,
            })
        }
    };
    let query_norm = load(names[0], config.heads.query, share.query.clone())?;
    let key_norm = load(names[1], config.heads.key_value, share.key_value.clone())?;
    Ok(Some([query_norm, key_norm]))
}

/// Loads the columns of the output projection that take this rank's heads.
fn load_out(
    loader: &Loader<'_>,
    config: &BlockConfig,
    rank: Rank,
    scales: Option<&[f32]>,
) -> Result<Linear> {
    let BlockConfig {
        names,
        width,
        heads,
        ..
    } = *config;
    let stored_columns = heads.query_width() + config.padding_heads * heads.size;
    if config.padding_heads > 0 {
        let stored = loader
            .at(names.out)
            .tensor("weight", &[width, stored_columns])?;
        let padding = stored.select(0..width, heads.query_width()..stored_columns);
        ensure!(
            padding.to_f32().iter().all(|&weight| weight == 0.0),
            "the vision tower's padding heads are not empty"
        );
    }
    let share = rank.heads(heads);
    let sources = [Source::whole(names.out, width)];
    let plan = LinearPlan {
        columns: share.query.start * heads.size..share.query.end * heads.size,
        adds_bias: rank.is_first(),
        scales,
        is_duplicate: share.is_duplicate,
        lora_rank: config.picture_lora_rank,
        ..LinearPlan::new(&sources, stored_columns, config.out_bias)
    };
    plan.load(loader)
}
