//! One rank's share of a block's attention.

use std::ops::Range;

use anyhow::{Result, ensure};
use tapetum_kernels::{Activation, Backend, Columns, Finish, Fused, Heads, Matrix, Norm};

use super::config::{BlockConfig, HeadNormKind, HeadNorms, LayerSpec};
use super::linear::{Linear, LinearPlan, Source};
use super::qkv;
use super::share::{HeadShare, Rank};
use super::workspace::Workspace;
use crate::checkpoint::Loader;

pub struct Attention {
    pub heads: Heads,
    /// It gives only the queries in a layer that reads another's keys and values.
    qkv: Linear,
    /// Each of these norms is applied to the heads in some columns of that product.
    head_norms: Vec<(Range<usize>, Norm)>,
    /// Its sigmoid multiplies the heads' outputs.
    gate: Option<Linear>,
}

impl Attention {
    /// Also returns the output projection, whose rows are multiplied by `out_scales`.
    pub fn load(
        loader: &Loader<'_>,
        config: &BlockConfig,
        spec: LayerSpec,
        rank: Rank,
        out_scales: Option<&[f32]>,
    ) -> Result<(Self, Linear)> {
        let share = rank.heads(config.heads);
        let heads = share.shape(config.heads);
        loader.register_attention(heads);
        let project = |sources: &[Source]| {
            let plan = LinearPlan {
                lora_rank: config.picture_lora_rank,
                is_clipped: config.is_clipped,
                ..LinearPlan::new(sources, config.width, config.qkv_bias)
            };
            plan.load(loader)
        };
        let mut sources = qkv::sources(config, &share);
        if spec.reads_cached_keys() {
            sources.truncate(1);
        }
        let attention = Self {
            heads,
            qkv: project(&sources)?,
            head_norms: load_head_norms(loader, config, spec, &share)?,
            gate: match qkv::gate_source(config, &share) {
                Some(source) => Some(project(&[source])?),
                None => None,
            },
        };
        Ok((attention, load_out(loader, config, rank, out_scales)?))
    }

    /// Returns the multiply-adds of its projections for one row.
    pub fn cost(&self) -> usize {
        let gate_cost = self.gate.as_ref().map_or(0, Linear::cost);
        self.qkv.cost() + gate_cost
    }

    /// Reads its input from `space.narrow`, and leaves the heads' outputs there.
    ///
    /// `attend` takes the queries, keys and values, with the angles that are still to be applied, and writes those
    /// outputs.
    pub fn apply(
        &self,
        backend: &dyn Backend,
        space: &mut Workspace,
        angles: Option<&Matrix>,
        attend: impl FnOnce(Fused<'_>, &mut Matrix),
    ) {
        let Workspace {
            narrow,
            wide,
            side,
            linear,
            ..
        } = space;
        self.qkv.apply(backend, narrow, Finish::Store, linear, wide);
        if let Some(gate) = &self.gate {
            gate.apply(backend, narrow, Finish::Store, linear, side);
        }
        for (columns, norm) in &self.head_norms {
            backend.norm_heads(wide, columns.clone(), norm);
        }
        let fused = Fused {
            matrix: wide,
            heads: self.heads,
            angles,
        };
        attend(fused, narrow);
        if self.gate.is_some() {
            let gates = Columns {
                matrix: side,
                first: 0,
            };
            backend.multiply(gates, Some(Activation::Sigmoid), narrow);
        }
    }
}

fn load_head_norms(
    loader: &Loader<'_>,
    config: &BlockConfig,
    spec: LayerSpec,
    share: &HeadShare,
) -> Result<Vec<(Range<usize>, Norm)>> {
    let Some(HeadNorms { names, norm, kind }) = config.head_norms else {
        return Ok(Vec::new());
    };
    let size = config.heads.size;
    let order = qkv::rotary_order(config);
    let load = |name, heads: usize, own_heads: Range<usize>| match kind {
        HeadNormKind::Head => norm.load_values(loader, name, &[size], &order, size),
        HeadNormKind::HeadWithOwnWeights => {
            let of_head = |head: usize| order.iter().map(move |value| head * size + value);
            let values: Vec<usize> = own_heads.flat_map(of_head).collect();
            norm.load_values(loader, name, &[heads, size], &values, size)
        }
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
    let heads = share.shape(config.heads);
    let first_key = heads.query_width();
    let first_value = first_key + heads.key_width();
    let query_norm = load(names[0], config.heads.query, share.query.clone())?;
    let mut norms = vec![(0..first_key, query_norm)];
    if spec.reads_cached_keys() {
        return Ok(norms);
    }
    let key_norm = load(names[1], config.heads.key_value, share.key_value.clone())?;
    norms.push((first_key..first_value, key_norm));
    if config.normalizes_values {
        let value_norm = norm.with_weights(loader, &vec![1.0; size])?;
        norms.push((first_value..heads.fused_width(), value_norm));
    }
    Ok(norms)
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
        is_clipped: config.is_clipped,
        ..LinearPlan::new(&sources, stored_columns, config.out_bias)
    };
    plan.load(loader)
}
