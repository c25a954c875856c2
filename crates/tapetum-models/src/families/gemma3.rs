//! Gemma 3: one SigLIP tile pooled to a fixed number of tokens, which all see each other in the decoder.

use anyhow::{Result, ensure};
use serde_json::json;
use tapetum_kernels::{Finish, Matrix, Norm, Weights};
use tapetum_media::{Filter, Size};

use super::family::{Family, Registration, Vision};
use super::llava_parts;
use super::markers::{Attachment, Markers};
use crate::block::NormConfig;
use crate::checkpoint::{Checkpoint, Loader, Settings};
use crate::decoder::AttentionKind;
use crate::rope::Rope;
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
    let vision = config.section("vision_config");
    let mut tower = TowerConfig::siglip(&vision, json!({}), pixels, PositionKind::Exact)?;
    let framing = Framing::read(&image, tower.pixels.filter, 224)?;
    let tokens = config.count_or("mm_tokens_per_image", 256)?;
    let patches = tower.fixed_patches(framing.size())?;
    tower.order = PatchOrder::merged((patches / tokens).isqrt());
    ensure!(
        tokens * tower.order.merge.pow(2) == patches,
        "{patches} patches cannot be pooled evenly to {tokens} tokens"
    );

    let slot = llava_parts::image_token(config, 262_144)?;
    let vision = Gemma3 {
        markers: Markers {
            attachment: Attachment::TwoWay { most_slots: tokens },
            ..Markers::causal("<start_of_image>", slot)
        },
        tower,
        framing,
        tokens,
        decoder_width: decoder.block.width,
    };
    let names = llava_parts::tensor_names().ignoring(["vision_tower.head."]);
    Ok(Family {
        stop_tokens: &["<end_of_turn>"],
        ..Family::new(decoder, names, vision)
    })
}

fn read_decoder(text: &Settings) -> Result<DecoderConfig> {
    let text = text.clone().with_defaults(json!({
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072, "rope_theta": 1e6, "sliding_window": 4096,
    }));
    text.forbid("final_logit_softcapping")?;
    text.forbid("attn_logit_softcapping")?;
    text.require("use_bidirectional_attention", false)?;
    let mut decoder = DecoderConfig::llama(&text, json!({}))?;
    // The head norms copy the block's norm, so its offset comes first.
    decoder.block.norm.weight_offset = 1.0;
    decoder.add_head_norms();
    let block = &mut decoder.block;
    block.names.mlp_norm = "pre_feedforward_layernorm";
    block.output_norms = Some(["post_attention_layernorm", "post_feedforward_layernorm"]);
    block.mlp.activation = text.activation("hidden_activation")?;
    block.heads.scale = text.or("query_pre_attn_scalar", 256.0_f32)?.sqrt().recip();
    decoder.embedding_scale = (block.width as f32).sqrt();

    // The current spelling has rotary settings for each kind of layer. In the older, scaling is for the global ones.
    let by_kind = text.section("rope_parameters");
    let head_size = block.heads.size;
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
        let scope = loader.at("multi_modal_projector");
        let width = self.tower.block.width;
        let patches_per_token = self.tower.order.merge.pow(2);
        // The norm of a sum is that of the mean, if epsilon grows as the square does.
        let epsilon = self.tower.block.norm.epsilon * patches_per_token.pow(2) as f32;
        let norm = NormConfig {
            weight_offset: 1.0,
            ..NormConfig::rms(epsilon)
        };
        let pooling = AveragePooling {
            patches_per_token,
            norm: norm.load(&scope, "mm_soft_emb_norm", width)?,
            projection: scope.transposed(
                "mm_input_projection_weight",
                self.decoder_width,
                width,
            )?,
            sums: loader.matrix(self.tokens * width.max(self.decoder_width))?,
            spare: loader.matrix(self.tokens * width)?,
        };
        let patches = self.tokens * patches_per_token;
        Tower::load(&loader.at("vision_tower"), &self.tower, patches, pooling)
    }
}

/// Averages each token's patches, which are neighbouring rows, then normalises and projects.
struct AveragePooling {
    patches_per_token: usize,
    norm: Norm,
    projection: Weights,
    sums: Matrix,
    spare: Matrix,
}

impl Connector for AveragePooling {
    fn connect(&mut self, tile: &TileContext<'_>, states: &mut Matrix) -> Features {
        let backend = tile.backend;
        let nth_of_each_token = |patch: usize| -> Vec<u32> {
            let rows = patch as u32..states.rows() as u32;
            rows.step_by(self.patches_per_token).collect()
        };
        backend.gather_rows(states, &nth_of_each_token(0), &mut self.sums);
        for patch in 1..self.patches_per_token {
            backend.gather_rows(states, &nth_of_each_token(patch), &mut self.spare);
            backend.add(&self.spare, &mut self.sums);
        }
        backend.norm(&self.sums, &self.norm, &mut self.spare);
        backend.linear(&self.spare, &self.projection, Finish::Store, &mut self.sums);
        tile.keep(&self.sums)
    }
}
