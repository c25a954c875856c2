//! Chameleon: a picture becomes codes of a vector quantizer, which are tokens of the vocabulary like any other.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tapetum_media::{Filter, Size};

use super::family::{Family, Registration, Vision};
use super::markers::Markers;
use crate::block::{HeadNormKind, HeadNorms, NormConfig};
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
    let to_digit = |letter: u8| char::from(letter.wrapping_sub(b'A' - b'0'));
    let digits: String = letters.bytes().map(to_digit).collect();
    digits.parse().ok()
}

fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Family> {
    let mut decoder = read_decoder(config)?;
    let image = checkpoint.image_settings()?.with_defaults(json!({
        "resample": 1, "rescale_factor": 0.0078, "image_mean": 1.0, "image_std": 1.0,
    }));
    let pixels = PixelSettings::symmetric(Filter::Lanczos).read(&image)?;
    let framing = Framing::read(&image, pixels.filter, 512)?;
    let quantizer = QuantizerConfig::read(&config.section("vq_config"), pixels, framing.size())?;
    let processor = checkpoint.settings("processor_config.json")?;
    processor.require("image_seq_length", quantizer.tokens())?;

    let map_name = config.name("vocabulary_map");
    let vocabulary: HashMap<String, u32> = config.get("vocabulary_map")?;
    let tokens_by_code: HashMap<usize, u32> = vocabulary
        .iter()
        .filter_map(|(name, &token)| Some((code_of(name)?, token)))
        .collect();
    // The published models write only text.
    decoder.suppressed = tokens_by_code.values().copied().collect();
    let is_in_vocabulary = |&token: &u32| (token as usize) < decoder.vocabulary;
    ensure!(
        decoder.suppressed.iter().all(is_in_vocabulary),
        "{map_name} has a token past the vocabulary"
    );
    let slot = vocabulary
        .get("<image>")
        .with_context(|| format!("{map_name} has no token for <image>"))?;
    let mut code_tokens = Vec::new();
    for code in 0..quantizer.codes {
        let token = tokens_by_code
            .get(&code)
            .with_context(|| format!("{map_name} has no token for code {code}"))?;
        code_tokens.push(*token as usize);
    }

    let vision = Chameleon {
        markers: Markers::causal("<image>", *slot),
        code_tokens,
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

fn read_decoder(config: &Settings) -> Result<DecoderConfig> {
    config.require("swin_norm", false)?;
    let defaults = json!({
        "vocab_size": 65536, "num_key_value_heads": 32, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    });
    let mut decoder = DecoderConfig::llama(config, defaults)?;
    decoder.block.head_norms = Some(HeadNorms {
        names: ["self_attn.q_norm", "self_attn.k_norm"],
        norm: NormConfig::layer(1e-5),
        kind: HeadNormKind::HeadWithOwnWeights,
    });
    Ok(decoder)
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
        let shape = [self.decoder.vocabulary, self.decoder.block.width];
        let table = loader.tensor("embed_tokens.weight", &shape)?;
        let embeddings = table.select_rows(self.code_tokens.iter().copied());
        Quantizer::load(&loader.at("vqmodel"), &self.quantizer, &embeddings)
    }
}
