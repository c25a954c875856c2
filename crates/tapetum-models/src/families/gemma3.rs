//! Gemma 3: one SigLIP tile pooled to a fixed number of tokens, which all see each other in the decoder.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Finish, Matrix, Norm, Weights};
use tapetum_media::{Filter, Size};

use super::{Attachment, Family, Markers, Registration, Vision, llava};
use crate::block::NormConfig;
use crate::checkpoint::{Checkpoint, Loader, Settings};
use crate::decoder::{AttentionKind, Rope};
use crate::vision::{
    Connector, Framing, PatchOrder, PixelSettings, PositionKind, TileContext, Tower, TowerConfig,
};
use crate::{DecoderConfig, Encoder, Features, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["gemma3"],
    options: &[],
    read,
};

struct Gemma3 {
    markers: Markers,
    tower: TowerConfig,
    framing: Framing,
    tokens: usize,
    decoder_width: usize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let decoder = DecoderConfig {
        tied: config.or("tie_word_embeddings", true)?,
        ..read_decoder(&config.section("text_config"))?
    };
    let image = checkpoint
        .image_settings()?
        .with_defaults(json!({"size": {"height": 224, "width": 224}}));
    image.require("do_pan_and_scan", false)?;
    let pixels = PixelSettings::symmetric(Filter::Bilinear).read(&image)?;
    let mut tower = TowerConfig::siglip(
        &config.section("vision_config"),
        json!({}),
        pixels,
        PositionKind::Exact,
    )?;
    let (framing, tokens) = (
        Framing::read(&image, tower.pixels.filter, 224)?,
        config.count_or("mm_tokens_per_image", 256)?,
    );
    let patches = tower.fixed_patches(framing.size())?;
    tower.order = PatchOrder::merged((patches / tokens).isqrt());
    ensure!(
        tokens * tower.order.merge.pow(2) == patches,
        "{patches} patches cannot be pooled evenly to {tokens} tokens"
    );

    let markers = Markers {
        attachment: Attachment::TwoWay { most_slots: tokens },
        ..Markers::causal(
            "<start_of_image>",
            config.or("image_token_index", config.or("image_token_id", 262_144)?)?,
        )
    };
    let (names, decoder_width) = (
        llava::tensor_names().ignoring(["vision_tower.head."]),
        decoder.block.width,
    );
    Ok(Family {
        stop_tokens: &["<end_of_turn>"],
        ..Family::new(
            decoder,
            names,
            Gemma3 {
                markers,
                tower,
                framing,
                tokens,
                decoder_width,
            },
        )
    })
}

fn read_decoder(text: &Settings) -> Result<DecoderConfig> {
    let text = text.clone().with_defaults(json!({
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
        "rope_theta": 1e6, "sliding_window": 4096,
    }));
    ["final_logit_softcapping", "attn_logit_softcapping"]
        .iter()
        .try_for_each(|key| text.forbid(key))?;
    text.require("use_bidirectional_attention", false)?;
    let mut decoder = DecoderConfig::llama(&text, json!({}))?;
    decoder.add_head_norms();
    let block = &mut decoder.block;
    block.norm.weight_offset = 1.0;
    block
        .head_norms
        .iter_mut()
        .for_each(|norms| norms.norm = block.norm);
    block.names.mlp_norm = "pre_feedforward_layernorm";
    block.output_norms = Some(["post_attention_layernorm", "post_feedforward_layernorm"]);
    block.mlp.activation = text.activation("hidden_activation")?;
    block.heads.scale = text.or("query_pre_attn_scalar", 256.0_f32)?.sqrt().recip();
    decoder.embedding_scale = (block.width as f32).sqrt();

    // The current spelling has rotary settings for each kind of layer. In the older, scaling is for the global ones.
    let (by_kind, head_size) = (text.section("rope_parameters"), block.heads.size);
    let rope = |kind, theta| Rope::read(&by_kind.section(kind), theta, head_size, decoder.context);
    let sliding = AttentionKind {
        rope: rope("sliding_attention", text.or("rope_local_base_freq", 1e4)?)?,
        window: text.optional("sliding_window")?,
    };
    if by_kind.has("full_attention") && !text.has("rope_scaling") {
        decoder.attention_kinds[0].rope = rope("full_attention", text.or("rope_theta", 1e6)?)?;
    }
    let period = text.count_or("sliding_window_pattern", 6)?;
    decoder.add_sliding_layers(&text, sliding, |layer| (layer + 1) % period != 0)?;
    Ok(decoder)
}

impl Vision for Gemma3 {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, _: &LayoutOptions) -> Layout {
        let mut layout = Layout::new(size);
        let tile = layout.tile(Layout::ORIGINAL, self.framing.step(size));
        layout.text("\n\n<start_of_image>");
        layout.slots(tile, 0..self.tokens);
        layout.text("<end_of_image>\n\n");
        layout
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let (scope, width, pooled) = (
            loader.at("multi_modal_projector"),
            self.tower.block.width,
            self.tower.order.merge.pow(2),
        );
        // The norm of a sum is that of the mean, if epsilon grows as the square does.
        let norm = NormConfig {
            weight_offset: 1.0,
            ..NormConfig::rms(self.tower.block.norm.epsilon * pooled.pow(2) as f32)
        };
        let pooling = Pooling {
            pooled,
            norm: scope.norm("mm_soft_emb_norm", &[width], norm)?,
            projection: scope.transposed(
                "mm_input_projection_weight",
                self.decoder_width,
                width,
            )?,
            sums: loader.matrix(self.tokens * width.max(self.decoder_width))?,
            spare: loader.matrix(self.tokens * width)?,
        };
        Tower::load(
            &loader.at("vision_tower"),
            &self.tower,
            self.tokens * pooled,
            pooling,
        )
    }
}

/// Averages each run of `pooled` patches, then normalises and projects.
struct Pooling {
    pooled: usize,
    norm: Norm,
    projection: Weights,
    sums: Matrix,
    spare: Matrix,
}

impl Connector for Pooling {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let backend = tile.backend;
        let members = |member: usize| {
            (member as u32..states.rows() as u32)
                .step_by(self.pooled)
                .collect::<Vec<_>>()
        };
        backend.gather_rows(states, &members(0), &mut self.sums);
        for member in 1..self.pooled {
            backend.gather_rows(states, &members(member), &mut self.spare);
            backend.add(&self.spare, &mut self.sums);
        }
        backend.norm(&self.sums, &self.norm, &mut self.spare);
        backend.linear(&self.spare, &self.projection, Finish::Store, &mut self.sums);
        tile.keep(&self.sums)
    }
}
