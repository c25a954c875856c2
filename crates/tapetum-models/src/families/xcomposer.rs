//! InternLM-XComposer2-VL: CLIP on one stretched tile, and a decoder whose layers treat picture rows differently.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tapetum_kernels::Activation;
use tapetum_media::{Filter, Reframe, Size};

use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use crate::block::{MlpConfig, MlpNames};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::vision::{PixelSettings, Projection, Projector, ProjectorConfig, Tower, TowerConfig};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["internlm", "internlm2", "internlmxcomposer2"],
    options: &[],
    read,
};

/// The model was trained with this system message.
const SYSTEM: &str = "You are an AI assistant whose name is InternLM-XComposer (浦语·灵笔).\n\
    - InternLM-XComposer (浦语·灵笔) is a multi-modality conversational language model that is developed by Shanghai AI \
    Laboratory (上海人工智能实验室). It is designed to be helpful, honest, and harmless.\n\
    - InternLM-XComposer (浦语·灵笔) can understand and communicate fluently in the language chosen by the user such as \
    English and 中文.\n\
    - InternLM-XComposer (浦语·灵笔) is capable of comprehending and articulating responses effectively based on the \
    provided image.";

/// With no picture, the publisher's prompt has its BOS token twice.
const TEMPLATE: &str = "{% set first = namespace(tokens='<s><s>') %}\
    {% for turn in messages %}{% for part in turn.content if part.type == 'image' %}{% set first.tokens = '<s>' %}{% endfor %}{% endfor %}\
    {{ first.tokens }}{% if messages[0].role != 'system' %}{{ '[UNUSED_TOKEN_146]system\n' + SYSTEM + '[UNUSED_TOKEN_145]\n' }}{% endif %}\
    {% for turn in messages %}{{ '[UNUSED_TOKEN_146]' + turn.role + '\n' }}\
    {% for part in turn.content %}{{ '<ImageHere>' if part.type == 'image' else part.text }}{% endfor %}\
    {{ '[UNUSED_TOKEN_145]\n' }}{% endfor %}{% if add_generation_prompt %}{{ '[UNUSED_TOKEN_146]assistant\n' }}{% endif %}";

struct XComposer {
    markers: Markers,
    tower: TowerConfig,
    projector: ProjectorConfig,
    side: usize,
    patches: usize,
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    ensure!(
        config.has("img_size"),
        "{} has no img_size in its config.json: of the InternLM models, tapetum runs XComposer2-VL, and neither 4KHD nor the text ones",
        checkpoint.name()
    );
    let mut decoder = DecoderConfig::internlm2(config)?;
    decoder.block.picture_lora_rank = Some(config.count_or("plora_rank", 256)?);
    let side = config.count("img_size")?;
    let vision = config
        .section("vision_config")
        .without("image_size")
        .with_defaults(json!({"image_size": side}));
    let tower = TowerConfig::clip_large(&vision, PixelSettings::clip(Filter::Bicubic))?;
    let outputs = decoder.block.width;
    let mlp = MlpConfig {
        names: MlpNames::plain("vision_proj.0", "vision_proj.2"),
        width: outputs,
        activation: Activation::Gelu,
        bias: true,
    };
    let vision = XComposer {
        markers: Markers::named("<ImageHere>", "<unk>"),
        projector: ProjectorConfig {
            norm: None,
            inputs: tower.block.width,
            projection: Projection::Mlp(mlp),
            outputs,
        },
        patches: tower.fixed_patches(Size::square(side))?,
        tower,
        side,
    };
    let mut prefixes = vec![("model.", "")];
    prefixes.extend(DecoderConfig::META_PREFIXES);
    let mut names = TensorNames::new(&prefixes).ignoring(["post_layernorm"]);
    // The 4-bit checkpoint keeps each layer's own weights one level down.
    names.infixes = &[(".linear.", ".")];
    Ok(Family {
        stop_tokens: &["[UNUSED_TOKEN_145]", "</s>"],
        own_template: Some(TEMPLATE.replace("SYSTEM", &Value::from(SYSTEM).to_string())),
        ..Family::new(decoder, names, vision)
    })
}

impl Vision for XComposer {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    /// The text after each picture is tokenized on its own, with a BOS token.
    fn layout(&self, size: Size, _: usize, _: &LayoutOptions) -> Layout {
        let mut layout = Layout::new(size);
        let resize = Reframe::resize(Size::square(self.side), Filter::Bicubic);
        let tile = layout.tile(Layout::ORIGINAL, resize);
        layout.slots(tile, 0..self.patches);
        layout.text("<s>");
        layout
    }

    /// Between two pictures there is no text, and so no such token. Matches overlap, so it takes two passes.
    fn tidy(&self, prompt: String) -> String {
        let join_pictures = |text: &str| text.replace("<unk><s><unk>", "<unk><unk>");
        join_pictures(&join_pictures(&prompt))
    }

    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let projector = Projector::load(loader, self.projector, self.patches)?;
        let tower = loader.at("vit.vision_tower.vision_model");
        Tower::load(&tower, &self.tower, self.patches, projector)
    }
}
