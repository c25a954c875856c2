//! Quantized checkpoints: which scheme one has, and how that agrees with `--quantization`.

mod unpack;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tapetum_kernels::Code;

pub use self::unpack::{is_quantized, read_layer};
use super::{Checkpoint, Settings};

/// Scales for quantizing activations and the KV cache, which stay in the model's own type here.
pub const UNUSED_TENSORS: [&str; 11] = [
    ".input_scale",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".activation_scale",
    ".weight_shape",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".weight_zero_point",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Gptq,
    Awq,
    Fp8,
    CompressedTensors,
}

impl Method {
    /// By the names that checkpoints and flags give it. Marlin is a layout of GPTQ's or AWQ's weights for one kernel.
    fn named(name: &str) -> Option<Self> {
        match name {
            "gptq" | "gptq_marlin" | "marlin" => Some(Self::Gptq),
            "awq" | "awq_marlin" => Some(Self::Awq),
            "fp8" | "fbgemm_fp8" => Some(Self::Fp8),
            "compressed-tensors" | "compressed_tensors" => Some(Self::CompressedTensors),
            _ => None,
        }
    }
}

/// Whether `--quantization` may have this value.
pub fn is_quantization(name: &str) -> bool {
    Method::named(name).is_some() || ["int8", "int4"].contains(&name)
}

/// What is quantized at load.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantization {
    pub decoder: Option<Code>,
    pub head: Option<Code>,
    pub tower: Option<Code>,
}

/// What the settings say that the tensors do not show. Each layer's own tensors tell whether it is quantized.
#[derive(Default)]
pub struct Scheme {
    pub method: Option<Method>,
    name: String,
    group: Option<usize>,
    /// Set where every layer has these bits, and groups of that size.
    uniform_bits: Option<usize>,
    /// The rows and columns that share a scale.
    block: Option<[usize; 2]>,
    /// GPTQ's first format stores each zero less one.
    zeros_are_lowered: bool,
    /// Every layer is asymmetric, so one without zeros has lost them.
    needs_zeros: bool,
    /// Every layer is in act-order, so one without a `g_idx` has lost it.
    needs_order: bool,
    /// What a single weights file may be called, besides the usual.
    pub file_names: Vec<String>,
}

fn lower_case(settings: &Settings, keys: &[&str]) -> Result<Option<String>> {
    let text = keys
        .iter()
        .find(|key| settings.has(key))
        .map(|key| settings.get::<String>(key));
    Ok(text.transpose()?.map(|text| text.to_lowercase()))
}

/// Refuses the first of `keys` that is set, unless it has one of these values.
fn require_among(settings: &Settings, keys: &[&str], implemented: &[&str]) -> Result<()> {
    match (
        keys.iter().find(|key| settings.has(key)),
        lower_case(settings, keys)?,
    ) {
        (Some(key), Some(value)) if !implemented.contains(&value.as_str()) => {
            Err(settings.unsupported(key))
        }
        _ => Ok(()),
    }
}

fn require_bits(settings: &Settings, key: &str, implemented: &[u64]) -> Result<u64> {
    let bits = settings.or(key, implemented[0])?;
    ensure!(
        implemented.contains(&bits),
        "{} asks for {bits}-bit weights, which tapetum does not implement",
        settings.name(key)
    );
    Ok(bits)
}

/// `[128, 128]` or `"128x128"`
fn read_block(settings: &Settings, key: &str) -> Result<Option<[usize; 2]>> {
    let block: Option<[usize; 2]> = match settings.value(key) {
        Some(Value::String(text)) => text
            .split_once('x')
            .and_then(|(rows, columns)| Some([rows.parse().ok()?, columns.parse().ok()?])),
        _ => settings.optional(key)?,
    };
    if settings.has(key) && block.is_none_or(|block| block.contains(&0)) {
        Err(settings.unsupported(key))
    } else {
        Ok(block)
    }
}

impl Scheme {
    pub fn read(checkpoint: &Checkpoint, config: &Settings) -> Result<Self> {
        let places = [
            config.clone(),
            config.section("text_config"),
            config.section("llm_config"),
        ];
        let keys = places.iter().flat_map(|place| {
            ["quantization_config", "compression_config"].map(|key| (place, key))
        });
        // Older tools keep the settings in a file of their own, which does not name the method.
        let (settings, implied) = match keys.into_iter().find(|(place, key)| place.has(key)) {
            Some((place, key)) => (place.section(key), "an unnamed method"),
            None => match (
                checkpoint.optional_settings("quantize_config.json")?,
                checkpoint.optional_settings("quant_config.json")?,
            ) {
                (Some(settings), _) => (settings, "gptq"),
                (None, Some(settings)) => (settings, "awq"),
                (None, None) => return Ok(Self::default()),
            },
        };
        let is_bitsandbytes =
            settings.or("load_in_4bit", false)? || settings.or("load_in_8bit", false)?;
        let name = lower_case(&settings, &["quant_method"])?.unwrap_or(
            if is_bitsandbytes {
                "bitsandbytes"
            } else {
                implied
            }
            .to_owned(),
        );
        let Some(method) = Method::named(&name).filter(|_| !name.contains("marlin")) else {
            bail!(
                "{} is quantized with {name} (quantization_config), which tapetum does not implement; it reads gptq, awq, fp8 and compressed-tensors",
                checkpoint.name()
            );
        };
        let group = settings.or::<i64>("group_size", settings.or("q_group_size", -1)?)?;
        let mut scheme = Self {
            method: Some(method),
            name,
            group: usize::try_from(group).ok().filter(|&size| size > 0),
            ..Self::default()
        };
        match method {
            Method::Gptq => {
                scheme.read_gptq(&settings, &checkpoint.settings("quantize_config.json")?)?
            }
            Method::Awq => {
                ["bits", "w_bit"]
                    .iter()
                    .try_for_each(|key| require_bits(&settings, key, &[4]).map(drop))?;
                require_among(&settings, &["version", "format"], &["gemm"])?;
                ensure!(
                    lower_case(&settings, &["backend"])?.is_none_or(|name| name != "llm-awq"),
                    settings.unsupported("backend")
                );
                settings.require("zero_point", true)?;
                scheme.uniform_bits = Some(4);
            }
            Method::Fp8 => {
                require_among(&settings, &["fmt"], &["e4m3"])?;
                scheme.block = read_block(&settings, "weight_block_size")?;
            }
            Method::CompressedTensors => scheme.read_compressed(&settings)?,
        }
        Ok(scheme)
    }

    fn read_gptq(&mut self, settings: &Settings, own_file: &Settings) -> Result<()> {
        const FORMAT: [&str; 2] = ["checkpoint_format", "format"];
        let bits = require_bits(settings, "bits", &[4, 8])?;
        (self.zeros_are_lowered, self.uniform_bits) =
            (true, (!settings.has("dynamic")).then_some(bits as usize));
        for settings in [settings, own_file] {
            require_among(settings, &FORMAT, &["gptq", "gptq_v2"])?;
            require_among(settings, &["pack_dtype"], &["int32"])?;
            settings.require("is_marlin_format", false)?;
            // GPTQModel adds the low-rank correction that this names, from a file of its own.
            settings.forbid("adapter")?;
            self.needs_order |= settings.or("desc_act", false)?;
            self.zeros_are_lowered &=
                lower_case(settings, &FORMAT)?.is_none_or(|format| format == "gptq");
            self.file_names
                .extend(settings.optional::<String>("model_file_base_name")?);
        }
        self.file_names.push(format!(
            "gptq_model-{bits}bit-{}g",
            self.group.map_or(-1, |size| size as i64)
        ));
        Ok(())
    }

    fn read_compressed(&mut self, settings: &Settings) -> Result<()> {
        const FORMATS: [&str; 5] = [
            "pack-quantized",
            "int-quantized",
            "float-quantized",
            "naive-quantized",
            "mixed-precision",
        ];
        require_among(
            &settings.section("sparsity_config"),
            &["format"],
            &["dense"],
        )?;
        require_among(settings, &["format"], &FORMATS)?;
        ensure!(
            settings.section("transform_config").keys().next().is_none(),
            "{} asks for transforms, which tapetum does not implement",
            settings.name("transform_config")
        );
        let groups = settings.section("config_groups");
        for group in groups.keys().map(|name| groups.section(name)) {
            let weights = group.section("weights");
            require_among(&group, &["format"], &FORMATS)?;
            require_among(
                &weights,
                &["strategy"],
                &["tensor", "channel", "group", "block"],
            )?;
            require_among(&weights, &["type"], &["int", "float"])?;
            require_bits(&weights, "num_bits", &[8, 4])?;
            self.block = read_block(&weights, "block_structure")?.or(self.block);
            self.group = usize::try_from(weights.or::<i64>("group_size", -1)?)
                .ok()
                .filter(|&size| size > 0)
                .or(self.group);
        }
        let schemes = groups
            .keys()
            .map(|name| groups.section(name).section("weights"));
        let schemes: Vec<Settings> = schemes.filter(|weights| weights.has("num_bits")).collect();
        let all_have = |key, value: Value| {
            !schemes.is_empty()
                && schemes
                    .iter()
                    .all(|weights| weights.value(key) == Some(&value))
        };
        self.needs_zeros = all_have("symmetric", false.into());
        self.needs_order = all_have("actorder", "group".into());
        Ok(())
    }

    /// A flag names the checkpoint's own method, or what to make of an ordinary checkpoint.
    pub fn reconcile(&self, flag: Option<&str>, checkpoint: &str) -> Result<Quantization> {
        let only_decoder = |code| Quantization {
            decoder: Some(code),
            ..Quantization::default()
        };
        let all = Some(Code::Int8);
        Ok(match (flag, self.method) {
            (None, _) => Quantization::default(),
            (Some("int8"), None) => Quantization {
                decoder: all,
                head: all,
                tower: all,
            },
            (Some("int4"), None) => only_decoder(Code::Int4),
            (Some("fp8"), None) => only_decoder(Code::Fp8),
            (Some(flag), None) => {
                bail!(
                    "--quantization {flag} needs a checkpoint that was saved so, and {checkpoint} is not quantized; int8, int4 and fp8 apply at load"
                )
            }
            (Some(flag), method) if Method::named(flag) == method => Quantization::default(),
            (Some(flag), _) => {
                bail!(
                    "--quantization is {flag}, but {checkpoint} is quantized with {}; remove the flag",
                    self.name
                )
            }
        })
    }
}
