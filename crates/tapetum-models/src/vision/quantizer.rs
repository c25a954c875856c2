//! The encoder of a VQGAN: convolutions down to a small grid, each cell of which becomes its nearest code.

use anyhow::{Result, ensure};
use tapetum_kernels::{
    Activation, Backend, Columns, Finish, Heads, Matrix, Norm, Segment, Tensor, Weights,
};
use tapetum_media::Size;

use super::convolution::Convolution;
use super::encoder::Encoder;
use super::patches::{PatchGrid, PatchOrder, TilePixels};
use super::pixels::PixelSettings;
use crate::block::NormConfig;
use crate::checkpoint::{Loader, Settings};
use crate::{FeatureStore, Features, Tile};

/// A group norm divides the channels into this many groups.
const GROUPS: usize = 32;
const SILU: Option<Activation> = Some(Activation::Silu);

/// The blocks at one resolution. Each level but the last ends by halving the sides.
#[derive(Clone, Copy, Debug)]
struct Level {
    channels: usize,
    has_attention: bool,
}

#[derive(Clone, Debug)]
pub struct QuantizerConfig {
    pixels: PixelSettings,
    size: Size,
    first_channels: usize,
    levels: Vec<Level>,
    blocks_per_level: usize,
    latent_channels: usize,
    code_width: usize,
    pub codes: usize,
}

impl QuantizerConfig {
    pub fn read(config: &Settings, pixels: PixelSettings, size: Size) -> Result<Self> {
        config.require("attn_type", "vanilla".to_owned())?;
        config.require("double_latent", false)?;
        let base = config.count_or("base_channels", 128)?;
        let resolution = config.count_or("resolution", 512)?;
        let multipliers: Vec<u8> = config.or("channel_multiplier", vec![1, 1, 2, 2, 4])?;
        let attention_resolutions: Vec<usize> = config.or("attn_resolutions", Vec::new())?;
        let valid = (1..=8).contains(&multipliers.len())
            && !multipliers.contains(&0)
            && base.is_multiple_of(GROUPS);
        ensure!(
            valid,
            "{} must give 1 to 8 levels, of a multiple of {GROUPS} channels",
            config.name("channel_multiplier")
        );
        let mut levels = Vec::new();
        for (index, multiplier) in multipliers.into_iter().enumerate() {
            levels.push(Level {
                channels: base * usize::from(multiplier),
                has_attention: attention_resolutions.contains(&(resolution >> index)),
            });
        }
        Ok(Self {
            pixels,
            size,
            first_channels: base,
            levels,
            blocks_per_level: config.count_or("num_res_blocks", 2)?,
            latent_channels: config.count_or("latent_channels", 256)?,
            code_width: config.count_or("embed_dim", 256)?,
            codes: config.count_or("num_embeddings", 8192)?,
        })
    }

    fn size_at(&self, level: usize) -> Size {
        Size::new(self.size.width >> level, self.size.height >> level)
    }

    fn last_level(&self) -> usize {
        self.levels.len() - 1
    }

    pub fn tokens(&self) -> usize {
        self.size_at(self.last_level()).pixels()
    }

    /// Returns the most values that any stage puts into one matrix.
    fn largest_matrix(&self, feature_width: usize) -> usize {
        let last_width = self
            .codes
            .max(self.latent_channels)
            .max(self.code_width)
            .max(feature_width);
        let mut largest = self.tokens() * last_width;
        let mut inputs = self.first_channels;
        for (index, level) in self.levels.iter().enumerate() {
            let mut width = inputs.max(level.channels);
            // Attention has queries, keys and values side by side, and the middle block's follows the last level.
            if level.has_attention || index == self.last_level() {
                width *= 3;
            }
            largest = largest.max(self.size_at(index).pixels() * width);
            inputs = level.channels;
        }
        largest
    }
}

/// The picture so far, and scratch space.
struct Space {
    hidden: Matrix,
    /// The size of the picture in `hidden`.
    size: Size,
    normed: Matrix,
    next: Matrix,
    shifted: Matrix,
}

/// One slice of the encoder's work.
trait Stage: Send {
    /// Updates `space.hidden`, and returns the cost in multiply-adds.
    fn run(&self, backend: &dyn Backend, space: &mut Space) -> usize;
}

fn load_group_norm(loader: &Loader<'_>, name: &str, channels: usize) -> Result<Norm> {
    NormConfig::layer(1e-6).load(loader, name, channels)
}

impl Stage for Convolution {
    fn run(&self, backend: &dyn Backend, space: &mut Space) -> usize {
        let Space {
            hidden,
            size,
            next,
            shifted,
            ..
        } = space;
        self.apply(backend, hidden, *size, Finish::Store, shifted, next);
        std::mem::swap(hidden, next);
        let cost = self.cost(*size);
        *size = self.output_size(*size);
        cost
    }
}

/// A group norm, SiLU and a convolution.
struct NormedConvolution {
    norm: Norm,
    convolution: Convolution,
}

impl NormedConvolution {
    fn load(
        loader: &Loader<'_>,
        norm: &str,
        convolution: &str,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        Ok(Self {
            norm: load_group_norm(loader, norm, inputs)?,
            convolution: Convolution::load(&loader.at(convolution), outputs, inputs, 3)?,
        })
    }

    /// Reads `space.hidden`, and writes `space.next`.
    fn write_next(&self, backend: &dyn Backend, space: &mut Space) {
        let Space {
            hidden,
            size,
            normed,
            next,
            shifted,
        } = space;
        backend.norm_groups(hidden, GROUPS, &self.norm, SILU, normed);
        self.convolution
            .apply(backend, normed, *size, Finish::Store, shifted, next);
    }
}

impl Stage for NormedConvolution {
    fn run(&self, backend: &dyn Backend, space: &mut Space) -> usize {
        self.write_next(backend, space);
        std::mem::swap(&mut space.hidden, &mut space.next);
        self.convolution.cost(space.size)
    }
}

struct ResidualBlock {
    first: NormedConvolution,
    second: NormedConvolution,
    /// It brings the block's input to the output's channels, where those differ.
    shortcut: Option<Convolution>,
}

impl ResidualBlock {
    fn load(loader: &Loader<'_>, inputs: usize, outputs: usize) -> Result<Box<dyn Stage>> {
        let first = NormedConvolution::load(loader, "norm1", "conv1", inputs, outputs)?;
        let second = NormedConvolution::load(loader, "norm2", "conv2", outputs, outputs)?;
        let shortcut = if inputs == outputs {
            None
        } else {
            Some(Convolution::load(
                &loader.at("nin_shortcut"),
                outputs,
                inputs,
                1,
            )?)
        };
        Ok(Box::new(Self {
            first,
            second,
            shortcut,
        }))
    }
}

impl Stage for ResidualBlock {
    fn run(&self, backend: &dyn Backend, space: &mut Space) -> usize {
        self.first.write_next(backend, space);
        let Space {
            hidden,
            size,
            normed,
            next,
            shifted,
        } = space;
        backend.norm_groups(next, GROUPS, &self.second.norm, SILU, normed);
        if let Some(shortcut) = &self.shortcut {
            shortcut.apply(backend, hidden, *size, Finish::Store, shifted, next);
            std::mem::swap(hidden, next);
        }
        let second = &self.second.convolution;
        second.apply(backend, normed, *size, Finish::Add, shifted, hidden);
        self.first.convolution.cost(*size) + second.cost(*size)
    }
}

/// Attention among all the pixels, with one head.
struct AttentionBlock {
    heads: Heads,
    norm: Norm,
    qkv: Weights,
    out: Convolution,
}

impl AttentionBlock {
    fn load(loader: &Loader<'_>, channels: usize) -> Result<Box<dyn Stage>> {
        let heads = Heads::new(1, 1, channels);
        loader.register_attention(heads);
        let projections = [("q", channels), ("k", channels), ("v", channels)];
        let biases = loader.biases(&projections, true)?;
        let mut weights = Vec::new();
        for (name, _) in projections {
            weights.push(
                loader
                    .at(name)
                    .tensor("weight", &[channels, channels, 1, 1])?,
            );
        }
        Ok(Box::new(Self {
            heads,
            norm: load_group_norm(loader, "norm", channels)?,
            qkv: loader.pack_all(&weights, biases.as_deref())?,
            out: Convolution::load(&loader.at("proj_out"), channels, channels, 1)?,
        }))
    }
}

impl Stage for AttentionBlock {
    fn run(&self, backend: &dyn Backend, space: &mut Space) -> usize {
        let Space {
            hidden,
            size,
            normed,
            next,
            shifted,
        } = space;
        backend.norm_groups(hidden, GROUPS, &self.norm, None, normed);
        backend.linear(normed, &self.qkv, Finish::Store, next);
        let inputs = [0, 1, 2].map(|part| Columns {
            matrix: next,
            first: part * self.heads.size,
        });
        let all_pixels = Segment {
            queries: 0..size.pixels(),
            keys: 0..size.pixels(),
        };
        backend.attend(inputs, self.heads, &[all_pixels], normed);
        self.out
            .apply(backend, normed, *size, Finish::Add, shifted, hidden);
        // The queries, the keys and the values each cost as much as the output.
        4 * self.out.cost(*size)
    }
}

fn load_stages(loader: &Loader<'_>, config: &QuantizerConfig) -> Result<Vec<Box<dyn Stage>>> {
    let encoder = loader.at("encoder");
    let mut channels = config.first_channels;
    let first = Convolution::load(&encoder.at("conv_in"), channels, 3, 3)?;
    let mut stages: Vec<Box<dyn Stage>> = vec![Box::new(first)];

    for (index, level) in config.levels.iter().enumerate() {
        let scope = encoder.at("down").at(index);
        for block in 0..config.blocks_per_level {
            stages.push(ResidualBlock::load(
                &scope.at("block").at(block),
                channels,
                level.channels,
            )?);
            channels = level.channels;
            if level.has_attention {
                stages.push(AttentionBlock::load(&scope.at("attn").at(block), channels)?);
            }
        }
        if index < config.last_level() {
            let convolution =
                Convolution::load(&scope.at("downsample.conv"), channels, channels, 3)?;
            stages.push(Box::new(convolution.downsampling()));
        }
    }

    let middle = encoder.at("mid");
    stages.push(ResidualBlock::load(
        &middle.at("block_1"),
        channels,
        channels,
    )?);
    stages.push(AttentionBlock::load(&middle.at("attn_1"), channels)?);
    stages.push(ResidualBlock::load(
        &middle.at("block_2"),
        channels,
        channels,
    )?);

    let latent = config.latent_channels;
    let to_latent = NormedConvolution::load(&encoder, "norm_out", "conv_out", channels, latent)?;
    let to_code = Convolution::load(&loader.at("quant_conv"), config.code_width, latent, 1)?;
    stages.push(Box::new(to_latent));
    stages.push(Box::new(to_code));
    Ok(stages)
}

/// Loads the codes as a layer whose bias is minus half their squared lengths, so that the nearest has the largest
/// output.
fn load_codebook(loader: &Loader<'_>, config: &QuantizerConfig) -> Result<Weights> {
    let codes = loader.tensor(
        "quantize.embedding.weight",
        &[config.codes, config.code_width],
    )?;
    let mut bias = Vec::new();
    for code in codes.to_f32().chunks(config.code_width) {
        let squared_length: f32 = code.iter().map(|value| value * value).sum();
        bias.push(-0.5 * squared_length);
    }
    loader.pack(&codes, Some(&bias))
}

/// Among equal scores the first wins, as in `torch`.
fn argmax(scores: &[f32]) -> u32 {
    let mut best = 0;
    for (index, &score) in scores.iter().enumerate() {
        if score > scores[best] {
            best = index;
        }
    }
    best as u32
}

pub struct Quantizer {
    config: QuantizerConfig,
    stages: Vec<Box<dyn Stage>>,
    codebook: Weights,
    /// The features of each code.
    embeddings: Weights,
    space: Space,
    next_stage: usize,
}

impl Quantizer {
    pub fn load(
        loader: &Loader<'_>,
        config: &QuantizerConfig,
        embeddings: &Tensor,
    ) -> Result<Box<dyn Encoder>> {
        let capacity = config.largest_matrix(embeddings.width());
        Ok(Box::new(Self {
            config: config.clone(),
            stages: load_stages(loader, config)?,
            codebook: load_codebook(loader, config)?,
            embeddings: loader.pack(embeddings, None)?,
            space: Space {
                hidden: loader.matrix(capacity)?,
                size: config.size,
                normed: loader.matrix(capacity)?,
                next: loader.matrix(capacity)?,
                shifted: loader.matrix(capacity)?,
            },
            next_stage: 0,
        }))
    }

    /// Replaces each cell with the features of its nearest code.
    fn finish(&mut self, backend: &dyn Backend, store: &FeatureStore) -> Features {
        let Space {
            hidden,
            normed: out,
            ..
        } = &mut self.space;
        backend.linear(hidden, &self.codebook, Finish::Store, out);
        let mut scores = Vec::new();
        backend.download(out, &mut scores);
        let codes: Vec<u32> = scores.chunks(self.config.codes).map(argmax).collect();
        backend.lookup(&self.embeddings, &codes, 1.0, out);
        Features {
            depths: vec![store.keep(backend, out)],
        }
    }
}

impl Encoder for Quantizer {
    /// Its group norms mix all the rows of a matrix, so tiles share no pass.
    fn start(&mut self, backend: &dyn Backend, tiles: &[&Tile]) -> usize {
        let tile = tiles[0];
        self.space.size = tile.size();
        self.next_stage = 0;
        // Each pixel is a patch of its own.
        let grid = PatchGrid::new(tile.size(), 1, PatchOrder::merged(1));
        let format = self.config.pixels.patch_format(1, 1);
        let pixels = TilePixels::new(tile, &self.config.pixels);
        backend.cut_patches(
            &[pixels.source(&grid.patches)],
            &format,
            &mut self.space.hidden,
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
        self.next_stage += 1;
        (stage.run(backend, &mut self.space), None)
    }
}
