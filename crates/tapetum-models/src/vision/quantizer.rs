//! The encoder of a VQGAN: convolutions down to a small grid, each cell of which becomes its nearest code.
//!
//! A picture is a matrix with one row a pixel. A convolution is one product for each tap, over shifted rows.

use anyhow::{Result, ensure};
use tapetum_kernels::{
    Activation, Backend, Columns, Finish, Heads, Matrix, Norm, Segment, Tensor, Weights, ZERO_ROW,
};
use tapetum_media::Size;

use super::patches::TilePixels;
use super::{Encoder, PatchGrid, PatchOrder, PixelSettings};
use crate::block::NormConfig;
use crate::checkpoint::{Loader, Settings};
use crate::{FeatureStore, Features, Tile};

const GROUPS: usize = 32;

#[derive(Clone, Debug)]
pub struct QuantizerConfig {
    pixels: PixelSettings,
    size: Size,
    first_channels: usize,
    /// For each level, its channels and whether it has attention. Each level but the last ends by halving the sides.
    levels: Vec<(usize, bool)>,
    blocks: usize,
    latent_channels: usize,
    code_width: usize,
    pub codes: usize,
}

impl QuantizerConfig {
    pub fn read(config: &Settings, pixels: PixelSettings, size: Size) -> Result<Self> {
        config.require("attn_type", "vanilla".to_owned())?;
        config.require("double_latent", false)?;
        let (base, resolution) = (
            config.count_or("base_channels", 128)?,
            config.count_or("resolution", 512)?,
        );
        let multipliers: Vec<u8> = config.or("channel_multiplier", vec![1, 1, 2, 2, 4])?;
        let attended: Vec<usize> = config.or("attn_resolutions", Vec::new())?;
        let valid = (1..=8).contains(&multipliers.len())
            && !multipliers.contains(&0)
            && base.is_multiple_of(GROUPS);
        ensure!(
            valid,
            "{} must give 1 to 8 levels, of a multiple of {GROUPS} channels",
            config.name("channel_multiplier")
        );
        let level = |(level, &multiplier): (usize, &u8)| {
            (
                base * usize::from(multiplier),
                attended.contains(&(resolution >> level)),
            )
        };
        Ok(Self {
            pixels,
            size,
            first_channels: base,
            levels: multipliers.iter().enumerate().map(level).collect(),
            blocks: config.count_or("num_res_blocks", 2)?,
            latent_channels: config.count_or("latent_channels", 256)?,
            code_width: config.count_or("embed_dim", 256)?,
            codes: config.count_or("num_embeddings", 8192)?,
        })
    }

    fn size_at(&self, level: usize) -> Size {
        Size::new(self.size.width >> level, self.size.height >> level)
    }

    pub fn tokens(&self) -> usize {
        self.size_at(self.levels.len() - 1).pixels()
    }
}

/// One set of weights for each tap of a square kernel, in reading order. The first has the bias.
struct Convolution(Vec<Weights>);

impl Convolution {
    fn load(loader: &Loader<'_>, outputs: usize, inputs: usize, side: usize) -> Result<Self> {
        let (kernel, bias) = (
            loader.tensor("weight", &[outputs, inputs, side, side])?,
            loader.values("bias", &[outputs])?,
        );
        let values = kernel.to_f32();
        let tap = |tap: usize| {
            let weights: Vec<f32> = values
                .iter()
                .skip(tap)
                .step_by(side * side)
                .copied()
                .collect();
            loader.pack(
                &[&Tensor::from_f32(kernel.dtype(), &weights, inputs)],
                (tap == 0).then_some(&bias),
            )
        };
        Ok(Self((0..side * side).map(tap).collect::<Result<_>>()?))
    }

    /// With a stride of 1 the picture is padded all round; with 2, on the right and below. Returns the cost.
    fn apply(
        &self,
        backend: &dyn Backend,
        (input, size): (&Matrix, Size),
        stride: usize,
        finish: Finish,
        shifted: &mut Matrix,
        out: &mut Matrix,
    ) -> usize {
        let (side, outputs) = (
            self.0.len().isqrt(),
            Size::new(size.width / stride, size.height / stride),
        );
        let padding = if stride == 1 { side / 2 } else { 0 };
        for (tap, weights) in self.0.iter().enumerate() {
            let source = |pixel: usize| {
                let x = (pixel % outputs.width * stride + tap % side)
                    .checked_sub(padding)
                    .filter(|&x| x < size.width)?;
                let y = (pixel / outputs.width * stride + tap / side)
                    .checked_sub(padding)
                    .filter(|&y| y < size.height)?;
                Some((y * size.width + x) as u32)
            };
            backend.gather_rows(
                input,
                &(0..outputs.pixels())
                    .map(|pixel| source(pixel).unwrap_or(ZERO_ROW))
                    .collect::<Vec<_>>(),
                shifted,
            );
            backend.linear(
                shifted,
                weights,
                if tap == 0 { finish } else { Finish::Add },
                out,
            );
        }
        outputs.pixels() * self.0.len() * self.0[0].cost()
    }
}

enum Stage {
    /// A norm and SiLU if there is a norm, then a convolution with this stride.
    Plain(Option<Norm>, Convolution, usize),
    Residual {
        norms: [Norm; 2],
        convolutions: [Convolution; 2],
        shortcut: Option<Convolution>,
    },
    Attention {
        norm: Norm,
        fused: Weights,
        out: Convolution,
    },
}

fn group_norm(loader: &Loader<'_>, name: &str, channels: usize) -> Result<Norm> {
    loader.norm(name, &[channels], NormConfig::layer(1e-6))
}

impl Stage {
    fn residual(loader: &Loader<'_>, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self::Residual {
            norms: [
                group_norm(loader, "norm1", inputs)?,
                group_norm(loader, "norm2", outputs)?,
            ],
            convolutions: [
                Convolution::load(&loader.at("conv1"), outputs, inputs, 3)?,
                Convolution::load(&loader.at("conv2"), outputs, outputs, 3)?,
            ],
            shortcut: (inputs != outputs)
                .then(|| Convolution::load(&loader.at("nin_shortcut"), outputs, inputs, 1))
                .transpose()?,
        })
    }

    fn attention(loader: &Loader<'_>, channels: usize) -> Result<Self> {
        let weight = |name| {
            loader
                .at(name)
                .tensor("weight", &[channels, channels, 1, 1])
        };
        let biases = loader.biases(&[("q", channels), ("k", channels), ("v", channels)], true)?;
        loader.attending_with(Heads::new(1, 1, channels));
        Ok(Self::Attention {
            norm: group_norm(loader, "norm", channels)?,
            fused: loader.pack(
                &[&weight("q")?, &weight("k")?, &weight("v")?],
                biases.as_deref(),
            )?,
            out: Convolution::load(&loader.at("proj_out"), channels, channels, 1)?,
        })
    }
}

pub struct Quantizer {
    config: QuantizerConfig,
    stages: Vec<Stage>,
    /// The codes, with minus half their squared lengths as the bias: the largest output is the nearest code.
    codebook: Weights,
    /// The features of each code.
    embeddings: Weights,
    /// The picture so far, and three more of the largest size.
    matrices: [Matrix; 4],
    size: Size,
    next_stage: usize,
}

impl Quantizer {
    pub fn load(
        loader: &Loader<'_>,
        config: &QuantizerConfig,
        embeddings: &Tensor,
    ) -> Result<Box<dyn Encoder>> {
        let (encoder, mut channels) = (loader.at("encoder"), config.first_channels);
        let mut stages = vec![Stage::Plain(
            None,
            Convolution::load(&encoder.at("conv_in"), channels, 3, 3)?,
            1,
        )];
        let mut room = config.tokens()
            * [
                config.codes,
                config.latent_channels,
                config.code_width,
                embeddings.width(),
            ]
            .into_iter()
            .fold(0, usize::max);
        for (level, &(outputs, attends)) in config.levels.iter().enumerate() {
            let (scope, is_last) = (
                encoder.at("down").at(level),
                level + 1 == config.levels.len(),
            );
            room = room.max(
                config.size_at(level).pixels()
                    * channels.max(outputs)
                    * if attends || is_last { 3 } else { 1 },
            );
            for block in 0..config.blocks {
                stages.push(Stage::residual(
                    &scope.at("block").at(block),
                    std::mem::replace(&mut channels, outputs),
                    outputs,
                )?);
                stages.extend(
                    attends
                        .then(|| Stage::attention(&scope.at("attn").at(block), outputs))
                        .transpose()?,
                );
            }
            if !is_last {
                stages.push(Stage::Plain(
                    None,
                    Convolution::load(&scope.at("downsample.conv"), outputs, outputs, 3)?,
                    2,
                ));
            }
        }
        let last = Convolution::load(&encoder.at("conv_out"), config.latent_channels, channels, 3)?;
        stages.extend([
            Stage::residual(&encoder.at("mid.block_1"), channels, channels)?,
            Stage::attention(&encoder.at("mid.attn_1"), channels)?,
            Stage::residual(&encoder.at("mid.block_2"), channels, channels)?,
            Stage::Plain(Some(group_norm(&encoder, "norm_out", channels)?), last, 1),
            Stage::Plain(
                None,
                Convolution::load(
                    &loader.at("quant_conv"),
                    config.code_width,
                    config.latent_channels,
                    1,
                )?,
                1,
            ),
        ]);
        let codes = loader.tensor(
            "quantize.embedding.weight",
            &[config.codes, config.code_width],
        )?;
        let bias: Vec<f32> = codes
            .to_f32()
            .chunks(config.code_width)
            .map(|code| -0.5 * code.iter().map(|x| x * x).sum::<f32>())
            .collect();
        Ok(Box::new(Self {
            stages,
            codebook: loader.pack(&[&codes], Some(&bias))?,
            embeddings: loader.pack(&[embeddings], None)?,
            matrices: [
                loader.matrix(room)?,
                loader.matrix(room)?,
                loader.matrix(room)?,
                loader.matrix(room)?,
            ],
            size: config.size,
            next_stage: 0,
            config: config.clone(),
        }))
    }

    fn finish(&mut self, backend: &dyn Backend, store: &FeatureStore) -> Features {
        let ([hidden, out, ..], mut closeness) = (&mut self.matrices, Vec::new());
        backend.linear(hidden, &self.codebook, Finish::Store, out);
        backend.download(out, &mut closeness);
        let nearest = |row: &[f32]| {
            (0..row.len()).fold(
                0,
                |best, code| if row[code] > row[best] { code } else { best },
            ) as u32
        };
        backend.lookup(
            &self.embeddings,
            &closeness
                .chunks(self.config.codes)
                .map(nearest)
                .collect::<Vec<_>>(),
            1.0,
            out,
        );
        Features {
            depths: vec![store.keep(backend, out)],
        }
    }
}

impl Encoder for Quantizer {
    /// Its group norms mix all the rows of a matrix, so tiles share no pass.
    fn start(&mut self, backend: &dyn Backend, tiles: &[&Tile]) -> usize {
        self.size = tiles[0].size();
        self.next_stage = 0;
        let grid = PatchGrid::new(self.size, 1, PatchOrder::merged(1));
        let pixels = TilePixels::new(tiles[0], &self.config.pixels);
        backend.cut_patches(
            &[pixels.source(&grid.patches)],
            &self.config.pixels.patch_format(1, 1),
            &mut self.matrices[0],
        );
        1
    }

    fn advance(
        &mut self,
        backend: &dyn Backend,
        store: &FeatureStore,
    ) -> (usize, Option<Vec<Features>>) {
        let Some(stage) = self.stages.get(self.next_stage) else {
            return (0, Some(vec![self.finish(backend, store)]));
        };
        let ([hidden, normed, next, shifted], size, silu) =
            (&mut self.matrices, self.size, Some(Activation::Silu));
        self.next_stage += 1;
        let cost = match stage {
            Stage::Plain(norm, convolution, stride) => {
                norm.iter()
                    .for_each(|norm| backend.norm_groups(hidden, GROUPS, norm, silu, normed));
                let cost = convolution.apply(
                    backend,
                    (if norm.is_some() { normed } else { hidden }, size),
                    *stride,
                    Finish::Store,
                    shifted,
                    next,
                );
                std::mem::swap(hidden, next);
                self.size = Size::new(size.width / stride, size.height / stride);
                cost
            }
            Stage::Residual {
                norms,
                convolutions,
                shortcut,
            } => {
                backend.norm_groups(hidden, GROUPS, &norms[0], silu, normed);
                let cost =
                    convolutions[0].apply(backend, (normed, size), 1, Finish::Store, shifted, next);
                backend.norm_groups(next, GROUPS, &norms[1], silu, normed);
                if let Some(shortcut) = shortcut {
                    shortcut.apply(backend, (hidden, size), 1, Finish::Store, shifted, next);
                    std::mem::swap(hidden, next);
                }
                cost + convolutions[1].apply(
                    backend,
                    (normed, size),
                    1,
                    Finish::Add,
                    shifted,
                    hidden,
                )
            }
            Stage::Attention { norm, fused, out } => {
                let (channels, all) = (
                    hidden.width(),
                    Segment {
                        queries: 0..size.pixels(),
                        keys: 0..size.pixels(),
                    },
                );
                backend.norm_groups(hidden, GROUPS, norm, None, normed);
                backend.linear(normed, fused, Finish::Store, next);
                backend.attend(
                    [0, 1, 2].map(|part| Columns {
                        matrix: next,
                        first: part * channels,
                    }),
                    Heads::new(1, 1, channels),
                    &[all],
                    normed,
                );
                4 * out.apply(backend, (normed, size), 1, Finish::Add, shifted, hidden)
            }
        };
        (cost, None)
    }
}
