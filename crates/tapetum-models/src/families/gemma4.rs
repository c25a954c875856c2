//! Gemma 4: a picture keeps its shape, and is scaled to fill a budget of tokens. Its audio tower is not run.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Columns, Finish, Matrix, Norm, Tap, Weights};
use tapetum_media::{Filter, Reframe, Size};

use super::family::{Family, Registration, Vision};
use super::gemma4_grid::{CLOSING, LARGEST_BUDGET, MAX_SOFT_TOKENS, OPENING, TokenGrid};
use super::gemma4_video::Gemma4Video;
use super::markers::{Attachment, Markers};
use crate::block::BlockConfig;
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::decoder::TokenAliases;
use crate::rope::{Rope, geometric};
use crate::video::{VideoForm, video_settings};
use crate::vision::{
    Connector, PatchOrder, PixelSettings, PositionConfig, PositionKind, TileContext, Tower,
    TowerConfig, TowerNames,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

const STOP_TOKENS: &[&str] = &["<turn|>", "<|tool_response>"];

pub const REGISTRATION: Registration = Registration {
    model_types: &["gemma4", "gemma4_text"],
    options: &[MAX_SOFT_TOKENS],
    read,
};

struct Gemma4 {
    markers: Markers,
    tower: TowerConfig,
    grid: TokenGrid,
    is_standardized: bool,
    decoder_width: usize,
}

fn tensor_names(decoder: &DecoderConfig) -> TensorNames {
    let names = TensorNames {
        infixes: &[("_proj.linear.", "_proj.")],
        ..TensorNames::new(&[("model.", ""), ("language_model.", "")])
    };
    names
        .ignoring(["audio_tower.", "embed_audio."])
        .ignoring(decoder.unused_key_tensors())
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let is_text_model = config.get::<String>("model_type")? == "gemma4_text";
    let decoder = if is_text_model {
        DecoderConfig::gemma4(config)?
    } else {
        read_multimodal_decoder(config)?
    };
    let names = tensor_names(&decoder);
    let mut family = if config.has("vision_config") {
        let vision = read_vision(checkpoint, config, decoder.block.width)?;
        let slot = video_token(config)?;
        let read = |video| Gemma4Video::read(&video, &vision.tower, slot);
        Family {
            video: VideoForm::new(video_settings(checkpoint).and_then(read)),
            ..Family::new(decoder, names, vision)
        }
    } else {
        Family::text(decoder, names)
    };
    family.stop_tokens = STOP_TOKENS;
    Ok(family)
}

/// The tokens of pictures, video and audio are embedded as padding, also in each layer's own table.
fn read_multimodal_decoder(config: &Settings) -> Result<DecoderConfig> {
    let text = config.section("text_config");
    let mut decoder = DecoderConfig::gemma4(&text)?;
    decoder.tied = config.or("tie_word_embeddings", true)?;
    let padding = text.or("pad_token_id", 0)?;
    if padding as usize >= decoder.vocabulary {
        return Err(text.unsupported("pad_token_id"));
    }
    decoder.aliases = Some(TokenAliases {
        tokens: vec![
            image_token(config)?,
            config.or("audio_token_id", 258_881)?,
            video_token(config)?,
        ],
        embedded_as: padding,
    });
    Ok(decoder)
}

fn image_token(config: &Settings) -> Result<u32> {
    config.or("image_token_id", 258_880)
}

fn video_token(config: &Settings) -> Result<u32> {
    config.or("video_token_id", 258_884)
}

fn read_vision(checkpoint: &Checkpoint, config: &Settings, decoder_width: usize) -> Result<Gemma4> {
    let vision = config.section("vision_config");
    let image = checkpoint.image_settings()?;
    let tower = read_tower(&vision, &image)?;
    let grid = TokenGrid::read(&image, &tower, 280)?;
    let mut markers = Markers::causal("<|image|>", image_token(config)?);
    if config
        .section("text_config")
        .has("use_bidirectional_attention")
    {
        markers.attachment = Attachment::TwoWay {
            most_slots: LARGEST_BUDGET,
        };
    }
    Ok(Gemma4 {
        markers,
        tower,
        grid,
        is_standardized: vision.or("standardize", false)?,
        decoder_width,
    })
}

fn read_tower(vision: &Settings, image: &Settings) -> Result<TowerConfig> {
    let vision = vision.clone().with_defaults(json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "num_key_value_heads": 12, "head_dim": 64, "hidden_activation": "gelu_pytorch_tanh", "rope_theta": 100.0,
    }));
    let patch = vision.count_or("patch_size", 16)?;
    let merge = vision.count_or("pooling_kernel_size", 3)?;
    // The processor leaves levels from 0 to 1, and the tower maps those to -1..=1.
    image.require("do_normalize", false)?;
    let statistics = ["do_normalize", "image_mean", "image_std"];
    let image = statistics
        .into_iter()
        .fold(image.clone(), Settings::without);
    let pixels = PixelSettings::symmetric(Filter::Bicubic).read(&image)?;

    let names = TowerNames {
        patch_embedding: "patch_embedder.input_proj",
        blocks: "encoder.layers",
    };
    let block = read_tower_block(&vision)?;
    let layers = vision.count("num_hidden_layers")?;
    let positions = PositionConfig {
        name: "patch_embedder.position_embedding_table",
        side: vision.count_or("position_embedding_size", 10_240)?,
        kind: PositionKind::ByAxis,
    };
    ensure!(
        positions.side >= merge,
        "{} is less than the patches along one token",
        vision.name("position_embedding_size")
    );
    // The first half of a head turns with a patch's column, and the second with its row.
    let theta = Rope::axial_theta(&vision, block.heads.size)?;
    let for_axis = |axis| geometric(theta, block.heads.size / 4, axis);
    Ok(TowerConfig {
        order: PatchOrder::merged(merge),
        has_linear_patch_embedding: true,
        positions: Some(positions),
        rope: Some(Rope::new(for_axis(1).chain(for_axis(0)))),
        ..TowerConfig::new(names, pixels, patch, block, layers)
    })
}

/// The tower's blocks are named and set as a Llama's are.
fn read_tower_block(vision: &Settings) -> Result<BlockConfig> {
    let as_decoder = vision
        .clone()
        .without("rope_parameters")
        .without("attention_bias");
    let mut llama = DecoderConfig::llama(&as_decoder, json!({}))?;
    llama.add_head_norms();
    let mut block = llama.block.into_gemma4();
    block.mlp.activation = vision.activation("hidden_activation")?;
    block.rotary_sections = 2;
    block.is_clipped = vision.or("use_clipped_linears", false)?;
    Ok(block)
}

impl Vision for Gemma4 {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, options: &LayoutOptions) -> Layout {
        let (resized, tokens) = self.grid.fit(size, options);
        let mut layout = Layout::new(size);
        let tile = layout.tile(
            Layout::ORIGINAL,
            Reframe::resize(resized, self.tower.pixels.filter),
        );
        layout.text(OPENING);
        layout.slots(tile, 0..tokens);
        layout.text(CLOSING);
        layout
    }

    fn max_tile_pixels(&self) -> usize {
        LARGEST_BUDGET * self.tower.token_side().pow(2)
    }

    fn load(&self, loader: &Loader<'_>, context: usize) -> Result<Box<dyn Encoder>> {
        let scope = loader.at("vision_tower");
        let block = &self.tower.block;
        let width = block.width;
        let tokens = LARGEST_BUDGET.min(context);
        let patches_per_token = self.tower.order.merge.pow(2);
        let pooling = AveragePooling {
            patches_per_token,
            standard: if self.is_standardized {
                Some(load_standard(&scope, width)?)
            } else {
                None
            },
            norm: block.norm.with_weights(loader, &vec![1.0; width])?,
            projection: loader.linear(
                "embed_vision.embedding_projection",
                self.decoder_width,
                width,
                false,
            )?,
            pooled: loader.matrix(tokens * width.max(self.decoder_width))?,
            spare: loader.matrix(tokens * width)?,
        };
        Tower::load(&scope, &self.tower, tokens * patches_per_token, pooling)
    }
}

/// Returns two rows: what is added to a token's values, and what then multiplies them.
fn load_standard(scope: &Loader<'_>, width: usize) -> Result<Matrix> {
    let means = scope.values("std_bias", &[width])?;
    let mut rows: Vec<f32> = means.iter().map(|mean| -mean).collect();
    rows.extend(scope.values("std_scale", &[width])?);
    scope.constant(&rows, width)
}

/// Averages each token's patches, which are neighbouring rows, then standardises, normalises and projects.
struct AveragePooling {
    patches_per_token: usize,
    standard: Option<Matrix>,
    norm: Norm,
    projection: Weights,
    pooled: Matrix,
    spare: Matrix,
}

impl Connector for AveragePooling {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let backend = tile.backend;
        let weight = (states.width() as f32).sqrt() / self.patches_per_token as f32;
        let taps: Vec<Tap> = (0..states.rows() as u32)
            .map(|row| Tap { row, weight })
            .collect();
        backend.blend_rows(states, &taps, self.patches_per_token, &mut self.pooled);
        if let Some(standard) = &self.standard {
            let tokens = self.pooled.rows();
            backend.gather_rows(standard, &vec![0; tokens], &mut self.spare);
            backend.add(&self.spare, &mut self.pooled);
            backend.gather_rows(standard, &vec![1; tokens], &mut self.spare);
            let factors = Columns {
                matrix: &self.spare,
                first: 0,
            };
            backend.multiply(factors, None, &mut self.pooled);
        }
        backend.norm(&self.pooled, &self.norm, &mut self.spare);
        backend.linear(
            &self.spare,
            &self.projection,
            Finish::Store,
            &mut self.pooled,
        );
        tile.keep(&self.pooled)
    }
}
