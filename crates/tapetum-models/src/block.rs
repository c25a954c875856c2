//! The transformer block that the decoder and the vision tower share.

use anyhow::{Result, ensure};
use tapetum_kernels::{Activation, Backend, Finish, Heads, Matrix, Norm, NormKind, Tensor, Weights};

use crate::checkpoint::Loader;

#[derive(Clone, Copy, Debug)]
pub struct NormConfig {
    pub kind: NormKind,
    pub epsilon: f32,
    /// Added to the stored weights. Gemma stores them as differences from 1.
    pub weight_offset: f32,
}

impl NormConfig {
    pub fn rms(epsilon: f32) -> Self {
        Self { kind: NormKind::Rms, epsilon, weight_offset: 0.0 }
    }

    pub fn layer(epsilon: f32) -> Self {
        Self { kind: NormKind::Layer, ..Self::rms(epsilon) }
    }

    pub fn has_bias(self) -> bool {
        self.kind == NormKind::Layer
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MlpNames {
    pub gate: Option<&'static str>,
    pub up: &'static str,
    pub down: &'static str,
}

impl MlpNames {
    pub const LLAMA: Self = Self::gated("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj");

    pub const fn plain(up: &'static str, down: &'static str) -> Self {
        Self { gate: None, up, down }
    }

    pub const fn gated(gate: &'static str, up: &'static str, down: &'static str) -> Self {
        Self { gate: Some(gate), up, down }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MlpConfig {
    pub names: MlpNames,
    pub width: usize,
    pub activation: Activation,
    pub bias: bool,
}

pub struct Mlp {
    up: Weights,
    down: Weights,
    activation: Activation,
}

impl Mlp {
    pub fn load(loader: &Loader<'_>, config: MlpConfig, inputs: usize, outputs: usize) -> Result<Self> {
        let up = Self::load_up(loader, config, inputs)?;
        Ok(Self {
            up,
            down: loader.linear(config.names.down, outputs, config.width, config.bias)?,
            activation: config.activation,
        })
    }

    /// Each output is multiplied by its scale.
    pub fn load_scaled(loader: &Loader<'_>, config: MlpConfig, inputs: usize, scales: &[f32]) -> Result<Self> {
        let up = Self::load_up(loader, config, inputs)?;
        Ok(Self {
            up,
            down: loader.scaled_linear(config.names.down, scales, config.width)?,
            activation: config.activation,
        })
    }

    fn load_up(loader: &Loader<'_>, MlpConfig { names, width, bias, .. }: MlpConfig, inputs: usize) -> Result<Weights> {
        match names.gate {
            None => loader.linear(names.up, width, inputs, bias),
            Some(gate) => {
                let weight = |name| loader.at(name).tensor("weight", &[width, inputs]);
                let biases = loader.biases(&[(gate, width), (names.up, width)], bias)?;
                loader.pack_gated(&weight(gate)?, &weight(names.up)?, biases.as_deref())
            }
        }
    }

    pub fn expand(&self, backend: &dyn Backend, input: &Matrix, wide: &mut Matrix) {
        backend.linear(input, &self.up, Finish::Activate(self.activation), wide);
    }

    pub fn apply(&self, backend: &dyn Backend, input: &Matrix, wide: &mut Matrix, finish: Finish, out: &mut Matrix) {
        self.expand(backend, input, wide);
        backend.linear(wide, &self.down, finish, out);
    }

    /// Multiply-adds for one row.
    pub fn cost(&self) -> usize {
        self.up.cost() + self.down.cost()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum QkvNames {
    Separate([&'static str; 3]),
    /// One tensor of queries, keys and values, in that order.
    Fused(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct BlockNames {
    pub attention_norm: &'static str,
    pub qkv: QkvNames,
    pub out: &'static str,
    pub mlp_norm: &'static str,
}

/// Norms on each query head and each key head, before they are rotated.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorms {
    pub names: [&'static str; 2],
    pub norm: NormConfig,
    pub weights_per_head: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct BlockConfig {
    pub names: BlockNames,
    pub width: usize,
    pub heads: Heads,
    pub norm: NormConfig,
    pub mlp: MlpConfig,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub head_norms: Option<HeadNorms>,
    /// Norms on the attention's and the MLP's output, before each joins the residual stream.
    pub output_norms: Option<[&'static str; 2]>,
    /// Rotary pairs are neighbours, as in Mistral's own layout. They are moved half a head apart at load.
    pub adjacent_rotary_pairs: bool,
}

impl BlockConfig {
    /// With no bias in the attention, and none of the options.
    pub fn new(names: BlockNames, width: usize, heads: Heads, norm: NormConfig, mlp: MlpConfig) -> Result<Self> {
        let Heads { query, key_value, size, .. } = heads;
        ensure!(query.is_multiple_of(key_value), "{query} attention heads cannot share {key_value} key heads evenly");
        ensure!((1..=512).contains(&size), "the attention heads have size {size}, which is not from 1 to 512");
        let (head_norms, output_norms) = (None, None);
        let (qkv_bias, out_bias, adjacent_rotary_pairs) = (false, false, false);
        Ok(Self { names, width, heads, norm, mlp, qkv_bias, out_bias, head_norms, output_norms, adjacent_rotary_pairs })
    }

    pub fn with_attention_bias(self, bias: bool) -> Self {
        Self { qkv_bias: bias, out_bias: bias, ..self }
    }
}

/// The matrices that a stack of blocks works in.
pub struct Workspace {
    /// The residual stream.
    pub hidden: Matrix,
    /// A norm's or an attention's output.
    pub narrow: Matrix,
    /// Queries, keys and values, or the inside of an MLP.
    pub wide: Matrix,
}

impl Workspace {
    /// `widest` is the most columns that the caller itself puts in `wide`.
    pub fn reserve(loader: &Loader<'_>, config: &BlockConfig, rows: usize, widest: usize) -> Result<Self> {
        Ok(Self {
            hidden: loader.matrix(rows * config.width)?,
            narrow: loader.matrix(rows * config.width.max(config.heads.query_width()))?,
            wide: loader
                .matrix(rows * widest.max(config.width).max(config.mlp.width).max(config.heads.fused_width()))?,
        })
    }
}

pub struct Block {
    heads: Heads,
    attention_norm: Norm,
    qkv: Weights,
    head_norms: Option<[Norm; 2]>,
    out: Weights,
    mlp_norm: Norm,
    mlp: Mlp,
    output_norms: Option<[Norm; 2]>,
}

impl Block {
    pub fn load(loader: &Loader<'_>, config: &BlockConfig) -> Result<Self> {
        let BlockConfig { names, width, heads, .. } = *config;
        let norm = |name| loader.norm(name, &[width], config.norm);
        let head_norms = |HeadNorms { names, norm, weights_per_head }| -> Result<[Norm; 2]> {
            let load = |name, count| loader.norm(name, &[count, heads.size][usize::from(!weights_per_head)..], norm);
            Ok([load(names[0], heads.query)?, load(names[1], heads.key_value)?])
        };
        Ok(Self {
            heads,
            attention_norm: norm(names.attention_norm)?,
            qkv: load_qkv(loader, config)?,
            head_norms: config.head_norms.map(head_norms).transpose()?,
            out: loader.linear(names.out, width, heads.query_width(), config.out_bias)?,
            mlp_norm: norm(names.mlp_norm)?,
            mlp: Mlp::load(loader, config.mlp, width, width)?,
            output_norms: config
                .output_norms
                .map(|[first, second]| anyhow::Ok([norm(first)?, norm(second)?]))
                .transpose()?,
        })
    }

    /// Multiply-adds for one row, attention's own apart.
    pub fn cost(&self) -> usize {
        self.qkv.cost() + self.out.cost() + self.mlp.cost()
    }

    /// Updates `space.hidden`. `attend` takes the fused queries, keys and values, and writes the heads' outputs.
    pub fn apply(
        &self,
        backend: &dyn Backend,
        space: &mut Workspace,
        angles: Option<&Matrix>,
        attend: impl FnOnce(&Matrix, &mut Matrix),
    ) {
        let Workspace { hidden, narrow, wide } = space;
        backend.norm(hidden, &self.attention_norm, narrow);
        backend.linear(narrow, &self.qkv, Finish::Store, wide);
        if let Some([queries, keys]) = &self.head_norms {
            let first_key = self.heads.query_width();
            backend.norm_heads(wide, 0..first_key, queries);
            backend.norm_heads(wide, first_key..first_key + self.heads.key_width(), keys);
        }
        if let Some(angles) = angles {
            backend.rotate(wide, self.heads.query + self.heads.key_value, angles);
        }
        attend(wide, narrow);
        self.join(backend, narrow, &self.out, 0, wide, hidden);

        backend.norm(hidden, &self.mlp_norm, narrow);
        self.mlp.expand(backend, narrow, wide);
        self.join(backend, wide, &self.mlp.down, 1, narrow, hidden);
    }

    /// Projects the `branch`th branch's output and adds it to the residual stream.
    fn join(
        &self,
        backend: &dyn Backend,
        output: &mut Matrix,
        projection: &Weights,
        branch: usize,
        spare: &mut Matrix,
        hidden: &mut Matrix,
    ) {
        let Some(norms) = &self.output_norms else { return backend.linear(output, projection, Finish::Add, hidden) };
        backend.linear(output, projection, Finish::Store, spare);
        backend.norm(spare, &norms[branch], output);
        backend.add(output, hidden);
    }
}

fn load_qkv(loader: &Loader<'_>, config: &BlockConfig) -> Result<Weights> {
    let heads = config.heads;
    let [query, key, value] = match config.names.qkv {
        QkvNames::Fused(name) => return loader.linear(name, heads.fused_width(), config.width, config.qkv_bias),
        QkvNames::Separate(names) => names,
    };
    let layers = [(query, heads.query_width()), (key, heads.key_width()), (value, heads.key_width())];
    let weight = |(name, outputs): (&str, usize)| loader.at(name).tensor("weight", &[outputs, config.width]);
    let rotated = |weight: Tensor| {
        if !config.adjacent_rotary_pairs {
            return weight;
        }
        let half = heads.size / 2;
        weight.select_rows(
            (0..weight.rows()).map(|row| row - row % heads.size + row % half * 2 + row % heads.size / half),
        )
    };
    let parts = [&rotated(weight(layers[0])?), &rotated(weight(layers[1])?), &weight(layers[2])?];
    loader.pack(&parts, loader.biases(&layers, config.qkv_bias)?.as_deref())
}
