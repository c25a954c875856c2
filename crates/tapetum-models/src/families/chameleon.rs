//! Chameleon: a picture becomes codes of a vector quantizer, which are tokens of the vocabulary like any other.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tapetum_media::{Filter, Size};

use super::{Family, Markers, Registration, Vision};
use crate::block::{HeadNorms, NormConfig, NormReach};
use crate::checkpoint::{Checkpoint, Loader, Settings, TensorNames};
use crate::vision::{Framing, PixelSettings, Quantizer, QuantizerConfig};
use crate::{DecoderConfig, Encoder, Layout, LayoutOptions};

pub const REGISTRATION: Registration = Registration {
    model_types: &["chameleon"],
    options: &[],
    read,
};

/// The checkpoints have no chat template. The processor takes one text, and adds the separator that asks for an answer.
const TEMPLATE: &str = "{% for message in messages %}{% for part in message.content %}\
    {{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}\
    {% if add_generation_prompt %}{{ sep_token | default('<reserved08706>') }}{% endif %}";

struct Chameleon {
    markers: Markers,
    framing: Framing,
    quantizer: QuantizerConfig,
    /// The token of each code.
    code_tokens: Vec<usize>,
    decoder: DecoderConfig,
}

/// A code's token is `IMGIMG`, its decimal digits as the letters A to J, and `Z`.
fn code_of(name: &str) -> Option<usize> {
    let letters = name.strip_prefix("IMGIMG")?.strip_suffix('Z')?;
    letters
        .bytes()
        .map(|letter| char::from(letter.wrapping_sub(b'A' - b'0')))
        .collect::<String>()
        .parse()
        .ok()
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    config.require("swin_norm", false)?;
    let defaults = json!({"vocab_size": 65536, "num_key_value_heads": 32, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5});
    let mut decoder = DecoderConfig::llama(config, defaults)?;
    let names = ["self_attn.q_norm", "self_attn.k_norm"];
    decoder.block.head_norms = Some(HeadNorms {
        names,
        norm: NormConfig::layer(1e-5),
        reach: NormReach::HeadWithOwnWeights,
    });

    let defaults =
        json!({"resample": 1, "rescale_factor": 0.0078, "image_mean": 1.0, "image_std": 1.0});
    let image = checkpoint.image_settings()?.with_defaults(defaults);
    let pixels = PixelSettings::symmetric(Filter::Lanczos).read(&image)?;
    let framing = Framing::read(&image, pixels.filter, 512)?;
    let quantizer = QuantizerConfig::read(&config.section("vq_config"), pixels, framing.size())?;
    checkpoint
        .settings("processor_config.json")?
        .require("image_seq_length", quantizer.tokens())?;

    let vocabulary: HashMap<String, u32> = config.get("vocabulary_map")?;
    let tokens: HashMap<usize, u32> = vocabulary
        .iter()
        .filter_map(|(name, &token)| Some((code_of(name)?, token)))
        .collect();
    ensure!(
        tokens
            .values()
            .all(|&token| (token as usize) < decoder.vocabulary),
        "{} has a token past the vocabulary",
        config.name("vocabulary_map")
    );
    decoder.suppressed = tokens.values().copied().collect();
    let lacks = |what: String| format!("{} has no token for {what}", config.name("vocabulary_map"));
    let token_of = |code| {
        Ok(*tokens
            .get(&code)
            .with_context(|| lacks(format!("code {code}")))? as usize)
    };
    let vision = Chameleon {
        markers: Markers::causal(
            "<image>",
            *vocabulary
                .get("<image>")
                .with_context(|| lacks("<image>".to_owned()))?,
        ),
        code_tokens: (0..quantizer.codes).map(token_of).collect::<Result<_>>()?,
        decoder: decoder.clone(),
        framing,
        quantizer,
    };
    let names = TensorNames::new(&[("model.", "")])
        .ignoring(["vqmodel.post_quant_conv.", "vqmodel.decoder."]);
    Ok(Family {
        template: Some(TEMPLATE),
        obeys_tokenizer_class: false,
        ..Family::new(decoder, names, vision)
    })
}

impl Vision for Chameleon {
    fn markers(&self) -> &Markers {
        &self.markers
    }

    fn layout(&self, size: Size, _: usize, _: &LayoutOptions) -> Layout {
        let mut layout = Layout::new(size);
        let tile = layout.tile(Layout::ORIGINAL, self.framing.step(size));
        layout.text("<racm3:break>");
        layout.slots(tile, 0..self.quantizer.tokens());
        layout.text("<eoss>");
        layout
    }

    /// A picture's features are the embeddings of its codes' tokens.
    fn load(&self, loader: &Loader<'_>, _: usize) -> Result<Box<dyn Encoder>> {
        let table = loader.tensor(
            "embed_tokens.weight",
            &[self.decoder.vocabulary, self.decoder.block.width],
        )?;
        Quantizer::load(
            &loader.at("vqmodel"),
            &self.quantizer,
            &table.select_rows(self.code_tokens.iter().copied()),
        )
    }
}
